"""Checkpoints that mlx-lm has converted, against mlx-lm itself."""

import json
import shutil
from contextlib import closing

import pytest
import torch

from leadout.checkpoints.locate import locate
from leadout.cli.main import main
from leadout.models.describe import describe_drafter, describe_model
from leadout.speculation.pairing import paired_drafter
from support import engines, foreign, laguna_files, tiny
from support.rig import KERNELS, Rig, relative_error, worst_error

mx = pytest.importorskip("mlx.core")

TOKENS = tiny.random_tokens(50)
WIDTHS = {"hidden_size": 128, "intermediate_size": 128}
MIXTURE = {"moe_intermediate_size": 128, "num_experts": 3, "norm_topk_prob": True}
SETTINGS = {
    "laguna": MIXTURE | {"shared_expert_intermediate_size": 128},
    "granitemoe": {"num_local_experts": 3, "head_dim": 64},
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": MIXTURE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}


def convert(folder, family, **options):
    source = tiny.write_model(folder / "source", family, **WIDTHS | SETTINGS[family])
    config = json.loads((source / "config.json").read_text())
    # mlx-lm wants these where older configs have them.
    older = {"rope_theta": config["rope_parameters"].get("rope_theta", 1e4)}
    older |= {"rope_scaling": config["rope_parameters"]} if family == "llama" else {}
    tiny.edit_config(source, **older, num_experts=3)
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return foreign.to_mlx(source, folder / "mlx", **options)


def by_layer(path, module):
    """Every width and group, in one model."""
    code = sum(path.encode())
    return {
        "bits": (2, 3, 4, 5, 6, 8)[code % 6],
        "group_size": (32, 64, 128)[code // 6 % 3 * ("o_proj" not in path)],
    }


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"q_bits": 4}) for family in SETTINGS),
        ("laguna", {"quant_predicate": by_layer}),
        ("llama", {"q_bits": 6, "dtype": "float16"}),
        ("llama", {"q_bits": 5, "dtype": "float32"}),
        *(("qwen3_moe", {"q_mode": mode}) for mode in ("nvfp4", "mxfp4", "mxfp8")),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_logits_match_mlx_lm_and_the_doctor_finds_nothing(tmp_path, capsys, family, options):
    folder = convert(tmp_path, family, **options)
    expected = foreign.mlx_logits(folder, TOKENS)
    for backend in ("reference", "mlx"):
        logits = Rig(folder, backend, cache_dtype=torch.float32).logits(TOKENS)
        assert worst_error(logits, expected) < 1e-4, backend
    assert worst_error(Rig(folder, KERNELS[0]).logits(TOKENS), expected) < 0.08
    capsys.readouterr()
    assert main(["doctor", "--json", str(folder)]) == 0
    assert json.loads(capsys.readouterr().out)["findings"] == []


def test_each_experts_own_nvfp4_scale(tmp_path):
    folder = convert(tmp_path, "qwen3_moe", q_mode="nvfp4")
    before = describe_model(locate(str(folder))).layers[0].experts.mlps[2].up.read().dequantize()
    peaks = {"model.layers.0.mlp.switch_mlp.up_proj.global_scale": torch.tensor([1, 2, 1344.0])}
    tiny.edit_tensors(folder, lambda tensors: tensors.update(peaks))
    after = describe_model(locate(str(folder))).layers[0].experts.mlps[2].up.read().dequantize()
    assert torch.equal(after, before / 2)


