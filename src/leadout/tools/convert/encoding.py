"""An expert as the tensors of compressed-tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from leadout.backends.interface import Backend
from leadout.checkpoints.stored import StoredMatrix
from leadout.errors import CheckpointError
from leadout.quant.formats import NVFP4_BLOCK
from leadout.quant.matrices import FloatMatrix
from leadout.quant.quantize import nvfp4_global_scale, to_fp8
from leadout.tools.convert.scheme import ExportFormat
from leadout.tools.convert.selection import Expert
from leadout.tools.convert.shards import Bytes, Entry, bytes_of


@dataclass(frozen=True)
class QuantizedExpert:
    expert: Expert
    format: ExportFormat
    backend: Backend

    def entries(self) -> list[Entry]:
        return [entry for pair in self.expert for entry in self._entries(*pair)]

    def data(self) -> Iterator[tuple[str, Bytes]]:
        for entry, tensor in zip(self.entries(), self._tensors(), strict=True):
            assert (tensor.dtype, tensor.shape) == (entry.dtype, entry.shape)
            yield entry.name, bytes_of(tensor)

    def _entries(self, module: str, matrix: StoredMatrix) -> list[Entry]:
        outputs, inputs = matrix.shape
        if self.format == "fp8":
            return [
                Entry(f"{module}.weight", torch.float8_e4m3fn, (outputs, inputs)),
                Entry(f"{module}.weight_scale", matrix.values.dtype, (outputs, 1)),
            ]
        if inputs % NVFP4_BLOCK:
            raise CheckpointError(
                f"{module} has {inputs} inputs, and NVFP4 needs a multiple of {NVFP4_BLOCK}; "
                "use --format fp8"
            )
        return [
            Entry(f"{module}.weight_packed", torch.uint8, (outputs, inputs // 2)),
            Entry(f"{module}.weight_scale", torch.float8_e4m3fn, (outputs, inputs // NVFP4_BLOCK)),
            Entry(f"{module}.weight_global_scale", torch.float32, (1,)),
        ]

    def _tensors(self) -> Iterator[Tensor]:
        mlp = self.expert.stored
        # vLLM multiplies gate and up as one matrix, and applies the gate's global scale to both.
        for together in ((mlp.gate, mlp.up), (mlp.down,)):
            matrices = [FloatMatrix(stored.values.read()) for stored in together]
            peak = max(map(self._peak, matrices, together))
            global_scale = nvfp4_global_scale(peak, matrices[0].values.dtype)
            for matrix in matrices:
                if self.format == "fp8":
                    yield from to_fp8(matrix)
                else:
                    packed = self.backend.converter.to_nvfp4(matrix, global_scale)
                    yield from (packed.codes, packed.block_scales, torch.tensor([global_scale]))

    def _peak(self, matrix: FloatMatrix, stored: StoredMatrix) -> float:
        if math.isfinite(peak := self.backend.converter.peak_magnitude(matrix)):
            return peak
        raise CheckpointError(
            f"{stored.values.name} in {stored.values.path} holds a weight that is not finite, "
            "so it has no scale; download or export the checkpoint again"
        )
