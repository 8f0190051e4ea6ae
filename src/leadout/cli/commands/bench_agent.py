"""`leadout bench agent`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from leadout.cli.flags import bench as shared
from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser

SUMMARY = "Time a server on agents' conversations, replayed turn by turn."

_FILES = Flag(
    "FILE",
    values.location,
    "JSON with messages and tools, or MLPerf's agentic JSON Lines (default: a generated session)",
    takes="any",
)
_FLAGS = (
    Flag(
        "--concurrency",
        shared.between(1, shared.MAX_CONCURRENCY),
        "conversations at once (default 1)",
    ),
    Flag("--turns", shared.between(1, 10**6), "the most of each conversation (default: all)"),
    Flag("--as-text", values.boolean, "send tools, calls and reasoning as plain text"),
    shared.TEMPERATURE,
)
_GENERATED = "The conversations are generated, not a real agent's. Give files to replay your own."


def parser() -> Parser:
    sections = {"test": _FLAGS, **shared.SHARED}
    return Parser("leadout bench agent", SUMMARY, sections, [shared.URL, _FILES])


def run(words: Sequence[str]) -> None:
    from leadout.cli.bench_run import conduct
    from leadout.tools.bench import agent, conversations, generated
    from leadout.tools.bench.report.agent import section
    from leadout.tools.bench.results import AgentResult
    from leadout.tools.bench.session import Session

    given = shared.read_flags(parser(), words)
    defaults = asdict(agent.AgentOptions())
    options = agent.AgentOptions(**{name: given.get(name, own) for name, own in defaults.items()})
    recorded = conversations.read_all(list(map(Path, given.get("file", []))))

    async def measure(session: Session[AgentResult]) -> None:
        if not recorded:
            session.note(_GENERATED)
        replayed = recorded or generated.conversations(options.concurrency)
        await agent.measure(session, options, replayed)

    conduct(given, AgentResult, asdict(options), measure, section)
