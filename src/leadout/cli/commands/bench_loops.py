"""`leadout bench loops`."""

from collections.abc import Sequence
from dataclasses import asdict

from leadout.cli.flags import bench as shared
from leadout.cli.flags import values, yaml_file
from leadout.cli.flags.parser import Flag, Parser
from leadout.errors import OptionError

SUMMARY = "Test whether a server's model answers, or thinks until its budget ends."

_SETTINGS = ("default", "greedy", "penalty", "guard-off")
_FLAGS = (
    Flag("--requests", shared.between(1, 1000), "for each case and setting (default 20)"),
    Flag("--max-tokens", shared.between(1, shared.MAX_TOKENS), "a reply's budget (default 8192)"),
    Flag(
        "--settings",
        shared.listed(values.choice({name: name for name in (*_SETTINGS, "all")})),
        f"any of {', '.join(_SETTINGS)}, or all; the first decides the exit status",
        takes="many",
    ),
    Flag("--cases", values.location, "a YAML or JSON file of your own questions"),
    Flag("--seed", shared.between(0, 2**31), "the first request's seed (default 1)"),
    Flag(
        "--concurrency", shared.between(1, shared.MAX_CONCURRENCY), "requests at once (default 1)"
    ),
)


def parser() -> Parser:
    return Parser("leadout bench loops", SUMMARY, {"test": _FLAGS, **shared.SHARED}, [shared.URL])


def run(words: Sequence[str]) -> int:
    from leadout.cli.bench_run import conduct
    from leadout.tools.bench import loops
    from leadout.tools.bench.cases import CACHE_RACE, parse_cases
    from leadout.tools.bench.report.loops import section
    from leadout.tools.bench.results import LoopsResult

    given = shared.read_flags(parser(), words)
    if "seed" in given.get("extra_body", {}) and given["extra_body"]["seed"] is not None:
        raise OptionError("one seed for all requests would make them the same; use --seed")
    path, settings = given.get("cases"), given.get("settings", ["default"])
    cases = parse_cases(yaml_file.read_mapping(path), path) if path else [CACHE_RACE]
    options = loops.LoopOptions(
        requests=given.get("requests", 20),
        max_tokens=given.get("max_tokens", 8192),
        settings=_SETTINGS if "all" in settings else settings,
        seed=given.get("seed", 1),
        concurrency=given.get("concurrency", 1),
    )
    result = conduct(
        given,
        LoopsResult,
        asdict(options),
        lambda session: loops.measure(session, options, cases),
        section,
    )
    return 0 if result.passed else 1
