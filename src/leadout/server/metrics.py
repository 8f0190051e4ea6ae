"""`/metrics`, under vLLM's names so that existing dashboards and benchmarks read it."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from leadout.engine.interface import Engine, Finish, GuardEvent
from leadout.engine.repetition import Loop
from leadout.server.generation import Generation
from leadout.server.keys import Key
from leadout.speculation.stats import CONTEXT_BANDS, SpeculationStats

# Parsed and not multiplied, which would give a bucket the label 0.15000000000000002.
_SECONDS = tuple(
    float(f"{step}e{power}") for power in range(-3, 4) for step in (1, 1.5, 2.5, 5, 7.5)
)
_TOKENS = tuple(step * 10**power for power in range(8) for step in (1, 2, 5))
_REASONS = ("stop", "length", "abort")
# All that the loop guard can do, as cause, place and action.
_GUARD_EVENTS = (
    *product(get_args(Loop), ["reasoning"], ["reported", "closed"]),
    *product(get_args(Loop), ["answer"], ["reported", "stopped"]),
    *product(["budget", "answer_reserve", "answer_now"], ["reasoning"], ["closed"]),
    *product(["repeated_call"], ["history"], ["reported", "nudged"]),
)
_KEY_TOKENS = ("prompt", "cached", "generation")


class _Collected(Collector):
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Sequence[Metric]:
        return self._metrics


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str, keys: Sequence[Key]) -> None:
        self._engine = engine
        self._labels = {"model_name": model, "engine": "0"}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._by_key = {key: dict.fromkeys(_KEY_TOKENS, 0) for key in keys}
        self._first_token = self._seconds("time_to_first_token", "Time to the first token.")
        self._per_token = self._seconds(
            "request_time_per_output_token", "A request's mean time for each later token."
        )
        self._latency = self._seconds("e2e_request_latency", "Time to the last token.")
        self._gap = self._seconds("inter_token_latency", "Time between a reply's rounds.")
        self._queue = self._seconds("request_queue_time", "Time until first admitted.")
        self._prefill = self._seconds("request_prefill_time", "From admission to the first token.")
        self._decode = self._seconds("request_decode_time", "From the first token to the last.")
        self._prompt_length = self._tokens("request_prompt", "A prompt's length.")
        self._reply_length = self._tokens("request_generation", "A reply's length.")
        self._longest_reply = self._tokens(
            "request_max_num_generation", "The length of the longest of a request's `n` replies."
        )
        finished = Counter(
            "vllm:request_success",
            "Choices that ended, by reason.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self._finished = {r: finished.labels(**self._labels, finished_reason=r) for r in _REASONS}
        self._bare_turns, self._restored_turns = (
            Counter(
                f"leadout:turns_{name}",
                f"Earlier assistant turns whose reasoning {meaning}.",
                list(self._labels),
                registry=self._registry,
            ).labels(**self._labels)
            for name, meaning in (
                ("without_reasoning", "was missing"),
                ("restored", "was put back"),
            )
        )
        events = Counter(
            "leadout:loop_guard_events",
            "Loops that were noticed, and reasonings that were closed.",
            [*self._labels, "cause", "where", "action"],
            registry=self._registry,
        )
        self._events = {key: events.labels(*self._labels.values(), *key) for key in _GUARD_EVENTS}

    def count(self, event: GuardEvent) -> None:
        self._events[event.cause, event.where, event.action].inc()

    def exposition(self, caller: Key) -> bytes:
        """A key's counts would show others when it asks and how much, so they are its own."""
        visible = {key: tokens for key, tokens in self._by_key.items() if caller.sees(key)}
        own = [
            self._counter(
                f"leadout:key_{kind}_tokens",
                f"{kind.capitalize()} tokens of the requests that have ended, by API key.",
                [({"key": key.name}, tokens[kind]) for key, tokens in visible.items()],
            )
            for kind in (_KEY_TOKENS if visible else ())
        ]
        return generate_latest(self._registry) + generate_latest(_Collected(own))

    def record(self, generation: Generation) -> None:
        """As in vLLM, each choice counts as a request."""
        prepared, finishes = generation.prepared, [ending.finish for ending in generation.endings]
        self._finished["abort"].inc(prepared.choices - len(finishes))
        self._bare_turns.inc(sum(prompt.turns_without_reasoning for prompt in prepared.prompts))
        self._restored_turns.inc(prepared.turns_restored)
        if generation.first_token_at is None:
            return
        if tokens := self._by_key.get(generation.origin.key):
            tokens["prompt"] += generation.usage.prompt_tokens
            tokens["cached"] += generation.usage.cached_tokens
            tokens["generation"] += generation.usage.completion_tokens
        for seconds in generation.update_gaps:
            self._gap.observe(seconds)
        first_token_seconds = generation.first_token_at - generation.origin.arrived_at
        if not finishes:
            self._first_token.observe(first_token_seconds)
        # The server times only the earliest first token. The engine knows how far each lay behind.
        waits = [finish.queue_seconds + finish.prefill_seconds for finish in finishes]
        shortest_wait = min(waits, default=0.0)
        for finish, wait in zip(finishes, waits, strict=True):
            self._record_choice(finish, first_token_seconds + wait - shortest_wait)
        if generation.finished:
            lengths = [finish.completion_tokens for finish in finishes]
            for length in lengths if prepared.n == 1 else [max(lengths)]:
                self._longest_reply.observe(length)

    def _record_choice(self, finish: Finish, first_token_seconds: float) -> None:
        self._finished[finish.reason].inc()
        self._first_token.observe(first_token_seconds)
        self._latency.observe(first_token_seconds + finish.decode_seconds)
        self._queue.observe(finish.queue_seconds)
        self._prefill.observe(finish.prefill_seconds)
        self._decode.observe(finish.decode_seconds)
        later_tokens = finish.completion_tokens - 1
        self._per_token.observe(finish.decode_seconds / later_tokens if later_tokens > 0 else 0)
        self._prompt_length.observe(finish.prompt_tokens)
        self._reply_length.observe(finish.completion_tokens)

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
        from_disk = stats.prefix_disk_hit_tokens
        yield self._counter(
            "leadout:prefix_cache_hits",
            "Tokens found in the cache, by the tier without which they would have missed.",
            [
                ({"tier": "memory"}, stats.prefix_hit_tokens - from_disk),
                ({"tier": "disk"}, from_disk),
            ],
        )
        yield self._counter(
            "leadout:prefix_cache_recomputed",
            "Prompt tokens that were computed again after their eviction.",
            [({}, stats.prefix_evicted_tokens)],
        )
        if tier := info.slow_tier:
            hits = stats.expert_reads - stats.expert_misses
            yield self._counter(
                "leadout:expert_reads",
                "Routed experts that rounds have read, by the tier that held them.",
                [({"tier": "device"}, hits), ({"tier": tier}, stats.expert_misses)],
            )
            yield self._counter(
                "leadout:expert_missed_bytes",
                "Bytes of routed experts that came from the slow tier.",
                [({}, stats.expert_missed_bytes)],
            )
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
        return self._histogram(f"{name}_seconds", meaning, _SECONDS)

    def _tokens(self, name: str, meaning: str) -> Histogram:
        edges = [edge for edge in _TOKENS if edge <= self._engine.info.max_model_len]
        return self._histogram(f"{name}_tokens", meaning, edges)

    def _histogram(self, name: str, meaning: str, edges: Sequence[float]) -> Histogram:
        return Histogram(
            f"vllm:{name}", meaning, list(self._labels), buckets=edges, registry=self._registry
        ).labels(**self._labels)
