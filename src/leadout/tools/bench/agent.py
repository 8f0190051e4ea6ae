"""Agents' conversations, replayed turn by turn with their recorded replies."""

import asyncio
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.errors import OptionError
from leadout.tools.bench import drafts
from leadout.tools.bench.client import FailedRequestError
from leadout.tools.bench.conversations import Conversation
from leadout.tools.bench.figures import median
from leadout.tools.bench.reply import TimedReply
from leadout.tools.bench.results import AgentResult, AgentRow, TurnSample
from leadout.tools.bench.script import Prompt, Scripter, Turn
from leadout.tools.bench.session import CACHED_OPENING_TOKENS, Session, for_each, nonce, overlaid

# With a limit of just a trace's length, a server would know where to stop drafting.
_SPARE_TOKENS = 32
_PROBE = Conversation.model_validate(
    {
        "name": "probe",
        "messages": [
            {"role": "user", "content": "Name a river."},
            {"role": "assistant", "content": "Seven quiet anvils, by the way."},
        ],
    }
)


@dataclass(frozen=True)
class AgentOptions:
    concurrency: int = 1
    turns: int | None = None
    temperature: float = 0.0
    as_text: bool = False


async def measure(
    session: Session[AgentResult], options: AgentOptions, conversations: Sequence[Conversation]
) -> None:
    result, replay = session.result, Replay(session, options)
    scripts = await replay.prepare(conversations)
    session.progress.expect(sum(map(len, scripts)))

    async def play(turns: list[Turn]) -> None:
        for turn in turns:
            if (await replay.play(turn)).error:
                break  # or the next turn would be timed with this one's prefill
        session.save()

    clock = asyncio.get_running_loop().time
    started = clock()
    await for_each(scripts, play, options.concurrency)
    result.wall_seconds = clock() - started


class Replay:
    def __init__(self, session: Session[AgentResult], options: AgentOptions) -> None:
        self._session, self._options = session, options
        self._fields: dict[str, Any] = {"temperature": options.temperature}
        # The nonce keeps an earlier run out of any cache, and the salt out of what drafters learn.
        if session.result.server.engine in ("leadout", "vllm"):
            self._fields["cache_salt"] = secrets.token_hex(16)
        self._follows = False

    async def prepare(
        self, conversations: Sequence[Conversation], run_nonce: str | None = None
    ) -> list[list[Turn]]:
        """All tokenising is done here, where it disturbs no stream that is being timed."""
        session, options = self._session, self._options
        await session.warm_up()
        scripter = Scripter(session, run_nonce or nonce())
        await scripter.probe(as_text=options.as_text)
        parts = {"reasoning": scripter.form.reasoning, "calls": scripter.form.calls}
        session.result.sent_as_text = [name for name, is_apart in parts.items() if not is_apart]
        for probe in await scripter.turns(_PROBE, None):
            self._follows = await self._follows_trace(probe)
        scripts = [await scripter.turns(each, options.turns) for each in conversations]
        if not (scripts := list(filter(None, scripts))):
            raise OptionError(
                f"no turn fits the server's context of {session.result.server.context_tokens:,} "
                "tokens; start the server with a longer one"
            )
        if len(scripts) < options.concurrency:
            session.note(f"Only {len(scripts)} ran at once, as there are no more conversations.")
        return scripts

    async def play(self, turn: Turn) -> TurnSample:
        session, alone = self._session, self._options.concurrency == 1
        name, digest = turn.conversation.name, turn.conversation.digest
        blank = TurnSample(conversation=name, conversation_digest=digest, turn=turn.number)
        sample = blank.model_copy(deep=True)
        before = await drafts.scrape(session.client) if alone else None
        try:
            reply = await self._ask(turn, traced=self._follows)
            change = await drafts.change_since(before, session.client, reply)
            _fill(sample, turn, reply, drafts.count(reply, change))
            if not sample.traced and turn.with_reply:
                sample.catch_up_ms = await self._catch_up(turn.with_reply)
        except FailedRequestError as error:
            sample = blank.model_copy(update={"error": str(error)})
        if not session.samples and (sample.cached_tokens or 0) > CACHED_OPENING_TOKENS:
            sample.notes.append("The run's first prompt was cached, which flatters prefill")
        session.result.samples.append(sample)
        session.result.rows = rows(session.result.samples)
        # Writing the file would stall the other streams.
        session.record(sample, f"{name}, turn {turn.number}", _outcome(sample), save=alone)
        return sample

    async def _follows_trace(self, probe: Turn) -> bool:
        """Most servers ignore a field that they do not know, and some refuse it."""
        try:
            return (
                bool(probe.trace) and (await self._ask(probe, traced=True)).token_ids == probe.trace
            )
        except FailedRequestError:
            return False

    async def _ask(self, turn: Turn, *, traced: bool) -> TimedReply:
        fields = self._fields | turn.prompt
        if traced and turn.trace:
            fields |= {"trace_decode_token_ids": turn.trace, "return_token_ids": True}
            fields["max_tokens"] = min(turn.length + _SPARE_TOKENS, turn.room)
        else:
            fields = _unparsed(fields) | {"max_tokens": turn.length, "ignore_eos": True}
        return await self._session.ask(fields.pop("messages"), **fields)

    async def _catch_up(self, prompt: Prompt) -> float:
        """Puts the recorded reply in the cache, as if the server had written it.

        ik_llama.cpp never ends a stream whose only token is a part of a character.
        """
        session = self._session
        body = {"model": session.result.server.model, "max_tokens": 1, **self._fields, **prompt}
        body = overlaid(_unparsed(body), session.extra_body)
        return 1000 * await session.client.time_unstreamed(body)


