"""Choosing a back end for this machine."""

import logging

import torch

from leadout.backends.cpu import memory as cpu_memory
from leadout.backends.cuda import memory as cuda_memory
from leadout.backends.cuda.requirements import driver_cuda, gpu_fault, triton_fault
from leadout.backends.device_memory import DeviceMemory
from leadout.backends.interface import Backend
from leadout.backends.memory import MemoryModel
from leadout.backends.mlx.device import require_mlx
from leadout.backends.mlx.memory import MlxMemory
from leadout.backends.reference.backend import ReferenceBackend
from leadout.errors import OptionError

log = logging.getLogger(__name__)

_WITHOUT_W4A4 = "leave out --activation-precision nvfp4, or use --backend reference"


def chosen_backend(name: str) -> str:
    """`auto` is `cuda` where that can run, and otherwise `cpu`.

    Whether a Mac takes `mlx` depends on the model, so the loader decides that.
    """
    if name != "auto":
        return name
    if not (reason := gpu_fault() or triton_fault()):
        return "cuda"
    if torch.cuda.is_available() or driver_cuda() is not None:
        log.warning("Running on the CPU and not on the GPU: %s.", reason)
    return "cpu"


def create_backend(
    name: str,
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
        from leadout.backends.mlx.self_check import CheckedBackend

        return CheckedBackend()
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


def memory_model(memory: DeviceMemory, name: str) -> MemoryModel:
    """The reference back end is planned like the other one on its device."""
    if memory.kind == "metal" or name == "mlx":
        return MlxMemory(float_bytes=2 if memory.kind == "metal" else 4)
    if memory.kind == "host":
        return cpu_memory
    return cuda_memory


def _cuda_backend(gpu: int, w4a4: bool, enforce_eager: bool) -> Backend:
    if reason := triton_fault():
        raise OptionError(f"{reason}; or use --backend cpu")
    import triton

    from leadout.backends.cuda.backend import CudaBackend
    from leadout.backends.cuda.device import open_device
    from leadout.backends.cuda.products import has_fp4_cores
    from leadout.backends.cuda.self_check import CheckedBackend

    device = open_device(gpu)
    if w4a4 and device.card.capability < (10, 0):
        raise OptionError(f"{device.card} has no FP4 tensor cores; {_WITHOUT_W4A4}")
    # Under the interpreter there is no card or compiler to check.
    checked = CheckedBackend if device.is_gpu else CudaBackend
    backend = checked(device, enforce_eager=enforce_eager)
    if w4a4 and not has_fp4_cores(device):
        raise OptionError(
            f"Triton {triton.__version__} does not use the FP4 tensor cores of {device.card}, and "
            f"would emulate them slowly; upgrade Triton, {_WITHOUT_W4A4}"
        )
    return backend
