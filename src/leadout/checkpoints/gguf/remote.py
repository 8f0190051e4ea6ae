"""A GGUF checkpoint on the Hub, whose headers are read without downloading it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.checkpoints.gguf.checkpoint import GgufCheckpoint
from leadout.checkpoints.gguf.container import GgufFile, parse_part, read_gguf, read_part
from leadout.checkpoints.gguf.names import ROTARY_DIVISORS
from leadout.checkpoints.gguf.settings import model_config
from leadout.checkpoints.hub_cache import record_revision
from leadout.checkpoints.safetensors.remote import is_remote, read_range
from leadout.errors import CheckpointError

# Enough for a later part, which has no vocabulary.
_FIRST_BYTES = 2**16


@dataclass(frozen=True)
class HubGgufCheckpoint(GgufCheckpoint):
    # Paths within the repository. `folder` is where the first is, or will be.
    parts: tuple[str, ...]
    # The revision that the Hub has just resolved to this commit, if it was asked.
    resolved: str | None

    @property
    def root(self) -> Path:
        return self.folder.parents[self.parts[0].count("/")]

    @cached_property
    def gguf(self) -> GgufFile:
        return read_gguf(self.folder, self._peek)

    def config(self) -> Config:
        return self._config

    def missing_weights(self) -> list[str]:
        return [name for name in self.parts if is_remote(self, name)]

    def fetch_weights(self) -> None:
        super().fetch_weights()
        # No sooner: offline, llama.cpp finds only the files of the commit that `main` names.
        if self.resolved:
            record_revision(self.root, self.resolved)

    @cached_property
    def _config(self) -> Config:
        """Llama's rotary settings lie in a small tensor, which is fetched alone."""
        file = self.gguf
        divisors = file.tensors.get(ROTARY_DIVISORS)
        # One of an absurd size is refused without being read.
        if not divisors or divisors.path.exists() or not 0 < divisors.nbytes <= _FIRST_BYTES:
            return model_config(file)
        name = divisors.path.relative_to(self.root).as_posix()
        with TemporaryDirectory() as folder:
            copy = replace(divisors, path=Path(folder, divisors.path.name), offset=0)
            copy.path.write_bytes(read_range(self, name, divisors.offset, divisors.nbytes)[0])
            return model_config(replace(file, tensors={**file.tensors, copy.name: copy}))

    def _peek(self, path: Path) -> GgufFile | None:
        if (name := path.relative_to(self.root).as_posix()) not in self.parts:
            return None
        return parse_part(path, _Opening(self, name)) if is_remote(self, name) else read_part(path)


class _Opening:
    """A remote file, fetched only as far as it is read: a header does not state its length."""

    def __init__(self, source: Checkpoint, name: str) -> None:
        self._source, self._name = source, name
        self._data, self._size = read_range(source, name, 0, _FIRST_BYTES)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        if (held := len(self._data)) < (needed := min(span.stop, self._size)):
            end = max(needed, 3 * held)
            self._data += read_range(self._source, self._name, held, end - held)[0]
            if len(self._data) < needed:
                raise CheckpointError(f"the Hub sent too little of {self._source}; try again")
        return self._data[span]
