"""Write checkpoints with Laguna-S-2.1's exact layout, for machines that cannot hold the real one.

This file shares no code with Leadout's loader, so that it can serve as a check on it. Each writer
fills a temporary folder and renames it: a folder that exists is complete.
"""

import itertools
import json
import math
import string
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

Config = Mapping[str, Any]

ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4, "U32": 4}
SHARD_BYTES = 5_120_000_000
REVISIONS = ("07614121", "f8fdfcdc")

_EOS = "〈|EOS|〉"
_ADDED_TOKENS = 70
_CONTROL = {0: "〈|UNK|〉", 2: _EOS, 9: "〈|PAD|〉", 12: "〈|MASK|〉", 24: "</assistant>"}
_MARKUP = {18: "<think>", 19: "</think>", 23: "<assistant>", 25: "<tool_call>", 26: "</tool_call>"}
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</{{ m.role }}>\n"
    "{% endfor %}{% if add_generation_prompt %}<assistant>"
    "{{ '<think>' if enable_thinking | default(true) else '</think>' }}{% endif %}"
)
# Random E2M1 codes times random block scales from 64 to 448 have about this root mean square.
_SCALE_BYTES = (0x68, 0x7F)
_PACKED_RMS = 680.0


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    # Random values are uniform with this mean and standard deviation. Bytes ignore both.
    mean: float = 0.0
    std: float = 0.0

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def write_sparse_target(folder: Path, revision: str) -> Path:
    """Laguna-S-2.1-NVFP4 at one of `REVISIONS`. Tensors read as zeros and take no disk space."""
    config = target_config(revision)
    return _write_target(folder, config, target_tensors(config, revision), random=None)


def write_slice(folder: Path, layers: int = 4, vocab_size: int = 8192) -> Path:
    """The first layers of Laguna-S-2.1-NVFP4 at full width, with random weights."""
    config = target_config(REVISIONS[0], layers, vocab_size)
    tensors = target_tensors(config, REVISIONS[0])
    return _write_target(folder, config, tensors, np.random.default_rng(0))


def write_narrow(folder: Path) -> Path:
    """Three layers of Laguna-S-2.1-NVFP4 with every width cut down, and random weights."""
    config = target_config(REVISIONS[0], layers=3, vocab_size=512)
    config |= {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 1}
    config |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    config |= {"num_attention_heads": 6, "num_attention_heads_per_layer": [6, 9, 9]}
    config |= {"num_experts": 12, "max_position_embeddings": 1024}
    tensors = target_tensors(config, REVISIONS[0])
    return _write_target(folder, config, tensors, np.random.default_rng(0))


def write_xs(folder: Path) -> Path:
    """Laguna-XS-2.1-NVFP4 in its full shape, with random weights: 21.6 GB."""
    config = target_config(REVISIONS[0], layers=40)
    heads = [min(count, 64) for count in config["num_attention_heads_per_layer"]]
    config |= {"hidden_size": 2048, "intermediate_size": 8192, "num_experts_per_tok": 8}
    config |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    config["num_attention_heads_per_layer"] = heads
    config["quantization_config"]["ignore"].remove(r"re:.*\.shared_expert\.")
    tensors = (
        part
        for tensor in target_tensors(config, REVISIONS[0])
        for part in (_packed(tensor) if ".shared_expert." in tensor.name else [tensor])
    )
    return _write_target(folder, config, tensors, np.random.default_rng(0))


def write_sparse(folder: Path, config: Config, table: Mapping[str, Sequence[Any]]) -> Path:
    """Any model, from each tensor's type and shape, without a generation config."""
    tensors = [Tensor(name, dtype, tuple(shape)) for name, (dtype, shape, *_) in table.items()]
    with _staged(folder) as staging:
        _write_safetensors(staging / "model.safetensors", tensors, random=None)
        _write_json(staging / "config.json", config)
        _write_tokenizer(staging, config.get("text_config", config)["vocab_size"])
    return folder


def write_sparse_drafter(folder: Path, config: Config | None = None) -> Path:
    """By default Laguna-S-2.1-DFlash-NVFP4. Tensors read as zeros and take no disk space."""
    taps = [1, 10, 19, 29, 38, 47]
    config = config or _drafter_config(target_config(REVISIONS[0]), taps, "laguna", 16)
    return _write_drafter(folder, config, random=None)


