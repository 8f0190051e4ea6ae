"""`/metrics`, under vLLM's names so that existing dashboards and benchmarks read it."""

import time
from collections.abc import Iterator
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from leadout.engine.interface import Engine, GuardEvent
from leadout.engine.repetition import Loop
from leadout.server.generation import Generation
from leadout.speculation.stats import CONTEXT_BANDS, SpeculationStats

_SECONDS = tuple(step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5))
_REASONS = ("stop", "length", "abort")
# All that the guard can do, as cause, place and action.
_GUARD_EVENTS = (
    *product(get_args(Loop), ["reasoning"], ["reported", "closed"]),
    *product(get_args(Loop), ["answer"], ["reported", "stopped"]),
    *product(["budget", "answer_reserve"], ["reasoning"], ["closed"]),
    *product(["repeated_call"], ["history"], ["reported", "nudged"]),
)


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._labels = {"model_name": model, "engine": "0"}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._first_token = self._seconds("time_to_first_token", "Time to the first token.")
        self._per_token = self._seconds(
            "request_time_per_output_token", "A request's mean time for each later token."
        )
        self._latency = self._seconds("e2e_request_latency", "Time to the last token.")
        finished = Counter(
            "vllm:request_success",
            "Choices that ended, by reason.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self._finished = {r: finished.labels(**self._labels, finished_reason=r) for r in _REASONS}
        self._bare_turns = Counter(
            "leadout:turns_without_reasoning",
            "Earlier assistant turns that arrived without their reasoning.",
            list(self._labels),
            registry=self._registry,
        ).labels(**self._labels)
        events = Counter(
            "leadout:loop_guard_events",
            "Loops that were noticed, and reasonings that were closed.",
            [*self._labels, "cause", "where", "action"],
            registry=self._registry,
        )
        self._events = {key: events.labels(*self._labels.values(), *key) for key in _GUARD_EVENTS}

    def count(self, event: GuardEvent) -> None:
        self._events[event.cause, event.where, event.action].inc()

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def record(self, generation: Generation, arrived_at: float) -> None:
        plan, now = generation.plan, time.monotonic()
        for ending in generation.endings:
            self._finished[ending.finish.reason].inc()
        self._finished["abort"].inc(plan.choices - len(generation.endings))
        self._bare_turns.inc(sum(prompt.turns_without_reasoning for prompt in plan.prompts))
        if generation.first_token_at is None:
            return
        self._first_token.observe(generation.first_token_at - arrived_at)
        if generation.finished:
            self._latency.observe(now - arrived_at)
            if later := generation.usage.completion_tokens / plan.choices - 1:
                self._per_token.observe((now - generation.first_token_at) / later)

    def collect(self) -> Iterator[Metric]:
        info, stats = self._engine.info, self._engine.stats()
        for name, meaning, level in (
            ("num_requests_running", "Requests in the batch.", stats.running),
            ("num_requests_waiting", "Requests in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "Share of the cache in use, from 0 to 1.", stats.cache_usage),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=list(self._labels))
            gauge.add_metric(list(self._labels.values()), level)
            yield gauge
        for name, meaning, count in (
            ("prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
            ("generation_tokens", "Generated tokens.", stats.generated_tokens),
            ("prefix_cache_queries", "Tokens sought in the cache.", stats.prefix_queried_tokens),
            ("prefix_cache_hits", "Tokens found in the cache.", stats.prefix_hit_tokens),
            ("num_preemptions", "Requests put back in the queue.", stats.preemptions),
        ):
            yield self._counter(f"vllm:{name}", meaning, [({}, count)])
        cache = {
            **self._labels,
            "block_size": str(info.page_tokens),
            "num_gpu_blocks": str(info.cache_pages),
            "cache_dtype": info.kv_cache_dtype,
        }
        config = GaugeMetricFamily("vllm:cache_config_info", "The cache.", labels=list(cache))
        config.add_metric(list(cache.values()), 1)
        yield config
        yield from self._speculation(stats.speculation)

    def _speculation(self, stats: SpeculationStats) -> Iterator[Metric]:
        """Every series is there from the first scrape, because benchmarks take differences."""
        info, total = self._engine.info, stats.total()
        method: dict[str, str] = {"spec_method": info.drafters[0]} if info.drafters else {}
        for name, meaning, count in (
            ("drafts", "Rounds that verified a draft.", total.rounds),
            ("draft_tokens", "Drafted tokens.", total.drafted),
            ("verified_tokens", "Drafted tokens that were verified.", total.drafted),
            ("accepted_tokens", "Accepted drafts, without bonus tokens.", total.accepted),
        ):
            yield self._counter(f"vllm:spec_decode_num_{name}", meaning, [(method, count)])
        for name, count_at in (("verified", total.drafted_at), ("accepted", total.accepted_at)):
            yield self._counter(
                f"vllm:spec_decode_num_{name}_tokens_per_pos",
                f"Tokens {name} at each position of a draft.",
                [({"position": str(at)}, count_at(at)) for at in range(info.max_draft_tokens)],
            )
        bands = [
            ({"drafter": source, "context_from": str(band)}, stats.total(source, band))
            for source in info.drafters
            for band in CONTEXT_BANDS
        ]
        for name, figure in (("rounds", "rounds"), ("tokens", "drafted"), ("accepted", "accepted")):
            yield self._counter(
                f"leadout:draft_{name}",
                f"Draft {name}, by drafter and by context length.",
                [(labels, getattr(counts, figure)) for labels, counts in bands],
            )

    def _counter(self, name: str, meaning: str, series: list[tuple[dict[str, str], int]]) -> Metric:
        family = CounterMetricFamily(name, meaning)
        for labels, count in series:
            family.add_sample(f"{name}_total", {**self._labels, **labels}, count)
        return family

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"vllm:{name}_seconds",
            meaning,
            list(self._labels),
            buckets=_SECONDS,
            registry=self._registry,
        ).labels(**self._labels)
