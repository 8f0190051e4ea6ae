"""Constraining the output with llguidance."""

import functools
import json
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import RequestError
from leadout.sampling.depth_limits import check_lark_depth
from leadout.sampling.gbnf import to_lark
from leadout.sampling.params import Grammar
from leadout.sampling.schema_limits import check_schema

MAX_GRAMMAR_CHARACTERS = 4 * 2**20
# The alternatives that may be open at once: a tool is one, and an optional property four.
_MOST_ALTERNATIVES = 4096
# Every stream waits while a grammar is followed. Each token earns it this much processor time,
# and it may save some up for a hard place.
_SECONDS_A_TOKEN, _MOST_SAVED_SECONDS = 0.05, 0.5
# A request's choices share that time, down to the part that an ordinary grammar may need.
_MOST_SHARES = 8

# One optional space where JSON allows any whitespace, or a model can pad its answer for ever.
_JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, shares: int = 1) -> None:
        self._matcher = matcher
        self._shares = shares
        self._seconds_left = _MOST_SAVED_SECONDS
        self._check("is not valid")

    @property
    def exhausted(self) -> bool:
        """Whether only an end token can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.int32]:
        with self._step():
            return np.frombuffer(self._matcher.compute_bitmask(), np.int32)

    def advance(self, token: int) -> None:
        self._seconds_left = min(self._seconds_left + _SECONDS_A_TOKEN, _MOST_SAVED_SECONDS)
        with self._step():
            self._matcher.consume_token(token)

    def copy(self) -> "Constraint":
        """Rolling back would be cheaper, but cannot undo an error, and some grammars refuse it."""
        twin = Constraint(self._matcher.deep_copy(), self._shares)
        twin._seconds_left = self._seconds_left
        return twin

    @contextmanager
    def _step(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self._seconds_left -= (time.thread_time() - started) * self._shares
        self._check("cannot be continued")
        if self._seconds_left < 0:
            raise RequestError(
                "the output's grammar is too slow to follow, which holds up other requests; "
                "make it smaller or less ambiguous"
            )

    def _check(self, fault: str) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the output's grammar {fault}: {self._matcher.get_error()[:500]}")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = sorted(end_tokens)
        # A request's choices come one after the other, with the very same grammar.
        self._last: tuple[Grammar, llguidance.LLMatcher] | None = None

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        """Built at the first grammar, as it takes about a second."""
        try:
            return llguidance.LLTokenizer(
                self._tokenizer.inner.to_str(), eos_token=self._end_tokens or None
            )
        except ValueError as error:
            raise RequestError(f"this model's tokenizer cannot follow a grammar: {error}") from None

    def compile(self, grammar: Grammar, choices: int = 1) -> Constraint:
        if not (last := self._last) or last[0] is not grammar:
            self._last = last = grammar, self._compile(grammar)
        return Constraint(last[1].deep_copy(), min(choices, _MOST_SHARES))

    def _compile(self, grammar: Grammar) -> llguidance.LLMatcher:
        if len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"the grammar is longer than {MAX_GRAMMAR_CHARACTERS:,} characters")
        matcher = llguidance.LLMatcher
        try:
            if grammar.kind == "json_schema":
                check_schema(json.loads(grammar.source))
                source = matcher.grammar_from_json_schema(grammar.source, defaults=_JSON_OPTIONS)
            elif grammar.kind == "regex":
                source = matcher.grammar_from_regex(grammar.source)
            elif grammar.kind == "gbnf":
                check_lark_depth(lark := to_lark(grammar.source))
                source = matcher.grammar_from_lark(lark)
            else:
                source = matcher.grammar_from_lark(grammar.source)
        except ValueError as error:
            raise RequestError(f"the output's grammar is not valid: {error}") from None
        limits = llguidance.LLParserLimits(
            max_items_in_row=_MOST_ALTERNATIVES, verbose_errors=False
        )
        compiled = matcher(self._vocabulary, source, log_level=0, limits=limits)
        Constraint(compiled).allowed()  # One that fails at its first token never reaches a round.
        return compiled
