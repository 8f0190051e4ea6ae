"""Compiling Laguna-S's kernels for cards that are not here."""

import functools
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]

ROOT = Path(__file__).parents[2]
CARDS = ("86", "90", "120", "121")
KERNELS = {
    *("product", "update_rows", "copy_rows", "route", "prepare_heads", "attend"),
    *("embed", "pick", "rank", "weights_to_int8", "weights_to_nvfp4"),
}


@pytest.fixture(scope="module")
def report():
    """It fails if a kernel does not fit its card or is serialised, or if the compiler complains."""

    @functools.cache
    def compile_for(card):
        command = [sys.executable, "-m", "benchmarks", "gpu-compile", *card.split()]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return list(map(json.loads, done.stdout.splitlines()))

    return compile_for


@pytest.fixture(scope="module")
def compiled(report):
    return lambda card: report(card)[:-1]


@pytest.mark.parametrize("architecture", CARDS)
def test_every_kernel_compiles_and_fits(compiled, architecture):
    kernels = compiled(architecture)
    assert {each["kernel"] for each in kernels} >= KERNELS
    assert [each for each in kernels if each["shared"] > each["limit"] or each["serialised"]] == []
    assert [each for each in kernels if each["rows"] <= 16 and each["spilled"]] == []


@pytest.mark.parametrize("architecture", CARDS)
def test_loads_run_ahead_weights_stay_in_registers_and_shapes_sum_alike(compiled, architecture):
    # The first is the probe for the order of lanes, which may have the wrong one.
    products = [each for each in compiled(architecture) if each["kernel"] == "product"][1:]
    assert all(each["prefetched"] and not each["staged"] for each in products)
    # For `wgmma` a conversion remains in most formats, and the count cannot tell if it is free.
    assert architecture == "90" or not any(each["exchanged"] for each in products)
    attentions = [each for each in compiled(architecture) if each["kernel"] == "attend"]
    # Decoding and prefill order their sums alike only if the compiler lays them out alike.
    forms = {str([each[key] for key in ("matrix", "layouts", "runs")]) for each in attentions}
    assert (len(attentions), len(forms)) == (6, 3)  # with each type of cache
    assert all(each["prefetched"] for each in attentions)
    # One family of instructions for all tiles, which differ only in their width.
    assert len({name.split(".")[0] for each in products for name in each["matrix"]}) == 1


@pytest.mark.parametrize("architecture", ["86", "90", "121"])
def test_qwens_mixers_compile_and_a_state_stays_in_registers(compiled, architecture):
    kernels = compiled(f"{architecture} --qwen")
    own = [each for each in kernels if each["kernel"] in ("prepare_rows", "scan", "finish_rows")]
    assert len({each["kernel"] for each in own}) == 3
    assert [each for each in own if each["spilled"]] == []


@pytest.mark.parametrize("architecture", ["120", "121"])
def test_w4a4_runs_on_the_fp4_cores(compiled, architecture):
    import triton

    if architecture == "121" and triton.__version__.startswith(("3.6.", "3.7.")):
        pytest.skip("this Triton has no FP4 for sm_121, and W4A4 is refused")
    kernels = [each for each in compiled(architecture) if each["kernel"] == "fp4_product"]
    assert len(kernels) == 3  # the probe, gate or down, and up
    assert all("mxf4nvf4" in name and "e2m1" in name for each in kernels for name in each["matrix"])
    assert all(each["matrix"] for each in kernels)


@pytest.mark.parametrize("architecture", CARDS)
def test_a_round_of_laguna_launches_few_kernels_outside_its_graph(report, architecture):
    """21 of those write the context of a drafter with six layers, while the graph still runs."""
    assert report(architecture)[-1]["launches"] == {"in_the_graph": 479, "outside_it": 25}


def test_hopper_with_mma_sync_gets_blackwells_products_and_attention(compiled):
    def forms(card):
        kernels = [each for each in compiled(card) if each["kernel"] in ("product", "attend")]
        return {
            str([each[key] for key in ("shared", "matrix", "layouts", "runs")]) for each in kernels
        }

    assert forms("90 --mma-sync") <= forms("120") and not forms("90") & forms("120")


def test_tritons_own_launcher_passes_what_the_emulator_is_given(tmp_path):
    command = [sys.executable, "-m", "support.emulator.launcher", tmp_path]
    launched = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert set(launched) == KERNELS - {"weights_to_int8", "weights_to_nvfp4"}


def test_the_check_sees_a_serialised_product():
    """A sum is written while its product may still be running."""
    from benchmarks.gpu.compile import is_serialised

    ptx = """
        .version 8.0
        .target sm_90a
        .address_size 64
        .visible .entry probe(.param .u64 out, .param .u32 steps) {
        .reg .f32 a, b, c, d; .reg .b64 x; .reg .b32 n; .reg .pred p;
        ld.param.b64 x, [out]; ld.param.b32 n, [steps];
        mov.f32 a, 0.0; mov.f32 b, 0.0; mov.f32 c, 0.0; mov.f32 d, 0.0;
        again: wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {a, b, c, d}, x, x, 1, 1, 1, 0, 0;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {a, b, c, d}, x, x, 1, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 1;
        FAULT
        sub.s32 n, n, 1; setp.gt.s32 p, n, 0; @p bra again;
        wgmma.wait_group.sync.aligned 0;
        st.global.v4.f32 [x], {a, b, c, d};
        ret; }
    """
    assert not is_serialised(ptx.replace("FAULT", ""))
    assert is_serialised(ptx.replace("FAULT", "ld.global.f32 a, [x];"))
