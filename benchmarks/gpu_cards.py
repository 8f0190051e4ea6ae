"""Compiling kernels for a card that is not in this machine."""

from contextlib import contextmanager

import triton
from triton.backends.compiler import GPUTarget

from leadout.backends.cuda.device import Card

CARDS = {
    89: Card("RTX 4090", (8, 9), 128, 101_376),
    90: Card("H100", (9, 0), 132, 232_448),
    100: Card("B200", (10, 0), 148, 232_448),
    120: Card("RTX PRO 6000", (12, 0), 188, 101_376),
    121: Card("GB10", (12, 1), 48, 101_376),
}


class _AbsentDriver:
    """As much of a driver as Triton needs to compile."""

    def __init__(self, card):
        self._card = card

    def get_current_device(self):
        return self._card  # only a key of Triton's caches

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        major, minor = self._card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)


@contextmanager
def compiling_for(card):
    drivers = triton.runtime.driver
    before = drivers._active  # `active` would look for a real one
    drivers.set_active(_AbsentDriver(card))
    try:
        yield
    finally:
        drivers.set_active(before)
