"""The user's limits on speculation: vLLM's `--speculative-config`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from leadout.errors import OptionError

log = logging.getLogger(__name__)

MAX_DEPTH = 63

_TYPES: Mapping[str, tuple[type, ...]] = {
    "method": (str,),
    "model": (str,),
    "revision": (str,),
    "num_speculative_tokens": (int,),
    "min_confidence": (int, float),
    "adaptive": (bool,),
    "quantization": (str,),
}
# These tune vLLM's drafters, and a draft never changes the output.
_WITHOUT_EFFECT = frozenset(
    {
        "attention_backend",
        "code_revision",
        "disable_eagle_block_drop",
        "disable_lookahead_block_hashes",
        "disable_padded_drafter_batch",
        "draft_lm_head_quantization",
        "draft_load_config",
        "draft_sample_method",
        "draft_tensor_parallel_size",
        "enable_adaptive_verification",
        "enforce_eager",
        "kv_cache_dtype",
        "max_model_len",
        "moe_backend",
        "num_speculative_tokens_per_batch_size",
        "parallel_drafting",
        "prompt_lookup_max",
        "prompt_lookup_min",
        "rejection_sample_method",
        "use_local_argmax_reduction",
    }
)
# These keep drafts that the model would not have chosen.
_LOSSY_VERIFICATION = ("synthetic", "fly")


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    # `None` is copy drafting, together with `model` or else the checkpoint's own drafter.
    method: Literal["dflash", "ngram", "none"] | None = None
    model: str | None = None
    revision: str | None = None
    # A ceiling on the depth, or the depth itself when `adaptive` is off.
    num_speculative_tokens: int | None = None
    # A draft ends before its first token of lower confidence (llama.cpp's --spec-draft-p-min).
    min_confidence: float = 0.0
    adaptive: bool = True
    quantization: Literal["nvfp4", "8bit", "none"] = "nvfp4"

    def __post_init__(self) -> None:
        if self.method not in (None, "dflash", "ngram", "none"):
            raise OptionError(
                f"speculative method {self.method!r} is not supported; use dflash, ngram or none"
            )
        if self.quantization not in ("nvfp4", "8bit", "none"):
            raise OptionError(
                f"drafter quantization {self.quantization!r} is not one of nvfp4, 8bit, none"
            )
        depth = self.num_speculative_tokens
        if depth is not None and not 0 <= depth <= MAX_DEPTH:
            raise OptionError(f"num_speculative_tokens must be from 0 to {MAX_DEPTH}, not {depth}")
        if not 0 <= self.min_confidence <= 1:
            raise OptionError(f"min_confidence must be from 0 to 1, not {self.min_confidence}")
        if self.model is not None and self.method in ("ngram", "none"):
            raise OptionError(f"speculative method {self.method!r} takes no drafter model")

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "SpeculativeConfig":
        """Read the decoded JSON of `--speculative-config`."""
        if (method := settings.get("rejection_sample_method")) in _LOSSY_VERIFICATION:
            raise OptionError(
                f"rejection_sample_method {method!r} is not supported: only drafts that the model "
                "agrees with are kept; leave the setting out"
            )
        if ignored := sorted(_WITHOUT_EFFECT.intersection(settings)):
            log.warning("Speculative settings that have no effect: %s", ", ".join(ignored))
        known = {k: v for k, v in settings.items() if k not in _WITHOUT_EFFECT and v is not None}
        for key, value in known.items():
            if key not in _TYPES:
                raise OptionError(
                    f"unknown speculative setting {key!r}; the settings are {', '.join(_TYPES)}"
                )
            if type(value) not in _TYPES[key]:
                raise OptionError(
                    f"speculative setting {key!r} must be a JSON "
                    f"{_TYPES[key][-1].__name__}, not {value!r}"
                )
        if known.get("model") == "ngram":  # vLLM's older way to name the method
            known["method"] = known.pop("model")
        return cls(**known)
