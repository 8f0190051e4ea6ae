"""`leadout serve`."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from leadout.cli.flags import sources, table, values
from leadout.cli.flags.foreign import FOREIGN
from leadout.cli.flags.parser import Flag, Parser
from leadout.cli.flags.settings import resolve
from leadout.cli.terminal import load_with_progress
from leadout.errors import OptionError

SUMMARY = "Serve a model over HTTP. Takes the flags of `vllm serve` and of llama-server."

_OWN_FLAGS = (
    Flag("--config", values.location, "a YAML file of flags, which the command line overrides"),
    Flag("--recipe", values.location, "a spark-vllm-docker or sparkrun recipe, likewise"),
    Flag("--dry-run", values.boolean, "print the resolved settings, and load nothing"),
    Flag("--json", values.boolean, "with --dry-run, print JSON"),
)


def parser() -> Parser:
    sections = {"launching": (*_OWN_FLAGS, *FOREIGN), **table.INFERENCE, "server": table.SERVER}
    return Parser("leadout serve", SUMMARY, sections)


def run(words: Sequence[str]) -> None:
    arguments = sources.gather(parser(), words)
    given = arguments.settings()
    if given.get("json") and not given.get("dry_run"):
        raise OptionError("--json needs --dry-run")
    launch = resolve(arguments, os.environ)
    if given.get("json"):
        print(json.dumps(launch.describe(), indent=2))
    elif given.get("dry_run"):
        print("\n".join(_outline(launch.describe())))
    elif launch.engine.node_rank:
        from leadout.loader.ranks import run_node  # late, as it brings in torch

        launch.announce()
        run_node(launch.engine)
    else:
        # Imported late: --help and --dry-run should not wait for the web framework.
        from leadout.server.run import serve

        launch.announce()
        serve(launch.server, partial(load_with_progress, launch.engine))


def _outline(settings: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in settings.items():
        if value and isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _outline(value, indent + "  ")
        elif value and isinstance(value, tuple) and not indent:
            yield f"{name}:"
            yield from (f"  - {item}" for item in value)
        else:
            yield f"{indent}{name}: {json.dumps(value)}"
