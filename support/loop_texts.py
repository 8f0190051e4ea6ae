"""Long texts that repeat a great deal and are not loops."""

import importlib.metadata
import itertools
import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

# About 1,500 to 10,000 tokens.
SHORTEST, LONGEST = 6000, 40_000
_NAMES = ("price", "weight", "owner", "status", "region", "depth", "colour", "total", "limit")


def generated(seed: int) -> Iterator[tuple[str, str]]:
    """One text of each kind that a model may rightly write at length, with the kind's name."""
    rng = random.Random(seed)
    numbers = range(1, rng.randint(300, 500))
    name = rng.choice(_NAMES)
    fields = [f"{a}_{b}" for a, b in itertools.permutations(_NAMES, 2)]
    rng.shuffle(fields)
    accessors = "".join(
        f'    def get_{field}(self, default=None):\n        """Return the stored value."""\n'
        "        if self._closed:\n            raise RuntimeError('the store is closed')\n"
        "        with self._lock:\n            self._refresh_if_stale()\n"
        f"            return self._values.get('{field}', default)\n\n"
        for field in fields
    )
    kinds = {
        "table": (
            f"| {n} | {' | '.join(rng.choices(['yes', 'no', 'not set'], k=11))} |" for n in numbers
        ),
        "table of equal rows": (f"| {n} | the {name} is unchanged | no action |" for n in numbers),
        "truth table": (" | ".join(row) for row in itertools.product(["true", "false"], repeat=8)),
        "CSV": (f"{n},{name},{rng.randint(0, 9)},0,0,0,0,0,0,0,0" for n in numbers),
        "JSON": [
            json.dumps([{"id": n, name: "not yet known", "tags": []} for n in numbers], indent=2)
        ],
        "list": (
            f"{n}. Check that the {field} column is filled in, and is within its usual bounds."
            for n, field in enumerate(fields, 1)
        ),
        "checklist": (f"{n}. Passed" for n in range(1, 700)),
        "similar functions": [accessors],
        "a second draft": [accessors[:5000], "Wait, it needs a name. Once more:", accessors[:5000]],
        "assertions": (f"    assert is_even({n}) is {n % 2 == 0}" for n in numbers),
        "switch": (
            f"case {n}:\n    handle_the_default(state, &result);\n    break;" for n in numbers
        ),
        "cases": (
            f"Case {n}: when the input is {n}, the remainder is {n % 7}. So the claim holds here."
            for n in numbers
        ),
        "checked sums": (
            f"Let me check {a} + {b}. That makes {a + b}, and {a + b} mod 9 is {(a + b) % 9}."
            for a, b in ((rng.randint(100, 9999), rng.randint(100, 9999)) for _ in numbers)
        ),
        "log": (f"12:{n // 60:02}:{n % 60:02} INFO worker is waiting for a task" for n in numbers),
        "grid": ("".join(rng.choices(".#", [12, 1], k=20)) for _ in numbers),
    }
    return ((kind, "\n".join(lines)) for kind, lines in kinds.items())


def installed() -> dict[str, dict[str, str]]:
    """Texts that people wrote and that come with Python or its packages, by source and name."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = list(importlib.metadata.distributions())
    licences = (
        file.locate()
        for package in packages
        for file in package.files or ()
        if file.name.upper().startswith(("LICEN", "COPYING"))
    )
    return {
        "standard library modules": long_ones(read(library.glob("*.py"))),
        "standard library tests": long_ones(read(library.glob("test/test_*.py"))),
        "language reference": long_ones(topics),
        "package READMEs": long_ones({p.name: p.metadata.get_payload() or "" for p in packages}),
        "licences": long_ones(read(map(Path, licences))),
    }


def read(paths) -> dict[str, str]:
    return {str(path): path.read_text(errors="replace") for path in sorted(paths) if path.is_file()}


def long_ones(texts: dict[str, str]) -> dict[str, str]:
    """Each distinct text once, cut to the longest length."""
    names = {text[:LONGEST]: name for name, text in texts.items() if len(text) >= SHORTEST}
    return {name: text for text, name in names.items()}
