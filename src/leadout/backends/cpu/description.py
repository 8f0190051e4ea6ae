"""The cpu back end, as the loader sees it."""

from leadout.backends.cpu import memory as sizes
from leadout.backends.cpu.expert_folder import ExpertFolder, copies_folder
from leadout.backends.description import Description, Needs, SlowTier
from leadout.backends.device_memory import DeviceMemory
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.config.engine import EngineOptions

# `COLUMN_STEP` of the compiled kernels.
_HEAD_STEP = 32


def describe(memory: DeviceMemory) -> Description:
    disk = SlowTier(
        name="disk",
        fast_place="in memory",
        slow_place="on disk",
        chunks=(4096, 2048, 512, 128),
        slow_bytes=lambda experts, fast: experts,  # the copy is of them all
        # Each size of expert has a slot under any budget, and the slots end in a huge page.
        passing_bytes=lambda layer, expert: 4 * expert + 2**21,
        folder=copies_folder(),
        spare_bytes=_spare_bytes,
        # With less than a row's choice in memory, a disk would be read one expert at a time.
        needs_a_row=True,
    )
    return Description(
        name="cpu",
        memory=memory,
        sizes=sizes,
        slow_tier=disk,
        why_not=_why_not,
        instead="reference",
        is_slow_to_multiply=True,
    )


def _spare_bytes(source: Checkpoint, experts: int) -> int:
    """Weights that this machine has never had are in no other checkpoint's copy."""
    folder = ExpertFolder(copies_folder(), source.folder)
    return folder.spare_bytes(experts, may_share=not source.downloads())


def _why_not(options: EngineOptions, needs: Needs) -> str | None:
    for width in needs.head_dims:
        if width % _HEAD_STEP:
            return f"a head's width must be a multiple of {_HEAD_STEP}, and this model's is {width}"
    return None
