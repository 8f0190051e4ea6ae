"""Choosing a benchmark's tables on the command line, and printing them."""

import argparse
import platform
from pathlib import Path


def parse_with_tables(parser, words, names):
    """The options, whose `tables` are some of `names`."""
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(names)}; all by default")
    options = parser.parse_args(words)
    if unknown := set(options.tables) - set(names):
        parser.error(f"there is no table {min(unknown)}; use {', '.join(names)}")
    options.tables = options.tables or list(names)
    print(processor())
    return options


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def print_table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
