"""Each finding on a target, from a checkpoint that has that fault alone."""

import json
import re
import shutil

import pytest
import torch

from leadout.cli.main import main
from support import judges, tiny

INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.1.mlp.experts.3"
IGNORE = ["lm_head", r"re:.*\.self_attn\.", r"re:.*shared_expert", r"re:model\.layers\.[02]\."]
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
GROUP = {"targets": ["Linear"], "weights": NVFP4, "input_activations": NVFP4 | {"dynamic": "local"}}
SETTINGS = {"quant_method": "compressed-tensors", "config_groups": {"a": GROUP}, "ignore": IGNORE}
THINKING = "{{ '<think>' if enable_thinking | default(DEFAULT) else '</think>' }}"


@pytest.fixture(scope="module")
def sound(tmp_path_factory, tiny_model):
    """Layer 1's experts are NVFP4 and layer 2's are BF16."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("sound") / "model")

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"\.1\.mlp\.experts\.\d", name)]:
            packed = judges.compress(tensors.pop(name))
            packed |= {f"{s}_global_scale": torch.tensor(9.0) for s in ("weight", "input")}
            tensors |= {name.removesuffix("weight") + key: value for key, value in packed.items()}

    tiny.edit_tensors(folder, quantize)
    tiny.edit_config(folder, quantization_config=SETTINGS)
    return folder


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("sharded"), shard_size="300KB")


def tensors(changes):
    """`None` removes a tensor, and a number fills it."""

    def edit(stored):
        for name, value in changes.items():
            if value is None:
                del stored[name]
            else:
                stored[name] = torch.full_like(stored.get(name, torch.ones(1)), value)

    return lambda folder: tiny.edit_tensors(folder, edit)


def config(name="config.json", **changes):
    return lambda folder: tiny.edit_config(folder, name, **changes)


def settings(**changes):
    return config(quantization_config=SETTINGS | changes)


def rotated(location):
    return settings(transform_config={"config_groups": {"R1": {"apply": [{"location": location}]}}})


def yarn(**changes):
    tables = tiny.SETTINGS["laguna"]["rope_parameters"]
    return config(rope_parameters=tables | {"full_attention": tables["full_attention"] | changes})


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def added_tokens(edit):
    def change(folder):
        added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
        tiny.edit_config(folder, "tokenizer.json", added_tokens=edit(added))

    return change


def renamed_mask(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<mask>", "</think>"))


def thinking(template, stated):
    def change(folder):
        text = tiny.TEMPLATE + (THINKING.replace("DEFAULT", template) if template else "")
        (folder / "chat_template.jinja").write_text(text)
        arguments = {"enable_thinking": stated}
        tiny.edit_config(folder, "generation_config.json", default_chat_template_kwargs=arguments)

    return change


def lost_include(folder):
    (folder / "chat_template.jinja").unlink()
    include = {"chat_template": "{% include 'chat_template.jinja' %}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(include))


def no_end_token(folder):
    for name in ("config.json", "generation_config.json"):
        tiny.edit_config(folder, name, eos_token_id=None)


FP8_GROUP = {"a": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}}}
CASES = [
    (tensors({f"{EXPERT}.up_proj.weight_global_scale": None}), "fault scale_missing: .*3.up_proj"),
    (tensors({f"{EXPERT}.up_proj.weight_scale": None}), "fault scale_missing: .*weight_scale"),
    (tensors({f"{EXPERT}.up_proj.input_global_scale": None}), "fault input_scale_missing"),
    (tensors({f"{EXPERT}.up_proj.input_global_scale": torch.inf}), "fault scale_value: .*input"),
    (tensors({f"{EXPERT}.down_proj.weight_global_scale": 0}), "fault scale_value: .*3.down"),
    (tensors({f"{EXPERT}.down_proj.weight_scale": torch.nan}), "fault scale_value: .*3.down"),
    (tensors({f"{EXPERT}.up_proj.weight_global_scale": 36}), f"warning fused_scales: .*{EXPERT}"),
    (tensors({"model.norm.weight": torch.nan}), "fault not_finite: .*model.norm"),
    (tensors({"model.norm.weight": None}), "fault layout: .*lacks the tensor model.norm"),
    (settings(kv_cache_scheme={"num_bits": 8}), "fault kv_scale_missing: .*declared"),
    (
        tensors({f"model.layers.0.self_attn.{kind}_scale": 0.1 for kind in "kv"}),
        "fault kv_scale_missing: .*layers.1.self_attn.k_scale",
    ),
    (settings(ignore=[*IGNORE, "re:.*experts"]), "fault ignore_list: .*ignores"),
    (settings(config_groups=FP8_GROUP), r"fault ignore_list: .*\(NVFP4, not FP8\)"),
    (config(quantization_config=None), "fault ignore_list: .*no quantization_config"),
    (settings(ignore=["re:("]), "fault config: .*not a regular expression"),
    (rotated("weight_input"), "warning rotation"),
    (rotated("k_cache"), "fault rotation: .*k_cache"),
    (config(model_type="mamba"), "fault unsupported: .*mamba"),
    (config(intermediate_size=32), "fault layout: .*has shape"),
    (write("config.json", "{"), "fault config: .*not valid JSON"),
    (config("generation_config.json", top_p=7), "fault config: .*top_p"),
    (write("tokenizer.json", "{}"), "fault tokenizer"),
    (config(sliding_window=None), "fault window"),
    (config(layer_types=None), "fault window"),
    (config(max_position_embeddings=16384), "warning rotary: .*--max-model-len 4096"),
    (yarn(attention_factor=1.0), "warning rotary: attention_factor is 1.0000, .* 1.2079"),
    (
        added_tokens(lambda added: [token | {"special": False} for token in added]),
        r"fault end_token_not_special: token 1 \(</s>\)",
    ),
    (
        write("tokenizer_config.json", '{"added_tokens_decoder": {"1": {"special": false}}}'),
        "fault end_token_not_special",
    ),
    (config(eos_token_id=[1, 2]), "fault end_token_missing: .*add 2 to eos_token_id"),
    (no_end_token, "fault end_token_missing: no end token"),
    (
        write("chat_template.jinja", "{% for m in messages %}{{ m.content }}<mask>{% endfor %}"),
        "fault end_token_missing: the chat template ends a turn with token 2",
    ),
    (
        added_tokens(lambda added: [*added, added[0] | {"id": tiny.VOCAB, "content": "<new>"}]),
        "fault vocabulary",
    ),
    (renamed_mask, "warning markup_special: </think>"),
    (thinking("false", True), 'warning thinking_default: .*"enable_thinking": true'),
    (thinking("true", False), 'warning thinking_default: .*"enable_thinking": false'),
    (thinking("true", None), "warning thinking_default: .*vLLM's parser"),
    (thinking(None, True), "warning thinking_default: .*ignores it"),
    (write("chat_template.jinja", "{% if %}"), "fault template: .*not valid Jinja"),
    (write("chat_template.jinja", "{{ raise_exception('no') }}"), "fault template"),
    (lost_include, "fault template: .*includes a file"),
]


@pytest.mark.parametrize(("damage", "expected"), CASES)
def test_a_fault_gives_one_finding(sound, tmp_path, findings, damage, expected):
    damage(folder := shutil.copytree(sound, tmp_path / "model"))
    [found] = findings(folder)
    assert re.match(expected, found.replace(" model ", " ", 1))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sound_checkpoints_raise_nothing(tiny_model, family, findings):
    assert findings(tiny_model(family)) == []


def test_sound_quantised_and_sharded_ones_raise_nothing(sound, sharded, model, findings, tmp_path):
    assert findings(sound) == findings(sharded) == []
    for kind in ("nvfp4", "fp8"):
        words = [str(model), str(tmp_path / kind), "--format", kind, "--layers", "2"]
        assert main(["quantize", *words]) == 0
        assert findings(tmp_path / kind) == []


def test_the_remedy_for_a_stale_ignore_list_mends_it(sound, tmp_path, findings):
    folder, stale = shutil.copytree(sound, tmp_path / "model"), [*IGNORE[1:3], r"re:.*layers\.0\."]
    settings(ignore=stale)(folder)
    [found] = findings(folder)
    entries = json.loads(f"[{re.search('add (.*) to `ignore`', found)[1]}]")
    assert sorted(entries) == ["lm_head", r"re:^model\.layers\.(2)\.mlp\.experts\..*"]
    settings(ignore=stale + entries)(folder)
    assert findings(folder) == []


def test_modelopts_exceptions_are_read_from_their_own_file(sound, tmp_path, findings):
    folder = shutil.copytree(sound, tmp_path / "model")
    config(quantization_config=None)(folder)
    excluded = ["lm_head", "*self_attn*", "*shared_expert*", "model.layers.0"]
    for more, count in [([], 1), (["model.layers.2.mlp.experts"], 0)]:
        stored = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": excluded + more}}
        (folder / "hf_quant_config.json").write_text(json.dumps(stored))
        found = findings(folder)
        assert len(found) == count and all('"model.layers.2.mlp.experts"' in f for f in found)


def edit_index(edit):
    def change(first, _):
        places = json.loads((first.parent / INDEX).read_text())["weight_map"]
        tiny.edit_config(first.parent, INDEX, weight_map=edit(places))

    return change


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda first, _: first.unlink(), ["fault shard_missing"]),
        (lambda first, _: first.write_bytes(first.read_bytes()[:-9]), ["fault shard_damaged"]),
        (lambda first, _: first.write_bytes(first.read_bytes() + b"x"), ["fault shard_damaged"]),
        (lambda first, _: first.write_text("version https://git-lfs"), ["fault shard_damaged"]),
        (lambda a, b: shutil.copy(a, b), ["fault tensor_twice", "fault index", "fault layout"]),
        (lambda a, _: shutil.copy(a, a.with_stem("model-00001-of-00099")), ["warning shard_stray"]),
        (edit_index(lambda places: places | {"ghost": min(places.values())}), ["fault index"]),
        (edit_index(lambda places: dict(list(places.items())[:-1])), ["fault index"]),
        (edit_index(lambda _: 7), ["fault index"]),
    ],
)
def test_shards(sharded, tmp_path, findings, damage, expected):
    folder = shutil.copytree(sharded, tmp_path / "model")
    damage(*sorted(folder.glob("*.safetensors"))[:2])
    assert [f.partition(":")[0].replace(" model ", " ") for f in findings(folder)] == expected


def test_every_finding_is_reported_and_cannot_steer_the_terminal(sharded, tmp_path, capsys):
    folder = shutil.copytree(sharded, tmp_path / "model")
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    edit_index(lambda places: places | {"\x1b[2J[bold]": max(places.values())})(first, None)
    first.unlink()
    second.write_text("<html>")
    config(eos_token_id=[1, 2], max_position_embeddings=9000)(folder)
    assert main(["doctor", str(folder)]) == 1
    printed = capsys.readouterr().out
    codes = {"shard_missing", "shard_damaged", "index", "end_token_missing", "rotary"}
    assert set(re.findall(r"in the model \[(\w+)\]", printed)) == codes
    assert "\x1b" not in printed and "[2J[bold]" in printed and printed.count("Remedy: ") == 5
