"""This build against another: its speed, and whether the same seeds give the same tokens.

Each build runs in a process of its own, through the Python API alone, and they take turns. It exits
with status 1 if any tokens differ, or the steps in which they came at a fixed depth.

No draft changes the tokens, so only the steps show that a drafter has changed. The default drafter
is random, and hardly any of its drafts are accepted: to judge DFlash's drafts, give a trained one.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

from benchmarks.builds.side import started
from benchmarks.models import PLAIN, encode, random_drafter
from benchmarks.tables import count, print_table, processor
from benchmarks.timing import in_turns, paired
from benchmarks.workloads import SAMPLING, WORKLOADS
from support.harness import code, granite_folder, prose

FIXED = {"adaptive": False, "num_speculative_tokens": 7}
# An edit, then one of each other workload, and so on.
QUESTIONS = list(chain(*zip(*WORKLOADS.values(), strict=True)))
# Enough for any of them, even at a token for each byte.
QUESTION_TOKENS = 1024
LOADING = {"quantization": "nvfp4", "threads": 2, "kv_cache_memory_bytes": 2**28}


def interpreter(text):
    """Links are not followed, or it would leave its environment."""
    path = Path(text, "bin", "python") if Path(text).is_dir() else Path(text)
    if not shutil.which(path.absolute()):
        raise argparse.ArgumentTypeError(f"there is no interpreter at {path}")
    return path.absolute()


def drafting(drafter):
    return {
        "plain": PLAIN,
        "ngram": {"method": "ngram", **FIXED},
        "DFlash": {"model": drafter, **FIXED},
        "planner": {"model": drafter},
    }


def take_turns(options, drafter):
    """By the work and the drafting, each build's replies."""
    length = max(options.prefill + 1, QUESTION_TOKENS + options.tokens)
    loading = {"model": str(options.model), "max_model_len": length} | LOADING | options.load
    text, found = encode(options.model, prose() + code()), defaultdict(lambda: ([], []))

    def prefill(side, turn):
        """Each prompt starts elsewhere, so that none is cached."""
        return side.generate(list(islice(cycle(text), turn, turn + options.prefill)), 1)

    def decode(sampling, side, turn):
        messages = [{"role": "user", "content": QUESTIONS[turn % len(QUESTIONS)]}]
        return side.generate(messages, options.tokens, seed=turn, **sampling)

    works = {"prefill": prefill} | {
        f"decode, {name}": partial(decode, sampling) for name, sampling in SAMPLING.items()
    }
    for run in range(options.runs):
        turns = range(run * options.turns, (run + 1) * options.turns)
        for name, config in drafting(drafter).items():
            print(f"run {run + 1} of {options.runs}: {name}", file=sys.stderr)
            with ExitStack() as stack:
                # Each build is as often the first to take its memory, and the first in a turn.
                order = slice(None, None, -1 if run % 2 else 1)
                sides = [
                    stack.enter_context(started(python, loading | {"speculative_config": config}))
                    for python in (sys.executable, options.other)[order]
                ]
                for label, work in works.items():
                    replies = in_turns([partial(work, side) for side in sides], turns)
                    for own, new in zip(found[label, name], replies[order], strict=True):
                        own.extend(new)
    print("This build:  {}\nOther build: {}".format(*(side.package for side in sides[order])))
    return found


def compare(work, name, ours, theirs, prefill_tokens):
    """A row of the table, and whether the builds agree."""
    if work == "prefill":
        rates = [[prefill_tokens / each.prefill_seconds for each in own] for own in (ours, theirs)]
    else:
        rates = [[each.decode_rate for each in own] for own in (ours, theirs)]
    a_step = " / ".join(
        f"{sum(len(each.tokens) for each in own) / sum(len(each.steps) for each in own):.2f}"
        for own in (ours, theirs)
    )
    # The planner chooses its depths by the clock.
    parts = ["tokens"] if name == "planner" else ["tokens", "steps"]
    same = [
        sum(getattr(a, part) == getattr(b, part) for a, b in zip(ours, theirs, strict=True))
        for part in parts
    ]
    cells = [*(f"{each} of {len(ours)}" for each in same), ""][:2]
    return (work, name, *paired(*rates), a_step, *cells), min(same) == len(ours)


def main(parser, words):
    parser.add_argument("other", type=interpreter, help="its Python interpreter or environment")
    parser.add_argument("--model", type=Path, help="a checkpoint's folder; Granite by default")
    parser.add_argument("--drafter", type=Path, help="DFlash for it; five random layers by default")
    parser.add_argument(
        "--load",
        type=json.loads,
        default={},
        metavar="JSON",
        help=f"options of leadout.load, over {json.dumps(LOADING)}",
    )
    parser.add_argument("--runs", type=count, default=4, help="each loads both builds afresh")
    parser.add_argument("--turns", type=count, default=4, help="of each kind of work in a run")
    parser.add_argument("--tokens", type=count, default=64, help="of each reply")
    parser.add_argument("--prefill", type=count, default=512, help="the timed prompts' tokens")
    options = parser.parse_args(words)
    if options.tokens < 2:
        parser.error("--tokens must be at least 2, since the prefill gives the first")
    options.model = (options.model or granite_folder()).absolute()
    if not (options.model / "config.json").is_file():
        parser.error(f"{options.model} holds no config.json")
    print(processor())
    with tempfile.TemporaryDirectory() as scratch:
        drafter = options.drafter or random_drafter(Path(scratch, "drafter"), options.model, 5)
        found = take_turns(options, str(Path(drafter).absolute()))
    rows, agreed = zip(
        *(compare(*key, *replies, options.prefill) for key, replies in sorted(found.items())),
        strict=True,
    )
    speeds = ["This build", "Other", "Ratio (middle half)", "Tokens a step"]
    header = ["Work", "Drafting", *speeds, "Same tokens", "Same steps"]
    print_table("Tokens a second, and the replies that are equal", header, rows)
    if not all(agreed):
        sys.exit("error: the builds' replies differ")
