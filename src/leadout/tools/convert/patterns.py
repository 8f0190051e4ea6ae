"""Short descriptions of many module names: as ranges for people, as patterns for configs."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

_LAYER = re.compile(r"(?<=layers\.)\d+(?=\.)")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def ranges(numbers: Iterable[int]) -> str:
    """As in "1,40-47", which is also what `--layers` takes."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def generalize(name: str) -> tuple[str, int | None]:
    """The name with N for its layer and E for its expert, and that layer."""
    layer = _LAYER.search(name)
    return _EXPERT.sub("E", _LAYER.sub("N", name, 1), 1), int(layer[0]) if layer else None


def patterns_for(modules: Iterable[str]) -> list[str]:
    """compressed-tensors patterns for these modules. One expert stands for all of its layer."""
    plain: list[str] = []
    layers_of: dict[str, set[int]] = defaultdict(set)
    for module in modules:
        template, layer = generalize(module)
        if layer is None:
            plain.append(module)
        else:
            layers_of[template].add(layer)
    leaves_of: dict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)
    for template, layers in layers_of.items():
        parent, _, leaf = template.rpartition(".")
        leaves_of[parent, tuple(sorted(layers))].append(leaf)
    return plain + [_pattern(*key, leaves) for key, leaves in leaves_of.items()]


def _pattern(parent: str, layers: Iterable[int], leaves: Iterable[str]) -> str:
    numbers = {"N": f"({'|'.join(map(str, layers))})", "E": "[0-9]+"}
    parts = [numbers.get(part, part) for part in parent.split(".")] + [f"({'|'.join(leaves)})"]
    return "re:^" + r"\.".join(parts) + "$"
