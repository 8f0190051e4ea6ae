"""Copying a drafter's GGUF file with its keys put right. The tensors' bytes pass through."""

from collections.abc import Iterator
from pathlib import Path

from leadout.checkpoints.config import Config
from leadout.checkpoints.gguf.container import GgufFile
from leadout.checkpoints.gguf.writer import encode, encode_header, write_file
from leadout.errors import CheckpointError, OptionError
from leadout.models.families.dflash_gguf_keys import KeyFault, key_faults

_COPY_BYTES = 2**24


def repair(file: GgufFile, output: Path, config: Config | None) -> list[KeyFault]:
    """Returns what it mended. With nothing to mend, `output` is an exact copy."""
    if output.exists() and output.samefile(file.path):
        raise OptionError(f"{output} is the input, which is never changed; choose another name")
    faults = key_faults(file, config)
    if file.parts > 1:
        raise CheckpointError(f"{file.path} is split; join it with `llama-gguf-split --merge`")
    if unknown := [fault.key for fault in faults if fault.expected is None]:
        raise OptionError(
            f"{file.path} lacks {', '.join(unknown)}, which only the drafter's config.json can "
            "supply; give it with --config"
        )
    header, start = b"", 0
    if faults:
        mended = {
            fault.key: encode(fault.expected) for fault in faults if fault.expected is not None
        }
        header = encode_header(
            {**file.encoded, **mended}, len(file.tensors), file.table, file.alignment
        )
        start = file.data_start
    write_file(output, header, _bytes_from(file.path, start), file.path.stat().st_size - start)
    return faults


def _bytes_from(path: Path, start: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(_COPY_BYTES):
            yield chunk
