"""Whether this machine has Metal, and the memory that Metal may keep."""

import gc
import importlib.util
import sys
from dataclasses import replace

import torch

from leadout.backends.device_memory import DeviceMemory, device_memory
from leadout.errors import OptionError

# macOS leaves Metal two thirds of the memory up to this size, and three quarters above it.
_SMALL_MAC_BYTES = 36 * 2**30


def has_metal() -> bool:
    if sys.platform != "darwin" or not importlib.util.find_spec("mlx"):
        return False
    import mlx.core as mx

    return mx.metal.is_available()


def require_mlx() -> None:
    if not importlib.util.find_spec("mlx"):
        raise OptionError(
            "the mlx back end needs MLX, which is installed with Leadout on Apple silicon; "
            'to try it on a Linux CPU, `pip install "mlx[cpu]"`'
        )


def mlx_memory() -> DeviceMemory:
    """Without Metal, MLX computes on the CPU."""
    require_mlx()
    host = device_memory(torch.device("cpu"))
    if not has_metal():
        return host
    import mlx.core as mx

    working_set = int(mx.device_info()["max_recommended_working_set_size"])
    return replace(host, kind="metal", working_set_bytes=working_set)


def release_memory() -> None:
    """Gives back what a back end that is no longer used had taken, before the next plan is made."""
    import mlx.core as mx

    gc.collect()
    mx.clear_cache()


def mac_memory(size: int) -> DeviceMemory:
    """Of an idle Mac of this size, with the working set that macOS starts with."""
    working_set = size * 2 // 3 if size <= _SMALL_MAC_BYTES else size * 3 // 4
    return DeviceMemory(size, size, "metal", working_set)
