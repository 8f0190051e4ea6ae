"""The one description of a start: what is loaded, in which form, and the memory that it takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from leadout.backends.device_memory import DeviceMemory
from leadout.backends.interface import CACHE_DTYPES, PAGE_TOKENS
from leadout.backends.memory import MemoryModel, RoundShape
from leadout.backends.mlx.memory import MlxMemory
from leadout.backends.select import memory_model
from leadout.cache.disk.tier import buffer_bytes
from leadout.cache.sizing import CacheDemand, CachePlan, pages_for
from leadout.config.engine import CacheType, EngineOptions
from leadout.errors import OptionError
from leadout.loader import offload, overheads
from leadout.loader.resolve import DrafterFiles, ModelFiles
from leadout.loader.weights import Weights, expert_bytes, group_alike, layer_shape, weigh
from leadout.models.precision import Conversion
from leadout.models.shard import check_divisible

# Drafted rows in one round, over all requests. Each needs a row of logits.
MAX_DRAFT_ROWS = 128
# A copy of this many and its anchor are two full tiles of the kernels.
_COPY_DEPTH = 31
_FREE_GPU_SHARE = 32
# MLX takes and wires all of its cache at the start, so by default it holds only so many contexts.
_MLX_CONTEXTS = 4


@dataclass(frozen=True)
class FitStep:
    """A change of options that saves memory."""

    name: str
    description: str
    # The flag that asks for the same, and what it sets in the options.
    flag: str
    changes: Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """All else follows from these fields. The sizes are those of one device.

    With tensor parallelism that is the first rank's, which also holds the drafter.
    """

    given: EngineOptions
    files: ModelFiles
    memory: DeviceMemory
    # The room for routed experts outside it: on disk for a CPU, and in the host's memory for a GPU.
    slow_tier_bytes: int = 0
    # Least harmful first. Where nothing fits, all that could be tried.
    steps: Sequence[FitStep] = ()

    def __post_init__(self) -> None:
        check_divisible(self.files.layout, self.given.tensor_parallel_size)

    def changed(self, **changes: Any) -> "Plan":
        """As if these options had been given."""
        return replace(self, given=replace(self.given, **changes))

    def after(self, steps: Sequence[FitStep]) -> "Plan":
        return replace(self, steps=steps)

    @cached_property
    def options(self) -> EngineOptions:
        changes = {name: value for step in self.steps for name, value in step.changes.items()}
        return replace(self.given, **changes)

    @property
    def is_on_mlx(self) -> bool:
        return isinstance(self._backend, MlxMemory)

    @property
    def drafter(self) -> DrafterFiles | None:
        return None if self.options.speculative.method == "ngram" else self.files.drafter

    @cached_property
    def conversion(self) -> Conversion:
        options = self.options
        return Conversion.choose(self.files.layout, options.quantization, options.dense_precision)

    @property
    def drafter_conversion(self) -> Conversion:
        precision = self.options.speculative.quantization
        return Conversion(dense=None if precision == "none" else precision)

    @cached_property
    def kv_cache_dtype(self) -> CacheType:
        """A checkpoint with scales for its cache is meant to have one of 8 bits."""
        if (asked := self.options.kv_cache_dtype) != "auto":
            return "fp8" if asked == "fp8_e4m3" else asked
        has_scales = any(layer.attention.cache_scales for layer in self.files.layout.layers)
        return "int8" if has_scales and self._backend.FAST_8_BIT_CACHE else "bfloat16"

    @property
    def max_draft_tokens(self) -> int:
        config = self.options.speculative
        asked = config.num_speculative_tokens
        if config.method == "none":
            return 0
        if not self.drafter or config.adaptive:
            return _COPY_DEPTH if asked is None else asked
        most = self.drafter.layout.block_size - 1
        if (asked or 0) > most:
            raise OptionError(
                f"this drafter's block gives at most {most} tokens, "
                f"so num_speculative_tokens cannot be fixed at {asked}"
            )
        return asked or most

    @property
    def draft_reach(self) -> int:
        """How far past its last token a request may write. A drafter may need its whole block."""
        return max(self.max_draft_tokens, self.drafter.layout.block_size - 1 if self.drafter else 0)

    @property
    def max_model_len(self) -> int:
        return self.options.max_model_len or self.files.layout.max_positions

    @property
    def chunks(self) -> Sequence[int]:
        """The lengths that a prefill chunk may have, best first."""
        if asked := self.options.max_num_batched_tokens:
            return (asked,)
        return self._backend.OFFLOADED_CHUNKS if self.offloads else self._backend.PREFILL_CHUNKS

    @property
    def prefill_rows(self) -> int:
        return self.chunks[0]

    @property
    def max_round_rows(self) -> int:
        return self.prefill_rows + self.options.max_num_seqs + MAX_DRAFT_ROWS

    @property
    def draft_pass_rows(self) -> int:
        """A second pass of the drafter would cost MLX another evaluation."""
        return self.max_round_rows if self.is_on_mlx else MAX_DRAFT_ROWS

    @cached_property
    def weights(self) -> Sequence[Weights]:
        ranks = self.options.tensor_parallel_size
        return weigh(self.files.matrix_groups, self.conversion, self._backend, ranks)

    @cached_property
    def drafter_weights(self) -> Sequence[Weights]:
        groups = group_alike(self.drafter.layout) if self.drafter else ()
        return weigh(groups, self.drafter_conversion, self._backend)

    @property
    def can_offload(self) -> bool:
        return not offload.why_not(self.options, self.files, self.memory)

    @cached_property
    def expert_bytes(self) -> int:
        """Of the routed experts, in both tiers."""
        return sum(group.loaded_bytes for group in self.weights if group.kind == "experts")

    @cached_property
    def fast_expert_bytes(self) -> int:
        options, total = self.options, self.expert_bytes
        if not self.can_offload:
            return total
        limits: list[float] = [
            total if options.expert_memory_bytes is None else options.expert_memory_bytes
        ]
        if self.memory.kind == "gpu":
            limits.append(total - options.cpu_offload_gb * 2**30)
            limits.append(total * (1 - offload.asked_share(options, self.files)))
        return int(max(min(total, *limits), 0))

    @property
    def offloads(self) -> bool:
        return self.fast_expert_bytes < self.expert_bytes

    @property
    def slow_tier(self) -> Literal["host", "disk"] | None:
        return None if not self.offloads else "host" if self.memory.kind == "gpu" else "disk"

    @property
    def slow_bytes(self) -> int:
        """What the slow tier takes."""
        if not self.offloads:
            return 0
        return self._backend.slow_bytes(self.expert_bytes, self.fast_expert_bytes)

    @property
    def least_expert_bytes(self) -> int:
        """Below one layer's choice for a row, a disk would be read one expert at a time."""
        return (
            0 if self.memory.kind == "gpu" else max(top_k * size for _, top_k, size in self.routed)
        )

    @cached_property
    def routed(self) -> Sequence[tuple[int, int, int]]:
        """For each layer that has experts: their number, how many a row takes, and one's bytes."""
        layers = [layer.experts for layer in self.files.layout.layers if layer.experts]
        return [
            (
                len(each.mlps),
                each.routing.top_k,
                expert_bytes(each.mlps[0], self.conversion, self._backend),
            )
            for each in layers
        ]

    @cached_property
    def fixed_parts(self) -> Mapping[str, int]:
        """All but the cache."""
        parts = {
            "weights": sum(group.loaded_bytes for group in self.weights),
            "drafter": sum(group.loaded_bytes for group in self.drafter_weights),
        }
        parts["workspaces"] = self._workspace_bytes(sum(parts.values()))
        parts["workspaces"] += self.max_model_len * self._copied_token_bytes
        if self.offloads:
            parts["weights"] -= self.expert_bytes - self.fast_expert_bytes
            largest = max((count * size, size) for count, _, size in self.routed)
            parts["workspaces"] += self._backend.passing_bytes(*largest)
        if self.memory.kind != "gpu":
            tables = self.files.layout.vocab_size, self.files.tensor_count
            program = overheads.process_bytes(self.memory, *tables)
            parts["process"] = program + self._backend.HOST_BYTES
            if self.options.kv_cache_dir:
                parts["process"] += buffer_bytes(self.demand.page_bytes.values())
        return {name: size for name, size in parts.items() if size}

    @cached_property
    def demand(self) -> CacheDemand:
        sizes = Counter[int | None]()
        for window, size in self._layer_pages:
            sizes[window] += size
        return CacheDemand(
            page_bytes=dict(sizes),
            max_model_len=self.max_model_len,
            max_num_seqs=self.options.max_num_seqs,
            max_round_rows=self.max_round_rows,
            max_draft_tokens=self.draft_reach,
        )

    @property
    def parts(self) -> Mapping[str, int]:
        """All that one request of full length needs, in a cache of the size asked for if any."""
        demand, asked = self.demand, self.options.kv_cache_memory_bytes
        pages: Mapping[int | None, int] = {}
        if self.fits:
            pages = self.cache.pages if asked else {None: pages_for(self.max_model_len)}
        parts = {
            **self.fixed_parts,
            "workspaces": self.fixed_parts["workspaces"] + self._rounding(pages),
            "kv_cache": demand.growing_bytes,
            "windows": demand.least_bytes - demand.growing_bytes,
            "spare_cache": max((asked or 0) - demand.least_bytes, 0),
        }
        return {name: size for name, size in parts.items() if size}

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def peak_bytes(self) -> int:
        """With all of `cache` in use."""
        cache = self.options.kv_cache_memory_bytes or self.cache.nbytes
        return sum(self.fixed_parts.values()) + cache + self._rounding(self.cache.pages)

    @property
    def usable_bytes(self) -> int:
        return self.memory.usable_bytes(self.options.memory_ceiling)

    @property
    def room_bytes(self) -> int:
        """What the fixed parts leave."""
        return self.usable_bytes - sum(self.fixed_parts.values()) - self._rounding({})

    @property
    def cache_budget(self) -> int:
        """0 where the rest, or a cache of the size that was asked for, does not fit."""
        left = self.room_bytes if self.slow_bytes <= self.slow_tier_bytes else 0
        asked = self.options.kv_cache_memory_bytes or max(left, 0)
        return asked if asked <= left else 0

    @property
    def fits(self) -> bool:
        return self.demand.least_bytes <= self.cache_budget

    def longest_context(self, room: float = 0) -> int:
        """Up to the model's own, whatever `max_model_len` is. `room` is as in `CacheDemand`."""
        demand = replace(self.demand, max_model_len=self.files.layout.max_positions)
        if (each := self._copied_token_bytes) and not self.options.kv_cache_memory_bytes:
            return demand.longest_context(self.room_bytes + self.max_model_len * each, room, each)
        return demand.longest_context(self.cache_budget, room)

    @cached_property
    def cache(self) -> CachePlan:
        """Only for a plan that fits."""
        budget, options, memory = self.cache_budget, self.options, self.memory
        if options.kv_cache_memory_bytes:
            return self.demand.plan(budget, take_all=True)
        if memory.kind == "gpu":
            # The workspaces are estimates, so some memory stays free even on a shared card.
            free_bytes = memory.available_bytes - self.usable_bytes
            wanted = budget - max(memory.total_bytes // _FREE_GPU_SHARE - free_bytes, 0)
        else:
            # The host's other programs grow too, unless its owner has said how much to take.
            wanted = budget if options.gpu_memory_utilization else budget // 2
        if self.is_on_mlx and not options.gpu_memory_utilization:
            wanted = min(wanted, _MLX_CONTEXTS * self.demand.least_bytes)
        if not options.enable_prefix_caching:
            wanted = min(wanted, options.max_num_seqs * self.demand.least_bytes)
        roomy = self.demand.plan(budget, take_all=False)
        return self.demand.plan(wanted, take_all=True) if wanted > roomy.nbytes else roomy

    @property
    def allocated_parts(self) -> Mapping[str, int]:
        """By the names under which they are shown. Only for a plan that fits."""
        return {**self.fixed_parts, "cache": self.cache.nbytes}

    @property
    def _backend(self) -> MemoryModel:
        return memory_model(self.memory, self.given.backend)

    @cached_property
    def _copied_token_bytes(self) -> int:
        """The workspace that each token of the context needs."""
        keys = max(layer.attention.key.shape[0] for layer in self.files.layout.layers)
        return keys * self._backend.CONTEXT_COPY_BYTES

    def _workspace_bytes(self, weight_bytes: int) -> int:
        layout, drafter = self.files.layout, self.drafter.layout if self.drafter else None
        layers = [*layout.layers, *(drafter.layers if drafter else ())]
        largest_round = RoundShape(
            hidden=layout.hidden_size,
            vocab_size=layout.vocab_size,
            layers=[layer_shape(layer, self.conversion) for layer in layers],
            tapped=drafter.fuse.shape[1] if drafter else 0,
            draft_vocab_size=drafter.head.shape[0] if drafter and drafter.head else 0,
            rows=self.max_round_rows,
            logit_rows=self.options.max_num_seqs + MAX_DRAFT_ROWS,
            requests=self.options.max_num_seqs,
            w4a4=self.options.w4a4,
        )
        loading = overheads.loading_bytes(layout, drafter, weight_bytes)
        running = self._backend.round_bytes(largest_round)
        return overheads.weight_rounding(weight_bytes) + max(running, loading)

    @cached_property
    def _layer_pages(self) -> Sequence[tuple[int | None, int]]:
        """Each layer's window, and the bytes of one of its pages. Ranks share out the KV heads."""
        dtype, pages = CACHE_DTYPES[self.kv_cache_dtype], []
        layers = [(layer, self.options.tensor_parallel_size) for layer in self.files.layout.layers]
        layers += [(layer, 1) for layer in self.drafter.layout.layers] if self.drafter else []
        for layer, ranks in layers:
            settings = layer.attention.settings
            heads = layer.attention.key.shape[0] // settings.head_dim // ranks
            pages.append(
                (
                    settings.window,
                    PAGE_TOKENS * heads * self._backend.token_bytes(dtype, settings.head_dim),
                )
            )
        return pages

    def _rounding(self, pages: Mapping[int | None, int]) -> int:
        """The most that it can be for a window that `pages` leaves out."""
        return sum(
            overheads.cache_rounding(pages[window] * size if window in pages else None)
            for window, size in self._layer_pages
        )
