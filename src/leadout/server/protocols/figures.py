"""Timings, speculation figures and the loop guard's events, as replies carry them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from leadout.server.requests import Ending, PreparedRequest, Round, Usage


def speed_figures(prepared: PreparedRequest, usage: Usage) -> dict[str, Any]:
    """A reply's `timings` in llama.cpp's names, and with speculation its `metrics` in vLLM's."""
    timings = {"timings": usage.timings()}
    if not prepared.max_draft_tokens:
        return timings
    total = usage.speculation.total()
    positions = range(prepared.max_draft_tokens)
    rounds_by_accepted: Counter[int] = Counter()
    for (_, accepted), rounds in total.outcomes.items():
        rounds_by_accepted[accepted] += rounds
    figures = {
        "num_spec_steps": total.rounds,
        "num_spec_tokens": prepared.max_draft_tokens,
        "num_draft_tokens": total.drafted,
        "num_verified_draft_tokens": total.drafted,
        "num_accepted_draft_tokens": total.accepted,
        "mean_acceptance_length": 1 + total.accepted / (total.rounds or 1),
        "draft_acceptance_rate": total.accepted / (total.drafted or 1),
        "acceptance_histogram": [
            rounds_by_accepted[n] for n in range(prepared.max_draft_tokens + 1)
        ],
        "drafted_per_position": list(map(total.drafted_at, positions)),
        "accepted_per_position": list(map(total.accepted_at, positions)),
        "by_context": [
            {
                "drafter": source,
                "context_from": band,
                "rounds": counts.rounds,
                "drafted": counts.drafted,
                "accepted": counts.accepted,
            }
            for (source, band), counts in sorted(usage.speculation.counts.items())
        ],
    }
    return {**timings, "metrics": {"speculative_decoding": figures}}


def round_figures(verified: Round) -> dict[str, Any]:
    """A round's depth, and for each token its origin and the text that it released, by kind."""
    tokens = []
    for token, parts in verified.tokens:
        figures: dict[str, str] = {"origin": token.origin}
        for kind, text in parts:
            if kind in ("reasoning", "content", "arguments"):
                figures[kind] = figures.get(kind, "") + text
        tokens.append(figures)
    return {"drafted": verified.drafted, "tokens": tokens}


def guard_report(endings: Mapping[int, Ending | None]) -> dict[str, Any]:
    """The `loop_guard` member of a reply, given its choices; nothing if nothing happened."""
    events = [
        {"choice": choice, **asdict(event)}
        for choice, ending in endings.items()
        for event in (ending.events if ending else ())
    ]
    return {"loop_guard": events} if events else {}
