"""Tiny GGUF files, written by the `gguf` package in the layout of llama.cpp's converter."""

import json
import math
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from support import tiny

# K-quants need rows of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
PLAIN_ROTARY = {"rope_type": "default", "rope_theta": 5e5}
SHAPES = {
    "laguna": {
        **WIDE,
        "num_experts": 4,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
        "num_attention_heads_per_layer": [4, 8, 8],
    },
    "granitemoe": {**WIDE, "num_key_value_heads": 2, "num_local_experts": 4},
    "llama": WIDE,
    "qwen3": {**WIDE, "use_sliding_window": False, "rope_parameters": PLAIN_ROTARY},
    "qwen3_moe": {
        **WIDE,
        "num_experts": 4,
        "moe_intermediate_size": 256,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "rope_parameters": {**tiny.YARN, "rope_theta": 5e5},
    },
}
# Where a block's FP16 factors stand, and values that give weights of a usual size.
FACTORS = {
    Type.Q4_1: (0, [8e-3, -6e-2]),
    Type.Q5_0: (0, [4e-3]),
    Type.Q5_1: (0, [4e-3, -6e-2]),
    Type.Q2_K: (80, [3e-3, 45e-4]),
    Type.Q3_K: (108, [1e-3]),
    Type.Q4_K: (0, [2e-4, 15e-4]),
    Type.Q5_K: (0, [1e-4, 15e-4]),
    Type.Q6_K: (208, [4e-5]),
    Type.IQ4_NL: (0, [6e-4]),
    Type.IQ4_XS: (0, [3e-5]),
    Type.IQ2_XXS: (0, [8e-4]),
    Type.IQ2_XS: (0, [8e-4]),
    Type.IQ2_S: (0, [8e-4]),
    Type.IQ3_XXS: (0, [3e-4]),
    Type.IQ3_S: (0, [3e-4]),
}


def random_blocks(kind, shape, generator):
    """The package has no quantiser for most types, but any bytes are valid ones."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    if kind == Type.NVFP4:
        blocks[..., :4] = generator.integers(0, 20, blocks[..., :4].shape)
    elif kind == Type.MXFP4:
        blocks[..., 0] = generator.integers(119, 123, blocks.shape[:-1])
    else:
        start, factors = FACTORS[kind]
        each = (*blocks.shape[:-1], 1)
        factors = factors * generator.uniform(0.5, 1.5, each) * generator.choice([-1, 1], each)
        blocks[..., start : start + 2 * factors.shape[-1]] = factors.astype("f2").view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def writer_with(path, architecture, keys, **options):
    """Keys without a dot in front get no prefix."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        key = architecture + key if key.startswith(".") else key
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, tuple):
            writer.add_key_value(key, *value)
        elif value is not None:
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    return writer


def write(path, architecture, keys, tensors=(), **options):
    """`tensors` are (name, array, type)."""
    writer = writer_with(path, architecture, keys, **options)
    for name, array, kind in tensors:
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_in_turn(path, architecture, keys, tensors, fill=None):
    """`tensors` are (name, shape, type), and `fill` gives each one's array. Else they are holes."""
    writer, names, size = writer_with(path, architecture, keys), [], 0
    for name, shape, kind in tensors:
        shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        size += writer.ggml_pad(math.prod(shape), writer.data_alignment)
        names.append(name)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    size += writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    for name in names if fill else ():
        writer.write_tensor_data(fill(name))
    writer.close()
    with path.open("r+b") as file:
        file.truncate(size)
    return path


def read(path):
    """The keys with their types, and the tensors, as `write` takes them."""
    reader = gguf.GGUFReader(path)
    keys = {
        key: (field.contents(), *field.types)
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }
    return keys, [(t.name, np.array(t.data), t.tensor_type) for t in reader.tensors]


def rewrite(path, output, changes, edit=lambda tensors: tensors, **options):
    """A change to `None` removes the key."""
    keys, tensors = read(path)
    architecture = keys.pop("general.architecture")[0]
    changes = {architecture + k if k[0] == "." else k: v for k, v in changes.items()}
    architecture = changes.pop("general.architecture", architecture)
    return write(output, architecture, keys | changes, edit(tensors), **options)


