"""Reading the headers of shards, and parts of them, without downloading them."""

import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import huggingface_hub
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import MAX_JSON_BYTES, refuse_pointer
from leadout.checkpoints.hub_errors import explain
from leadout.checkpoints.safetensors.headers import parse_header, read_header
from leadout.checkpoints.safetensors.index import shard_names
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError

CONNECTIONS = 8
_TIMEOUT_SECONDS = 30
# Most headers end within this, which saves a second request.
_FIRST_BYTES = 2**19


@contextmanager
def _without_collection() -> Iterator[None]:
    """Laguna's headers make a million objects and no cycle; looking for one takes a second."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def peek_headers(source: Checkpoint) -> dict[str, StoredTensor]:
    if not source.missing_weights():
        return source.headers()
    tensors: dict[str, StoredTensor] = {}
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for shard in pool.map(partial(peek_shard, source), shard_names(source.folder)):
            if twice := min(shard.keys() & tensors.keys(), default=None):
                raise CheckpointError(
                    f"{twice} is in both {tensors[twice].path.name} and {shard[twice].path.name} "
                    f"of {source}"
                )
            tensors.update(shard)
    return tensors


def is_remote(source: Checkpoint, name: str) -> bool:
    return source.commit is not None and not (source.root / name).exists()


def peek_shard(source: Checkpoint, name: str) -> dict[str, StoredTensor]:
    if not is_remote(source, name):
        return read_header(source.folder / name)
    data, file_bytes = read_range(source, name, 0, _FIRST_BYTES)
    refuse_pointer(data, origin := f"{name} of {source}")
    end = 8 + int.from_bytes(data[:8], "little")
    if end > min(MAX_JSON_BYTES, file_bytes):
        raise CheckpointError(f"{origin} is not a safetensors file")
    if end > len(data):
        data += read_range(source, name, len(data), end - len(data))[0]
    return parse_header(
        source.folder / name, data[8:end], file_bytes, origin, "use another revision"
    )


def read_range(source: Checkpoint, name: str, start: int, size: int) -> tuple[bytes, int]:
    """Up to `size` bytes of a file on the Hub, and the length of the whole file."""
    url = huggingface_hub.hf_hub_url(source.repository, name, revision=source.commit)
    wanted = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
    try:
        with http_stream_backoff(
            "GET",
            url,
            headers=build_hf_headers() | wanted,
            follow_redirects=True,
            timeout=_TIMEOUT_SECONDS,
            max_retries=2,
        ) as response:
            if response.status_code == 404:
                raise CheckpointError(
                    f"{source} has no {name}; the weights must be complete and in safetensors"
                )
            hf_raise_for_status(response)
            if response.status_code == 206:
                skip, file_bytes = 0, int(response.headers["Content-Range"].rpartition("/")[2])
            else:  # a mirror that ignores ranges sends the whole file, which is left unfinished
                skip, file_bytes = start, int(response.headers["Content-Length"])
            if skip > MAX_JSON_BYTES:
                raise CheckpointError(f"the server of {source.name} does not send parts of files")
            data = bytearray()
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= skip + size:
                    break
    except CheckpointError:
        raise
    except Exception as error:  # the Hub's HTTP client has its own hierarchy of errors
        problem = explain(error, source.commit)
        raise CheckpointError(f"cannot read {name} of {source}: {problem}") from None
    return bytes(data[skip : skip + size]), file_bytes
