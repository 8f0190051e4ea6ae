"""Start-up options of the engine, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Literal

from leadout.config.speculative import SpeculativeConfig
from leadout.errors import OptionError

_CHOICES = {
    "backend": ("auto", "reference", "cpu", "cuda"),
    "quantization": (None, "nvfp4", "8bit"),
    "activation_precision": ("auto", "nvfp4"),
    "fit": ("auto", "strict"),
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
    "tensor_parallel_size",
    "nnodes",
    "master_port",
)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`None` leaves a value to the engine. Invalid values raise `OptionError`."""

    model: str
    revision: str | None = None
    backend: Literal["auto", "reference", "cpu", "cuda"] = "auto"
    quantization: Literal["nvfp4", "8bit"] | None = None
    dense_precision: Literal["auto", "checkpoint", "8bit", "nvfp4"] = "auto"
    activation_precision: Literal["auto", "nvfp4"] = "auto"
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8", "fp8_e4m3"] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 32
    max_num_batched_tokens: int | None = None
    max_queued_requests: int = 1024
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    fit: Literal["auto", "strict"] = "auto"
    threads: int | None = None
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501
    speculative: SpeculativeConfig = field(default_factory=SpeculativeConfig)

    @property
    def w4a4(self) -> bool:
        """Whether NVFP4 matrices that have an input scale get 4-bit inputs."""
        return self.activation_precision == "nvfp4"

    @property
    def local_ranks(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                allowed = ", ".join(choice for choice in choices if choice)
                raise OptionError(f"{name} must be one of {allowed}, not {value!r}")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise OptionError(f"{name} must be a whole number of at least 1, not {value!r}")
        if self.tensor_parallel_size % self.nnodes:
            raise OptionError(
                f"{self.nnodes} machines cannot share a tensor_parallel_size of "
                f"{self.tensor_parallel_size} evenly"
            )
        if self.master_port > 65535:
            raise OptionError(f"master_port must be at most 65535, not {self.master_port}")
        if not 0 <= self.node_rank < self.nnodes:
            raise OptionError(
                f"node_rank must be from 0 to nnodes - 1 ({self.nnodes - 1}), not {self.node_rank}"
            )
        if not 0 < self.gpu_memory_utilization <= 1:
            raise OptionError(
                "gpu_memory_utilization must be above 0 and at most 1, "
                f"not {self.gpu_memory_utilization}"
            )
