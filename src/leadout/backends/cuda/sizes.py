"""The sizes of the kernels' tiles of weights. It imports no Triton."""

import torch

from leadout.backends.coding import AFFINE_KINDS, LONGEST_BLOCK, Coding
from leadout.quant.formats import CODE_BITS, KEPT_FORMATS, KeptFormat

# The outputs and the inputs of a tile. Both dimensions of a matrix are padded to whole steps.
PANEL = 64
STEP = LONGEST_BLOCK
# The inputs of a step that each of four lanes decodes.
LANE = STEP // 4


def padded(width: int) -> int:
    return -(-width // STEP) * STEP


def detail_bytes(format: KeptFormat) -> int:
    """Of one lane; see `ggml_tiles`."""
    steps = LANE // format.block
    if format.stored_weights == LANE:
        return len(range(format.stored_bytes)[format.factors])
    if not format.has_grid:
        return min(steps * (1 + format.offsets), 2)
    high_bits = LANE // format.codebook.shape[1] * (format.bits - 8)
    return -(-(4 * (steps - format.even_signs) + high_bits) // 8)


def kernel_scale_type(coding: Coding) -> torch.dtype:
    """Triton has no E8M0, all of whose values BF16 has."""
    return torch.bfloat16 if coding.scale_type == torch.float8_e8m0fnu else coding.scale_type


def step_bytes(coding: Coding) -> int:
    """Of one output."""
    if coding.kind == "bf16":
        return 2 * STEP
    if coding.kind in KEPT_FORMATS:
        return ggml_step_bytes(KEPT_FORMATS[coding.kind])
    if bits := AFFINE_KINDS.get(coding.kind):
        return STEP * bits // 8 + STEP // coding.block * 4
    scales = STEP // coding.block * kernel_scale_type(coding).itemsize * (1 + coding.offsets)
    return scales + STEP * CODE_BITS[coding.kind] // 8


def ggml_step_bytes(format: KeptFormat) -> int:
    """Of one output."""
    words = LANE // format.codebook.shape[1] // 4 + 1 if format.has_grid else format.bits
    factors = 1 + format.offsets if format.stored_weights > LANE else 0
    return STEP // LANE * (4 * words + detail_bytes(format)) + factors
