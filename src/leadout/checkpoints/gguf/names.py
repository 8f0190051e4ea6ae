"""A GGUF file's tensors, under the names that a safetensors checkpoint gives them."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from gguf import MODEL_ARCH, get_tensor_name_map

from leadout.checkpoints.config import MAX_LAYERS, Config
from leadout.checkpoints.gguf.container import GgufFile, TensorInfo
from leadout.checkpoints.gguf.matrices import GgufTensor, TokenMap
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError, UnsupportedTypeError
from leadout.quant.formats import GGML_FORMATS

TAP_NORMS = "enc.aux_norm.weight"
# It marks a DFlash2 drafter.
SELECTOR = "selector_hidden.weight"
# The config holds this one.
ROTARY_DIVISORS = "rope_freqs.weight"


def _by_gguf_name(parent: str, *modules: str) -> dict[str, str]:
    # `gguf` knows neither Laguna nor DFlash, but Step-3.5 has every module of our families.
    names = get_tensor_name_map(MODEL_ARCH.STEP35, 1)
    return {names[parent + module].removeprefix("blk.0."): module for module in modules}


_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_OUTER = ("model.embed_tokens", "model.norm", "lm_head")
_DRAFTERS_OWN = {
    "enc.output_norm": "hidden_norm",
    "fc": "fc",
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
}
_CONVOLUTIONS = {"attn": "attention_conv", "ffn": "mlp_conv"}
_CONVOLUTION_BASE = re.compile(r"blk\.(\d{1,9})\.(attn|ffn)_conv_base")
_LAYER = (
    "input_layernorm",
    "post_attention_layernorm",
    *(f"self_attn.{letter}_proj" for letter in "qkvog"),
    *(f"self_attn.{letter}_norm" for letter in "qk"),
    *(f"{mlp}.{name}" for mlp in ("mlp", "mlp.shared_expert") for name in _PROJECTIONS),
)
# Qwen3.5's. The rates are not logarithms, which its family knows from their being in such a file.
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_DELTA_VECTORS = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_MTP = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
# The module of the experts, and its router.
_MIXTURES = {
    "laguna": ("mlp", "gate"),
    "qwen3moe": ("mlp", "gate"),
    "qwen35moe": ("mlp", "gate"),
    "granitemoe": ("block_sparse_moe", "router.layer"),
}
# NVFP4's sibling tensors follow ModelOpt's convention.
_SUFFIXES = {"scale": "weight_scale_2"}
_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.+)\.(weight|bias|scale|input_scale|[kv]_scale)")
_IN_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)")

_Entries = Iterator[tuple[str, StoredTensor]]


def stored_tensors(file: GgufFile, config: Config) -> dict[str, StoredTensor]:
    """One that has no counterpart keeps its own name, which nothing will claim."""
    readable = [*_FLOATS, *map(str.upper, GGML_FORMATS)]
    if others := [t for t in file.tensors.values() if t.kind not in readable and not _is_map(t)]:
        raise UnsupportedTypeError(
            f"{file.path} holds tensors in {' and '.join(sorted({t.kind for t in others}))}, such "
            f"as {others[0].name}; use a file with only these types: {', '.join(readable)}"
        )
    names, tensors = _Names(file.architecture, config, file.tensors), dict[str, StoredTensor]()
    for info in file.tensors.values():
        for name, tensor in names.of(info):
            if name in tensors:
                raise CheckpointError(
                    f"{file.path} holds both {tensors[name].name} and {info.name}, which overlap"
                )
            tensors[name] = tensor
    return tensors


def _is_map(info: TensorInfo) -> bool:
    return (info.name, info.kind) == ("d2t", "I64")


class _Names:
    def __init__(self, architecture: str, config: Config, names: Iterable[str]) -> None:
        self._architecture, self._config = architecture, config
        drafter = architecture == "dflash"
        self._outer = _by_gguf_name("", *_OUTER)
        if drafter:
            unrooted = {name: own.removeprefix("model.") for name, own in self._outer.items()}
            self._outer = unrooted | _DRAFTERS_OWN
        self._layer = _by_gguf_name("model.layers.0.", *_LAYER)
        if drafter:
            self._layer |= {
                f"{name}_conv_proj": f"{own}.kernel_projection"
                for name, own in _CONVOLUTIONS.items()
            }
        if architecture.startswith("qwen35"):
            self._layer["post_attention_norm"] = "post_attention_layernorm"
        self._stacks = _by_gguf_name("model.layers.0.mlp.experts.", *_PROJECTIONS)
        self._root = "" if drafter else "model."
        self._experts = config.count("num_experts", config.values.get("num_local_experts", 1))
        self._layers = config.count("num_hidden_layers")
        self._drafting = config.count("mtp_num_hidden_layers", 0, least=0)
        self._recurrent = {
            int(block[1])
            for block in map(_IN_BLOCK.fullmatch, names)
            if block and block[2] == "ssm_conv1d.weight"
        }

    def of(self, info: TensorInfo) -> _Entries:
        if _is_map(info):
            yield info.name, TokenMap(info.name, info.path, torch.int64, info.shape, info.offset)
            return
        tensor, parsed = stored_tensor(info), _NAME.fullmatch(info.name)
        if info.name == TAP_NORMS and len(info.shape) == 2 and info.shape[0] <= MAX_LAYERS:
            for index, row in enumerate(_pieces(tensor)):
                yield f"aux_hidden_norms.{index}.weight", row
        elif base := _CONVOLUTION_BASE.fullmatch(info.name):
            yield f"layers.{base[1]}.{_CONVOLUTIONS[base[2]]}.base_kernel", tensor
        elif (block := _IN_BLOCK.fullmatch(info.name)) and block[2] in _DELTA_VECTORS:
            yield f"{self._root}layers.{block[1]}.{_DELTA_VECTORS[block[2]]}", tensor
        elif parsed and parsed[1] and int(parsed[1]) < self._layers + self._drafting:
            yield from self._in_block(int(parsed[1]), parsed[2], parsed[3], tensor)
        elif parsed and not parsed[1] and parsed[2] in self._outer:
            yield f"{self._outer[parsed[2]]}.{_SUFFIXES.get(parsed[3], parsed[3])}", tensor
        elif info.name != ROTARY_DIVISORS:
            yield info.name, tensor

    def _in_block(self, index: int, module: str, suffix: str, tensor: GgufTensor) -> _Entries:
        suffix, beyond = _SUFFIXES.get(suffix, suffix), index - self._layers
        layer = f"{self._root}layers.{index}" if beyond < 0 else f"mtp.layers.{beyond}"
        if beyond == 0 and module in _MTP:
            yield f"mtp.{_MTP[module]}.{suffix}", tensor
        elif index in self._recurrent and module in _DELTA_NET:
            yield f"{layer}.{_DELTA_NET[module]}.{suffix}", tensor
        elif index in self._recurrent and module in _FUSED and len(tensor.shape) == 2:
            last = self._config.count("linear_num_value_heads")
            last *= self._config.count("linear_key_head_dim") if module == "attn_qkv_gate" else 1
            edges = 0, max(tensor.shape[0] - last, 0), tensor.shape[0]
            for name, rows in zip(_FUSED[module], itertools.pairwise(edges), strict=True):
                yield from self._in_block(index, name, suffix, tensor.rows(*rows))
        else:
            for name, part in self._in_layer(module, suffix, tensor):
                yield f"{layer}.{name}", part

    def _in_layer(self, module: str, suffix: str, tensor: GgufTensor) -> _Entries:
        mixture, router = _MIXTURES.get(self._architecture, ("", ""))
        if mixture and module in self._stacks:
            # A stack of matrices, or a scale for each expert.
            for expert, part in enumerate(self._unstacked(tensor, 3 if suffix == "weight" else 1)):
                yield f"{mixture}.experts.{expert}.{self._stacks[module]}.{suffix}", part
        elif mixture and (module, suffix) == ("ffn_gate_up_exps", "weight"):
            for expert, part in enumerate(self._unstacked(tensor, 3)):
                half = part.shape[0] // 2
                for name, start in (("gate", 0), ("up", half)):
                    rows = part.rows(start, start + half)
                    yield f"{mixture}.experts.{expert}.{name}_proj.weight", rows
        elif mixture and module == "ffn_gate_inp_shexp":
            row = tensor.rows(0, 1) if len(tensor.shape) == 1 else tensor
            yield f"{mixture}.shared_expert_gate.{suffix}", row
        elif mixture and module == "ffn_gate_inp":
            yield f"{mixture}.{router}.{suffix}", tensor
        elif mixture and (module, suffix) == ("exp_probs_b", "bias"):
            yield f"{mixture}.experts.e_score_correction_bias", tensor
        elif (module, suffix) == ("attn_qkv", "weight") and len(tensor.shape) == 2:
            width = self._config.count("num_key_value_heads") * self._config.count("head_dim")
            end = tensor.shape[0]
            edges = (0, max(end - 2 * width, 0), max(end - width, 0), end)
            for name, start, stop in zip("qkv", edges, edges[1:], strict=False):
                yield from self._in_layer(f"attn_{name}", suffix, tensor.rows(start, stop))
        else:
            rotated = module in ("attn_q", "attn_k") and suffix == "weight"
            if rotated and self._architecture in ("llama", "granitemoe"):
                tensor = replace(tensor, interleaved=self._config.count("head_dim"))
            yield f"{self._layer.get(module, module)}.{suffix}", tensor

    def _unstacked(self, tensor: GgufTensor, dimensions: int) -> list[GgufTensor]:
        if tensor.shape[0] != self._experts or len(tensor.shape) != dimensions:
            raise CheckpointError(
                f"{tensor.name} in {tensor.path} has shape {list(tensor.weight_shape)}, "
                f"but its config implies {self._experts} experts"
            )
        return _pieces(tensor)


def stored_tensor(info: TensorInfo) -> GgufTensor:
    if info.kind in _FLOATS:
        return GgufTensor(info.name, info.path, _FLOATS[info.kind], info.shape, info.offset)
    shape = (*info.shape[:-1], info.row_bytes)
    return GgufTensor(info.name, info.path, torch.uint8, shape, info.offset, info.kind.lower())


def _pieces(whole: GgufTensor) -> list[GgufTensor]:
    """Along the first dimension."""
    count, shape = whole.shape[0], whole.shape[1:]
    size = math.prod(shape) * whole.dtype.itemsize
    return [
        GgufTensor(whole.name, whole.path, whole.dtype, shape, whole.offset + i * size, whole.kind)
        for i in range(count)
    ]
