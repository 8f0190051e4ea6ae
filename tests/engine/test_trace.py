"""A traced reply is computed as if the model had picked it."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.engine.interface import GuardSettings, Reasoning, Tag
from leadout.errors import RequestError
from leadout.sampling.params import Grammar
from support import tiny
from support.engines import Oracle, ask, draft_with, request, start

PROMPT = tiny.random_tokens(20)
TOKENS = st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=40)


@pytest.fixture(scope="module")
def engines(tiny_model):
    started = {name: start(tiny_model(), {}) for name in ("drafting", "ahead")}
    started["plain"] = start(tiny_model(), backend="reference")
    # It prepares and picks all of a round's rows at once, as a GPU does.
    started["ahead"]._runner.backend.is_asynchronous = True
    yield started
    for engine in started.values():
        engine.close()


def traced(trace, **params):
    return request(PROMPT, trace_decode_token_ids=tuple(trace), **params)


def spelled(engine, text):
    return engine.info.tokenizer.encode(text, add_special_tokens=False)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**30), chance=st.sampled_from([0, 0.7, 1]), length=st.integers(1, 40))
def test_the_trace_of_a_real_reply_takes_the_same_rounds(engines, seed, chance, length):
    options = {"logprobs": 2, "ignore_eos": True, "presence_penalty": 1}
    for engine in engines["drafting"], engines["ahead"]:
        real = request(PROMPT, seed=seed, max_tokens=length, **options)
        text = [*PROMPT, *ask(engine, real).ids]
        replies = []
        for asked in real, traced(text[20:], seed=seed + 1, max_tokens=length, **options):
            draft_with(engine, Oracle(text, chance))
            replies.append(ask(engine, asked))
        assert replies[1].updates == replies[0].updates


@settings(max_examples=15)
@given(trace=TOKENS)
def test_drafts_of_what_the_model_would_pick_do_not_survive(engines, trace):
    engine, options = engines["drafting"], {"temperature": 0, "ignore_eos": True}
    own = ask(engine, request(PROMPT, max_tokens=60, **options)).ids
    draft_with(engine, Oracle([*PROMPT, *own]))
    reply = ask(engine, traced(trace, **options))
    assert (reply.ids, reply.finish.reason) == (trace, "length")
    assert all(t.id == own[i] for i, t in enumerate(reply.tokens) if t.origin != "target")
    # Not even the trace's length is known to the drafter.
    assert all(update.drafted == 7 for update in reply.updates[1:])


def test_log_probabilities_equal_those_of_transformers(engines, tiny_model):
    trace = tiny.random_tokens(12, 5)
    reply = ask(engines["plain"], traced(trace, logprobs=1, ignore_eos=True, temperature=0.3))
    logits = tiny.judge(tiny_model())(torch.tensor([PROMPT + trace])).logits[0, 19:-1]
    expected = logits.log_softmax(-1)[range(12), trace].tolist()
    assert [token.logprobs.chosen for token in reply.tokens] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [({}, "xzq", "stop"), ({"stop": ("z",)}, "x", "stop"), ({"max_tokens": 2}, "xz", "length")],
)
def test_it_ends_as_any_reply(engines, options, text, reason):
    trace = [*spelled(engines["plain"], "xzq"), tiny.END, 50]
    reply = ask(engines["plain"], traced(trace, **options))
    assert (reply.text, reply.finish.reason) == (text, reason)


def test_a_grammar_is_enforced(engines):
    engine, grammar = engines["plain"], Grammar("regex", "[xz]{3}")
    assert ask(engine, traced([*spelled(engine, "xzx"), tiny.END], grammar=grammar)).text == "xzx"
    with pytest.raises(RequestError, match=r"rules out trace_decode_token_ids\[2\]"):
        ask(engine, traced(spelled(engine, "xzq"), grammar=grammar))


def test_the_guard_only_reports(engines):
    tags = {"start": Tag("<think>", 280), "end": Tag("</think>", 281)}
    trace = spelled(engines["drafting"], "Let me look at it again. " * 60)
    asked = replace(
        traced(trace),
        guard=GuardSettings(mode="stop", thinking_budget=3),
        reasoning=Reasoning(is_open=True, hand_over=[70], closing=[281], **tags),
    )
    draft_with(engines["drafting"], Oracle([*PROMPT, *trace]))
    reply = ask(engines["drafting"], asked)
    assert reply.ids == trace and "guard" not in {token.origin for token in reply.tokens}
    assert [token.event.action for token in reply.tokens if token.event] == ["reported"]