def write_random_drafter(
    folder: Path,
    target_config: Config,
    *,
    layers: int,
    variant: Literal["laguna", "generic"],
    block_size: int = 16,
) -> Path:
    """A DFlash drafter with random BF16 weights that fits the target with this config.json."""
    last = target_config["num_hidden_layers"] - 1
    taps = sorted({round(last * (i + 1) / layers) for i in range(layers)})
    config = _drafter_config(target_config, taps, variant, block_size, layers)
    return _write_drafter(folder, config, np.random.default_rng(1))


def target_config(revision: str, layers: int = 48, vocab_size: int = 100352) -> dict[str, Any]:
    if revision not in REVISIONS:
        raise ValueError(f"revision must be one of {', '.join(REVISIONS)}, not {revision!r}")
    yarn_factor = 32.0 if revision == "07614121" else 128.0
    full = [layer % 4 == 0 for layer in range(layers)]
    return {
        "architectures": ["LagunaForCausalLM"],
        "model_type": "laguna",
        "torch_dtype": "bfloat16",
        "vocab_size": vocab_size,
        "bos_token_id": 2,
        "eos_token_id": [2, 24],
        "pad_token_id": 9,
        "tie_word_embeddings": False,
        "hidden_size": 3072,
        "intermediate_size": 12288,
        "num_hidden_layers": layers,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 48,
        "num_attention_heads_per_layer": [48 if is_full else 72 for is_full in full],
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": False,
        "gating": "per-head",
        "gating_types": ["per_head"] * layers,
        "layer_types": ["full_attention" if is_full else "sliding_attention" for is_full in full],
        "sliding_window": 512,
        "max_position_embeddings": int(8192 * yarn_factor),
        "rope_parameters": {
            "full_attention": {
                "rope_type": "yarn",
                "rope_theta": 500000.0,
                "partial_rotary_factor": 0.5,
                "factor": yarn_factor,
                "original_max_position_embeddings": 8192,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "attention_factor": 1 + 0.1 * math.log(yarn_factor),
            },
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": 10000.0,
                "partial_rotary_factor": 1.0,
            },
        },
        "mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1),
        "mlp_only_layers": [0],
        "decoder_sparse_step": 1,
        "num_experts": 256,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "norm_topk_prob": True,
        "moe_routed_scaling_factor": 2.5,
        "moe_router_logit_softcapping": 0.0,
        "moe_apply_router_weight_on_input": False,
        "quantization_config": _quantization_config(revision),
    }


def _quantization_config(revision: str) -> dict[str, Any]:
    static = {"type": "float", "symmetric": True, "dynamic": False}
    nvfp4 = static | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    ignore = ["lm_head", r"re:.*\.self_attn\.", r"re:.*\.mlp\.gate$", r"re:.*\.shared_expert\."]
    ignore += [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]
    kv_cache_scheme: dict[str, Any] | None = static | {"num_bits": 8, "strategy": "tensor"}
    if revision == "f8fdfcdc":
        ignore.append(r"re:^model\.layers\.4[0-7]\.mlp\.experts(\..*)?$")
        kv_cache_scheme = None
    group = {
        "format": "nvfp4-pack-quantized",
        "targets": ["Linear"],
        "weights": nvfp4,
        "input_activations": nvfp4 | {"dynamic": "local"},
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "nvfp4-pack-quantized",
        "config_groups": {"group_0": group},
        "ignore": ignore,
        "kv_cache_scheme": kv_cache_scheme,
    }


def target_tensors(config: Config, revision: str) -> Iterator[Tensor]:
    """Embeddings outweigh what the layers add, so each token routes to experts of its own."""
    width, experts = config["hidden_size"], config["num_experts"]
    yield Tensor("model.embed_tokens.weight", "BF16", (config["vocab_size"], width), std=1.0)
    for layer, heads in enumerate(config["num_attention_heads_per_layer"]):
        block = f"model.layers.{layer}"
        yield from _attention(block, config, heads, fused=False, gated=True)
        if revision == "07614121":
            yield Tensor(f"{block}.self_attn.k_scale", "BF16", (1,), mean=0.03, std=0.002)
            yield Tensor(f"{block}.self_attn.v_scale", "BF16", (1,), mean=0.015, std=0.001)
        if layer == 0:
            yield from _mlp(f"{block}.mlp", width, config["intermediate_size"])
            continue
        yield _linear(f"{block}.mlp.gate", experts, width)
        yield Tensor(f"{block}.mlp.experts.e_score_correction_bias", "F32", (experts,), std=0.004)
        shared_width = config["shared_expert_intermediate_size"]
        yield from _mlp(f"{block}.mlp.shared_expert", width, shared_width)
        packed = revision == "07614121" or layer < 40
        for index in range(experts):
            expert = _mlp(f"{block}.mlp.experts.{index}", width, config["moe_intermediate_size"])
            for weight in expert:
                yield from _packed(weight) if packed else [weight]
    yield _norm("model.norm", width)
    yield _linear("lm_head", config["vocab_size"], width, gain=2.0)


