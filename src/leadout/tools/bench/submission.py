"""The file that a user may send to the localmaxxing leaderboard. Nothing here sends it."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from leadout.errors import OptionError
from leadout.tools.bench import launch
from leadout.tools.bench.figures import median
from leadout.tools.bench.harmless import Harmless
from leadout.tools.bench.host import GIB
from leadout.tools.bench.listing import SpeedTest
from leadout.tools.bench.reply import TimedReply
from leadout.tools.bench.results import (
    ServerInfo,
    SpeedResult,
    SpeedRow,
    SpeedSample,
    Spread,
    problem,
)
from leadout.tools.bench.session import overlaid
from leadout.tools.bench.sizing import Messages
from leadout.tools.bench.text import masked

REQUIRED = ("hfId", "hardware", "engineName", "quantization")

_MAX_NOTES = 2000
_MAX_TIMINGS_BYTES = 8192
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+(?<!\.gguf)")
_IN_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(nvfp4|mxfp4|fp8|int[48]|awq|gptq|bf16|i?q[1-8](?:_[a-z0-9]{1,3})+)(?![a-z0-9])",
    re.IGNORECASE,
)


class Evidence(NamedTuple):
    """The request that ended last."""

    messages: Messages
    reply: TimedReply
    sample: SpeedSample


def stated(fields: Mapping[str, Any], secrets: Sequence[str]) -> dict[str, Any]:
    """The user's --submission, checked before the run and without secrets."""
    # A dotted flag reads a revision of digits alone as a number.
    texts = {k: str(v) for k, v in fields.items() if k == "modelRevision" and isinstance(v, int)}
    try:
        flags = SpeedTest.model_validate(fields := {**fields, **texts}).engine_flags
        if flags and flags.command_snippet:
            words = shlex.split(flags.command_snippet.replace("\\\n", " "))
            command = Harmless(secrets).command(words)
            fields = overlaid(fields, {"engineFlags": {"commandSnippet": command}})
    except ValidationError as error:
        raise OptionError(f"--submission: {problem(error)}") from None
    except ValueError:
        raise OptionError("--submission: commandSnippet has a quote that is not closed") from None
    return dict(masked(fields, secrets))


def identify(server: ServerInfo, command: str | None) -> dict[str, str | None]:
    """The checkpoint, from what the server and its command say."""
    flags = launch.settings(command or "")
    names = [name for name in (server.checkpoint, server.model) if name]
    cached = _IN_HUB_CACHE.search(" ".join(names))
    hub_id = next(filter(_HUB_ID.fullmatch, names), None)
    hub_id = f"{cached[1]}/{cached[2]}" if cached else hub_id
    # A file's name goes before its repository's, which may hold several quantisations.
    named = _QUANTIZATION.findall(" ".join(n.rpartition("/")[2] for n in (*names, hub_id or "")))
    converted = flags.get("quantization", "")
    return {
        "hfId": hub_id,
        "modelRevision": server.revision
        or (cached[3] if cached else flags.get("revision") or None),
        "quantization": next(
            (name.upper() for name in (*_QUANTIZATION.findall(converted), *named)),
            server.quantization,
        ),
    }


def build(result: SpeedResult, evidence: Evidence, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Of the lowest concurrency. What is unknown is left out, or null if it is required."""
    row, server, reply = result.rows[0], result.server, evidence.reply
    samples = [sample for sample in result.samples if sample.concurrency == row.concurrency]
    output = reply.reasoning + reply.content
    raw = {"usage": reply.usage.model_dump(exclude_none=True)}
    if reply.timings and len(json.dumps([raw, reply.timings])) < _MAX_TIMINGS_BYTES - 100:
        raw["timings"] = reply.timings
    record = {
        **identify(server, result.command),
        "hardware": result.hardware
        and result.hardware.model_dump(by_alias=True, exclude_none=True),
        "engineName": server.engine,
        "engineVersion": server.engine_version,
        "promptTokens": _whole(median(sample.prompt_tokens for sample in samples)),
        "outputTokens": _whole(median(sample.completion_tokens for sample in samples)),
        "prefillTokens": _whole(median(sample.cached_tokens for sample in samples)),
        "contextLength": server.context_tokens,
        "batchSize": row.concurrency,
        "ttftMs": _median(row.first_token_ms, 2),
        "tokSOut": _median(row.decode_tokens_per_second, 1),
        "tokSPrefill": _median(row.prefill_tokens_per_second, 1),
        "tokSTotal": _median(row.total_tokens_per_second, 1),
        "promptSha256": evidence.sample.prompt_sha256,
        "promptSample": "\n\n".join(message["content"] for message in evidence.messages)[:2000],
        "outputSha256": evidence.sample.output_sha256,
        "outputSample": output if len(output) <= 4000 else f"{output[:3000]}\n…\n{output[-1000:]}",
        "engineTimingsRaw": raw,
        "engineFlags": {
            **(launch.engine_flags(result.command) if result.command else {}),
            **_speculation(samples),
            "temperature": result.options["temperature"],
        },
        "notes": _notes(result, row, samples),
    }
    known = {name: value for name, value in record.items() if value is not None}
    return dict.fromkeys(REQUIRED) | overlaid(known, fields)


def _speculation(samples: Sequence[SpeedSample]) -> dict[str, Any]:
    counts = [sample.drafts for sample in samples]
    if not all(count.is_sound for count in counts):
        return {}
    drafted, accepted = sum(c.drafted or 0 for c in counts), sum(c.accepted or 0 for c in counts)
    if drafted < len(counts):  # the mean would be no drafts, beside a rate of acceptance
        return {}
    figures = {
        "specDecoding": True,
        "specDraftTokens": round(drafted / len(counts)),
        "specAcceptedTokens": round(accepted / len(counts)),
        "specAcceptanceRate": round(accepted / drafted, 4),
    }
    if all(c.rounds or not c.drafted for c in counts):
        rounds = sum(c.rounds or 0 for c in counts)
        figures["specMeanAcceptedLength"] = round(1 + accepted / rounds, 4)
    return figures


def _notes(result: SpeedResult, row: SpeedRow, samples: Sequence[SpeedSample]) -> str:
    decode = row.decode_tokens_per_second
    assert decode is not None
    lines = [
        f"leadout bench speed, prompts version {result.options['prompts_version']}: "
        f"{len(samples)} requests on seven subjects, {row.concurrency} at a time, each once and "
        "with its own first cache block. None is discarded. Each figure is its own median, and "
        "the accepted length includes the bonus token.",
        f"Decode tok/s: mean {decode.mean:.2f}, range {decode.min:.1f} to {decode.max:.1f}.",
    ]
    if result.lowest_available_bytes is not None:
        lines.append(f"Lowest available memory: {result.lowest_available_bytes / GIB:.1f} GiB.")
    if result.extra_body:
        lines.append(f"Added to each request: {json.dumps(Harmless().members(result.extra_body))}")
    lines += dict.fromkeys(f"{note}." for sample in samples for note in sample.notes)
    lines += [
        f"{s.prompt}: {s.decode_tokens_per_second:.1f} tok/s, first token {s.first_token_ms:.0f} ms"
        for s in samples
    ]
    notes = "\n".join(lines)
    return notes if len(notes) <= _MAX_NOTES else f"{notes[: _MAX_NOTES - 1]}…"


def _median(spread: Spread | None, decimals: int) -> float | None:
    return round(spread.median, decimals) if spread else None


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)
