"""Finding the format of each of a checkpoint's matrices, from the headers alone."""

import math
from collections.abc import Mapping

import torch

from leadout.checkpoints.claims import Claims
from leadout.checkpoints.gguf.matrices import GgufMatrix, GgufTensor
from leadout.checkpoints.names import under_plain_names
from leadout.checkpoints.quantization import REORDERED, Quantization
from leadout.checkpoints.safetensors import affine
from leadout.checkpoints.safetensors.matrices import Fp8Matrix, IntegerMatrix
from leadout.checkpoints.safetensors.microscaled import claim_microscaled
from leadout.checkpoints.stored import StoredMatrix
from leadout.checkpoints.tensors import StoredTensor
from leadout.quant.formats import INT8_BLOCK, KEPT_FORMATS, NVFP4_BLOCK

_USUAL_TILE = (128, 128)


class Catalog(Claims):
    def __init__(
        self,
        origin: str,
        tensors: Mapping[str, StoredTensor],
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__(origin, under_plain_names(tensors))
        self._quantization = quantization or Quantization()

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{name}" in self for name in ("weight", "weight_packed", "qweight"))

    def outputs(self, module: str) -> int:
        """The number of rows of a matrix that exists."""
        if f"{module}.qweight" in self:
            return math.prod(self.claim(f"{module}.scales").shape[1:])
        stored = self.tensors.get(f"{module}.weight_packed") or self.tensors[f"{module}.weight"]
        return math.prod(stored.shape[:-1])

    def matrix(self, module: str, *shape: int) -> StoredMatrix:
        """The tensors that exist decide the format; the config's lists can be out of date."""
        if packed := self.tensors.get(f"{module}.weight_packed"):
            if packed.dtype == torch.int32:
                return self._integers(module, shape)
            return self._nvfp4(module, shape, compressed_tensors=True)
        weight = self.tensors.get(f"{module}.weight")
        if not weight and f"{module}.qweight" in self:
            return affine.claim_transposed(self, module, shape, self._quantization.packing)
        if weight and weight.dtype == torch.uint8 and not isinstance(weight, GgufTensor):
            return self._nvfp4(module, shape, compressed_tensors=False)
        if weight and weight.dtype == torch.float8_e4m3fn:
            return self._fp8(module, shape)
        return self.embedding(module, *shape)

    def embedding(self, module: str, *shape: int) -> StoredMatrix:
        """Only GGUF and MLX files quantise it."""
        weight = self.tensors.get(f"{module}.weight")
        if isinstance(weight, GgufTensor) and weight.kind:
            return self._ggml(module, shape, weight, weight.kind)
        if weight and weight.dtype == torch.uint32:
            scales = self.tensors.get(f"{module}.scales")
            is_microscaled = scales and scales.dtype == torch.uint8
            return (claim_microscaled if is_microscaled else affine.claim_mlx)(self, module, shape)
        return StoredMatrix(self.tensor(f"{module}.weight", *shape))

    def _nvfp4(
        self, module: str, shape: tuple[int, ...], *, compressed_tensors: bool
    ) -> StoredMatrix:
        codes, global_scale, input_scale = (
            ("weight_packed", "weight_global_scale", "input_global_scale")
            if compressed_tensors
            else ("weight", "weight_scale_2", "input_scale")
        )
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
            compressed_tensors,
            self.optional(f"{module}.{input_scale}"),
        )

    def _fp8(self, module: str, shape: tuple[int, ...]) -> StoredMatrix:
        codes = self.tensor(f"{module}.weight", *shape, dtypes=(torch.float8_e4m3fn,))
        name = f"{module}.weight_scale_inv"  # a multiplier too, despite its name
        scales = self.claim(name if name in self else f"{module}.weight_scale")
        self.discard(f"{module}.input_scale")  # activations are not rounded to FP8
        return Fp8Matrix(codes, scales=scales, tile=self._tile(scales, shape))

    def _integers(self, module: str, shape: tuple[int, ...]) -> StoredMatrix:
        if index := self.tensors.get(f"{module}.weight_g_idx"):
            raise self.unsupported(index, REORDERED)
        self.discard(f"{module}.weight_shape")
        codes = self.claim(f"{module}.weight_packed", (torch.int32,))
        bits = affine.code_bits(self, codes, codes.shape, shape)
        if bits not in (4, 8) or f"{module}.weight_zero_point" in self:
            return affine.claim_compressed(self, module, shape)
        scales = self.claim(f"{module}.weight_scale")
        return IntegerMatrix(codes, scales=scales, tile=self._tile(scales, shape), bits=bits)

    def _ggml(
        self, module: str, shape: tuple[int, ...], weight: GgufTensor, kind: str
    ) -> GgufMatrix:
        if weight.weight_shape != shape:
            raise self.misshapen(weight, weight.weight_shape, shape)
        self.discard(f"{module}.weight")
        scale = None if kind in KEPT_FORMATS else self.optional(f"{module}.weight_scale_2")
        input_scale = self.optional(f"{module}.input_scale")
        return GgufMatrix(
            weight,
            global_scale=scale,
            input_scale=input_scale if kind == "nvfp4" else None,
            kind=kind,
        )

    def _tile(self, scales: StoredTensor, shape: tuple[int, ...]) -> tuple[int, int]:
        """What one scale covers: the matrix, a row, a group within a row, or a declared tile."""
        *stack, outputs, inputs = shape
        if math.prod(scales.shape) == 1:
            return math.prod(shape[:-1]), inputs
        groups = scales.shape[-1]
        even = [(1, inputs // groups)] if groups and inputs % groups == 0 else []
        for height, width in (*even, *self._quantization.tiles, _USUAL_TILE):
            fits = scales.shape == (*stack, math.ceil(outputs / height), math.ceil(inputs / width))
            aligned = width % INT8_BLOCK == 0 or width == inputs
            if fits and aligned and not (stack and outputs % height):
                return height, width
        raise self.unsupported(
            scales,
            f"has shape {list(scales.shape)} for weights of {list(shape)}, and so does not cover "
            "a multiple of 32 columns",
        )
