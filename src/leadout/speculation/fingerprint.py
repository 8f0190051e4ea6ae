"""What a drafter remembers of the weights that it was trained for.

It takes a few kilobytes to compute, and is the same in every quantisation and in GGUF. The norms
are never quantised and change with any full fine-tune. The embedding turns with the residual
stream. A LoRA that leaves both alone goes unnoticed.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from leadout.models.layout import ModelLayout

FINGERPRINT_KEY = "leadout_target_fingerprint"

_VERSION = 1
_ROWS, _COLUMNS = 4, 16
# Four-bit embeddings stay above 0.99, and unrelated ones are near 0.
_LEAST_COSINE = 0.95


def fingerprint(target: ModelLayout) -> dict[str, Any]:
    layers = [target.layers[index] for index in (0, len(target.layers) // 2, -1)]
    norms = [target.final_norm, *(layer.mlp_norm for layer in layers)]
    weights = torch.cat([norm.read().weight for norm in norms]).bfloat16()
    rows = (target.vocab_size * (index + 1) // (_ROWS + 4) for index in range(_ROWS))
    sample = [target.embedding.rows(row, row + 1).read().dequantize()[0, :_COLUMNS] for row in rows]
    return {
        "version": _VERSION,
        "norms_sha256": hashlib.sha256(weights.view(torch.int16).numpy().tobytes()).hexdigest(),
        "embedding_sample": [float(f"{value:.3g}") for value in torch.cat(sample).tolist()],
    }


def mismatch(drafter_config: Mapping[str, Any], target: ModelLayout) -> str | None:
    """How the target differs from the drafter's own, if it has a fingerprint that can be read.

    The target's weights must be on this machine.
    """
    if not (theirs := _stored(drafter_config)):
        return None
    ours = fingerprint(target)
    try:
        samples = torch.tensor([each["embedding_sample"] for each in (ours, theirs)]).float()
    except (KeyError, TypeError, ValueError, RuntimeError):
        return "its fingerprint of the target is damaged"
    if samples[0] @ samples[1] < _LEAST_COSINE * samples.norm(dim=1).prod():
        return "the embedding is another, as in a different or a rotated model"
    if theirs.get("norms_sha256") != ours["norms_sha256"]:
        return "the norms differ, as after fine-tuning"
    return None


def matches(drafter_config: Mapping[str, Any], target: ModelLayout) -> bool:
    """Whether the drafter is known to be the target's own. Without a fingerprint it is not."""
    return _stored(drafter_config) is not None and mismatch(drafter_config, target) is None


def _stored(drafter_config: Mapping[str, Any]) -> dict[str, Any] | None:
    stored = drafter_config.get(FINGERPRINT_KEY)
    return stored if isinstance(stored, dict) and stored.get("version") == _VERSION else None