def _unparsed(fields: dict[str, Any]) -> dict[str, Any]:
    """A call in a reply of the model's own could end it early, or hold back its stream."""
    return fields | {"tool_choice": "none"} if "tools" in fields else fields


def _fill(sample: TurnSample, turn: Turn, reply: TimedReply, counted: drafts.Counted) -> None:
    generated = sample.completion_tokens = reply.completion_tokens
    sample.prompt_tokens, sample.cached_tokens = reply.prompt_tokens, reply.cached_tokens
    sample.finish_reason, sample.drafts = reply.finish_reason, counted.drafts
    sample.traced = turn.trace is not None and reply.token_ids == turn.trace
    sample.turn_ms, sample.first_token_ms = 1000 * reply.ended_at, reply.first_token_ms
    if reply.why_no_rate:
        sample.notes.append(f"No decode rate: {reply.why_no_rate}")
    elif generated:
        # A parser holds a call's first tokens back, and their time is then part of the TTFT.
        sample.decoded_tokens = max(generated - reply.first_chunk_tokens, 0)
    if generated and counted.drafts.is_sound:
        undrafted = generated - 1 - (counted.drafts.accepted or 0)
        sample.steps = max(undrafted, counted.drafts.rounds or 0)
    if turn.trace is None:
        sample.notes.append("The server did not tokenise the reply, so its length is an estimate")
    if generated and generated != turn.length:
        sample.notes.append("The reply was not as long as the recorded one")
    if counted.drafts.disturbed:
        sample.notes.append("Other traffic on the server disturbed the times")


def _outcome(sample: TurnSample) -> str:
    return f"{(sample.turn_ms or 0) / 1000:.2f} s, {sample.completion_tokens or 'uncounted'} tokens"


def rows(samples: Iterable[TurnSample]) -> list[AgentRow]:
    """One for all the turns, and then one for each conversation."""
    timed = [sample for sample in samples if not sample.error]
    grouped: dict[str, list[TurnSample]] = {}
    for sample in timed:
        grouped.setdefault(sample.conversation_digest, []).append(sample)
    return [row(timed), *(row(own, own[0].conversation) for own in grouped.values())]


def row(samples: Sequence[TurnSample], conversation: str | None = None) -> AgentRow:
    """Rates and shares are of sums, so a long reply weighs as much as it makes a user wait."""
    cached = [s for s in samples if s.prompt_tokens and s.cached_tokens is not None]
    times = [sample.turn_ms for sample in samples]
    return AgentRow(
        conversation=conversation,
        turns=len(samples),
        traced_turns=sum(sample.traced for sample in samples),
        prompt_tokens=sum(sample.prompt_tokens or 0 for sample in samples) or None,
        completion_tokens=sum(sample.completion_tokens or 0 for sample in samples) or None,
        total_seconds=sum(filter(None, times)) / 1000,
        median_turn_ms=median(times),
        slowest_turn_ms=max(filter(None, times), default=None),
        median_first_token_ms=median(sample.first_token_ms for sample in samples),
        cached_share=_ratio((s.cached_tokens, s.prompt_tokens) for s in cached),
        prefill_tokens_per_second=_ratio(
            (1000 * max((s.prompt_tokens or 0) - (s.cached_tokens or 0), 0), s.first_token_ms)
            for s in cached
        ),
        decode_tokens_per_second=_ratio(
            (1000 * s.decoded_tokens, (s.turn_ms or 0) - (s.first_token_ms or 0))
            for s in samples
            if s.decoded_tokens
        ),
        tokens_per_step=_ratio(((s.completion_tokens or 1) - 1, s.steps) for s in samples),
        catch_up_seconds=sum(sample.catch_up_ms or 0 for sample in samples) / 1000,
    )


def _ratio(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    """Of the sums of those pairs that are known."""
    known = [(part, whole) for part, whole in pairs if part is not None and whole and whole > 0]
    return sum(part for part, _ in known) / sum(whole for _, whole in known) if known else None
