"""All that a plan needs to know of a machine, measured before any plan is made."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from leadout.backends.cpu.expert_folder import ExpertFolder
from leadout.backends.description import Description, SlowTier
from leadout.backends.device_memory import DeviceMemory, device_memory
from leadout.checkpoints.room import bytes_left
from leadout.config.engine import DEFAULT_CEILING
from leadout.loader import overheads
from leadout.loader.resolve import ModelFiles
from leadout.loader.user_cache import user_cache

BOUNDLESS = 2**60


@dataclass(frozen=True)
class Machine:
    device: Description
    # The program in the host's memory, with the model's tokenizer and its table of tensors.
    process_bytes: int
    # The slow tier's room for routed experts: now, and if nothing else used it.
    slow_bytes: int = 0
    idle_slow_bytes: int = 0

    @property
    def memory(self) -> DeviceMemory:
        return self.device.memory

    def with_memory(self, memory: DeviceMemory) -> "Machine":
        return replace(self, device=replace(self.device, memory=memory))

    def idle(self) -> "Machine":
        return replace(self.with_memory(self.memory.idle()), slow_bytes=self.idle_slow_bytes)


def measure(device: Description, files: ModelFiles, host_bytes: int | None = None) -> Machine:
    """`host_bytes` is the size of another machine's host, whose memory is all available."""
    process = overheads.process_bytes(device, files.layout.vocab_size, files.tensor_count)
    machine = Machine(device, process).with_memory(overheads.before_process(device.memory))
    if not isinstance(device.slow_tier, SlowTier):
        return machine
    if device.slow_tier.name == "disk":
        # A full disk is a passing state, which must not decide a precision.
        return replace(machine, slow_bytes=_disk_room(files), idle_slow_bytes=BOUNDLESS)
    host = (
        DeviceMemory(host_bytes, host_bytes) if host_bytes else device_memory(torch.device("cpu"))
    )
    # Pinned memory cannot be paged out, so the host keeps the share that it keeps from a CPU model.
    now, idle = (
        max(memory.usable_bytes(DEFAULT_CEILING) - process, 0)
        for memory in (overheads.before_process(host), host.idle())
    )
    return replace(machine, slow_bytes=now, idle_slow_bytes=idle)


def copies_folder() -> Path:
    return user_cache("leadout-experts")


def _disk_room(files: ModelFiles) -> int:
    experts = sum(len(layer.experts.mlps) for layer in files.layout.layers if layer.experts)
    with suppress(OSError):
        # Weights that this machine has never had are in no other checkpoint's copy.
        spare = ExpertFolder(copies_folder(), files.source.folder).spare_bytes(
            experts, may_share=not files.source.downloads()
        )
        return max(spare + bytes_left(copies_folder(), files.downloads()), 0)
    return 0
