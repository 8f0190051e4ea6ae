"""Judges of a quantised checkpoint: compressed-tensors' own arithmetic, and transformers."""

import json
from unittest import mock

import torch
import transformers
from compressed_tensors.compressors.naive_quantized import FloatQuantizationCompressor
from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import is_match, match_targets
from safetensors.torch import load_file
from torch import nn
from transformers import conversion_mapping

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def tensors_of(folder):
    return {
        name: tensor
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def same_bytes(a, b):
    raw = [tensor.reshape(-1).view(torch.uint8) for tensor in (a, b)]
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*raw)


def compress_mlp(module, gate, up, down, format):
    """By tensor name. Gate and up share the global scale of their concatenation."""
    tensors = {}
    both = torch.cat([gate, up])
    for name, weight, fused in zip(PROJECTIONS, (gate, up, down), (both, both, down), strict=True):
        state = _nvfp4(weight, fused) if format == "nvfp4" else _fp8(weight)
        tensors |= {f"{module}.{name}.{suffix}": value for suffix, value in state.items()}
    return tensors


def _nvfp4(weight, fused):
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    blocks, global_scale = weight.unflatten(1, (-1, 16)), generate_gparam(fused.min(), fused.max())
    scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, global_scale)
    state = {"weight": weight, "weight_scale": scale, "weight_global_scale": global_scale}
    return NVFP4PackedCompressor.compress(state, scheme)


def _fp8(weight):
    scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    low, high = weight.aminmax(dim=1, keepdim=True)
    scale, _ = calculate_qparams(low, high, scheme.weights)
    return FloatQuantizationCompressor.compress({"weight": weight, "weight_scale": scale}, scheme)


def declared_format(config, module):
    """The group that compressed-tensors' own matching gives a module: its format, and A4 or A8."""
    parsed, linear = QuantizationConfig.model_validate(config), nn.Linear(1, 1, device="meta")
    groups = {target: g for g in parsed.config_groups.values() for target in g.targets}
    if not is_match(module, linear, list(groups), parsed.ignore):
        return None
    targets = match_targets(module, linear, list(groups))
    named = {id(groups[target]) for target in targets if target != "Linear"}
    assert len(named) <= 1, f"engines rank {targets} differently"
    group = groups[targets[0]]
    return str(getattr(group.format, "value", group.format)), group.input_activations is not None


def check_config_fits_tensors(folder):
    config, tensors = config_of(folder), tensors_of(folder)
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix == "weight_packed":
            expected = "nvfp4-pack-quantized", f"{module}.input_global_scale" in tensors
        elif suffix == "weight" and tensor.ndim == 2 and "embed" not in name:
            expected = ("float-quantized", True) if tensor.dtype == torch.float8_e4m3fn else None
        else:
            continue
        assert declared_format(config, module) == expected, module


class _LinearExperts(nn.ModuleList):
    def __init__(self, count, hidden, width):
        shapes = dict(zip(PROJECTIONS, [(hidden, width)] * 2 + [(width, hidden)], strict=True))
        super().__init__(
            nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
            for _ in range(count)
        )

    def forward(self, rows, chosen, weights):
        total = torch.zeros_like(rows)
        for index in chosen.unique().tolist():
            mlp, (own, places) = self[index], torch.where(chosen == index)
            inner = nn.functional.silu(mlp.gate_proj(rows[own])) * mlp.up_proj(rows[own])
            total.index_add_(0, own, (mlp.down_proj(inner) * weights[own, places, None]).to(total))
        return total


def load(folder, *, linear_experts=False):
    """In transformers, with no tensor missing or left over.

    Its stacked experts lose NVFP4's global scale, and Granite's take no quantised form at all.
    `linear_experts` builds one `nn.Linear` a projection instead, as llm-compressor does, so that
    compressed-tensors loads them like any other.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = transformers.AutoModelForCausalLM._model_mapping[type(config)]
    names = tensors_of(folder).keys() if linear_experts else ()
    build, mapping = model_class.__init__, conversion_mapping.get_checkpoint_conversion_mapping

    def build_linear(model, *arguments, **options):
        build(model, *arguments, **options)
        for name, module in list(model.named_modules()):
            if name.endswith(".experts") and any(n.startswith(f"{name}.0.") for n in names):
                model.set_submodule(name, _LinearExperts(*module.down_proj.shape))

    def renamings(key):
        steps = mapping(key)
        return steps and [s for s in steps if not (linear_experts and hasattr(s, "operations"))]

    with (
        mock.patch.object(model_class, "__init__", build_linear),
        mock.patch.object(conversion_mapping, "get_checkpoint_conversion_mapping", renamings),
    ):
        model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float()
