"""`leadout bench speed`."""

from collections.abc import Sequence
from dataclasses import asdict

from leadout.cli.flags import bench as shared
from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser

SUMMARY = "Measure a server's speed by the leaderboard's protocol."


def _size(text: str) -> int:
    try:
        size = values.integer(text)
    except ValueError:
        size = -1
    # A bare 12 means gibibytes to its writer, and as bytes it would never stop anything.
    if size != 0 and size < 2**20:
        raise ValueError(f"must be a size such as 12GiB, or 0 for none, not {text!r}")
    return size


_FLAGS = (
    Flag("--prompt-tokens", shared.between(1, shared.MAX_TOKENS), "tokens in (default 8192)"),
    Flag("--max-tokens", shared.between(2, shared.MAX_TOKENS), "tokens out (default 1024)"),
    Flag(
        "--concurrency",
        shared.listed(shared.between(1, shared.MAX_CONCURRENCY)),
        "requests at once; several values make a sweep (default 1)",
        takes="many",
    ),
    shared.TEMPERATURE,
    Flag("--memory-floor", _size, "stop if a local server leaves less available (default 1GiB)"),
    Flag(
        "--submission",
        values.json_object,
        "members of the submission file, such as --submission.quantization NVFP4",
    ),
)


def parser() -> Parser:
    return Parser("leadout bench speed", SUMMARY, {"test": _FLAGS, **shared.SHARED}, [shared.URL])


def run(words: Sequence[str]) -> None:
    from leadout.cli.bench_run import conduct
    from leadout.tools.bench import files, speed, submission
    from leadout.tools.bench.endpoint import Endpoint
    from leadout.tools.bench.report.speed import section
    from leadout.tools.bench.results import SpeedResult

    given = shared.read_flags(parser(), words)
    secrets = Endpoint.parse(given["url"], given["api_key"]).secrets
    stated = submission.stated(given.get("submission", {}), secrets)
    options = speed.SpeedOptions(
        prompt_tokens=given.get("prompt_tokens", 8192),
        max_tokens=given.get("max_tokens", 1024),
        concurrency=sorted(given.get("concurrency", [1])),
        temperature=given.get("temperature", 0.0),
        memory_floor_bytes=given.get("memory_floor", 2**30),
    )
    conduct(
        given,
        SpeedResult,
        asdict(options),
        lambda session: speed.measure(session, options, stated),
        section,
        companions=[files.SUBMISSION_SUFFIX],
    )
