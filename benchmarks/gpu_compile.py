"""Compile every kernel that Laguna-S launches, for cards that need not be present.

    python benchmarks/gpu_compile.py 90 120 121

The model runs on PyTorch's meta device, and each launch only compiles. Prints a JSON line a kernel.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpu_model import BF16, NVFP4, RandomLaguna, Shape
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.device import Card, Device
from leadout.backends.cuda.kernels import sampling
from leadout.backends.cuda.products import has_fp4_cores
from leadout.backends.cuda.samples import Samples

CARDS = {
    89: Card("RTX 4090", (8, 9), 128, 101_376),
    90: Card("H100", (9, 0), 132, 232_448),
    100: Card("B200", (10, 0), 148, 232_448),
    120: Card("RTX PRO 6000", (12, 0), 188, 101_376),
    121: Card("GB10", (12, 1), 48, 101_376),
}
# The numbers of layers and experts are not compiled into any kernel.
LAGUNA = Shape(layers=2, experts=16, draft_layers=1)
ROUNDS = (1, 40, 8192)


class Absent(Device):
    """It is also Triton's driver."""

    def __init__(self, architecture):
        super().__init__(torch.device("meta"), CARDS[architecture])
        self.architecture, self.rows, self._seen = architecture, 1, set()

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def start(self, kernel, grid, args, options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        if compiled.hash not in self._seen:
            self._seen.add(compiled.hash)
            known = {"sm": self.architecture, "rows": self.rows, "limit": self.card.shared_bytes}
            print(json.dumps(known | describe(compiled)), flush=True)
        return compiled


class Shapes(Samples):
    def __init__(self):
        super().__init__()
        self._device, self._generator = torch.device("meta"), None


def describe(compiled):
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", binary], text=True)
    ptx, layouts = compiled.asm["ptx"], compiled.asm["ttgir"]
    # A local array is no spill: sine and cosine keep one for very large angles.
    array = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": max(int(re.search(r"STACK:(\d+)", usage)[1]) - -(-array // 8) * 8, 0),
        "matrix": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma)\.\S+", ptx))),
        "layouts": sorted(set(re.findall(r"nvidia_mma<.*(warpsPerCTA = \[.*?\])", layouts))),
        "runs": sorted(set(map(int, re.findall(r"kWidth = (\d+)", layouts)))),
        "prefetched": "ttg.async_copy_global_to_local" in layouts,
        # Operands that go from registers to shared memory and back.
        "staged": len(re.findall(r"ttg\.local_alloc %", layouts)),
    }


def compile_for(architecture):
    device = Absent(architecture)
    triton.runtime.driver.set_active(device)
    backend, samples = CudaBackend(device), Shapes()
    words, floats = device.empty(1, dtype=torch.int32), device.empty(1)
    arguments = floats, LAGUNA.vocabulary, LAGUNA.vocabulary, None, words, floats, words, True
    device.launch(sampling.pick, (1,), *arguments, warps=sampling.WARPS, greedy=True)
    matrix = samples.matrix(BF16, LAGUNA.expert_inner, LAGUNA.hidden)
    backend.to_int8(matrix)
    backend.to_nvfp4(matrix, 1.0)

    # The default, and the larger revision's BF16 experts with a BF16 cache.
    runs = [
        (LAGUNA, ROUNDS),
        (replace(LAGUNA, expert_coding=BF16, cache_dtype=torch.bfloat16), ROUNDS[::2]),
    ]
    device.rows = ROUNDS[-1]
    if architecture >= 100 and has_fp4_cores(device):
        runs.append((replace(LAGUNA, expert_coding=NVFP4._replace(w4a4=True)), ROUNDS[::2]))
    for shape, rounds in runs:
        model = RandomLaguna(backend, samples, shape, ROUNDS[-1])
        for rows in rounds:
            device.rows = rows
            model.round(0, [0] * rows, 1)
            model.draft(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("architectures", type=int, nargs="+", choices=CARDS)
    architectures = parser.parse_args().architectures
    if triton.knobs.runtime.interpret:
        parser.error("nothing is compiled under TRITON_INTERPRET; unset it")
    for architecture in architectures:
        compile_for(architecture)


if __name__ == "__main__":
    main()
