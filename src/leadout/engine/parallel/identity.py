"""A rank's device, and what must be the same on all ranks."""

from collections.abc import Mapping
from importlib import metadata

import torch

from leadout.backends.cpu.cores import default_threads
from leadout.backends.interface import Backend
from leadout.backends.select import create_backend
from leadout.engine.parallel.processes import Assignment
from leadout.engine.resolve import Resolved
from leadout.errors import OptionError
from leadout.memory.page_cache import make_room_for_cuda


def rank_backend(assignment: Assignment) -> Backend:
    threads = assignment.threads
    chosen = assignment.backend
    on_cpu = chosen == "cpu" or (chosen == "auto" and not torch.cuda.is_available())
    if on_cpu and assignment.local_ranks > 1:
        threads = threads or max(default_threads() // assignment.local_ranks, 1)
    gpu = assignment.rank % assignment.local_ranks
    if not on_cpu:
        make_room_for_cuda(gpu)
    return create_backend(
        assignment.backend,
        threads,
        w4a4=assignment.w4a4,
        enforce_eager=assignment.enforce_eager,
        gpu=gpu,
    )


def identity(assignment: Assignment, backend: Backend, resolved: Resolved) -> dict[str, object]:
    """By the names under which a difference is reported. Folders may lie at different paths."""
    return {
        "Leadout's version": _version(),
        "--tensor-parallel-size": assignment.ranks,
        "ranks on each machine": assignment.local_ranks,
        "the kind of device": backend.device.type,
        "W4A4": assignment.w4a4,
        "--enforce-eager": assignment.enforce_eager,
        "the model's commit": resolved.source.commit,
        "the model's type": resolved.layout.model_type,
        "the model's bytes": resolved.checkpoint_bytes,
    }


def check_identity(own: Mapping[str, object], other: Mapping[str, object], rank: int) -> None:
    for name, value in own.items():
        # A folder has no commit, and may still be a copy of one.
        if None not in (value, other.get(name)) and other[name] != value:
            raise OptionError(
                f"{name} is {other[name]} on rank {rank} and {value} on rank 0; "
                "give every machine the same installation, model and flags"
            )


def _version() -> str | None:
    try:
        return metadata.version("leadout")
    except metadata.PackageNotFoundError:
        return None
