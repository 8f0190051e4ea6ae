"""A table-driven parser for the flag syntax of vLLM and llama-server together.

`argparse` has no dotted keys, reads `-ctx` as `-c tx`, and cannot take a configuration file's
values; it only formats the help.
"""

import argparse
import difflib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from leadout.cli.flags import keys, values, yaml_file
from leadout.errors import OptionError

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_OPTIONAL_VALUES = frozenset({*values.BOOLEANS, "auto", "strict"})
_METAVARS: Mapping[Callable[[str], Any], str] = {
    values.integer: "N",
    values.integer_or_auto: "N",
    values.context_length: "N",
    values.number: "X",
    values.json_object: "JSON",
    values.json_origins: "JSON",
    values.location: "PATH",
    values.file_text: "FILE",
    values.key_file: "FILE",
    values.template: "FILE",
}


@dataclass(frozen=True)
class Flag:
    # Separated by spaces, the main one first. `read=values.boolean` makes the flag a switch.
    spellings: str
    read: Callable[[str], Any] = values.text
    help: str = ""
    takes: Literal["one", "optional", "many", "any"] = "one"
    # The dotted name of the setting, where it is not the flag's own.
    into: str = ""
    # Whether each use adds its list to those before it.
    adds: bool = False
    has_effect: bool = True
    # Why the flag cannot be honoured, and what to do instead.
    refusal: str = ""
    # The values that are spared the refusal, because they ask for what Leadout does anyway.
    harmless: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.spellings.split()[0]

    @property
    def is_switch(self) -> bool:
        return self.read is values.boolean

    @property
    def path(self) -> tuple[str, ...]:
        return tuple((self.into or self.name.lstrip("-").replace("-", "_").lower()).split("."))


class _Use(NamedTuple):
    """A flag as it was written once."""

    flag: Flag
    spelling: str
    keys: tuple[str, ...] = ()
    negated: bool = False

    def is_harmless(self, text: str) -> bool:
        if self.flag.is_switch and text.lower() in values.BOOLEANS:
            text = str(values.boolean(text) != self.negated)
        return _plain(text) in map(_plain, self.flag.harmless)

    def refusal(self) -> OptionError:
        """It never quotes the value, which may be a secret."""
        spared = self.flag.harmless if not self.flag.is_switch else ()
        verdict = f"is supported only as {' or '.join(spared)}" if spared else "is not supported"
        return OptionError(f"{self.spelling} {verdict}: {self.flag.refusal}")


@dataclass
class Arguments:
    """What one or more sources of flags said, in the order in which it takes effect."""

    assignments: list[tuple[tuple[str, ...], Any]] = field(default_factory=list)
    no_effect: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __add__(self, later: "Arguments") -> "Arguments":
        return Arguments(
            self.assignments + later.assignments,
            self.no_effect + later.no_effect,
            self.notes + later.notes,
        )

    def settings(self) -> dict[str, Any]:
        """The last value of each setting. A dotted key changes one entry of a JSON object."""
        settings: dict[str, Any] = {}
        for (*parents, last), value in self.assignments:
            level = settings
            for key in parents:
                inner = level.get(key)
                level[key] = dict(inner) if isinstance(inner, dict) else {}
                level = level[key]
            level[last] = value
        return settings


