"""A new drafter: its config, and first weights of the shapes that the server would look for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leadout.backends.paging import STATE
from leadout.checkpoints.catalog import Catalog
from leadout.checkpoints.config import Config
from leadout.checkpoints.tensors import StoredTensor
from leadout.models.families import dflash
from leadout.models.layout import DFlashLayout, ModelLayout
from leadout.models.parts import Parts
from leadout.tools.train.head_start import head_start
from leadout.tools.train.statistics import ReplyStatistics

_MOST_TAPS = 6
# The kernels work on multiples of this.
_UNIT = 32
# As in the published drafters.
_DFLASH2_SIZES = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_top_k": 16}
_MOST_RANK = 256


@dataclass(frozen=True, kw_only=True)
class DrafterShape:
    layers: int
    block_size: int
    draft_vocab_size: int

    @property
    def is_shallow(self) -> bool:
        """Then it makes little of early layers or distant tokens, and they only slow a step."""
        return self.layers <= 2

    @property
    def most_window(self) -> int:
        return 64 if self.is_shallow else 512

    def taps(self, target: ModelLayout) -> list[int]:
        """They end with the last layer, whose output gives the model's own distribution."""
        last = len(target.layers) - 1
        count, first = min(self.layers, _MOST_TAPS, last + 1), last // 8
        if self.is_shallow:
            count, first = 2, last * 4 // 5
        return sorted({last - (last - first) * i // max(count - 1, 1) for i in range(count)})


def new_drafter(
    target: ModelLayout, shape: DrafterShape, statistics: ReplyStatistics
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = _config(target, shape, statistics)
    tensors = _random_tensors(config, target, statistics)
    if shape.is_shallow:
        tensors |= head_start(tensors, _describe(config, target)[0], target, statistics)
    return config, tensors


def _config(
    target: ModelLayout, shape: DrafterShape, statistics: ReplyStatistics
) -> dict[str, Any]:
    """Laguna's own kind for Laguna, and the generic kind for the rest.

    Every layer slides and is causal, so acceptance holds at any length and any depth is valid.
    """
    attention = next(each.attention for each in target.layers if each.mixer.cache_group != STATE)
    head_dim, hidden = attention.head_dim, target.hidden_size
    heads, kv_heads = attention.shape.queries // head_dim, attention.cached_heads
    if shape.is_shallow:
        # All that a mask learns of its anchor and of the last features passes through the values.
        heads = kv_heads = math.ceil(hidden / head_dim)
    taps = shape.taps(target)
    kind: dict[str, Any] = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "use_sliding_window": True,
        "max_window_layers": 0,
        "num_target_layers": len(target.layers),
        "block_size": shape.block_size,
    }
    if target.model_type == "laguna":
        kind = {
            "architectures": ["DFlashLagunaForCausalLM"],
            "model_type": "laguna",
            "gating": "per-head",
            "num_experts": 0,
            "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in taps],
        }
    return kind | {
        "torch_dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": math.ceil((2 if shape.is_shallow else 3) * hidden / _UNIT) * _UNIT,
        "hidden_act": "silu",
        "num_hidden_layers": shape.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "layer_types": ["sliding_attention"] * shape.layers,
        "sliding_window": max(min(statistics.window, shape.most_window), shape.block_size),
        "rope_theta": 10000.0,
        "max_position_embeddings": target.max_positions,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": shape.draft_vocab_size,
        "dflash_config": {
            "block_size": shape.block_size,
            "mask_token_id": statistics.mask_token,
            "num_target_layers": len(target.layers),
            "target_layer_ids": taps,
            "causal": True,
        },
    }


def _random_tensors(
    config: dict[str, Any], target: ModelLayout, statistics: ReplyStatistics
) -> dict[str, Tensor]:
    """A reduced head is for the commonest tokens."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, stored in _describe(config, target)[1].items():
        if len(stored.shape) == 1:
            tensors[name] = torch.ones(stored.shape)
        else:
            # A block starts by adding little, so that it does not drown the embeddings.
            gain = {"o_proj": 0.3, "down_proj": 0.1}.get(name.split(".")[-2], 1.0)
            noise = torch.randn(stored.shape, generator=generator)
            tensors[name] = noise * gain / math.sqrt(stored.shape[1])
    if "aux_hidden_norms.0.weight" not in tensors:
        tensors["fc.weight"] /= statistics.tap_sizes.repeat_interleave(target.hidden_size)
    # Logits of about unit spread, whatever the size of the head's weights.
    spread = target.head.rows(0, min(target.vocab_size, 256)).read().dequantize().norm(dim=1).mean()
    own = target.final_norm.read().weight.abs().mean() * target.logit_scale
    tensors["norm.weight"] *= min(2 / float(spread), float(own))
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    if "d2t" in tensors:
        size, counts = len(tensors["d2t"]), statistics.counts
        kept = counts.argsort(descending=True, stable=True)[:size].sort().values
        tensors["d2t"] = kept - torch.arange(size)
        tensors["t2d"] = torch.zeros(len(counts), dtype=torch.bool).index_fill_(0, kept, True)
    return tensors


def as_dflash2(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], target: ModelLayout
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A DFlash drafter with convolutions and a selector that change none of its drafts yet."""
    kind = (
        "DFlash2LagunaForCausalLM" if config.get("model_type") == "laguna" else "DFlash2DraftModel"
    )
    sizes = _DFLASH2_SIZES | {"selector_rank": min(_MOST_RANK, target.hidden_size)}
    own = (config.get("dflash_config") or {}) | sizes
    config = {**config, "architectures": [kind], "dflash_config": own}
    generator, added = torch.Generator().manual_seed(1), {}
    for name, stored in _describe(config, target)[1].items():
        if name.endswith(("kernel_projection.weight", "successor_codebook")):
            added[name] = torch.zeros(stored.shape)
        elif name.endswith("predecessor_codebook"):
            added[name] = torch.ones(stored.shape)
        elif name.endswith("base_kernel"):
            added[name] = torch.zeros(stored.shape).index_fill_(1, torch.tensor([0]), 1)
        elif name.endswith("hidden_projection.weight"):
            # Scores of about unit spread for codebooks of unit size.
            size = tensors["norm.weight"].float().norm() * math.sqrt(stored.shape[0])
            added[name] = torch.randn(stored.shape, generator=generator) / size
    return config, {**tensors} | {name: tensor.bfloat16() for name, tensor in added.items()}


def _describe(
    config: dict[str, Any], target: ModelLayout
) -> tuple[DFlashLayout, dict[str, StoredTensor]]:
    """With the tensors that it needs."""
    catalog = _Inventory(fused=config.get("model_type") == "laguna")
    parts = Parts(Config(config, "the new drafter"), catalog, root="")
    return dflash.describe(parts, target), catalog.asked


class _Inventory(Catalog):
    """It has every tensor that is needed, and none that is optional."""

    def __init__(self, *, fused: bool) -> None:
        self.asked: dict[str, StoredTensor] = {}
        self._fused = fused
        super().__init__("the new drafter", {})

    def has_matrix(self, module: str) -> bool:
        return self._fused and module.endswith(".qkv_proj")

    def tensor(
        self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
    ) -> StoredTensor:
        return self.asked.setdefault(name, StoredTensor(name, Path(), dtypes[0], shape, 0))
