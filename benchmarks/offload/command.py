"""Models that are larger than the memory.

`peer` needs the `peer` extra, and root, to hold llama.cpp to a control group's limit. `xs` writes
41 GB. Copies of experts go to the work folder too.
"""

import os

from huggingface_hub.constants import HF_HOME

from benchmarks.models import Bench

TABLES = {
    "peer": "benchmarks.offload.against_peer:table",
    "xs": "benchmarks.offload.xs:table",
    "simulation": "benchmarks.offload.simulation:table",
}


def main(parser, words):
    bench = Bench(parser, words, TABLES)
    # The Hub's cache would otherwise move with XDG_CACHE_HOME.
    os.environ["HF_HOME"] = HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(bench.work_folder.absolute() / "cache")
    bench.print_tables()
