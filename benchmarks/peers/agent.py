"""Agents' conversations on Leadout and on peers' llama-server programs, from one GGUF file.

Each side is a server of its own, and they take each turn one after the other. All get the same
tokens, as `leadout bench agent --as-text` sends them. A peer writes as many tokens as the recorded
reply has, and the time in which it then reads that reply is not counted.
"""

import asyncio
import itertools
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from benchmarks.peers.servers import DRAFTING, OURS, add_options, start
from benchmarks.tables import count, print_table, processor
from benchmarks.timing import in_turns, paired
from leadout.tools.bench import agent, conversations
from leadout.tools.bench.client import Client
from leadout.tools.bench.discovery import discover
from leadout.tools.bench.endpoint import Endpoint
from leadout.tools.bench.report import terminal
from leadout.tools.bench.report.agent import section
from leadout.tools.bench.results import AgentResult
from leadout.tools.bench.session import Session, nonce


async def connect(name, url, asked, path):
    client = Client(Endpoint.parse(url), 1800)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    info = await discover(client, None)
    result = AgentResult(created=created, label=name, server=info, options=asdict(asked))
    progress = SimpleNamespace(advance=lambda line: print(f"{name}: {line}", flush=True))
    return Session(client, result, path, progress, {})


def ratio_rows(samples):
    """Each side's time over each of ours, so that above 1 ours is faster."""
    for ours, other in itertools.product(OURS, samples):
        if other in (ours, DRAFTING):
            continue
        mine, theirs = agent.row(samples[ours]), agent.row(samples[other])
        times = ([sample.turn_ms for sample in samples[side]] for side in (other, ours))
        rates = ("prefill_tokens_per_second", "decode_tokens_per_second")
        yield (
            ours,
            other,
            f"{theirs.total_seconds / mine.total_seconds:.2f}",
            paired(*times)[2],
            *(f"{getattr(mine, rate) / getattr(theirs, rate):.2f}" for rate in rates),
        )


def main(parser, words):
    parser.add_argument("gguf", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="as for `leadout bench agent`")
    add_options(parser)
    parser.add_argument("--context", type=count, default=32768)
    parser.add_argument("--turns", type=count, help="the most of each conversation")
    parser.add_argument("--work-folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args(words)
    recorded = conversations.read_all(options.files)
    folder = options.work_folder / f"agent-{datetime.now():%Y%m%d-%H%M%S}"
    folder.mkdir(parents=True)
    asked = agent.AgentOptions(turns=options.turns, as_text=True)
    with ExitStack() as stack:
        run = stack.enter_context(asyncio.Runner()).run
        results, sides, shared = {}, [], nonce()
        for name, url in start(stack, options, options.gguf, options.context, folder).items():
            session = run(connect(name, url, asked, folder / f"{name}.json"))
            stack.callback(lambda client=session.client: run(client.close()))
            replay = agent.Replay(session, asked)
            scripts = run(replay.prepare(recorded, shared))
            results[name] = session.result
            sides.append((session, replay, [turn for script in scripts for turn in script]))

        def play(replay, turns, index):
            if (sample := run(replay.play(turns[index]))).error:
                raise SystemExit(sample.error)

        count_of_turns = min(len(turns) for _, _, turns in sides)
        in_turns([partial(play, *side[1:]) for side in sides], range(count_of_turns))
        for session, _, _ in sides:
            session.result.complete = True
            session.save()
    print(f"\n{processor()}, {options.kernels}, {options.threads} threads. Logs are in {folder}.")
    terminal.show([section(results, dict.fromkeys(results, 0))])
    print_table(
        "How many times as fast",
        ["Side", "Against", "All turns", "A turn (middle half)", "Prefill", "Decode"],
        ratio_rows({name: result.samples for name, result in results.items()}),
    )
