"""What the self-check needs to know of the cuda back end."""

import logging
from collections.abc import Callable

from torch import Tensor

from leadout.backends.checking.backend import CheckedBackend
from leadout.backends.checking.trials import Trials
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.device import Device
from leadout.backends.cuda.residual import PartialSums, Residual
from leadout.backends.interface import Block, Norm

log = logging.getLogger(__name__)

_REMEDY = (
    "try another Triton release, --enforce-eager, --backend reference or --backend cpu, "
    "and please report it"
)


class _Witness(Residual):
    """The launch that ends a block also norms the next one's rows, and a tap does not see those."""

    def __init__(self, device: Device, norm: Norm, rows: int) -> None:
        super().__init__(device, norm)
        self.seen = device.empty(rows, len(norm.weight))

    def update(self, normed: Tensor, spans: Tensor) -> PartialSums:
        self.seen[: len(normed)].copy_(normed)
        return PartialSums()


def checked_backend(device: Device, *, enforce_eager: bool = False) -> CheckedBackend:
    class CudaTrials(Trials):
        few_rows = device.card.few_rows
        remedy = f"; {_REMEDY}"
        setup_remedy = (
            f". Triton needs a C compiler, Python's headers and a writable cache; else {_REMEDY}"
        )

        def witness(self, norm: Norm, rows: int) -> tuple[Block, Callable[[int], Tensor]]:
            block = _Witness(device, norm, rows)
            return block, lambda count: block.seen[:count]

    log.info(
        "Kernels are compiled, cached and checked as the model loads. They multiply in BF16, "
        "and round to it all weights but NVFP4's."
    )
    name = f"cuda back end, {device.card}"
    return CheckedBackend(
        name, lambda: CudaBackend(device, enforce_eager=enforce_eager), CudaTrials
    )
