"""Test the cuda back end on this machine's GPU, and time it, in stages.

It runs from a bare checkout and downloads nothing. It needs PyTorch, Triton, transformers, psutil,
pytest and hypothesis. Each stage is a process of its own, and each result is written as it arrives.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAGES = ("tests", "memcheck", "racecheck", "kernels", "rounds", "bf16-experts", "engine")
# The most telling ones, and the second of the run by which each has ended.
QUICK = {"rounds": 240, "engine": 390, "tests": 590}
# Whole models are left to the other stages. Without PyTorch's allocator, which would hide an access
# just beyond a tensor, a graph cannot allocate.
SANITIZED = {
    "memcheck": "(test_products or test_blocks or test_sampling) and not graph",
    "racecheck": "test_attention_across_lanes or test_feed_forward or test_log_probabilities",
}


class Results:
    """Lines of JSON, so that a stage which is cut short keeps what it has measured."""

    def __init__(self, path, stage):
        self._path, self._stage = path, stage

    def __call__(self, name, **figures):
        record = {"version": 1, "stage": self._stage, "name": name, **figures}
        with self._path.open("a") as file:
            print(json.dumps(record), file=file)
        shown = (
            f"{key} {v:.4g}" if type(v) is float else f"{key} {v}" for key, v in figures.items()
        )
        print(f"{self._stage}: {name}: {', '.join(shown)}", flush=True)


def command_for(stage, options):
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/backends/cuda"]
    pytest += ["--mma-sync"] * options.mma_sync
    if stage == "tests":
        # Compiling takes most of their time, so they share the cores.
        workers = ["-n", str(min(os.cpu_count(), 16))] if importlib.util.find_spec("xdist") else []
        return [*pytest, *workers], {}
    if stage in SANITIZED:
        sanitizer = ["compute-sanitizer", "--tool", stage, "--error-exitcode", "1"]
        return [*sanitizer, *pytest, "-k", SANITIZED[stage]], {
            "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"
        }
    itself = [sys.executable, "-m", "benchmarks", "gpu", *options.words]
    return [*itself, "--out", options.out, "--inside", stage], {}


def run_stage(stage, options, seconds):
    """Returns what came of it."""
    command, variables = command_for(stage, options)
    if not shutil.which(command[0]):
        return f"not run: {command[0]} is not on the PATH"
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time; the kernels that it compiled are cached, so run it again"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with pytest's workers
            process.wait()


def measure(options):
    """One stage, in this process."""
    from support.gpu_bare import stand_in_for_absent_packages

    stand_in_for_absent_packages()
    from benchmarks.gpu import stages
    from leadout.errors import LeadoutError, is_out_of_gpu_memory
    from support.gpu_cards import with_mma_sync

    try:
        setup = stages.Setup.of(options)
        with with_mma_sync() if options.mma_sync else nullcontext():
            stages.STAGES[options.inside](setup, Results(options.out, options.inside))
    except (LeadoutError, stages.WrongResultError) as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        sys.exit("error: the GPU ran out of memory; a layer takes 1.5 GB, so lower --layers")


def main(parser, words):
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}")
    parser.add_argument("--quick", action="store_true", help=f"{', '.join(QUICK)}, in ten minutes")
    parser.add_argument("--out", type=Path, default="gpu-results.jsonl", help="it is appended to")
    parser.add_argument("--stage-seconds", type=float, default=290, help="a stage's time limit")
    parser.add_argument(
        "--layers", type=int, choices=range(2, 49), metavar="N", help="or all that fit"
    )
    parser.add_argument("--dense-precision", choices=["8bit", "checkpoint"], default="8bit")
    parser.add_argument("--w4a4", action="store_true", help="4-bit inputs for the experts' prefill")
    parser.add_argument("--enforce-eager", action="store_true", help="no CUDA graphs")
    parser.add_argument("--mma-sync", action="store_true", help="on Hopper, Blackwell's kernels")
    parser.add_argument("--inside", choices=STAGES, help=argparse.SUPPRESS)
    options, begun = parser.parse_args(words), time.perf_counter()
    options.out, options.words = options.out.resolve(), words
    if unknown := [stage for stage in options.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; use {', '.join(STAGES)}")
    if options.quick and options.stages:
        parser.error("--quick chooses its own stages")
    if options.inside:
        return measure(options)
    import torch

    if not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU; `pytest -m emulated` runs the stages on an emulator")
    outcomes = []
    for stage in QUICK if options.quick else options.stages or STAGES:
        started = time.perf_counter()
        limit = begun + QUICK[stage] - started if options.quick else options.stage_seconds
        outcomes.append(run_stage(stage, options, limit))
        seconds = time.perf_counter() - started
        Results(options.out, stage)("outcome", outcome=outcomes[-1], seconds=seconds)
    sys.exit(set(outcomes) != {"passed"})
