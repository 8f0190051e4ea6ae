"""Constraining the output with llguidance."""

import functools
from collections.abc import Collection
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import RequestError
from leadout.sampling.params import Grammar

MAX_GRAMMAR_CHARACTERS = 4 * 2**20

# One optional space where JSON allows any whitespace, or a model can pad its answer for ever.
_JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._check("is not valid")

    @property
    def exhausted(self) -> bool:
        """Whether only an end token can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.int32]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._check("cannot be continued")
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check("cannot be continued")

    def copy(self) -> "Constraint":
        """Rolling back would be cheaper, but cannot undo an error, and some grammars refuse it."""
        return Constraint(self._matcher.deep_copy())

    def _check(self, fault: str) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the output's grammar {fault}: {self._matcher.get_error()[:500]}")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = sorted(end_tokens)

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        """Built at the first grammar, as it takes about a second."""
        try:
            return llguidance.LLTokenizer(
                self._tokenizer.inner.to_str(), eos_token=self._end_tokens or None
            )
        except ValueError as error:
            raise RequestError(f"this model's tokenizer cannot follow a grammar: {error}") from None

    def compile(self, grammar: Grammar) -> Constraint:
        if len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"the grammar is longer than {MAX_GRAMMAR_CHARACTERS:,} characters")
        matcher = llguidance.LLMatcher
        try:
            if grammar.kind == "json_schema":
                source = matcher.grammar_from_json_schema(grammar.source, defaults=_JSON_OPTIONS)
            elif grammar.kind == "regex":
                source = matcher.grammar_from_regex(grammar.source)
            else:
                source = matcher.grammar_from_lark(grammar.source)
        except ValueError as error:
            raise RequestError(f"the output's grammar is not valid: {error}") from None
        return Constraint(matcher(self._vocabulary, source, log_level=0))
