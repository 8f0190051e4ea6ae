"""What the cuda back end needs of a machine and of a model. It imports Triton only to judge it.

Each function gives the reason why a need is not met, with its remedy, or `None`.
"""

import ctypes
import importlib.util

import torch

# The first with BF16 matrix instructions and asynchronous copies.
_OLDEST_CARD = (8, 0)
_OLDEST_TRITON = (3, 6)
# By CUDA's major release.
_OLDEST_DRIVERS = {12: 525, 13: 580}


def driver_cuda() -> int | None:
    """The latest major release of CUDA that NVIDIA's driver runs, if one is installed."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def gpu_fault(gpu: int = 0) -> str | None:
    if not torch.cuda.is_available() or torch.version.hip:
        return _why_unseen()
    if gpu >= (count := torch.cuda.device_count()):
        return (
            f"GPU {gpu} is needed and this machine shows {count}; lower --tensor-parallel-size, "
            "or check CUDA_VISIBLE_DEVICES"
        )
    card = torch.cuda.get_device_properties(gpu)
    if (card.major, card.minor) < _OLDEST_CARD:
        return (
            f"the {card.name} is sm_{card.major}{card.minor}, and the kernels need sm_80 "
            "(an A100 or an RTX 30) or later"
        )
    return None


def triton_fault() -> str | None:
    if not importlib.util.find_spec("triton"):
        return "the kernels need Triton, which comes with PyTorch's CUDA builds for Linux"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return (
            f"the kernels need Triton 3.6 or later, and this is {triton.__version__}; "
            "upgrade PyTorch"
        )
    return None


def head_fault(head_dim: int) -> str | None:
    if head_dim % 16 or head_dim > 256:
        return f"a head's width must be a multiple of 16 up to 256, and this model's is {head_dim}"
    return None


def _why_unseen() -> str:
    unseen, driver = f"PyTorch {torch.__version__} sees no NVIDIA GPU", driver_cuda()
    if driver is None:
        return f"{unseen}, and NVIDIA's driver is not installed"
    if not torch.version.cuda:
        return f"{unseen}, because it is not a CUDA build; reinstall it from PyPI"
    if (needed := int(torch.version.cuda.partition(".")[0])) > driver:
        release = f"driver {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else ""
        return (
            f"{unseen}, because its CUDA {needed} needs {release or 'a newer driver'}, and this "
            f"driver ends at CUDA {driver}; upgrade it, or install PyTorch for CUDA {driver}"
        )
    return f"{unseen}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
