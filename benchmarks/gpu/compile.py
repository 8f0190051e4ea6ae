"""Compile every kernel that Laguna-S launches, for cards that need not be present.

The model runs on PyTorch's meta device, and each launch only compiles. Prints a JSON line a kernel,
and one with the launches of a round. It fails if a kernel does not fit, or is serialised.
"""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
import triton

from leadout.backends.checking.kinds import AttentionKind, DeltaKind
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.device import Device
from leadout.backends.cuda.products import has_fp4_cores
from leadout.backends.interface import AttentionSettings, DeltaSettings, Pick, Rotary
from leadout.tools.doctor.card.random_laguna import BF16, NVFP4, LagunaShape, RandomLaguna
from support.gpu_cards import CARDS, as_mma_sync, compiling_for, with_mma_sync

# The numbers of layers and experts are not compiled into any kernel.
LAGUNA = LagunaShape(layers=2, experts=16, draft_layers=2)
ROUNDS = (1, 40, 8192)
# BF16 scales become FP16 at load, and so run the same kernels.
AFFINE_PRODUCTS = [
    (Coding("affine4", 64, torch.float16, offsets=True), 1),
    (Coding("affine4", 128, torch.float16), 512),
    (Coding("affine8", 64, torch.float16, offsets=True), 1),
]
# Planes of bits, a table of levels, and a grid.
GGML_PRODUCTS = (("q6_k", 1), ("iq4_xs", 1), ("iq2_xs", 1), ("iq3_xxs", 8192))


class Absent(Device):
    def __init__(self, card):
        super().__init__(torch.device("meta"), card)
        self.rows, self.kernels, self.launches = 1, {}, []

    def start(self, kernel, grid, args, options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        self.launches.append(compiled.name)
        self.kernels.setdefault(compiled.hash, (compiled, self.rows))
        return compiled

    def download(self, words):
        return None


def assemble(ptx):
    """What the assembler that Triton uses says of a kernel."""
    target = re.search(r"\.target (sm_(\d+)\w*)", ptx)
    tool = triton.backends.nvidia.compiler.get_ptxas(int(target[2])).path
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(ptx)
        command = [tool, "-v", "--fmad=false", f"--gpu-name={target[1]}", source, "-o", "cubin"]
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stderr


def is_serialised(ptx):
    """Whether each `wgmma` would wait for the one before. Only the assembler's log says so."""
    return "wgmma" in ptx and "are serialized" in assemble(ptx)


def describe(compiled):
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", binary], text=True)
    ptx, layouts = compiled.asm["ptx"], compiled.asm["ttgir"]
    # A local array is no spill: sine and cosine keep one for very large angles.
    array = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))
    code = re.sub(r"\.(version|target) .*", "", ptx)
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": max(int(re.search(r"STACK:(\d+)", usage)[1]) - -(-array // 8) * 8, 0),
        "serialised": is_serialised(ptx),
        "matrix": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma)\.\S+", ptx))),
        "layouts": sorted(set(re.findall(r"nvidia_mma<.*(warpsPerCTA = \[.*?\])", layouts))),
        "runs": sorted(set(map(int, re.findall(r"kWidth = (\d+)", layouts)))),
        "prefetched": "ttg.async_copy_global_to_local" in layouts,
        # Operands that go from registers to shared memory and back.
        "staged": len(re.findall(r"ttg\.local_alloc %", layouts)),
        # Or from lane to lane.
        "exchanged": len(re.findall(r"convert_layout .*dot_op<\{opIdx = 0", layouts)),
        "code": hashlib.sha256(code.encode()).hexdigest()[:12],
    }


