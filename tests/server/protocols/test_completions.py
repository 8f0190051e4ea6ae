import pytest

from support.chat_models import tokenizer
from support.scripted import MODEL, events

# The SDK marks this whole API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_text_is_returned_unparsed(engine, gpt):
    engine.say("a</think>b END c")
    [choice] = gpt.completions.create(model=MODEL, prompt="<think>", stop=["END"]).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("a</think>b ", "stop", "END")


def test_stream_joins_to_the_whole_text(engine, gpt):
    engine.say("one é🙂\u2028two", burst=3)
    chunks = list(gpt.completions.create(model=MODEL, prompt="x", max_tokens=99, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "one é🙂\u2028two"
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "stop"]


def test_prompts_of_text_and_ids_each_get_n_choices(engine, gpt):
    for text in "abcd":
        engine.say(text)
    reply = gpt.completions.create(model=MODEL, prompt=["Hello", [40, 41]], n=2, seed=7, echo=True)
    echo = tokenizer().decode([40, 41])
    assert [choice.text for choice in reply.choices] == ["Helloa", "Hellob", echo + "c", echo + "d"]
    assert [request.params.seed for request in engine.requests] == [7, 8, 7, 8]
    assert reply.usage.prompt_tokens == len(engine.requests[0].prompt) + 2


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({}, 16),
        ({"max_tokens": None}, None),
        ({"max_tokens": 3}, 3),
        ({"min_tokens": 20}, 20),
        ({"trace_decode_token_ids": [5] * 20}, None),
    ],
)
def test_sixteen_tokens_is_the_limit_unless_one_is_given(engine, http, fields, limit):
    http.post("/v1/completions", json={"prompt": [5], **fields})
    assert engine.requests[0].params.max_tokens == limit


def test_logprobs_and_token_ids(engine, http):
    engine.say("zq")
    body = {"prompt": [5, 6], "logprobs": 1, "return_token_ids": True, "max_tokens": 2}
    [choice] = http.post("/v1/completions", json=body).json()["choices"]
    assert choice["prompt_token_ids"] == [5, 6]
    assert tokenizer().decode(choice["token_ids"]) == "zq"
    assert choice["logprobs"] == {
        "tokens": ["z", "q"],
        "token_logprobs": [-0.25, -0.25],
        "top_logprobs": [{"z": -0.25}, {"q": -0.25}],
        "text_offset": [0, 1],
    }


def test_speculation_figures_come_with_the_usage(engine, http):
    engine.say("zqzqzqzqz", burst=4)
    body = {"prompt": "x", "stream": True, "stream_options": {"include_usage": True}}
    figures = events(http.post("/v1/completions", json=body))[-1]["metrics"]["speculative_decoding"]
    assert figures["num_spec_steps"] == 3
    assert figures["num_draft_tokens"] == 12
    assert figures["num_accepted_draft_tokens"] == 7
    assert figures["mean_acceptance_length"] == pytest.approx(10 / 3)
    assert figures["acceptance_histogram"][:5] == [0, 1, 0, 2, 0]
    assert figures["accepted_per_position"][:4] == [3, 2, 2, 0]
    assert figures["by_context"] == [
        {"drafter": "dflash", "context_from": 0, "rounds": 3, "drafted": 12, "accepted": 7}
    ]
