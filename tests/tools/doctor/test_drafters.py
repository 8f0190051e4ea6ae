"""Each finding on a drafter, GGUF files, and the probe."""

import json
import random
import re

import pytest
from gguf import GGMLQuantizationType, TokenType

from leadout.checkpoints.locate import locate
from leadout.cli.main import main
from leadout.models.describe import describe_model
from leadout.speculation.fingerprint import FINGERPRINT_KEY, fingerprint
from leadout.tools.doctor import probe
from leadout.tools.doctor.findings import Chart
from support import ggufs, judges, tiny

DFLASH = {**judges.DFLASH, "num_target_layers": 3}
NO_SECOND_LIST = {"eagle_aux_hidden_state_layer_ids": None}


@pytest.mark.parametrize("kind", ["laguna", "generic", "dflash2"])
def test_sound_drafters_raise_nothing(tiny_model, tiny_drafters, findings, kind):
    assert findings(tiny_model(), "--drafter", tiny_drafters[kind].folder) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"hidden_size": 96}, "fault drafter_shape: it has hidden_size 96"),
        ({"dflash_config": DFLASH | {"num_target_layers": 48}}, "fault drafter_shape"),
        ({"vocab_size": 300}, "fault vocabulary"),
        ({"dflash_config": DFLASH | {"mask_token_id": 288}}, "fault vocabulary: .*outside"),
        ({"dflash_config": DFLASH | {"mask_token_id": 12}}, "fault vocabulary: .*<mask> is 2"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fault taps: .*different layers"),
        (
            {"dflash_config": DFLASH | {"target_layer_ids": [1, 3]}, **NO_SECOND_LIST},
            r"fault taps: .*\[1, 3\]",
        ),
        ({"dflash_config": DFLASH | {"target_layer_ids": [1]}, **NO_SECOND_LIST}, "fault layout"),
        ({"sliding_window": None}, "fault window: it has no sliding_window"),
        ({"layer_types": ["full_attention"] * 2}, "fault window: layer_types"),
        ({"sliding_windows": [24, 4096]}, "fault window: .*differ"),
        ({"sliding_window": 4096}, "warning window"),
        ({"rope_theta": None}, "fault rotary: it has no rope_theta"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "fault rotary: .*two values"),
        ({"rope_scaling": tiny.YARN}, "fault rotary: .*unscaled"),
        ({"partial_rotary_factor": 0.5}, "fault rotary: .*all channels"),
        ({"max_position_embeddings": 1024}, "warning drafter_context"),
        ({"architectures": ["LagunaForCausalLM"], "dflash_config": None}, "fault unsupported"),
        ({"architectures": ["DSparkDraftModel"]}, "fault layout: .*DSpark"),
        (judges.DFLASH2, "fault layout: .*attention_conv"),
    ],
)
def test_a_fault_gives_one_finding(model, drafter, findings, changes, expected):
    (model / "tokenizer_config.json").write_text('{"mask_token": "<mask>"}')
    tiny.edit_config(drafter, **changes)
    [found] = findings(model, "--drafter", drafter)
    assert re.match(expected, found.replace(" drafter ", " ", 1))


def test_a_trained_drafter_knows_its_target(model, drafter, findings):
    tiny.edit_config(drafter, **{FINGERPRINT_KEY: fingerprint(describe_model(locate(str(model))))})
    assert findings(model, "--drafter", drafter) == []
    tiny.edit_tensors(model, lambda tensors: tensors["model.norm.weight"].mul_(2))
    [found] = findings(model, "--drafter", drafter)
    assert re.match("fault drafter bad_pair: .*norms differ.*train-drafter", found)


def test_the_models_own_drafter_is_examined_unasked(model, drafter, examine):
    tiny.edit_config(model, "generation_config.json", speculative_config={"model": str(drafter)})
    (drafter / "model.safetensors").unlink()
    assert [found["code"] for found in examine(model)["findings"]] == ["shard_missing"]


def test_a_drafter_without_its_keys_is_sound_after_the_remedy(model, drafter, tmp_path, findings):
    whole, broken, mended = (tmp_path / f"{name}.gguf" for name in ("whole", "broken", "mended"))
    assert main(["gguf", "export", str(drafter), str(whole)]) == 0
    assert findings(model, "--drafter", whole) == []
    lost = ["dflash.attention.sliding_window", "dflash.rope.dimension_count"]
    ggufs.rewrite(whole, broken, dict.fromkeys(lost))
    [found] = findings(model, "--drafter", broken)
    assert found.startswith("fault drafter gguf_keys") and "leadout gguf repair" in found
    assert all(f"{key} is missing" in found for key in lost)
    config = str(drafter / "config.json")
    assert main(["gguf", "repair", str(broken), str(mended), "--config", config]) == 0
    assert findings(model, "--drafter", mended) == []
    for damaged in (whole.read_bytes()[:-100], whole.read_bytes() + bytes(100)):
        broken.write_bytes(damaged)
        [found] = findings(model, "--drafter", broken)
        assert found.startswith("fault drafter shard_damaged")


