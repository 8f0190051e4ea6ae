"""Speculation never changes the output: a block of tokens behaves as single tokens do."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.engine.interface import Request
from leadout.sampling.params import Grammar, SamplingParams
from support import tiny
from support.engines import Oracle, ask, draft_with, request, start, submit

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "kind": {"enum": ["ab", "cdef"]}},
    "required": ["ok", "kind"],
    "additionalProperties": False,
}
GRAMMARS = [Grammar("json_schema", json.dumps(SCHEMA)), Grammar("regex", "(ab|cd){3,9}é")]
TOKEN = st.integers(0, tiny.VOCAB - 1)
PARAMS = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**40), "max_tokens": st.integers(12, 70)},
    optional={
        "temperature": st.sampled_from([0, 0.3, 1.5]),
        "top_k": st.sampled_from([-1, 1, 20]),
        "top_p": st.sampled_from([0.5, 0.95]),
        "min_p": st.just(0.1),
        "repetition_penalty": st.sampled_from([0.5, 1.15]),
        "repeat_penalty": st.sampled_from([0.5, 1.15]),
        "repeat_last_n": st.sampled_from([-1, 0, 3, 20]),
        "presence_penalty": st.sampled_from([-2, 0.5]),
        "frequency_penalty": st.sampled_from([-0.5, 1]),
        "logit_bias": st.dictionaries(TOKEN | st.just(tiny.END), st.floats(-5, 5), max_size=4),
        "min_tokens": st.integers(0, 12),
        "stop": st.lists(st.text("abcdef", min_size=1, max_size=2), max_size=3).map(tuple),
        "stop_token_ids": st.lists(TOKEN, max_size=6).map(tuple),
        "include_stop_str_in_output": st.booleans(),
        "ignore_eos": st.booleans(),
        "logprobs": st.integers(0, 3),
        "grammar": st.sampled_from([None, None, *GRAMMARS]),
    },
)
PROMPTS = st.builds(
    lambda part, n: part * n, st.lists(TOKEN, min_size=1, max_size=30), st.integers(1, 4)
)
OPTIONS = {"quantization": "nvfp4", "kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module")
def engines(tiny_model, tiny_drafters):
    laguna, generic = (str(tiny_drafters[name].folder) for name in ("laguna", "generic"))
    configs = {
        "plain": None,
        "scripted": {},
        "ahead": {},
        "planned": {"model": laguna},
        "laguna": {"model": laguna, "adaptive": False},
        "generic": {"model": generic, "adaptive": False, "num_speculative_tokens": 3},
        "copy": {"method": "ngram", "adaptive": False, "num_speculative_tokens": 5},
    }
    started = {name: start(tiny_model(), config, **OPTIONS) for name, config in configs.items()}
    # It prepares and picks all of a round's rows at once, as a GPU does.
    started["ahead"]._runner.backend.is_asynchronous = True
    yield started
    for engine in started.values():
        engine.close()


def with_perfect_drafts(engines, asked):
    """The plain reply, after checking that perfect drafts give the same."""
    expected = ask(engines["plain"], asked)
    for name in ("scripted", "ahead"):
        draft_with(engines[name], Oracle([*asked.prompt, *expected.ids]))
        found = ask(engines[name], asked)
        assert found.visible == expected.visible
        assert all(len(update.tokens) == 8 for update in found.updates[1:-1])
    return expected


@settings(max_examples=120)
@given(prompt=PROMPTS, params=PARAMS)
def test_any_drafter_gives_the_plain_reply(engines, prompt, params):
    asked = request(prompt, **params)
    expected = with_perfect_drafts(engines, asked)
    for name, chance in [("scripted", 0.0), ("scripted", 0.7), ("ahead", 0.7)]:
        draft_with(engines[name], Oracle([*prompt, *expected.ids], chance))
        assert ask(engines[name], asked).visible == expected.visible
    for name in ("planned", "laguna", "generic", "copy"):
        assert ask(engines[name], asked).visible == expected.visible, name


@pytest.mark.parametrize("chance", [0.6, 1.0])
def test_the_drafter_learns_of_each_row_that_held_and_of_no_other(engines, monkeypatch, chance):
    asked = request(tiny.random_tokens(70), seed=1, max_tokens=30, ignore_eos=True)
    engine, held = engines["scripted"], []
    draft_with(engine, Oracle([*asked.prompt, *ask(engines["plain"], asked).ids], chance))
    listener = SimpleNamespace(follow=lambda batch: None, settle=held.extend)
    monkeypatch.setattr(engine, "_runner", replace(engine._runner, drafter=listener))
    reply = ask(engine, replace(asked, reuse_cached_prefix=False))
    positions = [span.first_position + row for _, span in held for row in range(span.rows)]
    assert positions == list(range(70 + 30 - 1)) and len(reply.updates) < 25


@pytest.mark.parametrize("name", ["planned", "laguna", "generic", "copy"])
def test_companions_change_nothing(engines, name):
    asked = [
        request(tiny.random_tokens(5 + 30 * seed, seed), seed=seed, max_tokens=40, logprobs=1)
        for seed in range(20)
    ]
    waits = [submit(engines[name], each) for each in asked]
    assert [wait().visible for wait in waits] == [
        ask(engines["plain"], each).visible for each in asked
    ]


def test_greedy_penalties_equal_transformers(tiny_model):
    prompt, folder = tiny.random_tokens(20), tiny_model("granitemoe")
    engine = start(folder, {"method": "ngram", "adaptive": False}, backend="reference")
    replies = []
    for penalty in (1.0, 3.0):
        options = {"repetition_penalty": penalty, "max_new_tokens": 15, "min_new_tokens": 15}
        expected = tiny.judge(folder).generate(torch.tensor([prompt]), do_sample=False, **options)
        asked = request(
            prompt, temperature=0, repetition_penalty=penalty, max_tokens=15, min_tokens=15
        )
        replies.append(ask(engine, asked).ids)
        assert replies[-1] == expected[0, 20:].tolist()
    engine.close()
    assert replies[0] != replies[1]


def test_presence_and_frequency_count_each_token_of_a_block(engines):
    options = {"temperature": 0, "max_tokens": 40, "logit_bias": {9: 30, 10: 30}, "logprobs": 0}
    reply = with_perfect_drafts(
        engines, request([5], frequency_penalty=2, presence_penalty=1, **options)
    )
    # Each use costs 2 of the bias of 30, so neither token can be used more than about 15 times.
    assert 10 < reply.ids.count(9) < 18
    assert 10 < reply.ids.count(10) < 18


@pytest.mark.parametrize("place", range(1, 10))
def test_an_end_token_at_each_place_in_a_block(engines, place):
    asked = request([5], seed=1, min_tokens=place, logit_bias={tiny.END: 100})
    reply = with_perfect_drafts(engines, asked)
    assert (reply.finish.reason, reply.finish.completion_tokens) == ("stop", place + 1)
    assert reply.ids[-1] == tiny.END
    assert "</s>" not in reply.text


def test_a_stop_string_inside_a_block(engines):
    forced = {"grammar": Grammar("regex", "x END y z w"), "stop": ("END",), "temperature": 0}
    reply = with_perfect_drafts(engines, request([5], max_tokens=9, **forced))
    assert (reply.text, reply.finish.reason, reply.finish.stop_reason) == ("x ", "stop", "END")
    reply = with_perfect_drafts(engines, request([5], max_tokens=4, **forced))
    assert (reply.text, reply.finish.reason) == ("x EN", "length")


@pytest.mark.parametrize("seed", range(5))
def test_grammars_hold(engines, seed):
    answer = with_perfect_drafts(engines, request([5], seed=seed, grammar=GRAMMARS[0])).text
    assert json.loads(answer).keys() == {"ok", "kind"}
    asked = request([5], seed=seed, grammar=GRAMMARS[1], ignore_eos=True, min_tokens=50)
    assert re.fullmatch(GRAMMARS[1].source, with_perfect_drafts(engines, asked).text)


def test_a_grammar_waits_for_the_reasoning_to_close(engines):
    bias = {tiny.MASK: 3, tiny.END: 100}
    params = SamplingParams(seed=3, grammar=GRAMMARS[0], logit_bias=bias)
    asked = Request(prompt=[5], params=params, grammar_starts_after=tiny.MASK)
    reply = with_perfect_drafts(engines, asked)
    closed = reply.ids.index(tiny.MASK)
    assert closed > 1
    assert json.loads(engines["plain"].info.tokenizer.decode(reply.ids[closed + 1 : -1]))["kind"]


def test_seeds(engines):
    replies = [
        ask(engines["plain"], request([5], seed=s, max_tokens=20)).ids
        for s in (1, 1, 2, None, None)
    ]
    assert replies[0] == replies[1]
    assert len({tuple(reply) for reply in replies}) == 4


def test_logprobs_equal_transformers(tiny_model):
    engine, prompt = start(tiny_model("llama")), tiny.random_tokens(9)
    reply = ask(engine, request(prompt, seed=0, temperature=2, max_tokens=5, logprobs=3))
    engine.close()
    logits = tiny.judge(tiny_model("llama"))(torch.tensor([prompt + reply.ids])).logits[0, 8:-1]
    for token, expected in zip(reply.tokens, logits.log_softmax(-1).detach(), strict=True):
        assert token.logprobs.chosen == pytest.approx(float(expected[token.id]), abs=0.02)
        assert [index for index, _ in token.logprobs.top] == expected.topk(3).indices.tolist()
