"""Plans for checkpoints of Laguna-S's exact layout, against sizes worked out from its shapes."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from leadout.backends.device_memory import DeviceMemory
from leadout.cli.main import main
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.loader.fitting import fit as fitted
from leadout.loader.report import report
from leadout.loader.resolve import resolve
from support import laguna_files, laguna_gguf
from support.plans import machine

GIB = 2**30
LAYER_WEIGHTS = 256 * 3 * 3072 * 1024
NVFP4, EIGHT_BIT = 4.5 / 8, 8.5 / 8
COPYING = SpeculativeConfig(method="ngram")

FIT = """
import sys
from leadout.cli.main import main
status = main(["fit", *sys.argv[1:]])
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], file=sys.stderr)
sys.exit(status)
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    for revision in laguna_files.REVISIONS:
        laguna_files.write_sparse_target(folder / revision, revision)
    laguna_files.write_sparse_drafter(folder / "drafter")
    return folder


@pytest.fixture(scope="module")
def august(files):
    """Plans the larger revision with its drafter."""
    speculative = SpeculativeConfig(model=str(files / "drafter"))
    options = EngineOptions(model=str(files / "f8fdfcdc"), speculative=speculative)
    resolved = resolve(options)

    def planned(gibibytes=96, kind="host", slow_tier=0, free=None, **changes):
        memory = DeviceMemory(int(gibibytes * GIB), int((free or gibibytes) * GIB), kind)
        described = machine(resolved, memory, slow_tier * GIB)
        return report(fitted(replace(options, **changes), resolved, described))

    return planned


def experts(planned):
    return {w["loaded_as"]: w["loaded_bytes"] for w in planned["weights"] if w["kind"] == "experts"}


