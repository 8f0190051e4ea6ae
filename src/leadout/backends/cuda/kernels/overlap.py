# mypy: ignore-errors
"""Starting a kernel while the one before still runs: programmatic dependent launch, from sm_90 on.

Every kernel calls `await_inputs` before it writes, returns, or reads what the kernel before it may
write. Only then may the next one start, so at most two overlap, and all earlier ones have ended.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from leadout.backends.cuda.kernels.numbers import INTERPRETED, device_function

OLDEST_OVERLAPPING = (9, 0)


@triton.constexpr_function
def _overlaps():
    return not INTERPRETED and tl.target_info.cuda_capability_geq(9, 0)


@device_function
def await_inputs():
    if _overlaps():
        gdc_wait()
        gdc_launch_dependents()


@device_function
def fetch_ahead(tensor, first_byte, size):
    """Asks for these bytes in the L2 cache, and goes on. Both numbers are multiples of 16."""
    if _overlaps():
        tl.inline_asm_elementwise(
            "{ .reg .pred leads; mov.u32 $0, %tid.x; setp.eq.u32 leads, $0, 0;"
            "@leads cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [tensor.to(tl.int64) + first_byte, size],
            tl.int32,
            False,
            1,
        )
