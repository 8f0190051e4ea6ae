"""Start-up options of the engine, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Literal

from leadout.errors import OptionError
from leadout.speculation.config import SpeculativeConfig

_CHOICES = {
    "backend": ("auto", "reference", "cpu", "cuda"),
    "quantization": (None, "nvfp4"),
    "dense_precision": ("auto", "checkpoint", "8bit", "nvfp4"),
    "kv_cache_dtype": ("auto", "bfloat16", "fp8", "fp8_e4m3"),
}
_COUNTS = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_queued_requests",
    "kv_cache_memory_bytes",
    "threads",
)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`None` leaves a value to the engine. Invalid values raise `OptionError`."""

    model: str
    revision: str | None = None
    backend: Literal["auto", "reference", "cpu", "cuda"] = "auto"
    quantization: Literal["nvfp4"] | None = None
    dense_precision: Literal["auto", "checkpoint", "8bit", "nvfp4"] = "auto"
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8", "fp8_e4m3"] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 32
    max_num_batched_tokens: int = 512
    max_queued_requests: int = 1024
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    threads: int | None = None
    speculative: SpeculativeConfig = field(default_factory=SpeculativeConfig)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                allowed = ", ".join(choice for choice in choices if choice)
                raise OptionError(f"{name} must be one of {allowed}, not {value!r}")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise OptionError(f"{name} must be a whole number of at least 1, not {value!r}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise OptionError(
                "gpu_memory_utilization must be above 0 and at most 1, "
                f"not {self.gpu_memory_utilization}"
            )