def vocabulary(folder):
    stored = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(stored["vocab"], key=stored["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 3),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": tiny.END,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def convert(folder, family, kinds, *, every_expert=False):
    """Writes model.gguf, whose matrices take `kinds` in turn, and a folder of the same weights."""
    tiny.write_model(folder, family, dtype=torch.float32, **SHAPES[family])
    if every_expert:
        tiny.choose_every_expert(folder)
    config = json.loads((folder / "config.json").read_text())
    generator, written = np.random.default_rng(0), []
    architecture = family.replace("_", "")
    [known] = [
        each
        for each, name in gguf.MODEL_ARCH_NAMES.items()
        if name == ("afmoe" if family == "laguna" else architecture)
    ]
    names = gguf.get_tensor_name_map(known, 3)

    def store(name, views):
        """`views` of the checkpoint's tensors take the values that the file then stands for."""
        if family in ("llama", "granitemoe") and re.search(r"attn_[qk]\.", name):
            views = [views[0].view(-1, 2, 32, 256).transpose(1, 2)]
        shape = (len(views),) * ("exps" in name) + (-1,) * (views[0].ndim > 1)
        array = torch.stack(views).reshape(*shape, views[0].shape[-1]).numpy()
        kind = kinds[len(written) % len(kinds)] if array.ndim > 1 else Type.F32
        kind = Type.F32 if "gate_inp" in name else kind
        if kind in (*FACTORS, Type.NVFP4):
            data = random_blocks(kind, array.shape, generator)
        else:
            data = gguf.quantize(array, kind)
        written.append((name, data, kind))
        exact = torch.from_numpy(gguf.dequantize(data, kind).copy()).view(len(views), -1)
        if kind == Type.NVFP4 and name.startswith("blk") and "attn_gate" not in name:
            scales = generator.uniform(0.5, 1.5, len(views)).astype("f4")
            written.append((name.replace("weight", "scale"), scales, Type.F32))
            exact *= torch.from_numpy(scales)[:, None]
        for view, values in zip(views, exact, strict=True):
            view.copy_(values.view(view.shape))

    def store_all(tensors):
        for name in sorted(tensors):
            tensor, layer = tensors[name], "blk." + "".join(name.split(".")[2:3])
            if "input_linear" in name:
                for role, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                    store(f"{layer}.ffn_{role}_exps.weight", list(half))
            elif "output_linear" in name:
                store(f"{layer}.ffn_down_exps.weight", list(tensor))
            elif role := re.search(r"experts\.0\.(\w+)_proj", name):
                stack = [tensors[name.replace("experts.0", f"experts.{e}")] for e in range(4)]
                store(f"{layer}.ffn_{role[1]}_exps.weight", stack)
            elif "g_proj" in name:
                store(f"{layer}.attn_gate.weight", [tensor])
            elif "e_score" in name:
                store(f"{layer}.exp_probs_b.bias", [tensor])
            elif "post_attention" in name:
                store(f"{layer}.ffn_norm.weight", [tensor])
            elif "mlp.experts." not in name:
                store(names.get_name(name, try_suffixes=[".weight"]), [tensor])

    tiny.edit_tensors(folder, store_all)
    if family == "llama":
        plain = 5e5 ** -(torch.arange(0, 64, 2) / 64)
        divisors = plain / tiny.judge(folder).model.rotary_emb.inv_freq
        written.append(("rope_freqs.weight", divisors.numpy(), Type.F32))
    keys = _keys(family, config) | vocabulary(folder)
    return write(folder / "model.gguf", architecture, keys, written)


def _keys(family, config):
    keys = {
        ".block_count": 3,
        ".context_length": 4096,
        ".embedding_length": 256,
        ".feed_forward_length": 256,
        ".attention.head_count": config.get("num_attention_heads_per_layer", 4),
        ".attention.head_count_kv": 2,
        ".attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        ".rope.freq_base": 1e4 if family == "granitemoe" else 5e5,
    }
    if family not in ("llama", "qwen3"):
        keys |= {".expert_count": 4, ".expert_used_count": config["num_experts_per_tok"]}
    if family == "qwen3_moe":
        keys |= {".expert_feed_forward_length": 256, ".rope.scaling.type": "yarn"}
        keys |= {".rope.scaling.factor": 8.0, ".rope.scaling.original_context_length": 512}
    if family == "granitemoe":
        scales = {"attention.scale": 0.11, "embedding_scale": 3.0, "residual_scale": 0.6}
        keys |= {f".{key}": value for key, value in scales.items()} | {".logit_scale": 2.0}
    if family == "laguna":
        keys |= {
            ".attention.key_length": 64,
            ".attention.value_length": 64,
            ".attention.sliding_window": tiny.WINDOW,
            ".rope.dimension_count": 32,
            ".rope.freq_base_swa": 1e4,
            ".rope.dimension_count_swa": 64,
            ".rope.scaling.type": "yarn",
            ".rope.scaling.factor": 8.0,
            ".rope.scaling.original_context_length": 512,
            ".rope.scaling.yarn_attn_factor": 1.0,
            ".leading_dense_block_count": 1,
            ".expert_feed_forward_length": 256,
            ".expert_shared_feed_forward_length": 256,
            ".expert_gating_func": 2,
            ".expert_weights_norm": True,
            ".expert_weights_scale": 2.5,
        }
    return keys


def sentence_piece():
    """The keys of a small vocabulary that falls back to bytes."""
    words = ["▁the", "th", "▁▁", "he", "the", "en", "then", "▁t", "12", *"▁then12é"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(words),
        "tokenizer.ggml.scores": [0.0] * 259 + [float(i * 7 % 17 - 17) for i in range(len(words))],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
