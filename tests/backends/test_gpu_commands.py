"""Compiling for cards that are not here, and the command that tests and times one that is."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="Triton is not installed"
)

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ARCHITECTURES = (90, 120, 121)
KERNELS = {
    *("product", "update_rows", "route", "prepare_heads", "attend", "merge_lanes", "pick"),
    *("weights_to_int8", "weights_to_nvfp4"),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """All three at once, in processes where Triton does not interpret."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    folder, processes = tmp_path_factory.mktemp("compiled"), {}
    for architecture in ARCHITECTURES:
        command = [sys.executable, BENCHMARKS / "gpu_compile.py", str(architecture)]
        with (folder / str(architecture)).open("w") as out:
            processes[architecture] = subprocess.Popen(command, env=environment, stdout=out)
    assert [process.wait() for process in processes.values()] == [0] * len(processes)
    return {
        architecture: list(map(json.loads, (folder / str(architecture)).read_text().splitlines()))
        for architecture in ARCHITECTURES
    }


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_and_fits(compiled, architecture):
    kernels = compiled[architecture]
    assert {each["kernel"] for each in kernels} >= KERNELS
    assert [each for each in kernels if each["shared"] > each["limit"]] == []
    assert [each for each in kernels if each["rows"] <= 16 and each["spilled"]] == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loads_run_ahead_weights_stay_in_registers_and_shapes_sum_alike(compiled, architecture):
    products = [each for each in compiled[architecture] if each["kernel"] == "product"]
    assert all(each["prefetched"] and not each["staged"] for each in products)
    attentions = [each for each in compiled[architecture] if each["kernel"] == "attend"]
    # Decoding and prefill order their sums alike only if the compiler lays them out alike.
    forms = {str([each[key] for key in ("matrix", "layouts", "runs")]) for each in attentions}
    assert (len(attentions), len(forms)) == (4, 2)  # with a BF16 and with an FP8 cache
    assert all(each["prefetched"] for each in attentions)
    # One family of instructions for all tiles, which differ only in their width.
    assert len({name.split(".")[0] for each in products for name in each["matrix"]}) == 1


@pytest.mark.parametrize("architecture", [120, 121])
def test_w4a4_runs_on_the_fp4_cores(compiled, architecture):
    import triton

    if architecture == 121 and triton.__version__.startswith("3.6"):
        pytest.skip("this Triton has no FP4 for sm_121, and W4A4 is refused")
    kernels = [each for each in compiled[architecture] if each["kernel"] == "fp4_product"]
    assert len(kernels) == 3  # the probe, gate or down, and up
    assert all("mxf4nvf4" in name and "e2m1" in name for each in kernels for name in each["matrix"])
    assert all(each["matrix"] for each in kernels)


def test_the_gpu_command_runs_from_a_bare_checkout():
    absent = ["leadout.backends.cpu._native", "gguf", "llguidance", "fastapi", "pydantic"]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        f"sys.path.insert(0, {str(BENCHMARKS)!r});"
        f"runpy.run_path({str(BENCHMARKS / 'gpu.py')!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--tiny", "--skip-tests", "--json"]
    report = json.loads(
        subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"})
    )
    assert report["logit_error"] < 0.05 and len(report["steps"]) == 6
    assert all(step["seconds"] > step["floor"] > 0 for step in report["steps"])
