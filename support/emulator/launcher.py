"""Triton's own launcher, which the emulator bypasses, against a stand-in for NVIDIA's driver.

    python -m support.emulator.launcher FOLDER

It launches every kernel of a tiny Laguna, and fails unless the driver is given the very grid and
arguments that the emulator would run. Nothing is computed. It needs a process of its own, because
the stand-in stays loaded as `libcuda.so.1`.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton

from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.device import Device
from leadout.backends.cuda.requirements import driver_cuda
from leadout.backends.interface import Pick
from leadout.tools.doctor.card.random_laguna import LagunaShape, RandomLaguna
from support.emulator.gpu import parameters_of
from support.gpu_cards import CARDS

_CARD = CARDS[121]
_LISTENER = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
_SHAPE = LagunaShape(
    layers=2,
    hidden=128,
    dense_inner=128,
    expert_inner=128,
    experts=10,
    vocabulary=128,
    kv_heads=1,
    full_heads=6,
    window_heads=9,
    draft_layers=1,
    taps=1,
)


def load_driver(folder):
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    source, library = Path(__file__).with_name("libcuda.cpp"), folder / "libcuda.so.1"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{headers}"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    # Triton's modules name more functions than a launch calls.
    sys.setdlopenflags(os.RTLD_LAZY)
    return ctypes.CDLL(library)


class Recorded(Device):
    def __init__(self, driver):
        super().__init__(torch.device("cpu"), _CARD)
        self.names, self._listener = set(), _LISTENER(self._hear)
        driver.listen_to_launches(self._listener, _CARD.shared_bytes)

    def start(self, kernel, grid, args, options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        expected, self._heard = parameters_of(compiled, args), None
        self._sizes = [each.nbytes for each in expected]
        super().start(kernel, grid, args, options)
        shape = [*(*grid, 1, 1)[:3], 32 * options["num_warps"], 1, 1, compiled.metadata.shared]
        bits = [each.bits % 256**each.nbytes for each in expected]
        assert self._heard == (shape, bits), compiled.name
        self.names.add(compiled.name)
        return compiled

    def _hear(self, shape, parameters):
        values = (ctypes.string_at(parameters[i], size) for i, size in enumerate(self._sizes))
        self._heard = shape[:7], [int.from_bytes(each, "little") for each in values]


def main():
    driver = load_driver(Path(sys.argv[1]))
    assert driver_cuda() == 13
    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: 0,
            get_device_capability=lambda gpu: _CARD.capability,
        ),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda gpu: 0, create=True),
    ):
        device = Recorded(driver)
        backend = CudaBackend(device)
        model = RandomLaguna(backend, _SHAPE, 64, 16)
        backend.pick(model.round(0, [0] * 3, 3), [Pick(0, 0.7, logprobs=1)])
        model.draft(3)
    print(*sorted(device.names))


if __name__ == "__main__":
    main()
