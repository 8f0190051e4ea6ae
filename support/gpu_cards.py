"""Compiling kernels for a card that is not in this machine."""

import os
from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from leadout.backends.cuda import device
from leadout.backends.cuda.device import Card

CARDS = {
    80: Card("A100", (8, 0), 108, 166_912),
    86: Card("RTX 3090", (8, 6), 82, 101_376),
    89: Card("RTX 4090", (8, 9), 128, 101_376),
    90: Card("H100", (9, 0), 132, 232_448, has_asynchronous_products=True),
    100: Card("B200", (10, 0), 148, 232_448, has_asynchronous_products=True),
    120: Card("RTX PRO 6000", (12, 0), 188, 101_376),
    121: Card("GB10", (12, 1), 48, 101_376),
}


@contextmanager
def with_mma_sync():
    """Gives Hopper the kernels of an RTX PRO 6000 or a Spark: their instructions, tiles and stages.

    It must hold from before the first kernel is compiled.
    """
    read_card = device.read_card
    with (
        mock.patch.dict(os.environ, DISABLE_MMA_V3="1"),
        mock.patch.object(device, "read_card", lambda gpu: as_mma_sync(read_card(gpu))),
    ):
        yield


def as_mma_sync(card):
    return card._replace(
        name=f"{card.name} with mma.sync",
        shared_bytes=CARDS[120].shared_bytes,
        has_asynchronous_products=False,
    )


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
