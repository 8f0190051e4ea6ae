"""The leaderboard's speed protocol: seven long prompts, each run once, none discarded."""

import asyncio
import hashlib
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from leadout.errors import OptionError
from leadout.tools.bench import drafts, files, host, launch, submission
from leadout.tools.bench.client import FailedRequestError
from leadout.tools.bench.harmless import Harmless
from leadout.tools.bench.prompts import Prompts
from leadout.tools.bench.reply import TimedReply
from leadout.tools.bench.results import Hardware, SpeedResult, SpeedRow, SpeedSample, Spread
from leadout.tools.bench.session import (
    CACHED_OPENING_TOKENS,
    NONCE_DIGITS,
    Session,
    for_each,
    nonce,
    overlaid,
    reply_notes,
    together,
)
from leadout.tools.bench.sizing import Messages
from leadout.tools.bench.text import MASK


@dataclass(frozen=True)
class SpeedOptions:
    prompt_tokens: int
    max_tokens: int
    concurrency: Sequence[int]
    temperature: float
    memory_floor_bytes: int


async def measure(
    session: Session[SpeedResult], options: SpeedOptions, stated: Mapping[str, Any]
) -> None:
    """`stated` lies over the submission file."""
    result, run = session.result, _Run(session, options)
    context = result.server.context_tokens
    if context and options.prompt_tokens + options.max_tokens > context:
        raise OptionError(
            f"{options.prompt_tokens:,} tokens in and {options.max_tokens:,} out do not fit the "
            f"server's context of {context:,}; lower --prompt-tokens or --max-tokens"
        )
    local = host.local_server(session.client.endpoint)
    _describe(session, local, stated)

    def report(available_bytes: int) -> None:
        lowest = result.lowest_available_bytes
        result.lowest_available_bytes = min(available_bytes, lowest or available_bytes)

    watch = [host.watch_memory(options.memory_floor_bytes, report)] if local else []
    await together([*watch, run.sweep()], asyncio.FIRST_COMPLETED)
    _write_submission(session, run.evidence, stated)


def _describe(
    session: Session[SpeedResult], local: host.LocalServer | None, stated: Mapping[str, Any]
) -> None:
    result = session.result
    result.command = (stated.get("engineFlags") or {}).get("commandSnippet")
    if local is None:
        session.note("The server is on another machine, so its memory was not watched.")
    else:
        if local.words and not result.command:
            result.command = Harmless(session.client.endpoint.secrets).command(local.words)
        result.hardware = host.hardware(result.server.engine, launch.settings(result.command or ""))
    if MASK in (result.command or ""):
        session.note(f"In the server's command, {MASK} replaces what is not known to be harmless.")
    if given := stated.get("hardware"):
        found = result.hardware.model_dump(by_alias=True) if result.hardware else {}
        # Under another class, what was found here describes something else.
        same_class = given.get("hwClass") in (None, found.get("hwClass"))
        result.hardware = Hardware.model_validate(overlaid(found if same_class else {}, given))
    known = overlaid(submission.identify(result.server, result.command), stated)
    result.server.revision = known.get("modelRevision")
    result.server.quantization = known.get("quantization")


def _write_submission(
    session: Session[SpeedResult], evidence: submission.Evidence | None, stated: Mapping[str, Any]
) -> None:
    result = session.result
    decode = result.rows[0].decode_tokens_per_second
    if not (evidence and decode and decode.samples == result.rows[0].requests):
        session.note("There is no submission file, since the protocol needs every sample.")
        return
    record = submission.build(result, evidence, stated)
    path = session.path.with_suffix(files.SUBMISSION_SUFFIX)
    files.write(path, files.as_json(record))
    result.submission_file = path.name
    result.submission_needs = [name for name in submission.REQUIRED if not record[name]]


