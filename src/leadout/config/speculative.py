"""The user's limits on speculation: vLLM's `--speculative-config`."""

import logging
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from typing import Annotated, Any, Literal, cast, get_args

from annotated_types import Interval

from leadout.config.choices import choices, in_words
from leadout.errors import OptionError

log = logging.getLogger(__name__)

MAX_DEPTH = 63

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
    """Invalid values raise `OptionError`."""

    # `None` is n-gram drafting, together with `model` or else the checkpoint's own drafter.
    method: Literal["dflash", "mtp", "ngram", "none"] | None = None
    model: str | None = None
    revision: str | None = None
    # A ceiling on the depth, or the depth itself when `adaptive` is off.
    num_speculative_tokens: Annotated[int | None, Interval(ge=0, le=MAX_DEPTH)] = None
    # A draft ends before its first token of lower confidence (llama.cpp's --spec-draft-p-min).
    min_confidence: Annotated[float, Interval(ge=0, le=1)] = 0.0
    adaptive: bool = True
    quantization: Literal["nvfp4", "8bit", "none"] = "nvfp4"
    # How many of the first tokens a drafter without a head of its own takes for the likely ones.
    draft_vocab_size: Annotated[int | None, Interval(ge=256, le=2**24)] = None

    def __post_init__(self) -> None:
        for setting in fields(self):
            _validate(setting, getattr(self, setting.name))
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
        names = [setting.name for setting in fields(cls)]
        if unknown := [key for key in known if key not in names]:
            raise OptionError(
                f"unknown speculative setting {unknown[0]!r}; the settings are {', '.join(names)}"
            )
        if known.get("model") == "ngram":  # vLLM's older way to name the method
            known["method"] = known.pop("model")
        if str(known.get("method")).endswith("_mtp"):  # vLLM also names it after the family
            known["method"] = "mtp"
        return cls(**known)


def _validate(setting: Field[Any], value: object) -> None:
    # Imported late, or every command's --help would wait for it.
    from pydantic import TypeAdapter, ValidationError

    name, annotation = setting.name, cast(Any, setting.type)
    try:
        TypeAdapter(annotation).validate_python(value, strict=True)
    except ValidationError as error:
        kind = error.errors()[0]["type"]
        if kind == "literal_error":
            allowed = in_words(choices(setting.type))
            problem = f"speculative {name} {value!r} is not supported; use {allowed}"
        elif kind in ("greater_than_equal", "less_than_equal"):
            _, bounds = get_args(setting.type)
            problem = f"{name} must be from {bounds.ge} to {bounds.le}, not {value}"
        else:
            expected = kind.partition("_")[0]
            problem = f"speculative setting {name!r} must be a JSON {expected}, not {value!r}"
        raise OptionError(problem) from None
