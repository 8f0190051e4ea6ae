"""Quantising floating-point matrices as they load. Every converter gives the same bits."""

from leadout.backends.transfers import Uploader
from leadout.quant import quantize, scale_search
from leadout.quant.matrices import BlockMatrix, FloatMatrix, GgmlMatrix


class Converter:
    """It uses PyTorch's operators. Its subclasses have faster kernels."""

    # What takes weights from their files to the device. Without one, files are mapped.
    uploader: Uploader | None = None

    def peak_magnitude(self, matrix: FloatMatrix) -> float:
        return float(matrix.values.detach().abs().max())

    def to_nvfp4(self, matrix: FloatMatrix, global_scale: float) -> BlockMatrix:
        return quantize.to_nvfp4(matrix, global_scale)

    def to_int8(self, matrix: FloatMatrix) -> BlockMatrix:
        return quantize.to_int8(matrix)

    def to_ggml(self, matrix: FloatMatrix, kind: str) -> GgmlMatrix:
        """`kind` is "q5_0" or "q6_k". It works on the device that has the matrix."""
        return scale_search.to_ggml(matrix, kind)
