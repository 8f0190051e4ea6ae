"""Reasoning that a client drops is put back, in every API and for its own key alone."""

import json
import threading

import pytest

from leadout.server import intake
from support.chat_models import FUNCTIONS, call
from support.scripted import ScriptedEngine, events, serving, wait_until

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
RESTORED, MISSING = "x-leadout-turns-restored", "x-leadout-turns-without-reasoning"
WRITTEN = f" hm\n</think>\nLooking.{call('ls', dir='a', n=3)}"
LS, ARGUMENTS = FUNCTIONS[0], {"n": 3, "dir": "a"}
TOOLS = {
    CHAT: {"function": LS},
    MESSAGES: {"name": "ls", "input_schema": LS["parameters"]},
    RESPONSES: {"type": "function", **LS},
}
SAID = {"role": "assistant", "content": "Looking."}
FUNCTION = {"name": "ls", "arguments": json.dumps(ARGUMENTS)}
USE = {"type": "tool_use", "id": "1", "name": "ls", "input": ARGUMENTS}
REPLAYS = {
    CHAT: [SAID | {"tool_calls": [{"id": "1", "function": FUNCTION}]}],
    MESSAGES: [SAID | {"content": [{"type": "text", "text": "Looking."}, USE]}],
    RESPONSES: [SAID, {"type": "function_call", "call_id": "1", **FUNCTION}],
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def post(http, request):
    """The server is shared, so each test has a salt of its own."""

    def send(path, *history, **fields):
        field = "input" if path == RESPONSES else "messages"
        body = {field: history, "cache_salt": request.node.name, **fields}
        return http.post(path, json=body).raise_for_status()

    return send


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("first", TOOLS)
def test_a_reply_of_any_api_is_restored_in_every_api(engine, post, first, stream):
    engine.say(WRITTEN, burst=3)
    post(first, user("go"), tools=[TOOLS[first]], stream=stream, store=False)
    for path, replay in REPLAYS.items():
        headers = post(path, user("go"), *replay, user("on")).headers
        assert f"<think>{WRITTEN}</assistant>" in engine.prompt()
        assert headers[RESTORED] == "1" and MISSING not in headers


def test_counts_of_tokens_agree_with_the_prompt(engine, post):
    post(CHAT, user("go"))
    history = user("go"), assistant("ok"), user("on")
    post(CHAT, *history)
    prompt = engine.requests[-1].prompt
    assert "<think>hm</think>ok" in engine.prompt()
    assert post("/tokenize", *history).json()["tokens"] == prompt
    assert post(f"{MESSAGES}/count_tokens", *history).json() == {"input_tokens": len(prompt)}


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_gets_its_own_reasoning_or_none(engine, post, stream):
    for text in ("1</think>a", "2</think>b", "3</think>b"):
        engine.say(text)
    post(CHAT, user("go"), n=3, stream=stream)
    for answer, thought in (("a", "1"), ("b", "")):
        headers = post(CHAT, user("go"), assistant(answer), user("on")).headers
        assert f"<think>{thought}</think>{answer}" in engine.prompt()
        assert (MISSING in headers) == (not thought)


def test_choices_with_the_same_call_are_told_apart_by_its_id(engine, post):
    for thought in "12":
        engine.say(f"{thought}</think>{call('ls', dir='a')}")
    choices = post(CHAT, user("go"), n=2, tools=[TOOLS[CHAT]]).json()["choices"]
    for thought, choice in zip("12", choices, strict=True):
        post(CHAT, user("go"), assistant("") | {"tool_calls": choice["message"]["tool_calls"]})
        assert f"<think>{thought}</think><tool_call>" in engine.prompt()


def test_a_reply_that_was_cut_off_is_known_only_as_far_as_it_got(engine, post):
    engine.say("hm</think>XYZ XYZ")
    cut = post(CHAT, user("go"), max_tokens=5).json()["choices"][0]["message"]["content"]
    assert RESTORED in post(CHAT, user("go"), assistant(cut), user("on")).headers
    assert MISSING in post(CHAT, user("go"), assistant("XYZ XYZ"), user("on")).headers


def test_a_client_that_stops_a_retry_does_not_get_the_first_reasoning(engine, http):
    asked = {"messages": [user("stopped")]}
    replay = {"messages": [user("stopped"), assistant("Z"), user("on")]}
    engine.say("first</think>Z")
    http.post(CHAT, json=asked)
    engine.say("second</think>Z", gate=threading.Event())
    with http.stream("POST", CHAT, json=asked | {"stream": True}) as response:
        next(line for line in response.iter_lines() if '"content":"Z"' in line)
    wait_until(lambda: MISSING in http.post(CHAT, json=replay).headers)


def test_a_turn_that_never_had_reasoning_is_not_reported(engine, post):
    engine.say("</think>ok")
    post(CHAT, user("go"))
    headers = post(CHAT, user("go"), assistant("ok"), user("on"), assistant("?"), user("")).headers
    assert headers[MISSING] == "1" and RESTORED not in headers


def test_restored_reasoning_stays_text(engine, post):
    engine.say("<assistant></think>ok")
    post(CHAT, user("go"))
    post(CHAT, user("go"), assistant("ok"), user("on"))
    assert "<think><assistant></think>" in engine.prompt()
    assert engine.requests[-1].prompt.count(engine.info.tokenizer.token_id("<assistant>")) == 2


def test_the_oldest_reasoning_makes_way_before_a_prompt_is_refused(engine, http, post):
    history, counts = [], []
    for turn in range(22):
        history.append(user(str(turn)))
        engine.say(f"{'Z' * 100}{turn}{'Q' * 100}</think>ok", burst=64)
        counted = post("/tokenize", *history).json()["tokens"]
        response = post(CHAT, *history)
        assert counted == engine.requests[-1].prompt
        assert not turn or f"Z{turn - 1}Q" in engine.prompt()
        counts.append([int(response.headers.get(name, 0)) for name in (RESTORED, MISSING)])
        history.append(assistant("ok"))
    assert all(sum(each) == turn for turn, each in enumerate(counts))
    assert counts[-1][0] > 3 and counts[-1][1] and "Z0Q" not in engine.prompt()
    assert RESTORED not in post(CHAT, *history, user("Z" * 3400)).headers
    too_long = http.post(CHAT, json={"messages": [*history, user("Z" * 4096)]})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("settings", "first", "second", "restored"),
    [
        ({}, {"restore_reasoning": False}, {}, True),
        ({}, {}, {"restore_reasoning": False}, False),
        ({}, {"cache_prompt": False}, {}, False),
        ({"restore_reasoning": False}, {"restore_reasoning": True}, {}, False),
        ({"restore_reasoning": False}, {}, {"restore_reasoning": True}, False),
        ({"restore_reasoning": False}, *[{"restore_reasoning": True}] * 2, True),
        ({"reply_store_bytes": 0}, {}, {}, False),
    ],
)
def test_what_switches_it_off(tmp_path, settings, first, second, restored):
    with serving(ScriptedEngine(tmp_path), **settings) as http:
        http.post(CHAT, json={"messages": [user("go")], **first})
        replay = {"messages": [user("go"), assistant("ok"), user("on")], **second}
        headers = http.post(CHAT, json=replay).headers
        assert (RESTORED in headers, MISSING in headers) == (restored, not restored)
        assert f'turns_restored_total{{engine="0",model_name="scripted"}} {restored:.1f}' in (
            http.get("/metrics").text
        )