class Parser:
    def __init__(
        self,
        command: str,
        summary: str,
        sections: Mapping[str, Sequence[Flag]],
        operands: Sequence[Flag] = (),
    ) -> None:
        """Flags without `help` are accepted but not shown.

        `operands` are the positional arguments, named in capitals; the last may take "many" or
        "any" number, or be "optional". Without any, the positional argument is `--model`.
        """
        self._command, self._summary, self._sections = command, summary, sections
        self._operands = operands
        self._uses: dict[str, _Use] = {}
        for flag in (flag for flags in sections.values() for flag in flags):
            for spelling in flag.spellings.split():
                self._claim(_Use(flag, spelling))
                if flag.is_switch and spelling.startswith("--"):
                    self._claim(_Use(flag, f"--no-{spelling[2:]}", negated=True))

    def parse(self, words: Sequence[str]) -> Arguments:
        uses = list(self._scan(words))
        if self._operands:
            return _collect(uses)
        models = [texts[0] for use, texts in uses if use.spelling == "MODEL"]
        models += [texts[0] for use, texts in uses if use.spelling in ("--model", "-m")][-1:]
        models += [texts[0] for use, texts in uses if use.flag.name == "--hf-repo"][-1:]
        if len(set(models)) > 1:
            raise OptionError(
                f"expected one model, but got {models[0]!r} and "
                f"{next(model for model in models if model != models[0])!r}; "
                "quote a value that holds spaces"
            )
        return _collect(uses)

    def parse_mapping(self, mapping: Mapping[str, Any]) -> Arguments:
        """Read a configuration file's content, where keys are flag names."""
        uses = []
        for key, value in mapping.items():
            use = self._find(key if key.startswith("-") else f"--{key}")
            # An empty value leaves the default, which for a key would be an open server.
            gives_keys = use.flag.read in (values.key_file, keys.named_file)
            if value is None and use.flag.takes != "many" and not gives_keys:
                continue
            takes_json = use.keys or use.flag.read in (values.json_object, values.json_origins)
            items = value if use.flag.takes == "many" and isinstance(value, list) else [value]
            if use.keys or (takes_json and not isinstance(value, str)):
                items = [json.dumps(yaml_file.as_json(value))]
            elif use.flag.has_effect and not (items and all(isinstance(i, str) for i in items)):
                expected = "one or more plain values" if use.flag.takes == "many" else "one value"
                raise OptionError(f"{key} takes {expected}")
            uses.append((use, [str(i) if isinstance(i, str) else json.dumps(i) for i in items]))
        return _collect(uses)

    def help(self) -> str:
        page = argparse.ArgumentParser(usage=self._usage, description=self._summary, add_help=False)
        for operand in self._operands:
            page.add_argument(operand.name, help=operand.help)
        for title, flags in self._sections.items():
            group = page.add_argument_group(title)
            for flag in (flag for flag in flags if flag.help):
                shape: dict[str, Any] = {"action": "store_true"}
                if not flag.is_switch:
                    shape = {"metavar": _METAVARS.get(flag.read, "VALUE")}
                    shape["nargs"] = "+" if flag.takes == "many" else None
                first, *others = flag.spellings.split()
                also = f" (also {', '.join(others)})" if others else ""
                group.add_argument(first, help=flag.help + also, **shape)
        return page.format_help()

    @property
    def _usage(self) -> str:
        forms = {"one": "{}", "many": "{}...", "optional": "[{}]", "any": "[{}...]"}
        names = [forms[flag.takes].format(flag.name) for flag in self._operands]
        return f"{self._command} {' '.join(names) or 'MODEL'} [options]"

    def _claim(self, use: _Use) -> None:
        assert _normal(use.spelling) not in self._uses, use.spelling
        self._uses[_normal(use.spelling)] = use

    def _scan(self, words: Sequence[str]) -> Iterator[tuple[_Use, list[str]]]:
        pending, positional = list(reversed(words)), []

        def value_follows() -> bool:
            return bool(pending) and pending[-1] != "--" and not _FLAG.fullmatch(pending[-1])

        while pending:
            word = pending.pop()
            if word == "--":  # recipe runners put it before the flags that are meant for vLLM
                continue
            if not _FLAG.fullmatch(word):
                if self._operands:
                    positional.append(word)
                else:
                    yield _Use(self._uses["model"].flag, "MODEL"), [word]
                continue
            name, equals, attached = word.partition("=")
            use = self._find(name)
            texts = [attached] if equals else []
            if use.flag.is_switch:
                texts = texts or ["true"]
            elif use.flag.takes == "optional":
                if not texts and value_follows() and pending[-1].lower() in _OPTIONAL_VALUES:
                    texts.append(pending.pop())
                texts = texts or ["on"]
            else:
                while value_follows() and (not texts or (use.flag.takes == "many" and not equals)):
                    texts.append(pending.pop())
            if not texts:
                raise OptionError(f"{name} needs a value")
            yield use, texts
        for operand in self._operands:
            if not positional and operand.takes in ("optional", "any"):
                continue
            if not positional:
                raise OptionError(f"{operand.name} is missing; usage: {self._usage}")
            count = len(positional) if operand.takes in ("many", "any") else 1
            yield _Use(operand, operand.name), positional[:count]
            del positional[:count]
        if positional:
            raise OptionError(f"unexpected argument {positional[0]!r}; usage: {self._usage}")

    def _find(self, written: str) -> _Use:
        # A dot may belong to the name, as in --fim-qwen-1.5b-default.
        name, *keys = [written] if _normal(written) in self._uses else written.split(".")
        use = self._uses.get(_normal(name))
        if use is None:
            nearest = self._nearest(_normal(name).lower()[:64])
            hint = f"did you mean {nearest.spelling}?" if nearest else None
            raise OptionError(f"unknown flag {name}; {hint or f'see {self._command} --help'}")
        if use.flag.refusal and (keys or not use.flag.harmless):
            raise use.refusal()
        if keys and use.flag.has_effect and use.flag.read is not values.json_object:
            raise OptionError(f"{use.spelling} is not a JSON object, so it takes no dotted key")
        if not all(keys) or len(keys) > values.MAX_NESTING:
            raise OptionError(f"{name} takes 1 to {values.MAX_NESTING} dotted keys, none empty")
        return use._replace(keys=tuple(keys))

    def _nearest(self, name: str) -> _Use | None:
        """Of names that are equally near, one with an effect is the likelier."""

        def likeness(known: str) -> tuple[float, bool]:
            ratio = difflib.SequenceMatcher(None, known, name).ratio()
            return ratio, self._uses[known].flag.has_effect

        close = difflib.get_close_matches(name, self._uses, 5, 0.7)
        return self._uses[max(close, key=likeness)] if close else None


def _collect(uses: Iterable[tuple[_Use, list[str]]]) -> Arguments:
    arguments = Arguments()
    for use, texts in uses:
        flag, spelling, keys, negated = use
        if flag.refusal and not all(map(use.is_harmless, texts)):
            raise use.refusal()
        if not flag.has_effect:
            arguments.no_effect.append(spelling)
            continue
        try:
            read = [(values.json_or_text if keys else flag.read)(text) for text in texts]
        except ValueError as error:
            raise OptionError(f"{'.'.join((spelling, *keys))} {error}") from None
        if flag.takes == "many" and flag.read is values.comma_separated:
            read = [item for items in read for item in items]
        value = read if flag.takes in ("many", "any") else read[0]
        if flag.adds:
            value = dict(arguments.assignments).get(flag.path, []) + value
        arguments.assignments.append((flag.path + keys, not value if negated else value))
    # Within one source, `--temp` survives an `--override-generation-config` that follows it.
    arguments.assignments.sort(key=lambda assignment: len(assignment[0]))
    return arguments


def _plain(value: str) -> str | float:
    """A form in which 1 equals 1.0, and AUTO equals auto."""
    try:
        return float(value)
    except ValueError:
        return "".join(value.lower().split())


def _normal(spelling: str) -> str:
    return spelling.lstrip("-").replace("_", "-")