def launch_everything(device, backend):
    samples = Samples(device.place)
    backend.pick(device.empty(1, LAGUNA.vocabulary), [Pick(0, logprobs=1)], confidence=True)
    matrix = samples.matrix(BF16, LAGUNA.expert_inner, LAGUNA.hidden)
    backend.converter.to_int8(matrix)
    backend.converter.to_nvfp4(matrix, 1.0)

    for coding, rows in [*((Coding(kind), rows) for kind, rows in GGML_PRODUCTS), *AFFINE_PRODUCTS]:
        device.rows, matrix = rows, samples.matrix(coding, LAGUNA.expert_inner, LAGUNA.hidden)
        backend.linear(matrix)(device.empty(rows, LAGUNA.hidden))

    # The default, the larger revision's BF16 experts with a BF16 cache, and an FP8 cache.
    runs = [
        (LAGUNA, ROUNDS),
        (replace(LAGUNA, expert_coding=BF16, cache_dtype=torch.bfloat16), ROUNDS[::2]),
        (replace(LAGUNA, cache_dtype=torch.float8_e4m3fn), ROUNDS[::2]),
    ]
    device.rows = ROUNDS[-1]
    if device.card.capability >= (10, 0) and has_fp4_cores(device):
        runs.append((replace(LAGUNA, expert_coding=NVFP4._replace(w4a4=True)), ROUNDS[::2]))
    for shape, rounds in runs:
        model = RandomLaguna(backend, shape, ROUNDS[-1], ROUNDS[-1])
        for rows in rounds:
            device.rows = rows
            model.round(0, [0] * rows, 1)
            model.draft(0)


def launch_qwens_mixers(device, backend):
    """Those of Qwen3.6-35B-A3B. Its attention has the widest heads that we know."""
    coding, width = Coding("8bit", 32, torch.float16), 2048
    heads = DeltaSettings(head_dim=128, key_heads=16, value_heads=32)
    settings = AttentionSettings(
        head_dim=256, rotary=Rotary((1.0,) * 32), score_scale=1.0, gate_function="sigmoid"
    )
    inputs = tuple((coding, outputs) for outputs in (4096, 512, 512, 4096))
    kinds = [DeltaKind(width, (coding, coding, BF16, BF16, coding), heads, ROUNDS[-1])]
    kinds += [
        AttentionKind(width, inputs, coding, (True, True), settings, dtype, ROUNDS[-1])
        for dtype in (torch.bfloat16, torch.int8)
    ]
    for kind in kinds:
        block = kind.build(backend, Samples(device.place))
        for device.rows in ROUNDS[::2]:
            block(device.empty(device.rows, width), device.empty(1, 4, dtype=torch.int32))


def count_launches(device, backend):
    """Of Triton's kernels in a round of the whole model, with its drafter's context and picks."""
    chain, counts = backend.chain, {}

    def counting(blocks):
        def run(hidden, spans, layers=chain(blocks)):  # noqa: B008
            before = len(device.launches)
            hidden = layers(hidden, spans)
            counts["in_the_graph"] = len(device.launches) - before
            return hidden

        return run

    backend.chain = counting
    model = RandomLaguna(backend, LagunaShape(experts=LAGUNA.top_k), 8, 8)
    device.launches.clear()
    backend.pick(model.round(0, [0] * 8, 8), [Pick(row) for row in range(8)])
    return counts | {"outside_it": len(device.launches) - counts["in_the_graph"]}


def compile_for(architecture, mma_sync, qwen):
    """Returns whether every kernel is sound."""
    card, sound = as_mma_sync(CARDS[architecture]) if mma_sync else CARDS[architecture], True
    with compiling_for(card):
        device = Absent(card)
        backend = CudaBackend(device)
        (launch_qwens_mixers if qwen else launch_everything)(device, backend)
        launches = None if qwen else count_launches(device, backend)
    for compiled, rows in device.kernels.values():
        found = describe(compiled)
        sound &= not found["serialised"] and found["shared"] <= card.shared_bytes
        known = {"sm": architecture, "rows": rows, "limit": card.shared_bytes}
        print(json.dumps(known | found), flush=True)
    print(json.dumps({"sm": architecture, "launches": launches}), flush=True)
    return sound


def main(parser, words):
    parser.add_argument("architectures", type=int, nargs="+", choices=CARDS)
    parser.add_argument("--mma-sync", action="store_true", help="as in the gpu benchmark")
    parser.add_argument("--qwen", action="store_true", help="its mixers, in place of Laguna-S")
    options = parser.parse_args(words)
    if triton.knobs.runtime.interpret:
        parser.error("nothing is compiled under TRITON_INTERPRET; unset it")
    with with_mma_sync() if options.mma_sync else nullcontext():
        sound = [
            compile_for(each, options.mma_sync, options.qwen) for each in options.architectures
        ]
    if not all(sound):
        sys.exit("error: a kernel needs too much shared memory, or its wgmma is serialised")
