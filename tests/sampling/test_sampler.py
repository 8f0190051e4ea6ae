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
        "repeat_penalty": st.just(1.3),
        "repeat_last_n": st.sampled_from([-1, 0, 2, 64]),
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


def edits_of(sampler):
    """Each token's penalty and shift, where they change anything."""
    [pick] = sampler.picks(0)
    rows = () if pick.edited is None else zip(pick.edited, pick.edits.tolist(), strict=True)
    return {int(token): tuple(row[1:]) for token, row in rows if row != [0, 1, 0]}


@settings(max_examples=100)
@given(
    st.sampled_from(["repeat_penalty", "repetition_penalty"]),
    st.sampled_from([None, None, -1, 0, 1, 5, 100]),
    st.integers(1, 80),
    st.lists(st.integers(0, 9), max_size=12),
)
def test_each_penalty_sees_its_window(name, last_n, length, reply):
    prompt = [*range(100, 100 + length), 3, 3]
    params = {name: 1.5, "repeat_last_n": last_n, "presence_penalty": 1, "frequency_penalty": 0.25}
    sampler = Sampler(SamplingParams(**params), prompt, ())
    for token in reply:
        sampler.advance(token)
    text = prompt + reply
    if last_n is None:
        repeated, counted = text[-64:] if name == "repeat_penalty" else text, reply
    else:
        repeated = counted = text if last_n == -1 else text[::-1][:last_n]
    assert edits_of(sampler) == {
        token: (1.5 if token in repeated else 1, -(token in counted) - counted.count(token) / 4)
        for token in {*repeated, *counted}
    }


def test_a_ban_outlasts_the_window():
    params = SamplingParams(repeat_last_n=2, presence_penalty=1, min_tokens=9)
    sampler = Sampler(params, [7, 8], {7})
    sampler.forbid(8)
    for token in (1, 2, 3):
        assert [edits_of(sampler)[banned][1] for banned in (7, 8)] == [-np.inf] * 2
        sampler.advance(token)


@pytest.mark.parametrize(
    ("stated", "stored", "oldest"),
    [
        ({}, {"repeat_penalty": 2}, 36),
        ({}, {"repeat_penalty": 2, "repeat_last_n": 10}, 90),
        ({"repeat_penalty": 2}, {"repetition_penalty": 3}, 36),
        ({"repeat_penalty": 2}, {"repeat_last_n": 10}, 90),
        ({"repeat_penalty": 2, "repetition_penalty": 1}, {}, 36),
        ({"repeat_last_n": 10}, {"repetition_penalty": 2}, 90),
        ({"repetition_penalty": 2}, {"repeat_penalty": 3, "repeat_last_n": 10}, 0),
        ({"repetition_penalty": 1}, {"repeat_penalty": 3}, 100),
    ],
)
def test_a_penalty_replaces_the_checkpoints_under_either_name(stated, stored, oldest):
    sampler = Sampler(SamplingParams(**stated).with_defaults(stored), range(100), ())
    assert edits_of(sampler) == dict.fromkeys(range(oldest, 100), (2, 0))


def test_a_seed_of_minus_one_is_random():
    def keys(seed):
        return {Sampler(SamplingParams(seed=seed), [5], ()).picks(0)[0].noise_key for _ in range(3)}

    assert [len(keys(seed)) for seed in (-1, -2, 0)] == [3, 1, 1]
