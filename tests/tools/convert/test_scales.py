"""Activation and KV scales: measured on a text, or taken from another revision."""

import json
import shutil
from collections import defaultdict

import pytest
import torch
from transformers.cache_utils import DynamicCache

from leadout.checkpoints.tokenizer import Tokenizer
from leadout.tools.convert.calibration import HEADROOM
from support import exports, mock_hub, tiny
from support.exports import config_of, tensors_of
from support.rig import FP8, Rig, relative_error

SCALE = "model.layers.2.mlp.experts.5.down_proj.input_global_scale"


def scales_of(folder):
    ends = ("input_global_scale", "k_scale", "v_scale")
    return {name: float(t) for name, t in tensors_of(folder).items() if name.endswith(ends)}


@torch.no_grad()
def observed_peaks(folder, tokens):
    """By layer, from hooks on transformers' own model."""
    model, peaks, cache = tiny.judge(folder), defaultdict(dict), DynamicCache()

    def watch(layer):
        def experts(module, arguments):
            rows, chosen = arguments[:2]
            gate, up = torch.einsum("rkoi,ri->rko", module.gate_up_proj[chosen], rows).chunk(2, -1)
            peaks[layer] |= {"gate": rows, "up": rows, "down": module.act_fn(gate) * up}

        return experts

    for name, module in model.named_modules():
        layer = int(name.split(".")[2]) if name.count(".") > 2 else None
        if name.endswith(".experts"):
            module.register_forward_pre_hook(watch(layer))
        elif model.config.model_type == "llama" and ".mlp." in name and name.endswith("_proj"):
            key = name.rpartition(".")[2].removesuffix("_proj")
            module.register_forward_pre_hook(
                lambda _, x, n=layer, k=key: peaks[n].update({k: x[0]})
            )
    model(torch.tensor([tokens]), cache=cache)
    for index, layer in enumerate(cache.layers):
        peaks[index] |= {"k": layer.keys, "v": layer.values}
    return {n: {key: float(x.abs().max()) for key, x in seen.items()} for n, seen in peaks.items()}


@pytest.mark.parametrize("family", ["laguna", "granitemoe", "llama"])
def test_calibration_finds_the_peaks_that_transformers_has(
    tmp_path, tiny_model, report, text_file, family
):
    source = tiny_model(family)
    record = report("quantize", source, "b", "--calibration-text", text_file, "--max-tokens", 600)
    tokens = Tokenizer.load(source).encode(text_file.read_text("utf-8"), add_special_tokens=True)
    peaks, found = observed_peaks(source, tokens[:600]), scales_of(tmp_path / "b")
    for name, scale in found.items():
        _, _, layer, *_, module, leaf = name.split(".")
        if leaf == "input_global_scale":
            limit, peak = 2688 / scale, peaks[int(layer)][module.removesuffix("_proj")]
        else:
            limit, peak = 448 * scale, peaks[int(layer)][leaf[0]]
        assert limit == pytest.approx(HEADROOM * peak, rel=0.03), name
    changes = record["changes"]
    assert record["recipe"]["scales"]["calibration"]["tokens"] == 600
    assert (changes["kv_scales"], changes["activation_scales"]) == (
        6,
        changes["quantized_matrices"],
    )
    assert len(found) == 6 + changes["activation_scales"]
    exports.check_config_fits_tensors(tmp_path / "b")
    assert config_of(tmp_path / "b")["kv_cache_scheme"]["strategy"] == "tensor"

    expected = Rig(tmp_path / "b").logits(tokens[:60])
    assert relative_error(Rig(tmp_path / "b", cache_dtype=FP8).logits(tokens[:60]), expected) < 0.2
    model = exports.load(tmp_path / "b", linear_experts=True)
    assert relative_error(exports.logits_of(model, tokens[:60]), expected) < 0.4


@pytest.fixture
def july(tmp_path, tiny_model, report, text_file):
    report("quantize", tiny_model(), "july", "--calibration-text", text_file)
    return tmp_path / "july"


def edit_scales(folder, edit):
    tensors = exports.load_file(path := min(folder.glob("*.safetensors")))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    edit(tensors)
    tiny.save_file(tensors, path)


def test_scales_come_from_the_older_revision(tmp_path, tiny_model, july, report):
    edit_scales(july, lambda tensors: tensors[SCALE].fill_(77))
    report("quantize", tiny_model(), "head", "--layers", "1", "--scales-from", july)
    record = report("quantize", "head", "b", "--scales-from", july)
    assert record["changes"]["kv_scales"] == 0
    assert scales_of(tmp_path / "b") == scales_of(july) and scales_of(july)[SCALE] == 77
    exports.check_config_fits_tensors(tmp_path / "b")
    report("quantize", "head", "c", "--scales-from", july, "--format", "fp8")
    assert "No scales are added" in report.log


