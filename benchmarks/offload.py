"""Models that are larger than the memory.

python benchmarks/offload.py [peer] [drafts] [checks] [xs] [simulation]

`peer` needs the `peer` extra, and root, to hold llama.cpp to a control group's limit. `xs` writes
41 GB. Copies of experts go to the work folder too.
"""

import argparse
import importlib
import os
from pathlib import Path

from support.harness import WORK_FOLDER, Bench, processor

TABLES = ("peer", "drafts", "checks", "xs", "simulation")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--model", choices=Bench.MODELS, help="only its rows")
    parser.add_argument("--work-folder", type=Path, default=WORK_FOLDER)
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)}")
    print(f"{processor()}, {arguments.threads} threads")
    # Imported first, since it finds its own cache from the same variable.
    os.environ.setdefault("HF_HOME", importlib.import_module("huggingface_hub.constants").HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(arguments.work_folder.absolute() / "cache")
    models = [arguments.model] if arguments.model else Bench.MODELS
    bench = Bench(arguments.threads, arguments.work_folder, models)
    for name in arguments.tables or TABLES:
        importlib.import_module(f"offload_{name}").tables(bench)


if __name__ == "__main__":
    main()