def test_targets_in_gguf(model, tmp_path, findings):
    whole = ggufs.convert(model, "laguna", [GGMLQuantizationType.Q8_0])
    assert findings(whole) == []
    kinds = list(locate(str(whole)).gguf.values["tokenizer.ggml.token_type"])
    kinds[tiny.END] = TokenType.USER_DEFINED.value
    ggufs.rewrite(whole, tmp_path / "mistyped.gguf", {"tokenizer.ggml.token_type": kinds})
    assert findings(tmp_path / "mistyped.gguf") == []  # it is read as a control token all the same
    for changes, expected in [
        ({"laguna.rope.freq_base_swa": None}, "gguf_keys"),
        ({"laguna.attention.sliding_window": None}, "window"),
    ]:
        ggufs.rewrite(whole, tmp_path / f"{expected}.gguf", changes)
        [found] = findings(tmp_path / f"{expected}.gguf")
        assert found.startswith(f"fault model {expected}")


def test_only_the_probe_exposes_a_drafter_for_other_weights(model, drafter, examine):
    words = [model, "--drafter", drafter, "--probe", "--max-model-len", 600]
    report = examine(*words)
    assert [found["code"] for found in report["findings"]] == ["acceptance"]
    assert [row["context_tokens"] for row in report["probe"]] == [256, 472]
    assert "other weights" in report["findings"][0]["problem"]

    # With a head of zeros, both always pick the first token.
    tiny.edit_tensors(model, lambda tensors: tensors["lm_head.weight"].zero_())
    report = examine(*words)
    assert not report["findings"]
    assert [(row["rounds"], row["acceptance"]) for row in report["probe"]] == [(32, 1.0)] * 2


@pytest.mark.parametrize(
    ("rates", "codes"),
    [
        ([0.7, 0.6, 0.4], []),
        ([0.1, 0.6, 0.5], []),
        ([0.27, 0.2, 0.012], ["acceptance_decay"]),
        ([0.01, 0.02, 0.0], ["acceptance"]),
    ],
)
def test_a_collapse_with_length_is_told_from_wrong_weights(rates, codes):
    chart = Chart("drafter")
    probe.judge([probe.Measurement(8**i, 64, rate, rate) for i, rate in enumerate(rates)], chart)
    assert [found.code for found in chart.findings] == codes


def test_a_poor_drafter_whose_fingerprint_matches_is_called_weak(model, drafter, examine, caplog):
    tiny.edit_config(drafter, **{FINGERPRINT_KEY: fingerprint(describe_model(locate(str(model))))})
    assert "fingerprint matches" in examine(model, "--drafter", drafter)["notes"][-1]["text"]
    report = examine(model, "--drafter", drafter, "--probe", "--max-model-len", 200)
    [found] = report["findings"]
    assert "too weak" in found["problem"] and "train-drafter --from" in found["remedy"]
    assert "other weights" not in json.dumps(report) + caplog.text


def test_the_probe_needs_a_drafter_that_loads(model, drafter, examine, capsys):
    assert main(["doctor", str(model), "--probe"]) == 2
    assert main(["doctor", str(model), "--backend", "cpu"]) == 2
    assert re.search("give --drafter.*needs --probe", capsys.readouterr().err, re.DOTALL)
    tiny.edit_config(drafter, hidden_size=96)
    report = examine(model, "--drafter", drafter, "--probe")
    assert report["probe"] is None and "probe was not run" in json.dumps(report["notes"])


@pytest.mark.parametrize("junk", ["x", -1, [[]], {"a": []}])
def test_no_value_of_any_key_ends_the_examination(model, drafter, examine, junk):
    (model / "model-00001-of-00002.safetensors").touch()
    generator = random.Random(0)
    for path in (model / "config.json", model / "generation_config.json", drafter / "config.json"):
        original = json.loads(path.read_text())
        for key in generator.sample(sorted(original), min(len(original), 8)):
            path.write_text(json.dumps(original | {key: junk}))
            found = examine(model, "--drafter", drafter)["findings"]
            assert "shard_stray" in [each["code"] for each in found]
        path.write_text(json.dumps(original))


def test_a_weight_type_that_leadout_lacks_is_unsupported_and_no_damage(model, findings):
    path = ggufs.convert(model, "qwen3", [GGMLQuantizationType.TQ1_0])
    [found] = [each for each in findings(path) if each.startswith("fault")]
    assert found.startswith("fault model unsupported") and "TQ1_0" in found
    assert "other engines may read" in found and "download" not in found
