"""Scores of a prompt's own tokens, from the real engine, against transformers."""

import pytest
import torch

from support import tiny
from support.engines import ask, request, start, submit
from support.scripted import events, serving

PROMPT = tiny.random_tokens(300)


@pytest.fixture(scope="module")
def engine(unrouted_model):
    engine = start(unrouted_model(), {}, max_num_batched_tokens=200)
    yield engine
    engine.close()


@pytest.fixture(scope="module")
def complete(engine):
    with serving(engine, chat_template="{{ messages[0].content }}") as http:
        yield lambda path="/v1/completions", **body: http.post(path, json={"seed": 1, **body})


@pytest.fixture(scope="module")
def exact(unrouted_model):
    with torch.no_grad():
        return tiny.judge(unrouted_model())(torch.tensor([PROMPT])).logits[0].log_softmax(-1)


def test_echo_scores_the_prompt_as_transformers_does(complete, exact):
    [choice] = complete(prompt=PROMPT, echo=True, logprobs=2, max_tokens=1).json()["choices"]
    scores = choice["logprobs"]
    assert {len(column) for column in scores.values()} == {len(PROMPT) + 1}
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    expected = exact[:-1].gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0]
    assert (torch.tensor(scores["token_logprobs"][1:-1]) - expected).abs().max() < 0.02
    best = torch.tensor([max(top.values()) for top in scores["top_logprobs"][1:]])
    assert (best - exact.amax(-1)).abs().max() < 0.02


def test_prompt_logprobs_have_vllms_shape_and_ranks(complete):
    [choice] = complete(prompt=PROMPT, prompt_logprobs=20, max_tokens=1).json()["choices"]
    first, *places = choice["prompt_logprobs"]
    assert first is None
    for token, place in zip(PROMPT[1:], places, strict=True):
        assert next(iter(place)) == str(token)
        by_rank = sorted(place.values(), key=lambda entry: entry["rank"])
        assert [entry["rank"] for entry in by_rank[:20]] == list(range(1, 21))
        assert by_rank == sorted(by_rank, key=lambda entry: -entry["logprob"])
    messages = [{"role": "user", "content": "abc"}]
    chat = complete("/v1/chat/completions", messages=messages, prompt_logprobs=0, max_tokens=1)
    assert len(chat.json()["prompt_logprobs"]) == chat.json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_stream_has_the_same_scores(complete, max_tokens):
    body = {"prompt": PROMPT[:40], "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    [whole] = complete(**body, ignore_eos=True).json()["choices"]
    chunks = [
        chunk["choices"][0] for chunk in events(complete(**body, ignore_eos=True, stream=True))
    ]
    assert len(whole["logprobs"]["tokens"]) == 40 + max_tokens
    for name, column in whole["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == column


def test_scores_depend_on_neither_the_cache_nor_other_requests(engine):
    prompt = tiny.random_tokens(300, seed=1)
    scoring = request(prompt, prompt_logprobs=1, max_tokens=4, seed=1)
    cold = ask(engine, scoring)
    plain = ask(engine, request(prompt, max_tokens=4, seed=1))
    assert plain.finish.cached_tokens and plain.ids == cold.ids
    others = [
        submit(engine, request(PROMPT[:n], prompt_logprobs=0, max_tokens=30)) for n in (1, 70)
    ]
    assert ask(engine, scoring).updates[0].prompt_logprobs == cold.updates[0].prompt_logprobs
    assert [len(wait().updates[0].prompt_logprobs) for wait in others] == [0, 69]


def test_logits_exist_for_a_bounded_number_of_rows(engine, monkeypatch):
    backend, heights = engine._runner.backend, []
    pick = backend.pick
    monkeypatch.setattr(
        backend, "pick", lambda logits, picks: heights.append(len(logits)) or pick(logits, picks)
    )
    ask(engine, request(tiny.random_tokens(1500), prompt_logprobs=0, max_tokens=1))
    assert sum(heights) >= 1500 and max(heights) <= engine._runner.max_draft_rows


def test_more_scores_than_the_limit_are_refused(complete):
    response = complete(prompt=[PROMPT] * 100, prompt_logprobs=20)
    assert "the limit is 524,288" in response.json()["error"]["message"]