def _drafter_config(
    target: Config, taps: Sequence[int], variant: str, block_size: int, layers: int = 6
) -> dict[str, Any]:
    heads = max(target.get("num_attention_heads_per_layer") or [target["num_attention_heads"]])
    copied = ("hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings")
    dflash = {"mask_token_id": 12, "target_layer_ids": list(taps)}
    sizes = {"block_size": block_size, "num_target_layers": target["num_hidden_layers"]}
    common = {key: target[key] for key in copied} | {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": target.get("num_key_value_heads") or heads,
        "head_dim": target.get("head_dim") or target["hidden_size"] // heads,
        "attention_bias": False,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "torch_dtype": "bfloat16",
    }
    if variant == "generic":
        return {
            **common,
            **sizes,
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "layer_types": ["full_attention"] * layers,
            "rope_theta": 1000000.0,
            "dflash_config": dflash,
        }
    if variant != "laguna":
        raise ValueError(f"variant must be laguna or generic, not {variant!r}")
    window = target.get("sliding_window") or 512
    return common | {
        "architectures": ["DFlashLagunaForCausalLM"],
        "model_type": "laguna",
        "layer_types": ["sliding_attention"] * layers,
        "sliding_window": window,
        "sliding_windows": [window] * layers,
        "rope_theta": 500000.0,
        "gating": "per-head",
        "num_experts": 0,
        "draft_vocab_size": target["vocab_size"],
        "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in taps],
        "dflash_config": dflash | sizes | {"causal": True},
    }


def _drafter_tensors(config: Config) -> Iterator[Tensor]:
    width, taps = config["hidden_size"], len(config["dflash_config"]["target_layer_ids"])
    laguna = config["model_type"] == "laguna"
    if laguna:
        yield from (_norm(f"aux_hidden_norms.{tap}", width) for tap in range(taps))
    yield _linear("fc", width, taps * width)
    yield _norm("hidden_norm", width)
    fused = laguna and "_mlx_conversion" not in config
    for layer in range(config["num_hidden_layers"]):
        block = f"layers.{layer}"
        yield from _attention(block, config, config["num_attention_heads"], fused, laguna)
        yield from _mlp(f"{block}.mlp", width, config["intermediate_size"])
    yield _norm("norm", width)


def _attention(
    block: str, config: Config, heads: int, fused: bool, gated: bool
) -> Iterator[Tensor]:
    width, head_dim = config["hidden_size"], config["head_dim"]
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    rows = {"qkv": queries + 2 * keys} if fused else {"q": queries, "k": keys, "v": keys}
    yield _norm(f"{block}.input_layernorm", width)
    for name, count in (rows | ({"g": heads} if gated else {})).items():
        yield _linear(f"{block}.self_attn.{name}_proj", count, width)
    yield _norm(f"{block}.self_attn.q_norm", head_dim)
    yield _norm(f"{block}.self_attn.k_norm", head_dim)
    yield _linear(f"{block}.self_attn.o_proj", width, queries, gain=0.3)
    yield _norm(f"{block}.post_attention_layernorm", width)


def _mlp(module: str, width: int, inner: int) -> Iterator[Tensor]:
    yield _linear(f"{module}.gate_proj", inner, width)
    yield _linear(f"{module}.up_proj", inner, width)
    yield _linear(f"{module}.down_proj", width, inner, gain=0.7)


def _linear(module: str, rows: int, columns: int, gain: float = 1.0) -> Tensor:
    return Tensor(f"{module}.weight", "BF16", (rows, columns), std=gain / math.sqrt(columns))


def _norm(module: str, width: int) -> Tensor:
    return Tensor(f"{module}.weight", "BF16", (width,), mean=1.0, std=0.1)


