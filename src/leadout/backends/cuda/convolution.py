"""Launching DFlash2's convolution."""

from torch import Tensor

from leadout.backends.cuda.device import Device
from leadout.backends.cuda.kernels.convolution import BLOCK, convolve


class Convolution:
    def __init__(self, device: Device, base: Tensor, side: int) -> None:
        self._device, self._base, self._side = device, device.floats(base[side]), side

    def __call__(
        self,
        rows: Tensor,
        kernels: Tensor,
        spans: Tensor,
        less: Tensor | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        assert all(each.is_contiguous() for each in (rows, less, onto) if each is not None)
        (taps, width), out = self._base.shape, self._device.empty(*rows.shape)
        self._device.launch(
            convolve,
            (len(rows), -(-width // BLOCK.value)),
            *(rows, less, onto, self._base, kernels, kernels.stride(0)),
            *(kernels.shape[1] // (2 * taps), spans, len(spans), out, self._side, taps, width),
        )
        return out
