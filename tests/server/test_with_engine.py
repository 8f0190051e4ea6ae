"""The server in front of the real engine, on a tiny random model with speculation on."""

import json
from contextlib import closing

import pytest

from leadout.config.engine import EngineOptions
from leadout.loader.load import load_engine
from support.chat_models import TAGGED, function
from support.scripted import events, serving

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
PICK = function("pick", ("colour", "dark"), colour={"enum": ["red", "green"]}, dark="boolean")


@pytest.fixture(scope="module")
def post(tiny_model):
    options = EngineOptions(model=str(tiny_model()), max_model_len=2048)
    settings = {"chat_template": TAGGED, "default_chat_template_kwargs": {"enable_thinking": False}}
    with closing(load_engine(options)) as engine, serving(engine, **settings) as client:
        yield lambda **body: client.post(CHAT, json={"messages": HI, "seed": 1, **body})


def test_a_random_model_is_forced_into_a_valid_call(post):
    tools = [{"type": "function", "function": PICK}]
    choice = post(tools=tools, tool_choice="required", parallel_tool_calls=False).json()["choices"][
        0
    ]
    [made] = choice["message"]["tool_calls"]
    arguments = json.loads(made["function"]["arguments"])
    assert (choice["finish_reason"], made["function"]["name"]) == ("tool_calls", "pick")
    assert arguments["colour"] in ("red", "green")
    assert isinstance(arguments["dark"], bool)


def test_a_random_model_is_forced_into_a_schema(post):
    schema = PICK["parameters"] | {"additionalProperties": False}
    output = {"type": "json_schema", "json_schema": {"name": "pick", "schema": schema}}
    content = post(response_format=output).json()["choices"][0]["message"]["content"]
    assert set(json.loads(content)) == {"colour", "dark"}


@pytest.mark.parametrize(
    "fields", [{"guided_regex": "("}, {"guided_json": {"type": "colour"}}, {"guided_grammar": "x"}]
)
def test_a_grammar_that_does_not_compile_is_400(post, fields):
    assert post(**fields, stream=True).status_code == 400


def test_each_of_n_choices_equals_a_streamed_request_with_its_seed(post):
    options = {"max_tokens": 24, "return_token_ids": True, "logprobs": True}
    for choice in post(n=3, **options).json()["choices"]:
        chunks = events(post(seed=1 + choice["index"], stream=True, **options))[1:]
        pieces = [chunk["choices"][0] for chunk in chunks]
        assert [token for piece in pieces for token in piece["token_ids"]] == choice["token_ids"]
        entries = [entry for piece in pieces for entry in piece["logprobs"]["content"]]
        assert entries == choice["logprobs"]["content"]


def test_the_tenth_turn_is_served_from_cache_and_equals_a_cold_one(post):
    messages, replies = [], []
    options = {"guided_regex": "[x-z ]{20}", "return_token_ids": True}
    for turn in range(10):
        messages.append({"role": "user", "content": f"This is turn {turn}. " * 3})
        replies.append(post(messages=messages, **options).json())
        messages.append(replies[-1]["choices"][0]["message"])
    cold = post(messages=messages[:-1], cache_prompt=False, **options).json()
    cached = replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= 0.95 * replies[-2]["usage"]["total_tokens"]
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert cold["choices"] == replies[-1]["choices"]


def test_another_task_under_the_same_system_prompt_resumes_from_it(post):
    system = {"role": "system", "content": "Work with great care. " * 30}
    first, second = (
        post(messages=[system, {"role": "user", "content": task * 99}], max_tokens=1).json()[
            "usage"
        ]
        for task in "xy"
    )
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["prompt_tokens_details"]["cached_tokens"] >= 0.9 * len(system["content"])


def test_a_traced_call_is_parsed_and_finishes_as_usual(post):
    tools = [{"type": "function", "function": PICK}]
    options = {"tools": tools, "return_token_ids": True, "parallel_tool_calls": False}
    [real] = post(tool_choice="required", **options).json()["choices"]
    reply = post(trace_decode_token_ids=real["token_ids"], n=2, loop_guard="stop", **options)
    assert reply.headers["x-leadout-without-effect"] == "loop_guard"
    for choice in reply.json()["choices"]:
        assert (choice["token_ids"], choice["finish_reason"]) == (real["token_ids"], "tool_calls")
        [call], [expected] = choice["message"]["tool_calls"], real["message"]["tool_calls"]
        assert call["function"] == expected["function"]


@pytest.mark.parametrize(
    ("trace", "fields"),
    [([], {}), ([-1], {}), ([10**6], {}), ([True], {}), ([5], {"min_tokens": 1})],
)
def test_a_bad_trace_is_400(post, trace, fields):
    reply = post(trace_decode_token_ids=trace, stream=True, **fields)
    assert reply.status_code == 400 and "trace_decode_token_ids" in reply.text
