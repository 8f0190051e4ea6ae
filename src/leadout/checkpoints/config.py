"""Typed access to `config.json`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from leadout.checkpoints.files import read_json
from leadout.errors import CheckpointError

# Far above any real model, and low enough that a typo cannot exhaust the machine.
MAX_COUNT = 2**26
MAX_LAYERS = 1024


class Config:
    """A JSON object whose faults name the file and the key. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    @classmethod
    def load(cls, folder: Path) -> "Config":
        return cls(read_json(folder / "config.json"), str(folder / "config.json"))

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def fault(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.origin}: {problem}")

    def _get(self, key: str, default: Any, kinds: tuple[type, ...], meaning: str) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise self.fault(f"the key {key} is missing")
        if type(value) not in kinds:
            raise self.fault(f"{key} must be {meaning}, not {value!r}")
        return value

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        value: int = self._get(key, default, (int,), "a whole number")
        if not least <= value <= most:
            raise self.fault(f"{key} must be from {least} to {most}, not {value}")
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._get(key, default, (int, float), "a number")
        if not (0 < value <= sys.float_info.max or (zero and value == 0)):
            raise self.fault(f"{key} must be a positive number, not {value}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, (bool,), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (str,), "a string"))

    def section(self, key: str) -> "Config":
        return Config(self._get(key, {}, (dict,), "an object"), f"{self.origin}, in {key}")

    def items(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        values: list[Any] = self._get(key, default, (list,), "a list")
        if not all(type(value) is kind for value in values):
            raise self.fault(f"{key} must be a list of {kind.__name__} values")
        return values

    def per_layer(self, key: str, default: list[Any]) -> list[Any]:
        values = self.items(key, type(default[0]), default)
        if len(values) != len(default):
            raise self.fault(f"{key} has {len(values)} entries for {len(default)} layers")
        return values

    def expect(self, key: str, *supported: object) -> None:
        """Refuse a variant that is not implemented. An absent key is the first one."""
        if (value := self.values.get(key, supported[0])) not in supported:
            raise self.fault(f"{key} = {value!r} is not supported")
