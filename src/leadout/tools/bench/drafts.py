"""A request's speculation counts: its own figures, else llama.cpp's timings, else `/metrics`."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, ValidationError

from leadout.errors import LeadoutError
from leadout.tools.bench.client import Client
from leadout.tools.bench.reply import TimedReply
from leadout.tools.bench.results import MAX_DRAFTERS, Count, DrafterCounts, Drafts

# Counters by their name, without the engine's prefix and `_total`, and their `position` label.
Counters = dict[tuple[str, int | None], int]

_NAMES = {
    "generation_tokens": "generated",
    "tokens_predicted": "generated",
    "spec_decode_num_drafts": "rounds",
    "spec_decode_num_draft_tokens": "drafted",
    "spec_decode_num_accepted_tokens": "accepted",
    "spec_decode_num_verified_tokens_per_pos": "drafted",
    "spec_decode_num_accepted_tokens_per_pos": "accepted",
}
_MAX_POSITIONS = 256
# vLLM counts a step after it has sent that step's tokens.
_SETTLE_SECONDS = (0.0, 0.05, 0.25)


class Counted(NamedTuple):
    drafts: Drafts
    notes: list[str]


class _RequestFigures(BaseModel):
    num_spec_steps: Count
    num_draft_tokens: Count
    num_accepted_draft_tokens: Count
    acceptance_histogram: list[Count] | None = None
    # Leadout's own.
    drafted_per_position: list[Count] | None = None
    # vLLM's, at its `detailed` level.
    per_step_drafted: list[Count] | None = None


class _Band(DrafterCounts):
    drafter: str


class _Bands(BaseModel):
    """Leadout's counts for each drafter and range of context lengths."""

    by_context: list[_Band]


async def scrape(client: Client) -> Counters | None:
    """Each counter summed over its other labels. None if `/metrics` is missing or unreadable."""
    counters: Counters = {}
    try:
        text = (await client.fetch(f"{client.endpoint.root}/metrics")).decode()
        wanted = [line for line in text.split("\n") if _name(line)]
        for family in text_string_to_metric_families("\n".join(wanted)):
            for sample in family.samples:
                position = sample.labels.get("position")
                key = (_name(sample.name), None if position is None else int(position))
                counters[key] = counters.get(key, 0) + math.floor(sample.value)
    except (LeadoutError, ValueError, OverflowError):
        return None
    return counters


async def change_since(
    before: Counters | None, client: Client, reply: TimedReply
) -> Counters | None:
    if not before:
        return before
    for seconds in _SETTLE_SECONDS:
        await asyncio.sleep(seconds)
        if (after := await scrape(client)) is None:
            return None
        change = {key: value - before.get(key, 0) for key, value in after.items()}
        if change.get(("generated", None), math.inf) >= (reply.completion_tokens or 0):
            break
    return change


def count(reply: TimedReply, change: Counters | None) -> Counted:
    """`change` is what the server's counters gained during this request alone."""
    if change and min(change.values()) < 0:
        change, why_not = None, "the counters of /metrics were reset"
    elif change is None:
        why_not = "/metrics is missing"
    else:
        why_not = "/metrics has no speculation counters, as when speculation is off"
    shared = _from_counters(change or {})
    drafts = _from_request(reply.speculation) or _from_timings(reply.timings, shared) or shared
    notes = []
    if drafts is None:
        drafts = Drafts()
        notes.append(f"No draft counts: the reply carries none, and {why_not}")
    elif not drafts.drafted:
        notes.append("Nothing was drafted: speculation is off or paused, or no n-gram matched")
    elif drafts.rounds is None:
        notes.append("No accepted length or window: the server does not count its rounds")
    drafts.disturbed = _disturbed(reply, change or {})
    if drafts.disturbed:
        harm = "the counts and rates" if drafts.counts_from == "metrics" else "the rates"
        notes.append(f"Other traffic on the server disturbed {harm}")
    elif drafts.disturbed is None and drafts.counts_from == "metrics":
        notes.append("The counts are the whole server's, and other traffic cannot be ruled out")
    return Counted(drafts, notes)


