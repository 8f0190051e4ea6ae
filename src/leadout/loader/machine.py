"""All that a plan needs to know of a machine, measured before any plan is made."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from leadout.backends.description import Description, SlowTier
from leadout.backends.device_memory import DeviceMemory, device_memory
from leadout.checkpoints.room import bytes_left
from leadout.config.engine import DEFAULT_CEILING
from leadout.loader import overheads
from leadout.loader.resolve import ModelFiles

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
    if not isinstance(tier := device.slow_tier, SlowTier):
        return machine
    if tier.folder:
        experts = sum(len(layer.experts.mlps) for layer in files.layout.layers if layer.experts)
        room = 0
        with suppress(OSError):
            room = tier.spare_bytes(files.source, experts) + bytes_left(
                tier.folder, files.downloads()
            )
        # A full disk is a passing state, which must not decide a precision.
        return replace(machine, slow_bytes=max(room, 0), idle_slow_bytes=BOUNDLESS)
    host = (
        DeviceMemory(host_bytes, host_bytes) if host_bytes else device_memory(torch.device("cpu"))
    )
    # Pinned memory cannot be paged out, so the host keeps the share that it keeps from a CPU model.
    now, idle = (
        max(memory.usable_bytes(DEFAULT_CEILING) - process, 0)
        for memory in (overheads.before_process(host), host.idle())
    )
    return replace(machine, slow_bytes=now, idle_slow_bytes=idle)
