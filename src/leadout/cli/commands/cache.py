"""`leadout cache`."""

import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser
from leadout.errors import OptionError
from leadout.tools.disk.entry import Entry, total_bytes
from leadout.user_cache import user_cache

log = logging.getLogger(__name__)

SUMMARY = "List the models, experts, KV pages and replies on disk, or remove Leadout's own."

_JSON_VERSION = 1
_OWN_KINDS = ("experts", "pages", "replies")
_HEADINGS = {
    "model": "Models",
    "experts": "Copies of experts",
    "pages": "KV pages",
    "replies": "Stored replies",
}
_FLAGS = (
    Flag(
        "--remove",
        values.location,
        "experts, pages or replies for all of that kind, or a path from the list",
        takes="many",
        adds=True,
    ),
    Flag(
        "--kv-cache-dir",
        values.location,
        "look for pages and replies only here; by default, wherever a server has put them",
    ),
    Flag("--json", values.boolean, "print the list as JSON"),
)
_OPERANDS = (Flag("KIND", help="list only models, experts, pages or replies", takes="optional"),)


def parser() -> Parser:
    return Parser("leadout cache", SUMMARY, {"options": _FLAGS}, _OPERANDS)


def run(words: Sequence[str]) -> int:
    given = parser().parse(words).settings()
    kind = given.get("kind")
    if kind not in (None, "models", *_OWN_KINDS):
        raise OptionError(
            f"{kind!r} is not models, experts, pages or replies; to remove, use --remove"
        )
    if kind and "remove" in given:
        raise OptionError(f"{kind} only narrows the list; to remove them, put it after --remove")
    entries = _find(given.get("kv_cache_dir"))
    if "remove" in given:
        return _remove(_chosen(entries, given["remove"]), as_json=given.get("json", False))
    entries = [entry for entry in entries if kind in (None, entry.kind, f"{entry.kind}s")]
    if given.get("json"):
        _print_json(entries=list(map(_facts, entries)), total_bytes=total_bytes(entries))
    else:
        _print_list(entries)
    return 0


def _find(kv_cache_dir: str | None) -> list[Entry]:
    # Imported late: the overview of commands should not wait for numpy and the Hub's client.
    from leadout.cache.disk.register import remembered
    from leadout.tools.disk.models import models
    from leadout.tools.disk.own import own_entries

    if kv_cache_dir is None:
        # The manual's folder is also found where a release that kept no register filled it.
        folders = [*remembered(), user_cache("leadout")]
    elif (folder := Path(kv_cache_dir).expanduser()).is_dir():
        folders = [folder]
    else:
        raise OptionError(f"--kv-cache-dir: {folder} is not a folder")
    entries = [*models(), *own_entries({folder.resolve() for folder in folders})]
    kinds = list(_HEADINGS)
    return sorted(entries, key=lambda e: (kinds.index(e.kind), -total_bytes([e]), e.path))


def _chosen(entries: Sequence[Entry], targets: Sequence[str]) -> list[Entry]:
    """All targets are checked before anything goes."""
    chosen: list[Entry] = []
    for target in targets:
        if target in _OWN_KINDS:
            chosen += [entry for entry in entries if entry.kind == target]
            continue
        path = Path(target).expanduser()
        path = path.parent.resolve() / path.name
        found = [
            entry
            for entry in entries
            if entry.path.parent.resolve() / entry.path.name == path
            or (entry.command and target in entry.models)
        ]
        if target == "models" or any(entry.command for entry in found):
            command = found[0].command if found else "hf cache rm model/NAME"
            raise OptionError(f"other programs share the Hub's files; remove them with `{command}`")
        if not found:
            raise OptionError(
                f"--remove takes {', '.join(_OWN_KINDS)} or a path that `leadout cache` lists, "
                f"not {target!r}"
            )
        chosen += found
    return list({entry.path: entry for entry in chosen}.values())


def _remove(entries: Sequence[Entry], *, as_json: bool) -> int:
    removed, kept = [], []
    for entry in entries:
        assert entry.remove
        try:
            freed = entry.remove()
        except OSError as error:
            kept.append({**_facts(entry), "reason": error.strerror})
            print(f"leadout: error: {entry.path} stays: {error.strerror}", file=sys.stderr)
            continue
        removed.append({**_facts(entry), "bytes": freed})
        if not as_json:
            print(f"Removed {decimal(freed)} of {entry.kind}: {entry.path}")
    if as_json:
        _print_json(removed=removed, kept=kept)
    elif not entries:
        print("There is nothing to remove.")
    return 1 if kept else 0


def _facts(entry: Entry) -> dict[str, Any]:
    return {
        "kind": entry.kind,
        "path": str(entry.path),
        "bytes": total_bytes([entry]),
        "last_used": entry.last_used.isoformat(),
        "models": entry.models,
        "locked": entry.locked,
        "remove_command": entry.command,
    }


def _print_json(**report: object) -> None:
    print(json.dumps({"version": _JSON_VERSION, **report}, indent=2))


def _print_list(entries: Sequence[Entry]) -> None:
    """No line is cut or wrapped, since its path is what `--remove` takes."""
    if not entries:
        print("Nothing was found. For a folder that is not yet known, give --kv-cache-dir.")
        return
    print(f"{'Size':>10}  {'Last used':16}  What")
    for kind, heading in _HEADINGS.items():
        if not (group := [entry for entry in entries if entry.kind == kind]):
            continue
        print(f"\n{heading}")
        for entry in group:
            size, used = decimal(total_bytes([entry])), entry.last_used.astimezone()
            what = entry.models[0] if entry.command else entry.path
            print(f"{size:>10}  {used:%Y-%m-%d %H:%M}  {what}{'  (in use)' * entry.locked}")
            for note in [entry.command] if entry.command else [f"of {m}" for m in entry.models]:
                print(f"{'':32}{note}")
    print(f"\n{decimal(total_bytes(entries)):>10}  in all")
    if own := [kind for kind in _OWN_KINDS if any(entry.kind == kind for entry in entries)]:
        print(f"\nTo remove Leadout's own files: leadout cache --remove {' '.join(own)}")