def _name(line: str) -> str:
    name = line.partition("{")[0].partition(" ")[0]
    return _NAMES.get(name.rpartition(":")[2].removesuffix("_total"), "")


def _disturbed(reply: TimedReply, change: Counters) -> bool | None:
    if (tokens := reply.completion_tokens) is None:
        return None
    if ("generated", None) in change:
        return change["generated", None] > tokens
    # Each round yields a token, so more rounds than tokens cannot all be ours.
    return True if change.get(("rounds", None), 0) > tokens else None


def _from_request(raw: object) -> Drafts | None:
    try:
        figures = _RequestFigures.model_validate(raw)
    except ValidationError:
        return None
    drafted_at, accepted_at = figures.drafted_per_position, None
    if histogram := (figures.acceptance_histogram or [])[: _MAX_POSITIONS + 1]:
        accepted_at = [sum(histogram[at:]) for at in range(1, len(histogram))]
        if steps := figures.per_step_drafted:
            drafted_at = [sum(length > at for length in steps) for at in range(len(accepted_at))]
    totals = (figures.num_draft_tokens, figures.num_accepted_draft_tokens, figures.num_spec_steps)
    if drafts := _drafts("request", *totals, drafted_at, accepted_at):
        drafts.by_drafter = _by_drafter(raw, drafts)
    return drafts


def _by_drafter(raw: object, totals: Drafts) -> dict[str, DrafterCounts] | None:
    """None unless the drafters' counts add up to the totals."""
    try:
        bands = _Bands.model_validate(raw).by_context
    except ValidationError:
        return None
    sums = (sum(band.drafted for band in bands), sum(band.accepted for band in bands))
    names = sorted({band.drafter for band in bands})
    if sums != (totals.drafted, totals.accepted) or len(names) > MAX_DRAFTERS:
        return None
    return {
        name: DrafterCounts(
            drafted=sum(band.drafted for band in bands if band.drafter == name),
            accepted=sum(band.accepted for band in bands if band.drafter == name),
        )
        for name in names
    }


def _from_timings(timings: dict[str, Any] | None, shared: Drafts | None) -> Drafts | None:
    if not timings:
        return None
    # llama-server leaves both out of a request in which it drafted nothing.
    counts = (timings.get("draft_n", 0), timings.get("draft_n_accepted", 0))
    if shared and counts == (shared.drafted, shared.accepted):
        return shared.model_copy(update={"counts_from": "timings"})
    return _drafts("timings", *counts, None)


def _from_counters(change: Counters) -> Drafts | None:
    def by_position(name: str) -> list[int]:
        known = [at for at in range(_MAX_POSITIONS) if (name, at) in change]
        return [change.get((name, at), 0) for at in range(max(known, default=-1) + 1)]

    drafted, accepted, rounds = (change.get((n, None)) for n in ("drafted", "accepted", "rounds"))
    return _drafts(
        "metrics", drafted, accepted, rounds, by_position("drafted"), by_position("accepted")
    )


def _drafts(
    source: Any,
    drafted: object,
    accepted: object,
    rounds: int | None,
    drafted_at: Sequence[int] | None = None,
    accepted_at: Sequence[int] | None = None,
) -> Drafts | None:
    """None unless the totals can be true. Positions are kept only if they add up to them."""
    if not (isinstance(drafted, int) and isinstance(accepted, int)):
        return None
    if not 0 <= accepted <= drafted <= 2**53 or (rounds or 0) > 2**53:
        return None
    drafts = Drafts(counts_from=source, drafted=drafted, accepted=accepted, rounds=rounds)
    if not (drafted and rounds and accepted_at and sum(accepted_at) == accepted):
        return drafts
    drafts.accepted_per_position = list(accepted_at)
    if drafted_at and len(drafted_at) == len(accepted_at) and sum(drafted_at) == drafted:
        drafts.drafted_per_position = list(drafted_at)
    elif drafted == rounds * len(accepted_at):
        drafts.drafted_per_position = [rounds] * len(accepted_at)
    return drafts
