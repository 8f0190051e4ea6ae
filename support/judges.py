"""NVFP4 as compressed-tensors writes it, and DFlash drafters made of code that is not ours."""

import json

import torch
from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from safetensors.torch import save_file
from torch import nn
from transformers import LagunaConfig, Qwen3Config
from transformers.models.laguna import modeling_laguna as laguna

from support import tiny

BLOCK = 8
DRAFT_WINDOW = 24
# The last one is the target's last layer.
TAPS = [0, 2]
SHAPE = {**tiny.COMMON, "num_hidden_layers": 2, "sliding_window": DRAFT_WINDOW}
DFLASH = {"block_size": BLOCK, "mask_token_id": tiny.MASK, "target_layer_ids": TAPS}
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 6}


def compress(weight, stretch=1):
    """The packed tensors by their suffixes. `stretch` makes the global scale that much smaller."""
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    blocks = weight.unflatten(1, (-1, 16))
    global_scale = generate_gparam(weight.min(), weight.max()) / stretch
    scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, global_scale)
    state = {"weight": weight, "weight_scale": scale, "weight_global_scale": global_scale}
    return NVFP4PackedCompressor.compress({**state, "weight_zero_point": zero}, scheme)


def decompress(packed):
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    return NVFP4PackedCompressor.decompress(dict(packed), scheme)["weight"]


def target_features(target, tokens):
    """The residual stream after each tapped layer, before any final norm."""
    features = []
    hooks = [
        target.model.layers[tap].register_forward_hook(lambda _, __, out: features.append(out[0]))
        for tap in TAPS
    ]
    target(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return features


def draft_block(target, anchor, depth):
    return target.model.embed_tokens(torch.tensor([anchor] + [tiny.MASK] * depth))


class GenericDrafter:
    kind, own_settings = DFlashDraftModel, DFLASH

    def __init__(self, folder, layer_types=("sliding_attention", "full_attention"), **settings):
        config = Qwen3Config(
            **SHAPE,
            use_sliding_window=True,
            layer_types=list(layer_types),
            num_target_layers=3,
            dflash_config=self.own_settings,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            **settings,
        )
        self.model = self.randomized(self.kind(config))
        self.model.save_pretrained(folder)
        self.folder = folder

    def randomized(self, model):
        return tiny.randomize(model, seed=1)

    def logits(self, target, context, anchor, depth=BLOCK - 1):
        return target.lm_head(self.final_rows(target, context, anchor, depth))

    def final_rows(self, target, context, anchor, depth):
        hidden = self.model(
            position_ids=torch.arange(len(context) + depth + 1)[None],
            noise_embedding=draft_block(target, anchor, depth)[None],
            target_hidden=torch.cat(target_features(target, context), -1)[None],
        )
        return hidden[0, 1:]


class SecondDrafter(GenericDrafter):
    """DFlash2."""

    kind, own_settings = DFlash2DraftModel, DFLASH | DFLASH2

    @torch.no_grad()
    def randomized(self, model):
        """The selector overrules about half of the likeliest tokens. Codebooks are held in BF16."""
        for name, tensor in super().randomized(model).named_parameters():
            if "base_kernel" in name:
                tensor.mul_(4)
            elif "kernel_projection" in name:
                tensor.mul_(0.3)
            elif "codebook" in name:
                tensor.copy_((1.5 * tensor).bfloat16())
        return model

    def path(self, target, context, anchor, depth=BLOCK - 1):
        rows = self.final_rows(target, context, anchor, depth)[None]
        return self.model.propose(rows, torch.tensor([anchor]), target.lm_head, 0)[0][0].tolist()


class LagunaDrafter(nn.Module):
    """Each layer is fed the context and then the block, and only the block's rows are kept."""

    def __init__(self, folder):
        super().__init__()
        rotary = {"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 1.0}
        shape = {**SHAPE, "layer_types": ["sliding_attention"] * 2, "gating": "per-head"}
        config = LagunaConfig(
            **shape, mlp_layer_types=["dense"] * 2, rope_parameters={"sliding_attention": rotary}
        )
        config._attn_implementation = "eager"
        width = config.hidden_size
        self.layers = nn.ModuleList(laguna.LagunaDecoderLayer(config, i) for i in range(2))
        self.aux_hidden_norms = nn.ModuleList(laguna.LagunaRMSNorm(width) for _ in TAPS)
        self.hidden_norm, self.norm = laguna.LagunaRMSNorm(width), laguna.LagunaRMSNorm(width)
        self.fc = nn.Linear(len(TAPS) * width, width, bias=False)
        tensors = dict(tiny.randomize(self, seed=1).state_dict())
        self.rotary = laguna.LagunaRotaryEmbedding(config)
        for module in ("layers.0.self_attn", "layers.1.self_attn"):
            parts = [tensors.pop(f"{module}.{name}_proj.weight") for name in "qkv"]
            tensors[f"{module}.qkv_proj.weight"] = torch.cat(parts)
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        saved = {
            **shape,
            "architectures": ["DFlashLagunaForCausalLM"],
            "model_type": "laguna",
            "rope_theta": 5e5,
            "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in TAPS],
            "dflash_config": {**DFLASH, "num_target_layers": 3, "causal": True},
        }
        (folder / "config.json").write_text(json.dumps(saved))
        self.folder = folder

    def logits(self, target, context, anchor, depth=BLOCK - 1):
        taps = zip(self.aux_hidden_norms, target_features(target, context), strict=True)
        fused = self.hidden_norm(self.fc(torch.cat([norm(tap) for norm, tap in taps], -1)))
        block = draft_block(target, anchor, depth)
        positions = torch.arange(len(context) + depth + 1)
        distances = positions[:, None] - positions
        mask = torch.where((distances >= 0) & (distances < DRAFT_WINDOW), 0, -torch.inf)
        turns = self.rotary(block, positions[None], "sliding_attention")
        for layer in self.layers:
            rows = torch.cat([fused, block])[None]
            block = layer(rows, mask[None, None], position_embeddings=turns)[0, len(context) :]
        return target.lm_head(self.norm(block[1:]))
