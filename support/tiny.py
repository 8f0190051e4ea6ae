"""Tiny random checkpoints, made and saved by transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 288
WINDOW = 40
END = 1
MASK = 2
FAMILIES = ("laguna", "granitemoe", "llama", "qwen3", "qwen3_moe")
RECURRENT_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": END,
    "pad_token_id": None,
}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
SETTINGS = {
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": {**RECURRENT, **MIXTURE, "shared_expert_intermediate_size": 64},
    "laguna": {
        **MIXTURE,
        "shared_expert_intermediate_size": 64,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [4, 6, 6],
        "sliding_window": WINDOW,
        "moe_routed_scaling_factor": 2.5,
        "gating": "per-head",
        "rope_parameters": {
            "full_attention": {**YARN, "rope_theta": 5e5, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "granitemoe": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.11,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "qwen3": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    "qwen3_moe": {
        **MIXTURE,
        "mlp_only_layers": [1],
        "rope_parameters": {**YARN, "rope_theta": 1e6},
    },
}


def randomize(module, seed=0):
    """Every weight matters: norms are far from 1, and router biases from 0."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if "norm" in name:
            tensor.copy_(1 + 0.3 * noise)
        elif name.endswith("A_log"):  # some heads forget at once, and some after 1,000 tokens
            tensor.copy_(torch.linspace(-7, 1, len(tensor)))
        elif tensor.ndim == 1:
            tensor.copy_(0.2 * noise)
        else:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5 * (4 if "embed" in name else 1))
    return module.eval()


def build_model(family="laguna", seed=0, **overrides):
    settings = json.loads(json.dumps(COMMON | SETTINGS[family] | overrides))
    config = transformers.AutoConfig.for_model(family, **settings)
    return randomize(transformers.AutoModelForCausalLM.from_config(config), seed)


def write_model(folder, family="laguna", *, dtype=torch.bfloat16, shard_size="1GB", **overrides):
    build_model(family, **overrides).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    """A token for each byte, and a few longer ones."""
    specials = ["<s>", "</s>", "<mask>"]
    merges = [(a, b) for a in "abcdef" for b in "abcdef"][: VOCAB - 256 - len(specials)]
    pieces = specials + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def judge(folder):
    """The checkpoint as transformers runs it, in FP32."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def edit_tensors(folder, edit):
    """Rewrite an unsharded checkpoint; `edit` changes the dict of tensors in place."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def choose_every_expert(folder):
    """Rounding can then send no row to other experts, so that every row can be judged."""
    config = json.loads((folder / "config.json").read_text())
    if count := config.get("num_experts") or config.get("num_local_experts"):
        edit_config(folder, num_experts_per_tok=count)
    return folder


def random_tokens(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCAB, (count,), generator=generator).tolist()
