"""What an owner of a card can tell us of it: the self-check's verdict, and a few layers' speed.

Nothing in the report names the machine or its owner.
"""

import platform
from typing import Any

import torch

from leadout.backends.device_memory import device_memory
from leadout.backends.select import require_triton
from leadout.errors import OptionError
from leadout.loader.page_cache import make_room_for_cuda
from leadout.version import installed_version


def examine_gpu() -> dict[str, Any]:
    """Raises `OptionError` without a GPU. A failed self-check is part of the report."""
    if not torch.cuda.is_available():
        raise OptionError(
            f"PyTorch {torch.__version__} sees no NVIDIA GPU; check the driver, and that PyTorch "
            "is a CUDA build"
        )
    require_triton()
    from leadout.backends.cuda.device import open_device
    from leadout.tools.doctor.card.workload import Workload

    make_room_for_cuda(0)
    device = open_device(0)
    memory = device_memory(device.place)
    report: dict[str, Any] = {
        "version": 1,
        "ok": True,
        "fault": None,
        "card": str(device.card),
        "memory_bytes": memory.total_bytes,
        "unified_memory": memory.kind == "unified",
        "software": {
            **{name: installed_version(name) for name in ("leadout", "torch", "triton")},
            "CUDA": torch.version.cuda,
            "Python": f"{platform.python_version()} on {platform.machine()}",
        },
        "not_bit_equal": [],
        "timings": [],
    }
    try:
        Workload().run(device, memory, report)
    except OptionError as error:
        report |= {"ok": False, "fault": str(error)}
    return report
