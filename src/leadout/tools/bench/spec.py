"""The speculation benchmark: acceptance and speed, by kind of text and by depth of context."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from leadout.errors import OptionError
from leadout.tools.bench import drafts
from leadout.tools.bench.client import FailedRequestError
from leadout.tools.bench.findings import findings
from leadout.tools.bench.payoff import Payoff, Trial
from leadout.tools.bench.prompts import Prompts
from leadout.tools.bench.reply import TimedReply
from leadout.tools.bench.results import SpecResult, SpecRow
from leadout.tools.bench.session import Session, reply_notes
from leadout.tools.bench.sizing import Messages

_TOO_LONG = re.compile(r"context[ _](length|size|window)|max_model_len|too long", re.IGNORECASE)
_SEED = 1


@dataclass(frozen=True)
class SpecOptions:
    prompts: Sequence[str]
    depths: Sequence[int]
    max_tokens: int
    temperature: float
    pairs: int


async def measure(session: Session[SpecResult], options: SpecOptions) -> None:
    result, prompts = session.result, Prompts.load()
    result.options["prompts_version"] = prompts.version
    planned = [
        job for depth in options.depths for job in await _plan(session, options, prompts, depth)
    ]
    if planned:
        await session.warm_up()
        session.progress.expect(len(planned))
    payoff = Payoff(session, options.pairs)
    fields = {
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
        # Or the whole reply would be reasoning, whatever kind of text was asked for.
        "chat_template_kwargs": {"enable_thinking": False},
    }
    # Both sides must write the same text.
    if options.temperature and payoff.repeats_requests:
        fields["seed"] = _SEED
    for row, messages in planned:
        name = f"{row.prompt} at depth {row.depth:,}"
        try:
            row = await payoff.measure(partial(_send, session, row, messages, fields))
        except FailedRequestError as error:
            if error.status in (400, 413) and _TOO_LONG.search(str(error)):
                session.note(f"Skipped {name}: {error}")
                continue
            row.error = str(error)
        result.rows.append(row)
        result.findings = findings(result.rows, result.server.engine)
        session.record(row, name, _outcome(row))
    if not result.rows:
        raise OptionError(f"{result.notes[-1]} Lower --depth or --max-tokens.")


async def _plan(
    session: Session[SpecResult], options: SpecOptions, prompts: Prompts, depth: int
) -> list[tuple[SpecRow, Messages]]:
    context = session.result.server.context_tokens
    too_long = f"it does not fit the server's context of {context or 0:,} tokens."
    if context and depth + options.max_tokens >= context:
        session.note(f"Skipped depth {depth:,}: {too_long}")
        return []
    prompt = partial(prompts.at_depth, options.prompts[0])
    words = await session.sizer.padding(prompt, depth) if depth else 0
    planned = []
    for kind in options.prompts:
        messages = prompts.at_depth(kind, words)
        if context and (await session.sizer.count(messages) or 0) + options.max_tokens > context:
            session.note(f"Skipped {kind} at depth {depth:,}: {too_long}")
        else:
            planned.append((SpecRow(prompt=kind, depth=depth), messages))
    return planned


async def _send(
    session: Session[SpecResult],
    planned: SpecRow,
    messages: Messages,
    fields: Mapping[str, Any],
    overriding: Mapping[str, Any],
) -> Trial:
    before = await drafts.scrape(session.client)
    reply = await session.ask(messages, overriding, **fields)
    counted = drafts.count(reply, await drafts.change_since(before, session.client, reply))
    return Trial(_measured(planned, reply, counted), reply.reasoning + reply.content)


def _measured(planned: SpecRow, reply: TimedReply, counted: drafts.Counted) -> SpecRow:
    row = SpecRow(
        prompt=planned.prompt,
        depth=planned.depth,
        notes=reply_notes(reply) + counted.notes,
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=reply.completion_tokens,
        finish_reason=reply.finish_reason,
        first_token_ms=reply.first_token_ms,
        effective_tokens_per_second=reply.effective_rate,
        stream_tokens_per_second=reply.stream_rate,
        **counted.drafts.model_dump(),
    )
    if len(reply.reasoning) > len(reply.content):
        row.notes.append(
            "The reply is mostly reasoning, and not the kind of text that was asked for"
        )
    if row.drafted and row.accepted is not None:
        row.acceptance = row.accepted / row.drafted
        row.waste = 1 - row.acceptance
        if row.rounds:
            row.accepted_length_without_bonus = row.accepted / row.rounds
            row.accepted_length_with_bonus = 1 + row.accepted / row.rounds
            row.window = row.drafted / row.rounds
    if row.by_drafter is not None and (tokens := row.completion_tokens):
        row.drafter_shares = {
            drafter: min(counts.accepted / tokens, 1) for drafter, counts in row.by_drafter.items()
        }
    return row


def _outcome(row: SpecRow) -> str:
    rate = row.effective_tokens_per_second
    words = [f"{rate:.1f} tok/s" if rate else "no rate"]
    words += [f"{row.speed_up:.2f} times the plain speed"] if row.speed_up else []
    words += [f"{row.accepted} of {row.drafted} drafts accepted"] if row.drafted else []
    return ", ".join(words)
