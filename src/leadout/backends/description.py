"""What a back end tells the loader of itself on one device, without importing its library."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from leadout.backends.device_memory import DeviceMemory
from leadout.backends.memory import MemoryModel
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.config.engine import BackendName, EngineOptions


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model and its drafter ask of a back end."""

    head_dims: Collection[int]
    quantized_formats: Collection[str]
    has_uneven_experts: bool
    # Whether the caller reads the layers' outputs, as PyTorch's tensors.
    records_features: bool


@dataclass(frozen=True, kw_only=True)
class SlowTier:
    """Where routed experts go that the device has no room for."""

    name: Literal["host", "disk"]
    # Where the most used experts are, and where the others.
    fast_place: str
    slow_place: str
    # The lengths of a prefill chunk, best first.
    chunks: tuple[int, ...]
    # What it takes, given the bytes of all the experts and of the fast ones.
    slow_bytes: Callable[[int, int], int]
    # The device's buffers for slow experts, given the largest layer's bytes and one expert's.
    passing_bytes: Callable[[int, int], int]
    # A tier with a folder is a copy of the converted experts, which outlasts the server. Any other
    # is the host's memory.
    folder: Path | None = None
    # What the folder would give up to a checkpoint with so many experts, besides its free space.
    spare_bytes: Callable[[Checkpoint, int], int] = lambda source, experts: 0
    # Whether the device's memory must hold what one row chooses in a layer.
    needs_a_row: bool = False
    # Tries to take so many bytes. It returns how many it got, and what to say if they are too few.
    probe: Callable[[int], tuple[int, str]] = lambda wanted: (wanted, "")


def host_cache_share(
    options: EngineOptions, memory: DeviceMemory, budget: int, context_bytes: int
) -> int:
    """The host's other programs grow too, unless its owner has said how much to take."""
    return budget if options.gpu_memory_utilization else budget // 2


@dataclass(frozen=True, kw_only=True)
class Description:
    name: BackendName
    memory: DeviceMemory
    sizes: MemoryModel
    # Or the reason why it has none.
    slow_tier: SlowTier | str
    why_not: Callable[[EngineOptions, Needs], str | None] = lambda options, needs: None
    # The back end to use where it has such a reason. `auto` goes on only to the CPU.
    instead: BackendName = "cpu"
    # How much of the budget the cache takes by default, given the bytes of one full context.
    cache_share: Callable[[EngineOptions, DeviceMemory, int, int], int] = host_cache_share
    # Whether the CPU takes a model that is too large for this device, or fails its self-check.
    cpu_stands_in: bool = False
    # Whether a further pass of the drafter costs more than buffers for a whole round's rows.
    drafts_in_one_pass: bool = False
    # Whether a draft's rows cost much more than one, so that a cheap head saves more than it takes.
    is_slow_to_multiply: bool = False
    # Whether the device fails to allocate what the host's page cache holds.
    needs_free_pages: bool = False
    # The build of PyTorch that goes with the device, if this installation cannot be it.
    other_build: Literal["cpu", "cuda"] | None = None
