"""Claiming a checkpoint's tensors module by module, from the headers alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from leadout.checkpoints.formats import NVFP4_BLOCK, BlockMatrix, Coding, FloatMatrix, Matrix
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_E4M3_NAN = 0x7F


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """A matrix on disk: `values` alone, or NVFP4 codes with both their scales."""

    values: StoredTensor
    block_scales: StoredTensor | None = None
    global_scale: StoredTensor | None = None
    # compressed-tensors stores the reciprocal of what ModelOpt does.
    global_scale_divides: bool = False
    # For W4A4. It follows the same convention as the global scale.
    input_scale: StoredTensor | None = None

    @property
    def coding(self) -> Coding | None:
        """What `read` gives. `None` is floating point."""
        return None if self.block_scales is None else "nvfp4"

    @property
    def is_quantized(self) -> bool:
        return self.coding is not None

    @property
    def is_four_bit(self) -> bool:
        return self.coding in ("nvfp4", "int4")

    @property
    def is_nvfp4(self) -> bool:
        return self.coding == "nvfp4"

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.values.shape[:-1]), self.values.shape[-1] * (1 + self.is_nvfp4)

    @property
    def nbytes(self) -> int:
        """On disk."""
        return self.values.nbytes + (self.block_scales.nbytes if self.block_scales else 0)

    @property
    def memory_bytes(self) -> int:
        """The size of what `read` gives."""
        return self.nbytes

    def rows(self, start: int, stop: int) -> "StoredMatrix":
        block_scales = self.block_scales and self.block_scales.rows(start, stop)
        return replace(self, values=self.values.rows(start, stop), block_scales=block_scales)

    def read(self, *, evict: bool = False) -> Matrix:
        values = self.values.read(evict=evict)
        if self.block_scales is None or self.global_scale is None:
            return FloatMatrix(values)
        block_scales = self.block_scales.read(evict=evict)
        if block_scales.view(torch.uint8).numpy().max() >= _E4M3_NAN:
            raise _damaged(self.block_scales, "holds a scale that is negative or not finite")
        scale = read_scale(self.global_scale)
        return BlockMatrix(
            "nvfp4", values, block_scales, 1 / scale if self.global_scale_divides else scale
        )

    def read_input_scale(self) -> float | None:
        """As `BlockMatrix.input_scale`."""
        if self.input_scale is None:
            return None
        scale = read_scale(self.input_scale)
        return scale if self.global_scale_divides else 1 / scale


def read_scale(stored: StoredTensor) -> float:
    scale = float(stored.read())
    if not math.isfinite(scale) or scale <= 0:
        raise _damaged(stored, f"is {scale}, but a scale must be finite and positive")
    return scale


def read_vector(stored: StoredTensor) -> Tensor:
    vector = stored.read().to(torch.float32, copy=True)
    if not np.isfinite(vector.numpy()).all():
        raise _damaged(stored, "holds a value that is not finite")
    return vector


def _damaged(stored: StoredTensor, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{stored.name} in {stored.path} {fault}; download or export the checkpoint again"
    )


class Catalog:
    """Hands out tensors by name, checks their shapes, and knows which nobody asked for."""

    def __init__(self, origin: str, tensors: Mapping[str, StoredTensor]) -> None:
        self._origin = origin
        self._tensors = tensors
        self._unclaimed = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self or f"{module}.weight_packed" in self

    def outputs(self, module: str) -> int:
        """The number of rows of a matrix that exists."""
        stored = self._tensors.get(f"{module}.weight_packed") or self._tensors[f"{module}.weight"]
        return math.prod(stored.shape[:-1])

    def tensor(
        self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = _FLOATS
    ) -> StoredTensor:
        """An empty `shape` takes one number in any shape."""
        if name not in self._tensors:
            raise CheckpointError(
                f"{self._origin} lacks the tensor {name}; it is incomplete, "
                "or its config.json belongs to other weights"
            )
        stored = self._tensors[name]
        if stored.dtype not in dtypes:
            found = str(stored.dtype).removeprefix("torch.")
            raise CheckpointError(
                f"{name} in {self._origin} is stored as {found}, which is not supported there; "
                "weights may be BF16, FP16, FP32 or NVFP4 (compressed-tensors or ModelOpt)"
            )
        if stored.shape != shape and (shape or math.prod(stored.shape) != 1):
            raise CheckpointError(
                f"{name} in {self._origin} has shape {list(stored.shape)}, "
                f"but its config.json implies {list(shape)}"
            )
        self._unclaimed.discard(name)
        return stored

    def optional(self, name: str, *shape: int) -> StoredTensor | None:
        return self.tensor(name, *shape) if name in self else None

    def discard(self, *names: str) -> None:
        """Claim tensors that may exist and are not needed."""
        self._unclaimed.difference_update(names)

    def matrix(self, module: str, *shape: int) -> StoredMatrix:
        """The tensors that exist decide the format; the config's lists can be out of date."""
        weight = self._tensors.get(f"{module}.weight")
        if f"{module}.weight_packed" in self:
            codes, global_scale, divides = "weight_packed", "weight_global_scale", True
        elif weight is not None and weight.dtype == torch.uint8:
            codes, global_scale, divides = "weight", "weight_scale_2", False
        else:
            return StoredMatrix(self.tensor(f"{module}.weight", *shape))
        *rows, inputs = shape
        return StoredMatrix(
            self.tensor(f"{module}.{codes}", *rows, inputs // 2, dtypes=(torch.uint8,)),
            self.tensor(
                f"{module}.weight_scale",
                *rows,
                inputs // NVFP4_BLOCK,
                dtypes=(torch.float8_e4m3fn,),
            ),
            self.tensor(f"{module}.{global_scale}"),
            divides,
            self.optional(f"{module}.input_global_scale" if divides else f"{module}.input_scale"),
        )

    def finish(self) -> None:
        """Refuse leftovers: running without them would give a different model, silently."""
        if self._unclaimed:
            raise CheckpointError(
                f"{self._origin} holds {len(self._unclaimed)} tensor(s) that its architecture has "
                f"no use for here, such as {min(self._unclaimed)}; this variant is not supported"
            )
