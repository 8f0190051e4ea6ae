"""The cpu back end, as the loader sees it."""

from leadout.backends.cpu import memory as sizes
from leadout.backends.description import Description, Needs, SlowTier
from leadout.backends.device_memory import DeviceMemory
from leadout.config.engine import EngineOptions

# `COLUMN_STEP` of the compiled kernels.
_HEAD_STEP = 32
# With less than a row's choice in memory, a disk would be read one expert at a time.
_DISK = SlowTier(name="disk", fast_place="in memory", slow_place="on disk", needs_a_row=True)


def describe(memory: DeviceMemory) -> Description:
    return Description(
        name="cpu",
        memory=memory,
        sizes=sizes,
        slow_tier=_DISK,
        why_not=_why_not,
        instead="reference",
    )


def _why_not(options: EngineOptions, needs: Needs) -> str | None:
    for width in needs.head_dims:
        if width % _HEAD_STEP:
            return f"a head's width must be a multiple of {_HEAD_STEP}, and this model's is {width}"
    return None
