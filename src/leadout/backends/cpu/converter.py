"""Quantising at load with the compiled kernels."""

import torch

from leadout.backends.converter import Converter
from leadout.backends.cpu import _native
from leadout.backends.cpu.packing import as_bytes, float_rows
from leadout.quant.formats import FORMATS, INT8_BLOCK, NVFP4_BLOCK
from leadout.quant.matrices import BlockMatrix, FloatMatrix, GgmlMatrix

_CONVERTED_FORMATS = {"nvfp4": _native.Format.NVFP4, "8bit": _native.Format.INT8}


class CpuConverter(Converter):
    def __init__(self, runtime: _native.Runtime) -> None:
        self._runtime = runtime

    def peak_magnitude(self, matrix: FloatMatrix) -> float:
        return _native.peak_magnitude(self._runtime, *float_rows(matrix))

    def to_nvfp4(self, matrix: FloatMatrix, global_scale: float) -> BlockMatrix:
        outputs, inputs = matrix.shape
        codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8)
        scales = torch.empty(outputs, inputs // NVFP4_BLOCK, dtype=torch.float8_e4m3fn)
        return self._fill(
            BlockMatrix("nvfp4", codes, scales, 1 / global_scale), matrix, global_scale
        )

    def to_int8(self, matrix: FloatMatrix) -> BlockMatrix:
        outputs, inputs = matrix.shape
        codes = torch.empty(outputs, inputs, dtype=torch.int8)
        scales = torch.empty(outputs, inputs // INT8_BLOCK, dtype=torch.float16)
        return self._fill(BlockMatrix("8bit", codes, scales), matrix, 1.0)

    def to_ggml(self, matrix: FloatMatrix, kind: str) -> GgmlMatrix:
        outputs, inputs = matrix.shape
        blocks = torch.empty(outputs, FORMATS[kind].loaded_bytes(inputs), dtype=torch.uint8)
        target = _native.Format[kind.upper()]
        _native.to_ggml(self._runtime, *float_rows(matrix), target, as_bytes(blocks))
        return GgmlMatrix(kind, blocks)

    def _fill(self, target: BlockMatrix, source: FloatMatrix, global_scale: float) -> BlockMatrix:
        _native.quantize(
            self._runtime,
            *float_rows(source),
            _CONVERTED_FORMATS[target.precision],
            global_scale,
            as_bytes(target.codes),
            as_bytes(target.block_scales),
        )
        return target
