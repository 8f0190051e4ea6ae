import copy
import json
import random

import pytest

from leadout.errors import OverloadedError, RequestError
from leadout.server.limits import MAX_BODY_BYTES, MAX_MESSAGES, MAX_SCHEMA_BYTES, MAX_TOOLS
from support.chat_models import FUNCTIONS
from support.scripted import MODEL

CHAT, TEXT, RESPONSES, MESSAGES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
HI = [{"role": "user", "content": "hi"}]
MINIMAL = {
    CHAT: {"messages": HI},
    TEXT: {"prompt": "hi"},
    RESPONSES: {"input": "hi"},
    MESSAGES: {"messages": HI},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [5]},
}
GENERATING = [CHAT, TEXT, RESPONSES, MESSAGES]
NOW = {"type": "function", "function": {"name": "now"}}


def message_of(response, status=400):
    """The message of an error, which must have the status given and its protocol's shape."""
    assert response.status_code == status, response.text
    body = response.json()
    if response.url.path.startswith(MESSAGES):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    else:
        assert set(body["error"]) == {"type", "message", "param", "code"}
    return body["error"]["message"]


@pytest.mark.parametrize("path", MINIMAL)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": ', "not valid JSON"),
        (b'{"model": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[" * 5000, "200 levels"),
        (b"[]", "must be a JSON object"),
    ],
    ids=["empty", "cut", "bytes", "nan", "deep", "list"],
)
def test_bodies_that_are_no_json_object(http, path, content, cause):
    assert cause in message_of(http.post(path, content=content))


