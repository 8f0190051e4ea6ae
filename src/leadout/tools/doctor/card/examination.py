"""What an owner of a GPU can tell us of it: the self-check's verdict, and a few layers' speed.

Nothing in the report names the machine or its owner.
"""

import platform
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from leadout.backends.cuda.requirements import gpu_fault, triton_fault
from leadout.backends.device_memory import DeviceMemory, device_memory
from leadout.backends.mlx import device as apple
from leadout.backends.page_cache import make_room, make_room_for_cuda
from leadout.errors import OptionError
from leadout.tools.doctor.card import workload
from leadout.tools.doctor.card.timing import measure_ceilings
from leadout.version import full_version, installed_version

Report = dict[str, Any]


def examine_gpu() -> Report:
    """Raises `OptionError` without a GPU. A failed self-check is part of the report."""
    return _examine_metal() if apple.has_metal() else _examine_cuda()


def _examine_cuda() -> Report:
    if reason := gpu_fault() or triton_fault():
        on_a_mac = "; a Mac needs Apple silicon, and an arm64 build of Python"
        raise OptionError(reason + on_a_mac * (sys.platform == "darwin"))
    from leadout.backends.cuda.device import open_device
    from leadout.backends.cuda.products import has_fp4_cores
    from leadout.backends.cuda.trials import checked_backend

    make_room_for_cuda(0)
    device = open_device(0)
    memory = device_memory(device.place)

    def run(report: Report) -> None:
        work = workload.Workload().within(memory)
        if memory.kind == "unified":
            make_room(workload.ROOM_FOR_ALL_EXPERTS)
        backend = checked_backend(device)
        report["not_bit_equal"] = backend.not_bit_equal
        ceilings = measure_ceilings(backend, work.matrix_side)
        device.release()
        work.run(backend, ceilings, report)
        if device.card.capability >= (10, 0) and has_fp4_cores(device):
            device.release()
            work.run_w4a4(backend, ceilings, report)

    software = {"triton": installed_version("triton"), "CUDA": torch.version.cuda}
    return _report(str(device.card), memory, software, run)


def _examine_metal() -> Report:
    import mlx.core as mx

    from leadout.backends.mlx.trials import checked_backend
    from leadout.tools.doctor.card.mlx_ceilings import measure_mlx_ceilings

    memory = apple.mlx_memory()

    def run(report: Report) -> None:
        work = workload.Workload().within(memory)
        # With the default cache, and one round at a time as in a server.
        work = replace(work, shape=replace(work.shape, cache_dtype=torch.bfloat16), burst=1)
        backend = checked_backend()
        report["not_bit_equal"] = backend.not_bit_equal
        work.run(backend, measure_mlx_ceilings(work.matrix_side), report)

    software = {"mlx": installed_version("mlx"), "macOS": platform.mac_ver()[0]}
    return _report(str(mx.device_info()["device_name"]), memory, software, run)


def _report(
    card: str, memory: DeviceMemory, software: Report, run: Callable[[Report], None]
) -> Report:
    report: Report = {
        "version": 1,
        "ok": True,
        "fault": None,
        "card": card,
        "memory_bytes": memory.total_bytes,
        "unified_memory": memory.kind != "gpu",
        "working_set_bytes": memory.working_set_bytes,
        "software": {
            "leadout": full_version(),
            "torch": installed_version("torch"),
            **software,
            "Python": f"{platform.python_version()} on {platform.machine()}",
        },
        "not_bit_equal": [],
        "timings": [],
    }
    try:
        run(report)
    except OptionError as error:
        report |= {"ok": False, "fault": str(error)}
    return report