def test_key_scales_follow_a_larger_yarn_amplitude(tmp_path, tiny_model, july, report):
    source = shutil.copytree(tiny_model(), tmp_path / "a")
    rotary = json.loads((source / "config.json").read_text())["rope_parameters"]
    for folder, amplitude in ((july, 1.25), (source, 1.5)):
        rotary["full_attention"]["attention_factor"] = amplitude
        tiny.edit_config(folder, rope_parameters=rotary)
    report("quantize", source, "b", "--scales-from", july, "--format", "fp8")
    expected = {name: scale for name, scale in scales_of(july).items() if "self_attn" in name}
    expected["model.layers.0.self_attn.k_scale"] *= 1.2
    assert scales_of(tmp_path / "b") == pytest.approx(expected)


def test_useless_scales_are_refused(tmp_path, tiny_model, july, refusal):
    def refused(lender, *flags, folder="b"):
        return refusal("quantize", tiny_model(), folder, "--scales-from", lender, *flags)

    assert "other layers or sizes" in refused(tiny_model("qwen3_moe"))
    assert "lacks 48 of the activation scales" in refused(tiny_model())
    assert "has no KV scales for layer 0-2" in refused(tiny_model(), "--format", "fp8")
    assert "is, or is inside, the input" in refused(july, folder=july / "b")
    edit_scales(july, lambda tensors: tensors[SCALE].fill_(torch.inf))
    assert f"{SCALE} in " in refused(july) and "is inf" in refused(july)
    edit_scales(july, lambda tensors: tensors.pop(SCALE))
    assert f"such as {SCALE}" in refused(july)
    rotated = {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}
    tiny.edit_config(july, quantization_config=config_of(july) | rotated)
    assert "not rotated alike" in refused(july)
    assert not (tmp_path / "b").exists()


def test_from_the_hub_only_what_is_needed_is_downloaded(
    tmp_path, tiny_model, july, report, refusal, monkeypatch
):
    august = shutil.copytree(tiny_model(), tmp_path / "august")
    (august / "modeling_laguna.py").write_text("raise SystemExit")
    words = ["quantize", "lab/august", "b", "--scales-from", "lab/july", "--scales-revision", "v1"]
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.folders = {"lab/july": july, "lab/august": august}
        assert "the layers are 0-2" in refusal(*words, "--layers", "40-47")
        assert not report("diff", "lab/july", "lab/august", "--headers-only")["identical"]
        assert hub.downloads == []
        record = report(*words)
        assert hub.downloads == ["lab/august"]
        assert report(*words) == record
    assert record["source"] == {"name": "lab/august", "commit": mock_hub.COMMIT}
    assert record["recipe"]["scales"]["from"]["commit"] == mock_hub.COMMIT
    assert scales_of(tmp_path / "b") == scales_of(july)
    assert (tmp_path / "b" / "modeling_laguna.py").read_text() == "raise SystemExit"


@pytest.mark.parametrize("quantized", [False, True])
def test_kv_scales_can_be_added_alone(tmp_path, tiny_model, july, report, quantized):
    source, flags = tiny_model(), ["--layers", "none"]
    if quantized:
        report("quantize", source, "a")
        source, flags = tmp_path / "a", []
    report("quantize", source, "b", "--scales-from", july, *flags)
    assert scales_of(tmp_path / "b") == {n: s for n, s in scales_of(july).items() if "attn" in n}
    assert (source / "model.safetensors").read_bytes() in exports.files_of(tmp_path / "b").values()
    exports.check_config_fits_tensors(tmp_path / "b")
    model = exports.load(tmp_path / "b", linear_experts=True)
    assert model.config.quantization_config.quantization_config.kv_cache_scheme.num_bits == 8
    assert Rig(tmp_path / "b").layout.layers[0].attention.cache_scales


def test_calibration_survives_zeros_and_names_damage(tmp_path, report, refusal, text_file):
    def silence(tensors):
        for name in tensors:
            if ".1.mlp.experts." in name or ".0.self_attn.v_proj" in name:
                tensors[name].zero_()

    tiny.edit_tensors(source := tiny.write_model(tmp_path / "a"), silence)
    report("quantize", source, "b", "--calibration-text", text_file)
    assert all(0 < scale < torch.inf for scale in scales_of(tmp_path / "b").values())
    name = "model.layers.0.mlp.up_proj.weight"
    tiny.edit_tensors(source, lambda tensors: tensors[name][0, 0].fill_(torch.nan))
    assert "layer 1 are not finite" in refusal(
        "quantize", source, "c", "--calibration-text", text_file
    )
