"""The weight formats that MLX multiplies without unpacking, and its form of each."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from leadout.quant.formats import AFFINE_BITS, AFFINE_GROUPS


class Form(NamedTuple):
    """The first three are the arguments of MLX's quantised operations, in their order."""

    group_size: int
    bits: int
    mode: Literal["affine", "nvfp4", "mxfp4", "mxfp8"] = "affine"
    # MLX has no affine group of 16. Such a block becomes a group of 32: the low bits of its codes
    # and then their high bits, which meet its inputs and then 2**bits times its inputs.
    doubled: bool = False

    def nbytes(self, weights: int, float_bytes: int) -> int:
        codes = weights * (1 + self.doubled)
        group_bytes = 2 * float_bytes if self.mode == "affine" else 1
        return codes * self.bits // 8 + codes // self.group_size * group_bytes


# By `StoredMatrix.type_name`.
FORMS: Mapping[str, Form] = {
    "nvfp4": Form(16, 4, "nvfp4"),
    "mxfp4": Form(32, 4, "mxfp4"),
    "mxfp8": Form(32, 8, "mxfp8"),
    **{f"affine{bits}_g{size}": Form(size, bits) for bits in AFFINE_BITS for size in AFFINE_GROUPS},
    **dict.fromkeys(("int4", "q4_0", "q4_1", "q4_k"), Form(32, 4)),
    **dict.fromkeys(("q5_0", "q5_1", "q5_k"), Form(32, 5)),
    "q6_k": Form(32, 3, doubled=True),
    **dict.fromkeys(("8bit", "q8_0"), Form(32, 8)),
}


def cache_form(is_int8: bool, head_dim: int) -> Form:
    """Of an 8-bit cache. FP8 is MXFP8 whose scales are all 1."""
    return Form(min(head_dim & -head_dim, 128), 8) if is_int8 else Form(32, 8, "mxfp8")
