"""The prompts of the speed benchmarks, and material of any length to pad them with."""

import itertools
import random
import re
import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources

from pydantic import BaseModel

from leadout.tools.bench.sizing import Messages

_SLOT = re.compile(r"\$\{?([A-Za-z]+)\}?")
_WORD = re.compile(r"\S+\s*")
_NUMBERS = {"n": range(2, 100), "N": range(100, 10_000)}
_SENTENCES_A_PARAGRAPH = 5
_PERSONA = "You are a careful assistant."


class Subject(BaseModel):
    opening: str
    task: str
    sentences: list[str]
    words: dict[str, list[str]]

    def messages(self, words: int, nonce: str | None) -> Messages:
        """The nonce leads the system turn. In the user's it would follow a template's own
        system text, and the first blocks of every prompt would come from the cache."""
        text = f"{self.opening}\n\n{_first(words, self.paragraphs())}\n\n{self.task}"
        return _turns(f"{nonce} {_PERSONA}" if nonce else _PERSONA, text)

    def paragraphs(self) -> Iterator[str]:
        # Of a generator's methods, only `random` is promised to be the same in every Python.
        chance = random.Random(self.opening).random

        def pick(options: Sequence[object]) -> str:
            return str(options[int(chance() * len(options))])

        def fill(slot: re.Match[str]) -> str:
            return pick(_NUMBERS.get(slot[1]) or self.words[slot[1]])

        while True:
            sentences = [
                _SLOT.sub(fill, pick(self.sentences)) for _ in range(_SENTENCES_A_PARAGRAPH)
            ]
            yield "".join(s + ("\n" if "\n" in s else " ") for s in sentences).rstrip() + "\n\n"


class Prompts(BaseModel):
    version: int
    spec: dict[str, str]
    subjects: dict[str, Subject]

    @classmethod
    def load(cls) -> "Prompts":
        text = resources.files("leadout.tools.bench").joinpath("prompts.toml").read_text("utf-8")
        return cls.model_validate(tomllib.loads(text))

    def at_depth(self, kind: str, words: int) -> Messages:
        """The padding is in the system turn and the same for each kind, so it is read once."""
        if not words:
            return _turns(_PERSONA, self.spec[kind])
        mixed = itertools.chain.from_iterable(
            zip(*(subject.paragraphs() for subject in self.subjects.values()), strict=True)
        )
        notes = f"{_PERSONA} These are notes from earlier work.\n\n{_first(words, mixed)}"
        return _turns(notes, self.spec[kind])


def _first(words: int, paragraphs: Iterator[str]) -> str:
    every = itertools.chain.from_iterable(map(_WORD.findall, paragraphs))
    return "".join(itertools.islice(every, words)).rstrip()


def _turns(system: str, user: str) -> Messages:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]
