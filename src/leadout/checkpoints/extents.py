"""Whether a file holds its tensors and nothing else.

A download that was resumed at the wrong place has a sound header and shifted weights. Only its
length gives it away. The safetensors library and llama.cpp both refuse gaps and overlaps too.
"""

from collections.abc import Iterable
from typing import NamedTuple

from leadout.errors import CheckpointError

DOWNLOAD_AGAIN = "delete it and download it again"


class Extent(NamedTuple):
    start: int
    # `None` if the tensor's type is unknown.
    nbytes: int | None
    name: str


def check_length(
    origin: object, file_bytes: int, needed: int, remedy: str = DOWNLOAD_AGAIN
) -> None:
    if file_bytes < needed:
        raise CheckpointError(
            f"{origin} is truncated: it has {file_bytes:,} bytes and needs {needed:,}; {remedy}"
        )


def check_extents(
    origin: object,
    file_bytes: int,
    header_bytes: int,
    extents: Iterable[Extent],
    *,
    alignment: int = 1,
    remedy: str = DOWNLOAD_AGAIN,
) -> None:
    """The header and each tensor may be padded to a multiple of `alignment`."""
    end, last, is_exact = header_bytes, "the header", True
    for start, nbytes, name in sorted(extents, key=lambda each: (each.start, each.nbytes or 0)):
        if start < end or (is_exact and start > end + -end % alignment):
            fault = "overlaps" if start < end else "leaves unused bytes after"
            raise CheckpointError(f"{origin} is damaged: {name} {fault} {last}; {remedy}")
        end, last, is_exact = start + (nbytes or 0), name, nbytes is not None
    check_length(origin, file_bytes, end, remedy)
    if is_exact and file_bytes > end + -end % alignment:
        raise CheckpointError(
            f"{origin} is too long: it has {file_bytes:,} bytes and its tensors end at {end:,}, "
            f"as after a badly resumed download; {remedy}"
        )
