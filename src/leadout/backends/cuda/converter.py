"""Taking weights to the card, and quantising them there."""

import torch
from torch import Tensor

from leadout.backends.converter import Converter
from leadout.backends.cuda.device import Device
from leadout.backends.cuda.kernels.quantize import weights_to_int8, weights_to_nvfp4
from leadout.backends.transfers import Uploader
from leadout.quant.formats import INT8_BLOCK, NVFP4_BLOCK
from leadout.quant.matrices import BlockMatrix, FloatMatrix

_CONVERTED_BLOCKS = 128


class CudaConverter(Converter):
    def __init__(self, device: Device) -> None:
        self._device = device
        self.uploader = Uploader(device.place) if device.is_gpu else None

    def peak_magnitude(self, matrix: FloatMatrix) -> float:
        return float(torch.linalg.vector_norm(matrix.values.to(self._device.place), torch.inf))

    def to_nvfp4(self, matrix: FloatMatrix, global_scale: float) -> BlockMatrix:
        outputs, inputs = matrix.shape
        words = self._device.empty(outputs, inputs // 8, dtype=torch.int32)
        scales = self._device.empty(outputs, inputs // NVFP4_BLOCK, dtype=torch.uint8)
        self._convert(weights_to_nvfp4, matrix, words, scales, float(global_scale))
        return BlockMatrix(
            "nvfp4", words.view(torch.uint8), scales.view(torch.float8_e4m3fn), 1 / global_scale
        )

    def to_int8(self, matrix: FloatMatrix) -> BlockMatrix:
        outputs, inputs = matrix.shape
        codes = self._device.empty(outputs, inputs, dtype=torch.int8)
        scales = self._device.empty(outputs, inputs // INT8_BLOCK, dtype=torch.float16)
        self._convert(weights_to_int8, matrix, codes, scales)
        return BlockMatrix("8bit", codes, scales)

    def _convert(
        self, kernel: object, matrix: FloatMatrix, codes: Tensor, scales: Tensor, *options: float
    ) -> None:
        self._device.launch(
            kernel,
            (-(-scales.numel() // _CONVERTED_BLOCKS),),
            *(matrix.values.to(self._device.place).contiguous(), codes, scales, scales.numel()),
            *(*options, _CONVERTED_BLOCKS),
        )
