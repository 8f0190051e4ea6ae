"""Picks that are prepared as if a draft held are those that committing its tokens would give."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import RequestError
from leadout.sampling.grammar import Constraint, GrammarCompiler
from leadout.sampling.params import Grammar, SamplingParams
from leadout.sampling.sampler import Sampler
from support import tiny

PARAMS = st.fixed_dictionaries(
    {"seed": st.integers(0, 99)},
    optional={
        "repetition_penalty": st.just(1.2),
        "frequency_penalty": st.just(0.5),
        "logit_bias": st.just({tiny.END: 2.0}),
        "min_tokens": st.integers(0, 6),
        "logprobs": st.just(2),
    },
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny.write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer.load(folder)


def compile_grammar(tokenizer):
    return GrammarCompiler(tokenizer, [tiny.END]).compile(Grammar("regex", "x[xyz]{2,9}"))


def frozen(pick):
    return [each.tolist() if isinstance(each, np.ndarray) else each for each in pick]


@settings(max_examples=200)
@given(
    PARAMS, st.sampled_from([None, "at once", "later"]), st.lists(st.text("xxxyzq$", max_size=8))
)
def test_looking_ahead_changes_nothing(tokenizer, options, grammar, drafts):
    ids = {letter: tokenizer.inner.token_to_id(letter) for letter in "xyzq"} | {"$": tiny.END}
    starts_after = ids["z"] if grammar == "later" else None
    # The prompt leaves the table of edits one short of growing.
    arguments = SamplingParams(**options), range(200, 263), {tiny.END}
    ahead, plain = (
        Sampler(*arguments, grammar and compile_grammar(tokenizer), starts_after) for _ in range(2)
    )
    for draft in drafts:
        tokens = [ids[letter] for letter in draft]
        picks = list(map(frozen, ahead.picks(0, tokens)))
        # Half of what can hold does.
        held = len(picks) // 2
        for row, token in enumerate(tokens[:held]):
            assert picks[row] == frozen(plain.picks(row)[0])
            for sampler in (ahead, plain):
                sampler.advance(token)
        [expected] = plain.picks(held)
        assert picks[held] == frozen(expected)
        if not grammar and "$" not in draft:
            assert len(picks) == len(tokens) + 1


def test_a_grammar_that_would_fail_after_a_drafted_token_fails_only_if_that_holds(
    tokenizer, monkeypatch
):
    x, y = (tokenizer.inner.token_to_id(letter) for letter in "xy")
    advance = Constraint.advance

    def too_complex(constraint, token):
        if token == y:
            raise RequestError("the output's grammar cannot be continued")
        advance(constraint, token)

    monkeypatch.setattr(Constraint, "advance", too_complex)
    sampler = Sampler(SamplingParams(), [5], {tiny.END}, compile_grammar(tokenizer))
    assert [pick.row for pick in sampler.picks(3, [x, y, x])] == [3, 4]
    sampler.advance(x)
    with pytest.raises(RequestError):
        sampler.advance(y)
