"""Test the cuda back end on this machine's GPU, and time a random-weight Laguna-S on it.

    python benchmarks/gpu.py

It runs from a bare checkout, with PyTorch, Triton, pytest and hypothesis, and downloads nothing.
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

import torch  # noqa: E402

from leadout.backends.reference.backend import ReferenceBackend  # noqa: E402
from leadout.backends.select import create_backend  # noqa: E402
from leadout.errors import LeadoutError  # noqa: E402

ROW_COUNTS = (1, 4, 8, 16)
# The reference holds one period of layers, and its times are scaled up to all of them.
REFERENCE_LAYERS = 4
REFERENCE_CHUNK = 1024
DECODE_TARGET, PREFILL_TARGET = 0.80, 0.45


def run_tests():
    """Returns whether they passed. Compiling takes most of their time, so they share the cores."""
    workers = ["-n", str(min(os.cpu_count(), 8))] if importlib.util.find_spec("xdist") else []
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, "tests/backends/gpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr).returncode == 0


def seconds_of(work, device):
    """By the wall clock, so the host's part counts too."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def ceilings(device, side):
    """Bytes a second in a copy, read and written, and BF16 operations a second."""
    source = torch.randn(8 * side, side, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)

    def rate(work, amount):
        batches = [seconds_of(lambda: [work() for _ in range(4)], device) for _ in range(6)]
        return 4 * amount / median(batches[1:])

    left, right = source[:side], source[side : 2 * side]
    return (
        rate(lambda: target.copy_(source), 2 * source.nbytes),
        rate(lambda: torch.mm(left, right.T, out=target[:side]), 2 * side**3),
    )


def passes(model, prompt, chunk):
    """Yields each step and the function that runs it. Every round has new tokens."""
    tokens = random.Random(0)

    def round_of(position, rows, outputs):
        return model.round(position, tokens.choices(range(model.shape.vocabulary), k=rows), outputs)

    def prefill():
        for start in range(0, prompt, chunk):
            round_of(start, min(chunk, prompt - start), 1)

    yield "prefill", prefill
    for rows in ROW_COUNTS:
        yield rows, lambda rows=rows: round_of(prompt, rows, rows)
    yield "draft", lambda: model.draft(prompt)


def measure(model, prompt, chunk, repeats):
    """Each step's median seconds and the experts that it reads, after a run to warm up."""
    results, backend = {}, model.backend
    for step, work in passes(model, prompt, chunk):
        count = min(repeats, 3) if step == "prefill" else repeats
        if repeats > 1:
            work()
        before = backend.experts_read
        seconds = median(seconds_of(work, backend.device) for _ in range(count))
        results[step] = seconds, (backend.experts_read - before) / count
    return results


def benchmark(options):
    backend = create_backend("cuda", w4a4=options.w4a4, enforce_eager=options.enforce_eager)
    from gpu_model import BF16, DRAFT_BLOCK, NVFP4, TINY, RandomLaguna, Shape
    from leadout.backends.cuda.samples import Samples

    device, prompt, repeats = backend.device, *((3, 1) if options.tiny else (8192, 15))
    shape = TINY if options.tiny else Shape()
    shape = replace(
        shape,
        layers=options.layers or shape.layers,
        dense_coding=BF16 if options.dense_precision == "checkpoint" else shape.dense_coding,
        expert_coding=NVFP4._replace(w4a4=options.w4a4),
    )
    bandwidth, matrix_rate = ceilings(device, 64 if options.tiny else 8192)

    def build(on, layers):
        taps = min(shape.taps, layers)
        sized = replace(shape, layers=layers, taps=taps)
        return RandomLaguna(on, Samples(device), sized, prompt + DRAFT_BLOCK)

    few = min(REFERENCE_LAYERS, shape.layers)
    models = [build(each, few) for each in (backend, ReferenceBackend(device))]
    tokens = list(range(3, 3 + min(prompt, 160)))
    found, expected = (model.round(0, tokens, len(tokens)) for model in models)
    error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())
    reference = measure(models.pop(), prompt, REFERENCE_CHUNK, 1)
    del models, found, expected

    model = build(backend, shape.layers)
    head_bytes = shape.vocabulary * shape.hidden * shape.dense_coding.step_bytes / 128
    steps = []
    for step, (seconds, experts) in measure(model, prompt, prompt, repeats).items():
        read = model.work.dense_bytes + experts * model.work.expert_bytes
        if step == "prefill":
            name = f"prefill of {prompt:,} tokens"
            floor = max(model.prefill_operations(prompt) / matrix_rate, read / bandwidth)
        elif step == "draft":
            name, floor = "draft step", (model.draft_work.dense_bytes + head_bytes) / bandwidth
        else:
            name = "decode" if step == 1 else f"round of {step} rows"
            floor = (read + model.cache_bytes(prompt)) / bandwidth
        scaled = reference[step][0] * (1 if step == "draft" else shape.layers / few)
        steps.append({"step": name, "seconds": seconds, "floor": floor, "reference": scaled})
    return {
        "backend": backend.description,
        "torch": torch.__version__,
        "layers": shape.layers,
        "prompt_tokens": prompt,
        "bytes_per_second": bandwidth,
        "operations_per_second": matrix_rate,
        "logit_error": error,
        "steps": steps,
    }


def show(report):
    prefill, decode, *_ = report["steps"]
    print(f"{report['backend']}, PyTorch {report['torch']}, {report['layers']} layers")
    print(
        f"Measured: {report['bytes_per_second'] / 1e9:,.0f} GB/s and "
        f"{report['operations_per_second'] / 1e12:,.0f} TFLOP/s in BF16\n"
    )
    print(f"{'':26}{'ms':>10}{'floor, ms':>12}{'of the peak':>13}{'reference, ms*':>16}")
    for each in report["steps"]:
        ours, floor, reference = (1e3 * each[key] for key in ("seconds", "floor", "reference"))
        print(f"{each['step']:26}{ours:10.2f}{floor:12.2f}{floor / ours:13.0%}{reference:16,.0f}")
    print(f"* scaled up from at most {REFERENCE_LAYERS} layers\n")
    print(f"Decode: {1 / decode['seconds']:.1f} tok/s (target: {DECODE_TARGET:.0%} of the peak)")
    rate = report["prompt_tokens"] / prefill["seconds"]
    print(f"Prefill: {rate:,.0f} tok/s (target: {PREFILL_TARGET:.0%} of the peak)")
    print(f"Logits differ from the reference's by {report['logit_error']:.1%} in those layers.")
    print(f"Tests: {report['tests']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, choices=range(2, 49), metavar="N", help="under 48")
    parser.add_argument("--dense-precision", choices=["8bit", "checkpoint"], default="8bit")
    parser.add_argument("--w4a4", action="store_true", help="4-bit inputs for the experts' prefill")
    parser.add_argument("--enforce-eager", action="store_true", help="no CUDA graphs")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="a size for Triton's interpreter")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        sys.exit("error: PyTorch sees no GPU; without one, set TRITON_INTERPRET=1 and use --tiny")
    tests = "skipped" if options.skip_tests else "passed" if run_tests() else "FAILED"
    try:
        with torch.inference_mode():
            report = benchmark(options) | {"tests": tests}
    except LeadoutError as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit(
            "error: the model does not fit on this GPU; a layer takes 1.5 GB, so lower --layers"
        )
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    sys.exit(tests == "FAILED")


if __name__ == "__main__":
    main()
