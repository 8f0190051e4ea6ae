"""Choosing a back end for this machine."""

import logging

import torch

from leadout.backends.interface import Backend
from leadout.backends.reference.backend import ReferenceBackend
from leadout.errors import OptionError

log = logging.getLogger(__name__)


def create_backend(
    name: str,
    threads: int | None = None,
    *,
    w4a4: bool = False,
    enforce_eager: bool = False,
    gpu: int = 0,
) -> Backend:
    if name == "reference":
        if threads:
            log.warning("The thread count has no effect on the reference back end.")
        return ReferenceBackend(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if name == "cuda":
        raise OptionError(
            "this version has no cuda back end; use --backend cpu, "
            "or --backend reference for plain PyTorch on the GPU"
        )
    try:
        from leadout.backends.cpu.backend import CpuBackend
    except ImportError as error:
        raise OptionError(
            f"the compiled CPU kernels cannot be loaded ({error}); "
            "reinstall with `pip install .`, or use --backend reference"
        ) from None
    return CpuBackend(threads)
