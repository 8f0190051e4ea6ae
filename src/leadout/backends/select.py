"""Choosing a back end for this machine."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from leadout.backends.cpu import description as cpu
from leadout.backends.cpu.cores import default_threads
from leadout.backends.cuda import description as cuda
from leadout.backends.cuda.requirements import driver_cuda, gpu_fault, triton_fault
from leadout.backends.description import Description
from leadout.backends.device_memory import DeviceMemory, device_memory
from leadout.backends.interface import Backend
from leadout.backends.mlx import description as mlx
from leadout.backends.mlx.device import has_metal, mlx_memory, release_memory, require_mlx
from leadout.backends.page_cache import make_room_for_cuda
from leadout.backends.reference.backend import ReferenceBackend
from leadout.config.engine import BackendName, EngineOptions
from leadout.errors import OptionError

log = logging.getLogger(__name__)

_WITHOUT_W4A4 = "leave out --activation-precision nvfp4, or use --backend reference"


class Offer(NamedTuple):
    description: Description
    open: Callable[[], Backend]


def offers(options: EngineOptions) -> Iterator[Offer]:
    """This machine's back ends, best first. Each is measured once the one before is given up."""

    def opened(name: BackendName) -> Backend:
        return rank_backend(replace(options, backend=name), 0)

    if wants_mlx(options):
        yield Offer(mlx.describe(mlx_memory()), lambda: opened("mlx"))
        release_memory()
    elif (name := chosen_backend(options.backend)) != "cpu":
        backend = opened(name)  # only it knows its device
        memory = device_memory(backend.device, options.local_ranks)
        yield Offer(describe(name, memory), lambda: backend)
    memory = device_memory(torch.device("cpu"), options.local_ranks)
    yield Offer(cpu.describe(memory), lambda: opened("cpu"))


def describe(name: BackendName, memory: DeviceMemory) -> Description:
    """The reference back end is planned like the other one on its device."""
    if name == "mlx":
        return mlx.describe(memory)
    if name == "reference":
        alike = describe("cpu" if memory.kind == "host" else "cuda", memory)
        reason = "the reference back end keeps every expert in memory"
        return replace(alike, name=name, slow_tier=reason, why_not=lambda options, needs: None)
    return cuda.describe(memory) if name == "cuda" else cpu.describe(memory)


def wants_mlx(options: EngineOptions) -> bool:
    return options.backend == "mlx" or (options.backend == "auto" and has_metal())


def chosen_backend(name: BackendName) -> BackendName:
    """`auto` is `cuda` where that can run, and otherwise `cpu`.

    Whether a Mac takes `mlx` depends on the model, so only `offers` has it.
    """
    if name != "auto":
        return name
    if not (reason := gpu_fault() or triton_fault()):
        return "cuda"
    if torch.cuda.is_available() or driver_cuda() is not None:
        log.warning("Running on the CPU and not on the GPU: %s.", reason)
    return "cpu"


def rank_backend(options: EngineOptions, rank: int) -> Backend:
    threads, chosen = options.threads, chosen_backend(options.backend)
    if chosen == "cpu" and options.local_ranks > 1:
        threads = threads or max(default_threads() // options.local_ranks, 1)
    gpu = rank % options.local_ranks
    if chosen in ("cuda", "reference"):
        make_room_for_cuda(gpu)
    return create_backend(
        chosen, threads, w4a4=options.w4a4, enforce_eager=options.enforce_eager, gpu=gpu
    )


def create_backend(
    name: BackendName,
    threads: int | None = None,
    *,
    w4a4: bool = False,
    enforce_eager: bool = False,
    gpu: int = 0,
) -> Backend:
    name = chosen_backend(name)
    if threads and name != "cpu":
        log.warning("The thread count has no effect on the %s back end.", name)
    if enforce_eager and name != "cuda":
        log.warning(
            "--enforce-eager has no effect on the %s back end: it captures no graphs.", name
        )
    if name == "reference":
        return ReferenceBackend(torch.device("cpu") if gpu_fault() else torch.device("cuda", gpu))
    if name == "mlx":
        require_mlx()
        from leadout.backends.mlx.trials import checked_backend

        return checked_backend()
    if name == "cuda":
        return _cuda_backend(gpu, w4a4, enforce_eager)
    if w4a4:
        raise OptionError(
            "the cpu back end has no 4-bit activations, which would only be slower and less exact "
            f"there; {_WITHOUT_W4A4}"
        )
    try:
        from leadout.backends.cpu.backend import CpuBackend
    except ImportError as error:
        raise OptionError(
            f"the compiled CPU kernels cannot be loaded ({error}); "
            "reinstall with `pip install .`, or use --backend reference"
        ) from None
    return CpuBackend(threads)


def _cuda_backend(gpu: int, w4a4: bool, enforce_eager: bool) -> Backend:
    if reason := triton_fault():
        raise OptionError(f"{reason}; or use --backend cpu")
    import triton

    from leadout.backends.cuda.backend import CudaBackend
    from leadout.backends.cuda.device import open_device
    from leadout.backends.cuda.products import has_fp4_cores
    from leadout.backends.cuda.trials import checked_backend

    device = open_device(gpu)
    if w4a4 and device.card.capability < (10, 0):
        raise OptionError(f"{device.card} has no FP4 tensor cores; {_WITHOUT_W4A4}")
    # Under the interpreter there is no card or compiler to check.
    create = checked_backend if device.is_gpu else CudaBackend
    backend: Backend = create(device, enforce_eager=enforce_eager)
    if w4a4 and not has_fp4_cores(device):
        raise OptionError(
            f"Triton {triton.__version__} does not use the FP4 tensor cores of {device.card}, and "
            f"would emulate them slowly; upgrade Triton, {_WITHOUT_W4A4}"
        )
    return backend
