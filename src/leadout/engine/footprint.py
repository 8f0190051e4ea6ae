"""What one device must hold under one set of options."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from leadout.engine.options import EngineOptions
from leadout.engine.resolve import Resolved
from leadout.memory import gpu, workspace
from leadout.memory.cache_plan import CacheDemand, CachePlan, page_bytes, pages_for
from leadout.memory.machine import DeviceMemory
from leadout.memory.weights import Alike, Weights, group_alike, weigh
from leadout.models.shard import check_divisible

# Drafted rows in one round, over all requests. Each needs a row of logits.
MAX_DRAFT_ROWS = 128

# The default, and then the smaller ones to fall back on. A chunk reads every expert, which is
# what limits a GPU; a CPU is limited by its arithmetic much sooner.
_CPU_CHUNKS = (512, 128)
_GPU_CHUNKS = (8192, 2048, 512)


@dataclass(frozen=True)
class Footprint:
    """With tensor parallelism it is that of the first rank, which also holds the drafter."""

    options: EngineOptions
    resolved: Resolved
    memory: DeviceMemory
    _target: Sequence[Alike]

    @classmethod
    def of(cls, options: EngineOptions, resolved: Resolved, memory: DeviceMemory) -> "Footprint":
        check_divisible(resolved.layout, options.tensor_parallel_size)
        return cls(options, resolved, memory, group_alike(resolved.layout))

    def changed(self, **changes: Any) -> "Footprint":
        options = replace(self.options, **changes)
        return replace(self, options=options, resolved=self.resolved.under(options))

    @property
    def max_model_len(self) -> int:
        return self.options.max_model_len or self.resolved.layout.max_positions

    @property
    def chunks(self) -> Sequence[int]:
        """The lengths that a prefill chunk may have, best first."""
        if asked := self.options.max_num_batched_tokens:
            return (asked,)
        return _GPU_CHUNKS if self._on_gpu else _CPU_CHUNKS

    @property
    def prefill_rows(self) -> int:
        return self.chunks[0]

    @property
    def max_round_rows(self) -> int:
        return self.prefill_rows + self.options.max_num_seqs + MAX_DRAFT_ROWS

    @cached_property
    def weights(self) -> Sequence[Weights]:
        ranks = self.options.tensor_parallel_size
        return weigh(self._target, self.resolved.conversion, ranks, on_gpu=self._on_gpu)

    @cached_property
    def fixed_parts(self) -> Mapping[str, int]:
        """All that does not depend on the context's length."""
        resolved = self.resolved
        drafter = group_alike(resolved.drafter) if resolved.drafter else ()
        drafted = weigh(drafter, resolved.drafter_conversion, on_gpu=self._on_gpu)
        parts = {
            "weights": sum(group.loaded_bytes for group in self.weights),
            "drafter": sum(group.loaded_bytes for group in drafted),
        }
        parts["workspaces"] = self._workspace_bytes(sum(parts.values()))
        if self.memory.kind != "gpu":
            parts["process"] = workspace.process_bytes(
                resolved.layout.vocab_size, resolved.tensor_count
            )
            parts["process"] += gpu.PINNED_BYTES if self._on_gpu else 0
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
            max_draft_tokens=self.resolved.draft_reach,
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
        return self.memory.usable_bytes(self.options.gpu_memory_utilization)

    @property
    def cache_budget(self) -> int:
        """0 where the rest, or a cache of the size that was asked for, does not fit."""
        left = self.usable_bytes - sum(self.fixed_parts.values()) - self._rounding({})
        asked = self.options.kv_cache_memory_bytes or max(left, 0)
        return asked if asked <= left else 0

    @property
    def fits(self) -> bool:
        return self.demand.least_bytes <= self.cache_budget

    def longest_context(self, room: float = 0) -> int:
        """Up to the model's own, whatever `max_model_len` is. `room` is as in `CacheDemand`."""
        demand = replace(self.demand, max_model_len=self.resolved.layout.max_positions)
        return demand.longest_context(self.cache_budget, room)

    @cached_property
    def cache(self) -> CachePlan:
        """Only for a footprint that fits."""
        take_all = self.options.kv_cache_memory_bytes is not None
        return self.demand.plan(self.cache_budget, take_all=take_all)

    @property
    def _on_gpu(self) -> bool:
        return self.memory.kind != "host"

    def _workspace_bytes(self, weight_bytes: int) -> int:
        layout, drafter = self.resolved.layout, self.resolved.drafter
        rows, requests = self.max_round_rows, self.options.max_num_seqs
        logit_rows = requests + MAX_DRAFT_ROWS
        if self._on_gpu:
            w4a4 = self.options.activation_precision == "nvfp4"
            largest = gpu.round_bytes(layout, drafter, rows=rows, logit_rows=logit_rows, w4a4=w4a4)
        else:
            largest = workspace.round_bytes(
                layout,
                self.resolved.conversion,
                drafter,
                rows=rows,
                logit_rows=logit_rows,
                requests=requests,
            )
        loading = workspace.loading_bytes(layout, drafter, weight_bytes)
        return workspace.weight_rounding(weight_bytes) + max(largest, loading)

    @cached_property
    def _layer_pages(self) -> Sequence[tuple[int | None, int]]:
        """Each layer's window, and the bytes of one of its pages."""
        resolved, element_bytes = self.resolved, 1 if self.resolved.fp8_cache else 2
        layers = [(layer, self.options.tensor_parallel_size) for layer in resolved.layout.layers]
        layers += [(layer, 1) for layer in resolved.drafter.layers] if resolved.drafter else []
        return [
            (layer.attention.settings.window, page_bytes(layer, element_bytes, ranks))
            for layer, ranks in layers
        ]

    def _rounding(self, pages: Mapping[int | None, int]) -> int:
        """The most that it can be for a window that `pages` leaves out."""
        return sum(
            workspace.cache_rounding(pages[window] * size if window in pages else None)
            for window, size in self._layer_pages
        )
