"""The quantisation config must say of every module what its tensors do."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.checkpoints.config import Config
from leadout.errors import CheckpointError
from leadout.tools.convert.patterns import ranges
from leadout.tools.convert.scheme import quantization_config
from support import tiny
from support.exports import PROJECTIONS, check_config_fits_tensors, config_of, declared_format

NVFP4, FP8 = "nvfp4-pack-quantized", "float-quantized"
WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
EXPERTS = r"re:.*experts\.[0-9]+\.(gate_proj|up_proj|down_proj)$"
TAIL = r"re:^model\.layers\.4[0-7]\.mlp\.experts(\..*)?$"
DENSE = [
    "lm_head",
    *(f"model.layers.0.mlp.{name}" for name in PROJECTIONS),
    *(rf"re:.*\.self_attn\.{name}_proj$" for name in "qkvog"),
    r"re:.*\.mlp\.gate$",
    *(rf"re:.*\.mlp\.shared_expert\.{name}$" for name in PROJECTIONS),
]


def experts(layers):
    return [
        f"model.layers.{n}.mlp.experts.{e}.{p}"
        for n in layers
        for e in (0, 10)
        for p in PROJECTIONS
    ]


def modules(quantized_layers, count=48):
    names = [*DENSE[:4], *experts(range(1, count))]
    for layer in (f"model.layers.{n}" for n in range(count)):
        names += [f"{layer}.self_attn.{name}_proj" for name in "qkvog"]
        if layer != "model.layers.0":
            names += [f"{layer}.mlp.gate", *(f"{layer}.mlp.shared_expert.{p}" for p in PROJECTIONS)]
    return dict.fromkeys(names, False) | dict.fromkeys(experts(quantized_layers), True)


def august(targets=(EXPERTS,), ignore=(*DENSE, TAIL)):
    """The 99.7 GB revision's config, as far as it has been quoted in public."""
    group = {
        "targets": list(targets),
        "weights": WEIGHTS,
        "input_activations": WEIGHTS | {"dynamic": "local"},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": NVFP4,
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


def updated(old, before, layers, format="nvfp4", scales=True):
    return old | quantization_config(
        Config(old, "config"),
        before,
        experts(layers),
        format,
        input_scales=scales,
        cache_scales=False,
    )


def test_the_tail_with_scales_only_leaves_the_ignore_list():
    new = updated(august(), modules(range(1, 40)), range(40, 48))
    assert (new["format"], new["ignore"]) == (NVFP4, DENSE)
    assert new["config_groups"] == {
        "group_0": august()["config_groups"]["group_0"] | {"format": NVFP4}
    }


def test_the_tail_in_fp8_is_a_second_group():
    new = updated(august(), modules(range(1, 40)), range(40, 46), "fp8")
    tail = r"re:^model\.layers\.({})\.mlp\.experts\.[0-9]+\.(gate_proj|up_proj|down_proj)$"
    assert new["format"] == "mixed-precision"
    assert new["ignore"] == [*DENSE, tail.format("46|47")]
    assert new["config_groups"]["group_1"]["targets"] == [tail.format("40|41|42|43|44|45")]
    found = [declared_format(new, experts([layer])[0]) for layer in (4, 39, 40, 45, 46)]
    assert found == [(NVFP4, True)] * 2 + [(FP8, True)] * 2 + [None]


STEP = st.tuples(
    st.sets(st.integers(1, 11), min_size=1), st.sampled_from(["nvfp4", "fp8"]), st.booleans()
)


@settings(max_examples=40)
@given(
    targets=st.sampled_from([None, [EXPERTS], ["Linear"], experts(range(1, 12))]),
    ignore=st.sampled_from(
        [
            [],
            DENSE,
            [*DENSE, r"re:.*layers\.([3-9]|1[01])\."],
            [r"re:.*\.mlp\..*", "model.layers.5.mlp.experts"],
            [*DENSE, *experts(range(3, 12))],
        ]
    ),
    steps=st.lists(STEP, min_size=1, max_size=3),
)
def test_any_steps_from_any_config_leave_it_true(targets, ignore, steps):
    """Several of these ignore lists are stale from the start."""
    config = august(targets, ignore) if targets else {}
    truth = dict.fromkeys((1, 2), (NVFP4, True)) if targets else {}
    for layers, format, scales in [*steps, ({12}, "nvfp4", False)]:
        if fresh := sorted(layers - truth.keys()):
            config = updated(config, modules(truth, 14), fresh, format, scales)
            truth |= dict.fromkeys(fresh, (FP8, True) if format == "fp8" else (NVFP4, scales))
    expected = {name: truth[layer] for layer in truth for name in experts([layer])}
    for name in list(modules((), 14))[::5]:
        assert declared_format(config, name) == expected.get(name), name
    assert "model.layers.5.mlp.experts" not in config["ignore"] or 5 not in truth


def test_a_real_config_keeps_all_that_is_still_true(laguna_data):
    path = laguna_data / "XS-2.1-INT4" / "config.json"
    old = json.loads(path.read_text())["quantization_config"]
    new = updated(old, modules(range(1, 36), 40), range(36, 40), "fp8")
    changed = {key for key in new if new[key] != old.get(key)}
    assert changed == {"format", "config_groups"}
    assert new["config_groups"]["group_0"] == old["config_groups"]["group_0"]
    found = [declared_format(new, experts([layer])[0])[0] for layer in (30, 35, 36)]
    assert found == ["pack-quantized", "pack-quantized", FP8]
    # No key that the real file lacks, which an older compressed-tensors would refuse.
    real = old["config_groups"]["group_0"]
    for format in ("nvfp4", "fp8"):
        [group] = updated({}, modules(()), [1], format)["config_groups"].values()
        assert group.keys() <= real.keys()
        assert {*group["weights"], *group["input_activations"]} <= real["weights"].keys()


@pytest.mark.parametrize(
    ("old", "message"),
    [
        (august(ignore=["re:("]), "the pattern '\\(' is invalid"),
        (august(ignore=[3]), "ignore must be a list of str"),
        (august() | {"config_groups": {"a": []}}, "a must be an object"),
        ({}, "is quantised, but no config group describes it"),
    ],
)
def test_a_broken_config_is_named(old, message):
    with pytest.raises(CheckpointError, match=message):
        updated(old, modules([1]), [2])


def test_formats_mix_on_disk(tmp_path, sharded, report, text_file):
    report("quantize", sharded, "a", "--layers", "1", "--calibration-text", text_file)
    report("quantize", "a", "b", "--layers", "2")
    assert "weight-only (W4A16), unlike the others" in report.log
    report("quantize", "b", "c", "--layers", "4", "--format", "fp8")
    check_config_fits_tensors(tmp_path / "c")
    assert len(config_of(tmp_path / "c")["config_groups"]) == 3
    findings = report("doctor", "c")["findings"]
    assert [finding for finding in findings if "experts" in json.dumps(finding)] == []
    figures = report("diff", sharded, "c", "--text", text_file, "--max-tokens", 100)["text"]
    assert 0 < figures["kl"] < 0.1


def test_another_method_is_refused(tmp_path, refusal):
    tiny.edit_config(
        tiny.write_model(tmp_path / "a"), quantization_config={"quant_method": "modelopt"}
    )
    assert "quantised by modelopt, which cannot be mixed" in refusal("quantize", "a", "b")


def test_ranges():
    assert ranges([47, 3, 40, 41, 3, 46, 1, 2]) == "1-3,40-41,46-47"
    assert ranges([5]) == "5"
