"""Start-up options of the engine, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from leadout.config.choices import choices
from leadout.config.speculative import SpeculativeConfig
from leadout.errors import OptionError

# Those whose activations the tools can read.
TensorBackendName = Literal["auto", "reference", "cpu", "cuda"]
BackendName = Literal[TensorBackendName, "mlx"]
Quantization = Literal["nvfp4", "8bit"]
ExpertPrecision = Literal["checkpoint", Quantization]
DenseQuantization = Literal["8bit", "6bit", "5bit", "nvfp4"]
DensePrecision = Literal["auto", "checkpoint", DenseQuantization]
CacheType = Literal["bfloat16", "int8", "fp8"]
KVCacheDtype = Literal["auto", CacheType, "fp8_e4m3"]
Count = Annotated[int, "at least 1"]
DEFAULT_CEILING = 0.9


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`None` leaves a value to the engine. Invalid values raise `OptionError`.

    A flag fills the field of its own name. A `Literal` or a `Count` is checked by its type alone.
    """

    model: str
    revision: str | None = None
    backend: BackendName = "auto"
    quantization: ExpertPrecision | None = None
    dense_precision: DensePrecision = "auto"
    activation_precision: Literal["auto", "nvfp4"] = "auto"
    kv_cache_dtype: KVCacheDtype = "auto"
    max_model_len: Count | None = None
    max_num_seqs: Count = 32
    max_num_batched_tokens: Count | None = None
    max_queued_requests: Count = 1024
    gpu_memory_utilization: float | None = None
    # The same in GiB, where no share is given.
    gpu_memory_utilization_gb: float = 0
    kv_cache_memory_bytes: Count | None = None
    kv_cache_dir: str | None = None
    kv_cache_dir_bytes: Count | None = None
    # The most of the routed experts to hold in the device's memory.
    expert_memory_bytes: int | None = None
    # On a GPU, each is an amount of the experts to leave to the host at least: in GiB, in layers,
    # and in patterns of GGUF's tensor names.
    cpu_offload_gb: float = 0
    n_cpu_moe: int = 0
    cpu_tensors: Sequence[str] = ()
    enable_prefix_caching: bool = True
    fit: Literal["auto", "strict"] = "auto"
    threads: Count | None = None
    enforce_eager: bool = False
    tensor_parallel_size: Count = 1
    nnodes: Count = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: Count = 29501
    speculative: SpeculativeConfig = field(default_factory=SpeculativeConfig)

    @property
    def w4a4(self) -> bool:
        """Whether NVFP4 matrices that have an input scale get 4-bit inputs."""
        return self.activation_precision == "nvfp4"

    @property
    def memory_ceiling(self) -> float:
        """The share of the device's memory that may be used."""
        return (
            DEFAULT_CEILING if self.gpu_memory_utilization is None else self.gpu_memory_utilization
        )

    @property
    def local_ranks(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value = option.name, getattr(self, option.name)
            if value is None and option.default is None:
                continue
            if (allowed := choices(option.type)) and value not in allowed:
                raise OptionError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
            if option.type in (Count, Count | None) and (type(value) is not int or value < 1):
                raise OptionError(f"{name} must be a whole number of at least 1, not {value!r}")
        for name in (
            "expert_memory_bytes",
            "cpu_offload_gb",
            "n_cpu_moe",
            "gpu_memory_utilization_gb",
        ):
            if not isinstance(value := getattr(self, name) or 0, int | float) or not value >= 0:
                raise OptionError(f"{name} must be a number that is not negative, not {value!r}")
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
        if self.kv_cache_dir is None and self.kv_cache_dir_bytes:
            raise OptionError("kv_cache_dir_bytes needs kv_cache_dir")
        if self.kv_cache_dir is not None and not (self.kv_cache_dir and self.enable_prefix_caching):
            raise OptionError("kv_cache_dir needs the name of a folder, and prefix caching on")
        if not 0 < self.memory_ceiling <= 1:
            raise OptionError(
                "gpu_memory_utilization must be above 0 and at most 1, "
                f"not {self.gpu_memory_utilization}"
            )