def steps(planned):
    return [step["name"] for step in planned["steps"]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_the_smaller_revision_fits_as_it_is_and_is_planned_in_little_memory(files):
    words = [files / "07614121", "-md", files / "drafter", "--memory", "96GiB", "--json"]
    done = subprocess.run([sys.executable, "-c", FIT, *words], capture_output=True, check=True)
    planned = json.loads(done.stdout)
    assert int(done.stderr.split()[-1]) * 1024 < 10**9
    assert planned["checkpoint_bytes"] == 71_898_733_760
    assert (planned["fits"], planned["steps"], planned["max_model_len"]) == (True, [], 262_144)
    assert experts(planned) == {"nvfp4": 47 * LAYER_WEIGHTS * NVFP4}
    assert planned["parts"]["drafter"] == pytest.approx(1_114_977_792 * NVFP4, rel=0.01)


@pytest.mark.parametrize("kind", ["host", "gpu", "unified"])
@pytest.mark.parametrize("drafter", [{}, {"speculative": COPYING}])
def test_the_larger_revision_keeps_its_last_experts_at_8_bits(august, kind, drafter):
    planned = august(kind=kind, max_model_len=262_144, **drafter)
    assert planned["fits"] and steps(planned)[-1] == "experts_8bit"
    assert experts(planned) == {
        "nvfp4": 39 * LAYER_WEIGHTS * NVFP4,
        "8bit": 8 * LAYER_WEIGHTS * EIGHT_BIT,
    }
    assert planned["quantize_command"].endswith("--format fp8")
    assert planned["peak_bytes"] <= 0.9 * 96 * GIB


def test_only_the_full_layers_grow(august):
    short, long, longest = (
        august(256, kv_cache_dtype="fp8", max_model_len=length) for length in (2**13, 2**18, 2**20)
    )
    assert long["total_bytes"] - short["total_bytes"] == (2**18 - 2**13) * 24 * 1024
    assert longest["total_bytes"] - long["total_bytes"] == 18 * GIB
    assert longest["parts"]["kv_cache"] == pytest.approx(24 * GIB, rel=1e-4)
    assert longest["fits"] and not longest["steps"]


def test_a_million_tokens_fit_only_with_4_bit_experts_and_a_higher_ceiling(august):
    refused = august(max_model_len=2**20)
    assert not refused["fits"] and refused["total_bytes"] > refused["memory"]["usable_bytes"]
    assert "--gpu-memory-utilization 0.95" in refused["refusal"]
    assert august(max_model_len=refused["longest_context"])["fits"]
    assert not august(max_model_len=refused["longest_context"] + 1)["fits"]
    planned = august(max_model_len=2**20, gpu_memory_utilization=0.95)
    assert planned["fits"] and experts(planned).keys() == {"nvfp4"}
    assert steps(august(120, max_model_len=2**20)) == ["int8_kv", "experts_8bit"]


def test_a_context_that_nobody_asked_for_yields_before_the_experts_do(august):
    planned = august()
    assert steps(planned) == ["int8_kv", "experts_8bit", "shorter_context"]
    assert planned["max_model_len"] > 400_000 and planned["max_num_seqs"] >= 8
    assert steps(august(80)) == ["int8_kv", "experts_nvfp4", "shorter_context"]
    assert not august(64)["fits"]


def test_a_card_of_24_gib_keeps_some_experts_and_its_host_the_rest(files, capsys):
    words = [files / "07614121", "-md", files / "drafter", "--memory", "24GiB", "--host-memory"]
    assert main(["fit", *map(str, words), "128GiB", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    placement = planned["placement"]
    assert steps(planned)[-2:] == ["placement", "shorter_context"] and planned["drafter"]
    assert planned["max_model_len"] > 32_768 and planned["peak_bytes"] <= 0.9 * 24 * GIB
    assert placement["slow_tier"] == "host" and placement["fast_bytes"] > 7 * GIB
    assert placement["slow_bytes"] > placement["expert_bytes"] - placement["fast_bytes"]
    assert placement["most_bytes_per_token"] == 47 * 10 * LAYER_WEIGHTS // 256 * NVFP4
    assert main(["fit", *map(str, words), "32GiB"]) == 1
    assert "of the host's memory free for routed experts" in capsys.readouterr().out
    assert main(["fit", *map(str, words), "128GiB", "--json", "-c", "55296"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["max_num_batched_tokens"] == 8192 and planned["parts"]["workspaces"] < 3 * GIB
    assert planned["placement"]["fast_bytes"] >= 0.18 * placement["expert_bytes"]


def test_bf16_experts_stay_as_they_are_on_a_card_of_96_gib_if_that_is_asked(august):
    planned = august(kind="gpu", slow_tier=100, quantization="checkpoint")
    assert planned["fits"] and experts(planned).keys() == {"nvfp4", "bfloat16"}
    assert "placement" in steps(planned) and planned["max_model_len"] == 131_072
    longer = august(kind="gpu", slow_tier=100, quantization="checkpoint", max_model_len=262_144)
    assert longer["fits"] and experts(longer).keys() == {"nvfp4", "bfloat16"}
    assert not august(kind="gpu", slow_tier=100)["placement"]


def test_a_larger_card_never_has_a_shorter_context(august):
    sizes = (74, 75, 75.5, 76, 77, 80)
    plans = [august(size, "gpu", slow_tier=114, quantization="nvfp4") for size in sizes]
    assert plans[0]["placement"] and not plans[-1]["placement"]
    *offloaded, resident = (planned["max_model_len"] for planned in plans)
    assert set(offloaded) == {131_072} and resident >= 131_072


def test_what_happens_to_be_free_changes_the_context_and_no_precision(august):
    more, less = (august(128, free=free) for free in (90, 85))
    assert experts(more) == experts(less) and experts(less).keys() == {"nvfp4", "8bit"}
    assert more["max_model_len"] > less["max_model_len"] > 200_000
    refusal = august(128, "unified", free=80)["refusal"]
    assert "once other programs give up" in refusal and "--quantization nvfp4, at some" in refusal


def test_a_refusal_names_the_most_dense_bits_that_would_fit(august):
    pinned = {"max_model_len": 4096, "quantization": "nvfp4", "fit": "strict"}
    for precision in ("6bit", "5bit", "nvfp4"):
        needed = august(128, "unified", dense_precision=precision, **pinned)["total_bytes"]
        refusal = august(needed / 0.9 / GIB + 0.13, "unified", **pinned)["refusal"]
        assert f"--dense-precision {precision}, at" in refusal


def test_a_slow_tier_takes_no_experts_to_4_bits_but_names_the_flag(august):
    planned = august(32, "gpu", slow_tier=85)
    assert planned["placement"] and experts(planned).keys() == {"nvfp4", "8bit"}
    assert planned["advice"].startswith("--quantization nvfp4 would be faster but less accurate")
    small_host = august(32, "gpu", slow_tier=45)
    assert small_host["fits"] and experts(small_host).keys() == {"nvfp4"}
    assert small_host["advice"].startswith("--quantization nvfp4 would give a context of ")
    assert not august(32, "gpu", slow_tier=45, quantization="8bit")["fits"]


def test_the_cache_is_counted_in_conversations_of_full_length(august):
    planned = august(256, max_model_len=2**18, kv_cache_memory_bytes=22 * GIB)
    assert planned["kv_cache_tokens"] / 2**18 == pytest.approx(1.25, abs=0.05)
    assert (planned["full_conversations"], planned["max_num_seqs"]) == (1.2, 32)


def test_placement_comes_last_but_before_a_short_context(august):
    assert august(slow_tier=200) == august()
    assert not august(72)["fits"]
    for gibibytes in (72, 32, 16):
        planned = august(gibibytes, slow_tier=200)
        assert planned["placement"]["slow_tier"] == "disk" and planned["max_model_len"] >= 32_768
    assert not august(64, slow_tier=200, fit="strict")["fits"]
    assert not august(64, "unified", slow_tier=200)["fits"]
    assert "free for routed experts" in august(64, slow_tier=10)["refusal"]


@pytest.mark.parametrize(
    ("flags", "slow_layers"),
    [
        ({"n_cpu_moe": 11}, 10),
        ({"cpu_tensors": [r"blk\.(1|2|3)\.ffn_(up|down)_exps"]}, 2),
        ({"cpu_tensors": ["attn"]}, 0),
        ({"cpu_offload_gb": 4 * LAYER_WEIGHTS * NVFP4 / GIB, "n_cpu_moe": 2}, 4),
    ],
)
def test_other_engines_flags_say_how_much_stays_on_the_host(august, flags, slow_layers):
    options = {"quantization": "nvfp4", "max_model_len": 8192, **flags}
    placement = august(kind="gpu", slow_tier=100, **options)["placement"]
    slow = placement["expert_bytes"] - placement["fast_bytes"] if placement else 0
    assert slow == pytest.approx(slow_layers * LAYER_WEIGHTS * NVFP4)
    assert not august(slow_tier=100, **options)["placement"]


@pytest.mark.parametrize("kind", ["host", "gpu"])
def test_unsloths_smallest_k_file_stays_as_small_and_fits_48_gib(tmp_path, kind):
    path = laguna_gguf.write_sparse_q2_k_xl(tmp_path)
    options = EngineOptions(model=str(path))
    files = resolve(options)
    planned = report(fitted(options, files, machine(files, DeviceMemory(48 * GIB, 48 * GIB, kind))))
    assert path.stat().st_size == pytest.approx(39.7e9, abs=0.05e9)
    assert planned["fits"] and planned["max_model_len"] >= 65_536
    assert planned["parts"]["weights"] <= 1.01 * path.stat().st_size


def test_a_rank_holds_its_share_and_the_whole_drafter(august):
    one, two = (august(512, max_model_len=2**18, tensor_parallel_size=n) for n in (1, 2))
    whole, share = (
        {(w["kind"], w["loaded_as"]): w["loaded_bytes"] for w in p["weights"]} for p in (one, two)
    )
    undivided = ("embedding", "head", "routers")
    assert share == {key: size // (1 if key[0] in undivided else 2) for key, size in whole.items()}
    assert two["kv_bytes_per_token"] == 24 * 1024
    assert two["parts"]["drafter"] == one["parts"]["drafter"]
    # Half of 36 window layers and all of the drafter's 6.
    assert two["parts"]["windows"] * 42 == one["parts"]["windows"] * 24


def test_each_precision_has_its_bytes_and_its_bound(files, capsys):
    words = ["fit", str(files / "07614121"), "--memory=128GB", "--backend=cpu", "-c", "8192"]
    words += ["--speculative-config.method=ngram"]
    assert main([*words, "--bandwidth=273GB/s", "--json"]) == 0
    bounds = {each["flag"]: each for each in json.loads(capsys.readouterr().out)["speed_bounds"]}
    eight, sixteen = (
        bounds[flag]["bytes_per_token"] for flag in (None, "--dense-precision checkpoint")
    )
    dense = (sixteen - eight) / (2 - EIGHT_BIT)
    routed = 47 * 10 * LAYER_WEIGHTS // 256 * NVFP4
    assert eight == pytest.approx(routed + dense * EIGHT_BIT, rel=0.02)
    assert bounds[None]["most_tokens_per_second"] == pytest.approx(273 / 6.5, rel=0.01)
    sizes = [bounds[f"--dense-precision {each}"]["bytes_per_token"] for each in ("6bit", "5bit")]
    assert eight > sizes[0] > sizes[1] > bounds["--dense-precision nvfp4"]["bytes_per_token"]
    assert len(bounds) == 5  # the experts are quantised already
    assert main(words) == 0
    assert "add --bandwidth" in capsys.readouterr().out