BAD_FIELDS = [
    (CHAT, {"messages": []}, "at least one message"),
    (CHAT, {"messages": "hi"}, "messages: Input should be a valid list"),
    (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
    (CHAT, {"messages": HI * (MAX_MESSAGES + 1)}, f"at most {MAX_MESSAGES}"),
    (CHAT, {"temperature": -1}, "temperature must be"),
    (CHAT, {"temperature": "hot"}, 'got "hot"'),
    (CHAT, {"max_tokens": 0}, "max_tokens must be at least 1"),
    (CHAT, {"n": 0}, "n: "),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"logit_bias": {"99999": 1}}, "token id 99999"),
    (CHAT, {"tool_choice": "required"}, "no function tools"),
    (CHAT, {"tools": [NOW], "tool_choice": {"function": {"name": "x"}}}, "not among the tools"),
    (CHAT, {"tools": [{"function": {"name": "a b"}}]}, "tool's name"),
    (CHAT, {"tools": [{"function": {"name": "a", "parameters": 1}}]}, "JSON schema object"),
    (CHAT, {"tools": [NOW] * (MAX_TOOLS + 1)}, f"at most {MAX_TOOLS}"),
    (CHAT, {"guided_json": {"title": "x" * MAX_SCHEMA_BYTES}}, "512 KiB"),
    (CHAT, {"guided_json": "{"}, "guided_json"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
    (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "more than one output format"),
    (TEXT, {"prompt": ""}, "prompt is empty"),
    (TEXT, {"prompt": [1, "a"]}, "list of token ids"),
    (TEXT, {"prompt": [5, -1]}, "token id -1"),
    (TEXT, {"prompt": ["a"] * 65, "n": 2}, "128 choices"),
    (TEXT, {"suffix": "x"}, "cannot fill in the middle"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
    (RESPONSES, {"conversation": "conv_1"}, "conversation is not supported"),
    (RESPONSES, {"input": [{"content": "hi"}]}, "needs a role"),
    (MESSAGES, {"messages": []}, "at least 1 item"),
    (MESSAGES, {"thinking": {"type": "hard"}}, "thinking.type"),
    ("/tokenize", {"messages": HI}, "either prompt or messages"),
    ("/detokenize", {"tokens": [2**70]}, "outside the vocabulary"),
]


@pytest.mark.parametrize(("path", "fields", "cause"), BAD_FIELDS, ids=[b[2] for b in BAD_FIELDS])
def test_bad_fields_are_named(engine, http, path, fields, cause):
    assert cause in message_of(http.post(path, json=MINIMAL[path] | fields))
    assert not engine.requests


@pytest.mark.parametrize("path", MINIMAL)
def test_an_unknown_model_is_404_and_names_the_known_one(http, path):
    assert MODEL in message_of(http.post(path, json=MINIMAL[path] | {"model": "other"}), 404)


def test_unknown_routes_and_methods(http):
    assert "/slots" in message_of(http.get("/slots"), 404)
    assert "GET" in message_of(http.get(MESSAGES), 405)


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_413(http, path, chunked):
    content = b" " * (MAX_BODY_BYTES + 1)
    assert "16 MiB" in message_of(
        http.post(path, content=iter([content]) if chunked else content), 413
    )


def test_a_long_prompt_names_both_lengths(engine, http):
    assert http.post(TEXT, json={"prompt": [5] * 4095, "max_tokens": 32000}).status_code == 200
    response = http.post(TEXT, json={"prompt": [5] * 5000})
    assert "5000 tokens" in message_of(response)
    assert "maximum context length is 4096 tokens" in message_of(response)
    assert response.json()["error"]["code"] == "context_length_exceeded"
    huge = {"messages": [{"role": "user", "content": "z" * 3_000_000}]}
    assert "prompt is too long: about " in message_of(http.post(MESSAGES, json=huge))


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize(
    ("refusal", "status"),
    [(RequestError("bad grammar"), 400), (OverloadedError("queue is full"), 503)],
)
def test_the_engines_refusal_is_a_status_even_for_a_stream(engine, http, path, refusal, status):
    engine.say(refusal=refusal)
    response = http.post(path, json=MINIMAL[path] | {"stream": True})
    assert message_of(response, status) == str(refusal)
    assert ("retry-after" in response.headers) == (status == 503)


def test_a_bug_is_logged_and_not_shown_to_the_client(engine, http, caplog):
    engine.say(refusal=KeyError("secret"))
    assert "secret" not in message_of(http.post(CHAT, json=MINIMAL[CHAT]), 500)
    assert "secret" in caplog.text


def test_deep_nesting_within_the_limit_is_served(http):
    schema = json.loads('{"anyOf":[' * 90 + "{}" + "]}" * 90)
    tool = {"name": "f", "input_schema": {"properties": {"k": schema}}}
    body = {"messages": HI, "tools": [tool], "tool_choice": {"type": "any"}}
    assert http.post(MESSAGES, json=body).status_code == 200


LS = FUNCTIONS[0]
FULL = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hi"}]},
            {
                "role": "assistant",
                "reasoning": "hm",
                "tool_calls": [{"id": "1", "function": {"name": "ls", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [{"type": "function", "function": LS}],
        "tool_choice": {"type": "function", "function": {"name": "ls"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "chat_template_kwargs": {"enable_thinking": True},
        "logit_bias": {"5": 1},
        "stop": ["x"],
        "seed": 1,
        "n": 2,
    },
    TEXT: {"prompt": [[5, 6], "a"], "logprobs": 1, "stop_token_ids": [5], "min_tokens": 1},
    RESPONSES: {
        "input": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "1", "name": "ls", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **LS}]}],
        "tool_choice": "required",
        "text": {"format": {"type": "json_object"}},
        "metadata": {"a": "b"},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "ls", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "a"}]},
        ],
        "tools": [{"name": "ls", "input_schema": LS["parameters"]}],
        "tool_choice": {"type": "any"},
        "max_tokens": 9,
    },
}
WRONG = [None, True, -1, 10**400, 0.5, "", "é\n", [], [None], [[]], {}, {"type": []}, {"é\n": {}}]


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("path", GENERATING)
def test_no_wrong_value_anywhere_gives_a_server_error(http, path):
    assert http.post(path, json=FULL[path]).status_code == 200
    choose = random.Random(0).choice
    for _ in range(250):
        body = copy.deepcopy(FULL[path])
        container, key = choose(list(places(body)))
        container[key] = choose(WRONG)
        assert http.post(path, json=body).status_code in (200, 400), body
