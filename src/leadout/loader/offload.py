"""The slow tier of the routed experts: its room, and how much is asked to go there."""

import re
from contextlib import suppress
from pathlib import Path

import torch

from leadout.backends.cpu.expert_folder import ExpertFolder
from leadout.backends.device_memory import DeviceMemory, device_memory
from leadout.checkpoints.room import bytes_left
from leadout.config.engine import DEFAULT_CEILING, EngineOptions
from leadout.loader import overheads
from leadout.loader.resolve import ModelFiles
from leadout.loader.user_cache import user_cache

_PROJECTIONS = ("gate", "up", "down")


def why_not(options: EngineOptions, files: ModelFiles, memory: DeviceMemory) -> str | None:
    """Why all the experts have to stay in the device's memory, if they do."""
    if not files.layout.is_mixture:
        return "this model has no routed experts"
    if memory.kind == "unified":
        return "this GPU shares the host's memory"
    if (name := "mlx" if memory.kind == "metal" else options.backend) in ("mlx", "reference"):
        return f"the {name} back end keeps every expert in memory"
    return "each rank keeps all of its share" if options.tensor_parallel_size > 1 else None


def slow_tier_bytes(files: ModelFiles, memory: DeviceMemory, host_bytes: int | None = None) -> int:
    """The disk's room for a CPU, and the host's for a GPU. `host_bytes` is an empty host's."""
    if memory.kind != "gpu":
        experts = sum(len(layer.experts.mlps) for layer in files.layout.layers if layer.experts)
        with suppress(OSError):
            # Weights that this machine has never had are in no other checkpoint's copy.
            spare = ExpertFolder(copies_folder(), files.source.folder).spare_bytes(
                experts, may_share=not files.source.downloads()
            )
            return max(spare + bytes_left(copies_folder(), files.downloads()), 0)
        return 0
    host = (
        DeviceMemory(host_bytes, host_bytes) if host_bytes else device_memory(torch.device("cpu"))
    )
    program = overheads.process_bytes(memory, files.layout.vocab_size, files.tensor_count)
    # Pinned memory cannot be paged out, so the host keeps the share that it keeps from a CPU model.
    return max(overheads.before_process(host).usable_bytes(DEFAULT_CEILING) - program, 0)


def copies_folder() -> Path:
    return user_cache("leadout-experts")


def asked_share(options: EngineOptions, files: ModelFiles) -> float:
    """Of the routed experts, which llama-server's flags would leave to the host."""
    layers = [index for index, layer in enumerate(files.layout.layers) if layer.experts]
    named = [
        layer < options.n_cpu_moe
        or any(
            re.search(pattern, f"blk.{layer}.ffn_{projection}_exps.weight")
            for pattern in options.cpu_tensors
        )
        for layer in layers
        for projection in _PROJECTIONS
    ]
    return sum(named) / len(named)