def test_to_another_key_or_salt_the_server_is_as_if_nothing_had_been_said(tmp_path):
    engine = ScriptedEngine(tmp_path)
    with serving(engine, api_keys=("a", "b")) as http:

        def probe(key, salt, made):
            """All that a caller who knows the whole reply and its ids can learn."""
            item = {"type": "item_reference", "id": made["output"][0]["id"]}
            replay = [user("go"), *made["output"][1:], user("on")]
            options = {"headers": {"x-api-key": key}, "params": {"cache_salt": salt}}
            answers = [
                http.post(path, json={**body, "cache_salt": salt}, **options)
                for path, body in (
                    (RESPONSES, {"previous_response_id": made["id"]}),
                    (RESPONSES, {"input": [item]}),
                    ("/tokenize", {"messages": [user("go"), *REPLAYS[CHAT]]}),
                )
            ]
            http.post(RESPONSES, json={"input": replay, "cache_salt": salt}, **options)
            path = f"{RESPONSES}/{made['id']}"
            answers += [http.request(method, path, **options) for method in ("GET", "DELETE")]
            return [(each.status_code, each.text) for each in answers], engine.prompt()

        engine.say(WRITTEN)
        asked = {"input": "go", "tools": [TOOLS[RESPONSES]], "stream": True}
        made = events(http.post(RESPONSES, json=asked, headers={"x-api-key": "a"}))[-1]["response"]
        strangers = [probe("b", "", made), probe("a", "salt", made)]
        answers, prompt = probe("a", "", made)
        assert [status for status, _ in answers] == [200] * 5 and " hm\n" in prompt
        # Its owner has now deleted it.
        assert strangers == [probe("a", "", made)] * 2


def test_a_small_body_that_stands_for_much_waits_with_the_large_ones(tmp_path, monkeypatch):
    sizes, run = [], intake.Lane.run
    monkeypatch.setattr("leadout.server.app._LARGE_BODY_BYTES", 3000)
    monkeypatch.setattr(intake.Lane, "run", lambda *given: sizes.append(given[3]) or run(*given))
    with serving(ScriptedEngine(tmp_path)) as http:
        for text, waits in (("short", False), ("long " * 600, True)):
            first = http.post(RESPONSES, json={"input": text}).json()
            sizes.clear()
            http.post(RESPONSES, json={"previous_response_id": first["id"]}).raise_for_status()
            assert (3000 in sizes) == waits


@pytest.mark.parametrize(("version", "restored"), [("3.5", "1"), ("3.8", "2")])
def test_only_what_the_template_prints_is_restored(qwen_data, tmp_path, version, restored):
    template = (qwen_data / "templates" / f"qwen{version}.jinja").read_text()
    engine = ScriptedEngine(tmp_path, template, model_type="qwen3_5")
    history = [{"role": "developer", "content": "Be brief."}, user("hi")]
    block = "<tool_call>\n<function=ls>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>"
    with serving(engine) as http:

        def post(said):
            engine.say(said)
            body = {"messages": history, "tools": [TOOLS[CHAT]], "reasoning_effort": "high"}
            response = http.post(CHAT, json=body).raise_for_status()
            message = response.json()["choices"][0]["message"]
            history.append({key: message.get(key) for key in ("role", "content", "tool_calls")})
            return response.headers

        post("A greeting.\n</think>\n\nHello.")
        history += [{"role": "system", "content": "It is late."}, user("list")]
        post(f"A look.\n</think>\n\n{block}")
        [made] = history[-1]["tool_calls"]
        history.append({"role": "tool", "tool_call_id": made["id"], "content": "a.py"})
        headers = post("So.\n</think>\n\nDone.")
    assert headers[RESTORED] == restored and MISSING not in headers
    assert f"<think>\nA look.\n</think>\n\n{block}" in engine.prompt()
    assert ("A greeting." in engine.prompt()) == (restored == "2")
