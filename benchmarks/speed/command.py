"""Speed on the CPU: against llama.cpp, and against the limits of this machine.

All tables but `dense`, `rounds` and `overhead` need the `peer` extra. The first run writes about
20 GB of models to the work folder.
"""

from benchmarks.models import Bench

TABLES = {
    "at-load": "benchmarks.speed.against_peer:at_load_table",
    "long-context": "benchmarks.speed.against_peer:long_context_table",
    "dense": "benchmarks.speed.dense:table",
    "rounds": "benchmarks.speed.rounds:table",
    "overhead": "benchmarks.speed.overhead:table",
}


def main(parser, words):
    Bench(parser, words, TABLES).print_tables()
