"""Files in the exact layouts of Qwen3.6-35B-A3B, with no weights or with random ones."""

import math
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from support import ggufs

WIDTH, EXPERTS, INNER = 2048, 256, 512
KEYS = {
    ".context_length": 262_144,
    ".embedding_length": WIDTH,
    ".attention.head_count": 16,
    ".attention.head_count_kv": 2,
    ".attention.key_length": 256,
    ".attention.value_length": 256,
    ".attention.layer_norm_rms_epsilon": 1e-6,
    ".rope.dimension_count": 64,
    ".rope.dimension_sections": [11, 11, 10, 0],
    ".rope.freq_base": 1e7,
    ".expert_count": EXPERTS,
    ".expert_used_count": 8,
    ".expert_feed_forward_length": INNER,
    ".expert_shared_feed_forward_length": INNER,
    ".full_attention_interval": 4,
    ".ssm.conv_kernel": 4,
    ".ssm.group_count": 16,
    ".ssm.inner_size": 4096,
    ".ssm.state_size": 128,
    ".ssm.time_step_rank": 32,
}
_DELTA_NET = {
    "attn_qkv.weight": ((8192, WIDTH), Type.Q8_0),
    "attn_gate.weight": ((4096, WIDTH), Type.Q8_0),
    "ssm_out.weight": ((WIDTH, 4096), Type.Q8_0),
    "ssm_alpha.weight": ((32, WIDTH), Type.F32),
    "ssm_beta.weight": ((32, WIDTH), Type.F32),
    "ssm_conv1d.weight": ((8192, 4), Type.F32),
    "ssm_norm.weight": ((128,), Type.F32),
    "ssm_dt.bias": ((32,), Type.F32),
    "ssm_a": ((32,), Type.F32),
}
_ATTENTION = {
    "attn_q.weight": ((8192, WIDTH), Type.Q8_0),
    "attn_k.weight": ((512, WIDTH), Type.Q8_0),
    "attn_v.weight": ((512, WIDTH), Type.Q8_0),
    "attn_output.weight": ((WIDTH, 4096), Type.Q8_0),
    "attn_q_norm.weight": ((256,), Type.F32),
    "attn_k_norm.weight": ((256,), Type.F32),
}
_EVERY_LAYER = {
    "attn_norm.weight": ((WIDTH,), Type.F32),
    "post_attention_norm.weight": ((WIDTH,), Type.F32),
    "ffn_gate_inp.weight": ((EXPERTS, WIDTH), Type.F32),
    "ffn_gate_inp_shexp.weight": ((WIDTH,), Type.F32),
    "ffn_gate_exps.weight": ((EXPERTS, INNER, WIDTH), Type.Q4_K),
    "ffn_up_exps.weight": ((EXPERTS, INNER, WIDTH), Type.Q4_K),
    "ffn_down_exps.weight": ((EXPERTS, WIDTH, INNER), Type.Q5_K),
    "ffn_gate_shexp.weight": ((INNER, WIDTH), Type.Q8_0),
    "ffn_up_shexp.weight": ((INNER, WIDTH), Type.Q8_0),
    "ffn_down_shexp.weight": ((WIDTH, INNER), Type.Q8_0),
}
_MTP = {
    "nextn.eh_proj.weight": ((WIDTH, 2 * WIDTH), Type.Q8_0),
    **{f"nextn.{n}.weight": ((WIDTH,), Type.F32) for n in ("enorm", "hnorm", "shared_head_norm")},
}
_FP8_MODULE = re.compile(r"(in_proj_qkv|in_proj_z|out_proj|self_attn\.\w_proj)\.weight")
_NVFP4_MODULE = re.compile(r"(gate_proj|up_proj|down_proj|lm_head)\.weight")


def gguf_tensors(layers=40, vocabulary=248_320, *, mtp=False):
    """The shapes and types of unsloth's UD-Q4_K_M."""
    table = {
        "token_embd.weight": ((vocabulary, WIDTH), Type.Q8_0),
        "output.weight": ((vocabulary, WIDTH), Type.Q6_K),
        "output_norm.weight": ((WIDTH,), Type.F32),
    }
    for layer in range(layers + mtp):
        own = _ATTENTION | _MTP if layer == layers else _ATTENTION if layer % 4 == 3 else _DELTA_NET
        table |= {f"blk.{layer}.{name}": each for name, each in (own | _EVERY_LAYER).items()}
    return table


def write_gguf(path, tokenizer, layers=40, vocabulary=248_320, *, mtp=False, random=False):
    """`tokenizer` is its keys. Unless they are random, the tensors take no disk space."""
    keys = {".block_count": layers + mtp, ".nextn_predict_layers": int(mtp) or None}
    table = gguf_tensors(layers, vocabulary, mtp=mtp)
    generator = np.random.default_rng(0)

    def fill(name):
        array = _random(name, *table[name], generator)
        if name == "output.weight":  # ik_llama.cpp refuses a reply with broken UTF-8
            array[[not token.isascii() for token in tokenizer["tokenizer.ggml.tokens"]]] = 0
        return array

    tensors = ((name, *each) for name, each in table.items())
    return ggufs.write_in_turn(path, "qwen35moe", KEYS | keys | tokenizer, tensors, random and fill)


def _random(name, shape, kind, generator):
    if kind not in (Type.F32, Type.Q8_0):
        return ggufs.random_blocks(kind, shape, generator)
    if name.endswith("ssm_a"):
        return -np.logspace(-3, 0, shape[0], dtype=np.float32)
    values = generator.standard_normal(shape, np.float32)
    # A large embedding keeps the rows apart, so that they spread over the experts.
    size = 30 if "embd" in name else 1 / math.sqrt(shape[-1])
    return gguf.quantize(1 + values / 10 if "norm" in name else values * size, kind)


def unstacked(table):
    """A table of safetensors, with a matrix for each expert."""
    for name, (dtype, shape) in table.items():
        module, _, stack = name.rpartition(".")
        if not module.endswith(".experts") or name.startswith("mtp."):
            yield name, (dtype, shape)
            continue
        parts = ["down_proj"] if stack == "down_proj" else ["gate_proj", "up_proj"]
        for expert in range(shape[0]):
            for part in parts:
                yield (
                    f"{module}.{expert}.{part}.weight",
                    (dtype, [shape[1] // len(parts), shape[2]]),
                )


def as_modelopt(table):
    """A BF16 table, as NVIDIA quantises it: FP8 mixers, NVFP4 MLPs and head, and MTP as it was."""
    found = {}
    for name, (dtype, shape) in unstacked(table):
        module, is_text = name.removesuffix(".weight"), not name.startswith(("mtp", "model.visual"))
        found[name] = dtype, shape
        if is_text and _FP8_MODULE.search(name):
            found[name] = "F8_E4M3", shape
            found |= {f"{module}.{each}": ("F32", []) for each in ("weight_scale", "input_scale")}
        elif is_text and _NVFP4_MODULE.search(name):
            found[name] = "U8", [shape[0], shape[1] // 2]
            found[f"{module}.weight_scale"] = "F8_E4M3", [shape[0], shape[1] // 16]
            found |= {f"{module}.{each}": ("F32", []) for each in ("weight_scale_2", "input_scale")}
    return found


def drafter_table(config):
    """The tensors that the `dflash` package makes for a config."""
    import torch
    from dflash import model
    from transformers import Qwen3Config

    with torch.device("meta"):
        built = getattr(model, config["architectures"][0])(Qwen3Config(**config))
    return {name: ("BF16", tensor.shape) for name, tensor in built.state_dict().items()}
