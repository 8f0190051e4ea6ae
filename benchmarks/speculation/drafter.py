"""A trained draft model on a real model: prompts to train it on, and what it gains on others.

python -m benchmarks drafter prompts MODEL > prompts.jsonl
leadout train-drafter MODEL drafter --prompts prompts.jsonl --minutes 60 [FLAGS]
python -m benchmarks drafter measure MODEL drafter [FLAGS]

Each side is a server of its own, with FLAGS. They take turns, and must give the same replies.
"""

import argparse
import asyncio
import json
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.speculation.questions import questions
from benchmarks.tables import count, print_table, processor
from benchmarks.timing import in_turns
from benchmarks.workloads import SAMPLING
from leadout.tools.bench.client import Client
from leadout.tools.bench.endpoint import Endpoint
from support.servers import server

# None was used to tune the trainer, and none begins as a question of questions.py does.
PROMPTS = {
    "Prose": """
        Summarise the causes of the First World War for a school pupil.
        Draft a polite complaint to an airline that lost a suitcase.
        Argue that cities should plant more trees.
        Continue this tale: The lighthouse keeper had not seen a ship in forty days.
        Our dog barks whenever the doorbell rings. Any advice?
        Compose a toast for a colleague who is retiring.
        Review an imaginary novel about a polar expedition.
        Walk me through the way a bill becomes law.
        Should a student rent a flat or live on campus?
        Introduce the life and work of Marie Curie.
        Persuade a friend to take up swimming.
        When is it better to repair an old car than to replace it?
    """,
    "Code": """
        Code up Dijkstra's algorithm in Python with a heap.
        Show a Go HTTP handler that returns the current time as JSON.
        Create a Java enum for the days of the week, with a method that tells weekends apart.
        Convert Roman numerals to integers in JavaScript.
        Build a command-line tool in Python that prints the largest files in a folder.
        Produce an SQL query for the three best-selling products of each month.
        Define a Rust struct for a 2D vector, with addition and a dot product.
        Solve the eight queens puzzle in C.
        Make a Python context manager that times a block of code.
        Provide a TypeScript type and a validator for a user's address.
        Check in Python whether brackets in a string are balanced, and add tests.
        Program Conway's Game of Life with NumPy.
    """,
}
MAX_TOKENS = 256


async def ask(url, sampling, turn):
    seed, prompt = turn
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": MAX_TOKENS}
    # Or a sampled reply would be drafted from the greedy one.
    body |= SAMPLING[sampling] | {"seed": seed, "cache_salt": sampling}
    client = Client(Endpoint.parse(url), timeout_seconds=600)
    try:
        return await client.chat(body)
    finally:
        await client.close()


def rate(replies):
    tokens = sum(reply.usage.completion_tokens - 1 for reply in replies)
    return tokens / sum(reply.ended_at - reply.first_token_at for reply in replies)


def row(urls, kind, sampling):
    def side(url, turn):
        return asyncio.run(ask(url, sampling, turn))

    turns = enumerate(map(str.strip, PROMPTS[kind].strip().splitlines()))
    plain, ngram, drafted = in_turns([partial(side, url) for url in urls], turns)
    for replies in zip(plain, ngram, drafted, strict=True):
        assert len({reply.content for reply in replies}) == 1, replies
    cells = [kind, sampling, *(f"{rate(replies):.0f}" for replies in (plain, ngram, drafted))]
    for other in (plain, ngram):
        each = [rate([ours]) / rate([theirs]) for ours, theirs in zip(drafted, other, strict=True)]
        cells.append(f"{rate(drafted) / rate(other):.2f} ({median(each):.2f})")
    return cells


def measure(model, drafter, flags):
    sides = {"method": "none"}, {"method": "ngram"}, {"model": drafter}
    with ExitStack() as stack:
        logs, urls = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for index, side in enumerate(sides):
            own = ["--max-model-len=2048", f"--speculative-config={json.dumps(side)}", *flags]
            urls.append(stack.enter_context(server(model, own, logs / f"{index}.log"))[0])
        print_table(
            f"Tokens a second on {processor()}, and ratios overall (and in the median)",
            ["Prompts", "Sampling", "Plain", "N-gram", "Draft model", "To plain", "To n-gram"],
            (row(urls, kind, sampling) for kind in PROMPTS for sampling in SAMPLING),
        )


def main(parser, words):
    commands = parser.add_subparsers(dest="command", required=True)
    writing, measuring = commands.add_parser("prompts"), commands.add_parser("measure")
    writing.add_argument("model", help="it writes them")
    writing.add_argument("--count", type=count, default=5000)
    measuring.add_argument("model")
    measuring.add_argument("drafter")
    measuring.add_argument("flags", nargs=argparse.REMAINDER, help="for leadout serve")
    options = parser.parse_args(words)
    if options.command == "measure":
        measure(options.model, options.drafter, options.flags)
        return
    for question in questions(options.model, options.count):
        print(json.dumps({"messages": [{"role": "user", "content": question}]}))