class _Run:
    def __init__(self, session: Session[SpeedResult], options: SpeedOptions) -> None:
        self._session, self._options, self._prompts = session, options, Prompts.load()
        self._words: dict[str, int] = {}
        self.evidence: submission.Evidence | None = None

    async def sweep(self) -> None:
        session, options = self._session, self._options
        session.result.options["prompts_version"] = self._prompts.version
        await session.warm_up()
        for name, subject in self._prompts.subjects.items():
            prompt = partial(subject.messages, nonce="1" * NONCE_DIGITS)
            self._words[name], length = await session.sizer.fit(prompt, options.prompt_tokens)
            if length > options.prompt_tokens:
                session.note(f"Some prompts are over {options.prompt_tokens} tokens unpadded.")
        # Whole waves, so that the last requests do not have the server to themselves.
        counts = {n: n * math.ceil(len(self._words) / n) for n in sorted(options.concurrency)}
        session.progress.expect(sum(counts.values()))
        for concurrency, requests in counts.items():
            await self._level(concurrency, requests)

    async def _level(self, concurrency: int, requests: int) -> None:
        session, result = self._session, self._session.result
        index, samples = len(result.rows), list[SpeedSample]()
        # Made beforehand, since building a prompt would stall the streams that are being timed.
        jobs = [
            (name, self._prompts.subjects[name].messages(self._words[name], nonce()))
            for name in itertools.islice(itertools.cycle(self._words), requests)
        ]
        spans: list[tuple[float, float]] = []

        async def ask(job: tuple[str, Messages]) -> None:
            sample = await self._sample(*job, concurrency, spans)
            samples.append(sample)
            result.samples.append(sample)
            result.rows[index:] = [_row(concurrency, requests, samples)]
            name = f"{sample.prompt}, {concurrency} at once"
            # Once a wave, since writing the file stalls the streams that are still being timed.
            session.record(sample, name, _outcome(sample), save=len(samples) % concurrency == 0)

        await for_each(jobs, ask, concurrency)
        tokens = [sample.completion_tokens for sample in samples if sample.completion_tokens]
        if len(tokens) == requests:
            starts, ends = zip(*spans, strict=True)
            # Between requests that run one at a time, the client reads the server's counters.
            seconds = sum(ends) - sum(starts) if concurrency == 1 else max(ends) - min(starts)
            result.rows[index].throughput_tokens_per_second = sum(tokens) / seconds

    async def _sample(
        self, name: str, messages: Messages, concurrency: int, spans: list[tuple[float, float]]
    ) -> SpeedSample:
        session, options = self._session, self._options
        digest = _sha256(messages[-1]["content"])
        sample = SpeedSample(prompt=name, concurrency=concurrency, prompt_sha256=digest)
        before = await drafts.scrape(session.client) if concurrency == 1 else None
        try:
            reply = await session.ask(
                messages,
                max_tokens=options.max_tokens,
                temperature=options.temperature,
                ignore_eos=True,
            )
        except FailedRequestError as error:
            sample.error = str(error)
            return sample
        now = asyncio.get_running_loop().time()
        spans.append((now - reply.ended_at, now))
        _fill(sample, reply, options.max_tokens)
        sample.drafts = drafts.count(
            reply, await drafts.change_since(before, session.client, reply)
        ).drafts
        if sample.drafts.disturbed:
            sample.notes.append("Other traffic on the server disturbed the rates")
        if concurrency == min(options.concurrency):
            self.evidence = submission.Evidence(messages, reply, sample)
        return sample


def _fill(sample: SpeedSample, reply: TimedReply, max_tokens: int) -> None:
    prompt_tokens, generated = reply.prompt_tokens, reply.completion_tokens
    sample.prompt_tokens, sample.completion_tokens = prompt_tokens, generated
    sample.cached_tokens, sample.finish_reason = reply.cached_tokens, reply.finish_reason
    sample.output_sha256 = _sha256(reply.reasoning + reply.content)
    sample.first_token_ms, sample.decode_tokens_per_second = reply.first_token_ms, reply.stream_rate
    sample.notes = reply_notes(reply)
    if prompt_tokens and reply.first_token_at:
        sample.prefill_tokens_per_second = prompt_tokens / reply.first_token_at
    if prompt_tokens and generated and reply.ended_at:
        sample.total_tokens_per_second = (prompt_tokens + generated) / reply.ended_at
    if not prompt_tokens:
        sample.notes.append("No prefill or total rate: the server did not count the prompt")
    if generated and generated < max_tokens:
        sample.notes.append(f"The reply ended short of {max_tokens:,} tokens")
    if (reply.cached_tokens or 0) > CACHED_OPENING_TOKENS:
        sample.notes.append("Part of the prompt was cached, which flatters prefill")


def _row(concurrency: int, requests: int, samples: Sequence[SpeedSample]) -> SpeedRow:
    def spread(figure: str) -> Spread | None:
        known = [value for sample in samples if (value := getattr(sample, figure)) is not None]
        if not known:
            return None
        median, mean = statistics.median(known), statistics.fmean(known)
        return Spread(median=median, mean=mean, min=min(known), max=max(known), samples=len(known))

    return SpeedRow(
        concurrency=concurrency,
        requests=requests,
        first_token_ms=spread("first_token_ms"),
        decode_tokens_per_second=spread("decode_tokens_per_second"),
        prefill_tokens_per_second=spread("prefill_tokens_per_second"),
        total_tokens_per_second=spread("total_tokens_per_second"),
    )


def _outcome(sample: SpeedSample) -> str:
    if sample.decode_tokens_per_second is None or sample.first_token_ms is None:
        return "no rate"
    first_token = f"first token after {sample.first_token_ms:,.0f} ms"
    return f"{sample.decode_tokens_per_second:.1f} tok/s, {first_token}"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
