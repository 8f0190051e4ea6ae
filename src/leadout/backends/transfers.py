"""Copies from the host that do not wait for a GPU's queue."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.errors import HostMemoryError, is_out_of_gpu_memory
from leadout.quant.matrices import Matrix

# PyTorch never gives pinned memory back, so larger tensors pass through it in pieces.
PINNED_PIECE_BYTES = 32 * 2**20


@contextmanager
def _pinning() -> Iterator[None]:
    """CUDA has the same words for the host's memory as for the GPU's."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        raise HostMemoryError(
            "the host could not pin more of its memory for the GPU; stop other programs, or keep "
            "more experts on the GPU with a higher --gpu-memory-utilization or a lower "
            "--max-model-len"
        ) from error


def pinned_bytes(size: int) -> Tensor:
    with _pinning():
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def _pinned(host: Tensor) -> Tensor:
    with _pinning():
        return host.pin_memory()


def upload_into(target: Tensor, values: NDArray[np.int32] | NDArray[np.int64]) -> Tensor:
    """`values` may be changed at once: PyTorch keeps a pinned copy until the transfer has ended."""
    host = torch.from_numpy(values)
    return target.copy_(_pinned(host) if target.is_cuda else host, non_blocking=True)


class Uploader:
    """Takes weights to a GPU through pinned memory, while the host reads the next ones.

    A GPU that copies from a file's mapping faults its pages in one by one. On a DGX Spark that is
    reported to run at 0.1 GB/s, or to hang.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queued_bytes = 0
        self._earlier: torch.cuda.Event | None = None

    def buffer(self, size: int) -> Tensor:
        """Bytes to read a tensor into, from any thread. PyTorch reuses them after their upload."""
        is_piece = size <= PINNED_PIECE_BYTES
        return pinned_bytes(size) if is_piece else torch.empty(size, dtype=torch.uint8)

    def __call__(self, matrix: Matrix) -> Matrix:
        parts = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
        uploaded: dict[str, Any] = {
            name: self._upload(part)
            for name, part in parts.items()
            if isinstance(part, Tensor) and not part.is_cuda
        }
        return replace(matrix, **uploaded)

    def _upload(self, host: Tensor) -> Tensor:
        target = torch.empty(host.shape, dtype=host.dtype, device=self._device)
        places, pieces = (each.view(-1).view(torch.uint8) for each in (target, host.contiguous()))
        for start in range(0, len(pieces), PINNED_PIECE_BYTES):
            piece = _pinned(pieces[start : start + PINNED_PIECE_BYTES])
            places[start : start + len(piece)].copy_(piece, non_blocking=True)
            self._limit_queue(len(piece))
        return target

    def _limit_queue(self, added_bytes: int) -> None:
        """A buffer stays pinned until its upload ends, so the host may not run far ahead."""
        self._queued_bytes += added_bytes
        if self._queued_bytes >= PINNED_PIECE_BYTES:
            if self._earlier is not None:
                self._earlier.synchronize()
            self._earlier, self._queued_bytes = torch.cuda.Event(), 0  # type: ignore[no-untyped-call]
            self._earlier.record(torch.cuda.current_stream(self._device))