def test_the_names_of_mlx_vlm_give_the_same_model_and_no_difference(tmp_path, capsys):
    folder = convert(tmp_path, "laguna", q_bits=4)
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "model.safetensors.index.json").unlink()

    def rename(tensors):
        for name in [name for name in tensors if ".switch_mlp.gate_proj." in name]:
            both = [tensors.pop(each) for each in (name, name.replace("gate_proj", "up_proj"))]
            tensors[name.replace("gate_proj", "gate_up_proj")] = torch.cat(both, 1)
        for name in list(tensors):
            tensors[f"language_model.{name.replace('gate.proj', 'gate')}"] = tensors.pop(name)

    tiny.edit_tensors(other, rename)
    assert torch.equal(Rig(other).logits(TOKENS), Rig(folder).logits(TOKENS))
    capsys.readouterr()
    assert main(["diff", str(folder), str(other), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["identical"]
    assert main(["quantize", str(folder), str(tmp_path / "out")]) == 1
    assert "quantised by MLX" in capsys.readouterr().err


def test_a_quantised_drafter_drafts_as_its_widened_weights_do(tmp_path, tiny_model, tiny_drafters):
    packed, widened = (shutil.copytree(tiny_drafters["laguna"].folder, tmp_path / x) for x in "ab")
    tensors, exact = mx.load(str(packed / "model.safetensors")), {}
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        parts = mx.quantize(tensors[name].astype(mx.bfloat16), 32, 4)
        exact[name] = mx.dequantize(parts[0], *(x.astype(mx.float32) for x in parts[1:]), 32, 4)
        tensors |= {
            name.replace("weight", key): part
            for key, part in zip(("weight", "scales", "biases"), parts, strict=True)
        }
    mx.eval(tensors, exact)
    plain = {
        name: each for name, each in tensors.items() if not name.endswith(("scales", "biases"))
    }
    mx.save_safetensors(str(widened / "model.safetensors"), plain | exact)
    mx.save_safetensors(str(packed / "model.safetensors"), tensors)
    tiny.edit_config(packed, quantization={"group_size": 32, "bits": 4})
    rigs = [Rig(tiny_model(), drafter=each) for each in (packed, widened)]
    drafts = [(rig.logits(TOKENS), rig.draft(5, len(TOKENS), 3))[1] for rig in rigs]
    assert relative_error(*drafts) < 1e-5
    with closing(engines.start(tiny_model(), {"model": str(packed)})) as engine:
        assert "dflash" in engine.info.drafters


@pytest.fixture
def poolside(laguna_data, tmp_path):
    """Files with the layout of poolside's, which has no generation config."""
    real = laguna_data / "XS-2.1-NVFP4-mlx"
    config = json.loads((real / "config.reformatted.json").read_text())
    table = json.loads((real / "tensor_inventory.json").read_text())["tensors"]
    return laguna_files.write_sparse(tmp_path / "xs", config, {name: rest for name, *rest in table})


def test_poolsides_files_are_planned_whole_with_the_converted_drafter(
    poolside, laguna_data, tmp_path, capsys
):
    config = json.loads((laguna_data / "XS-2.1-DFlash/config.mlx-converted.json").read_text())
    drafter = laguna_files.write_sparse_drafter(tmp_path / "drafter", config)
    for machine in (["--backend", "mlx"], ["--backend", "cpu"], ["--host-memory", "64GiB"]):
        words = ["fit", poolside, "-md", drafter, "--memory", "36GiB", "--json", *machine]
        assert main(list(map(str, words))) == 0
        plan = json.loads(capsys.readouterr().out)
        assert plan["checkpoint_bytes"] == 21_561_408_512 and plan["drafter"]
        [experts] = [each for each in plan["weights"] if each["kind"] == "experts"]
        assert experts["loaded_bytes"] == experts["stored_bytes"] == 39 * 256 * 3 * 2**20 * 9 // 16
    layout = describe_model(locate(str(poolside)))
    assert layout.layers[0].attention.settings.rotary.amplitude == pytest.approx(1.3465735902799727)
    draft = describe_drafter(locate(str(drafter)), layout)
    assert draft.taps == [1, 13, 25, 33, 39] and draft.normalizes_context and draft.mask_token == 12


def test_a_laguna_without_a_generation_config_gets_its_drafter(poolside):
    def paired(generation_config):
        source = locate(str(poolside))
        return paired_drafter(source, describe_model(source), generation_config)

    assert paired({}) == ("poolside/Laguna-XS-2.1-DFlash-NVFP4", None)
    assert paired({"speculative_config": {"model": "someone/else"}}) == ("someone/else", None)
    rotary = json.loads((poolside / "config.json").read_text())["rope_parameters"]
    rotary["full_attention"]["original_max_position_embeddings"] = 4096  # Laguna-XS.2
    tiny.edit_config(poolside, rope_parameters=rotary)
    assert paired({}) is None


def test_affine_codes_take_the_drafter_of_the_bf16_weights(tmp_path):
    named = {"speculative_config": {"model": "poolside/Laguna-S-2.1-DFlash"}}
    source = locate(str(convert(tmp_path, "laguna", q_bits=4)))
    assert paired_drafter(source, describe_model(source), named)[0].endswith("-DFlash")
