"""The cpu back end, as the loader sees it."""

from leadout.backends.cpu import memory as sizes
from leadout.backends.description import Description, SlowTier
from leadout.backends.device_memory import DeviceMemory

# With less than a row's choice in memory, a disk would be read one expert at a time.
_DISK = SlowTier(name="disk", fast_place="in memory", slow_place="on disk", needs_a_row=True)


def describe(memory: DeviceMemory) -> Description:
    return Description(name="cpu", memory=memory, sizes=sizes, slow_tier=_DISK)