def _packed(weight: Tensor) -> Iterator[Tensor]:
    """`weight` in compressed-tensors' NVFP4 layout, where the global scale divides."""
    module, (rows, columns) = weight.name.removesuffix(".weight"), weight.shape
    divisor = _PACKED_RMS / weight.std
    yield Tensor(f"{module}.weight_packed", "U8", (rows, columns // 2))
    yield Tensor(f"{module}.weight_scale", "F8_E4M3", (rows, columns // 16))
    yield Tensor(f"{module}.weight_global_scale", "F32", (), mean=divisor, std=divisor / 10)
    yield Tensor(f"{module}.input_global_scale", "F32", (), mean=200.0, std=20.0)


def _write_target(
    folder: Path, config: Config, tensors: Iterator[Tensor], random: np.random.Generator | None
) -> Path:
    shards: list[list[Tensor]] = [[]]
    total_bytes = 0
    for tensor in tensors:
        if total_bytes >= len(shards) * SHARD_BYTES:
            shards.append([])
        shards[-1].append(tensor)
        total_bytes += tensor.size_bytes
    generation = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation |= {"do_sample": True, "temperature": 1.0, "top_p": 1.0, "top_k": 20}
    generation |= {"tool_call_parser": "poolside_v1", "reasoning_parser": "poolside_v1"}
    generation["default_chat_template_kwargs"] = {"enable_thinking": True}
    with _staged(folder) as staging:
        weight_map = {}
        for number, shard in enumerate(shards, start=1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            _write_safetensors(staging / name, shard, random)
            weight_map |= {tensor.name: name for tensor in shard}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        _write_json(staging / "model.safetensors.index.json", index)
        _write_json(staging / "config.json", config)
        _write_json(staging / "generation_config.json", generation)
        _write_tokenizer(staging, config["vocab_size"])
    return folder


def _write_drafter(folder: Path, config: Config, random: np.random.Generator | None) -> Path:
    with _staged(folder) as staging:
        _write_safetensors(staging / "model.safetensors", list(_drafter_tensors(config)), random)
        _write_json(staging / "config.json", config)
    return folder


def _write_safetensors(
    path: Path, tensors: Sequence[Tensor], random: np.random.Generator | None
) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    # Widest items first keeps each tensor aligned to its item size.
    tensors = sorted(tensors, key=lambda tensor: -ITEM_BYTES[tensor.dtype])
    end = 0
    for tensor in tensors:
        span = [end, end := end + tensor.size_bytes]
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if random is None:
            file.truncate(file.tell() + end)
        else:
            file.writelines(piece for tensor in tensors for piece in _draw(tensor, random))


def _draw(tensor: Tensor, random: np.random.Generator) -> Iterator[bytes]:
    total, step = math.prod(tensor.shape), 1 << 22
    for start in range(0, total, step):
        count = min(step, total - start)
        if tensor.dtype == "U8":
            yield random.bytes(count)
        elif tensor.dtype == "F8_E4M3":
            yield random.integers(*_SCALE_BYTES, count, dtype=np.uint8).tobytes()
        else:
            unit = (random.random(count, dtype=np.float32) - 0.5) * math.sqrt(12)
            values = (tensor.mean + tensor.std * unit).astype("<f4")
            yield (values.view("<u2")[1::2] if tensor.dtype == "BF16" else values).tobytes()


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Byte-level BPE over the shortest strings of lower-case letters, with Laguna's markup ids."""
    named = _CONTROL | _MARKUP
    added = [named.get(index, f"〈|RESERVED_{index}|〉") for index in range(_ADDED_TOKENS)]
    base = added + sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = string.ascii_lowercase
    words = (
        "".join(word)
        for length in itertools.count(1)
        for word in itertools.product("Ġ" + letters, *[letters] * length)
    )
    merged = list(itertools.islice(words, vocab_size - len(base)))
    vocab = {token: index for index, token in enumerate(base + merged)}
    tokenizer = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_EOS} $A", special_tokens=[(_EOS, vocab[_EOS])]
    )
    tokenizer.add_tokens(
        [
            AddedToken(text, special=i not in _MARKUP, normalized=False)
            for i, text in enumerate(added)
        ]
    )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    roles = {"bos_token": _EOS, "eos_token": _EOS, "pad_token": named[9], "mask_token": named[12]}
    settings = roles | {"tokenizer_class": "PreTrainedTokenizerFast"}
    _write_json(folder / "tokenizer_config.json", settings)
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE, encoding="utf-8")


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A folder that replaces `folder`, which must be absent or empty, if the block succeeds."""
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        staging = Path(scratch, "checkpoint")
        staging.mkdir()
        yield staging
        staging.replace(folder)
