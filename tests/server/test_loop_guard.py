"""How each API sets the guard and a thinking budget, and hears of what it did."""

import logging
import re
import threading

import pytest

from leadout.chat.prompt import HAND_OVER
from leadout.chat.repeats import NUDGE
from leadout.engine.interface import GuardEvent, GuardSettings
from support.chat_models import HERMES, PLAIN, TAGGED
from support.scripted import ScriptedEngine, events, serving, wait_until

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "hi"}]
BODIES = {
    CHAT: {"messages": HI},
    RESPONSES: {"input": HI},
    MESSAGES: {"messages": HI},
    "/v1/completions": {"prompt": "hi"},
}
IDLE = "x-leadout-without-effect"
CLOSED = GuardEvent("cycle", "reasoning", "closed", 812)
REPORT = {"choice": 0, "cause": "cycle", "where": "reasoning", "action": "closed", "at_token": 812}
CALL = {"id": "1", "function": {"name": "now", "arguments": "{}"}}
STUCK = HI + 3 * [
    {"role": "assistant", "reasoning": "hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "no clock"},
]


def counted(http, action):
    lines = http.get("/metrics").text.splitlines()
    series = [line for line in lines if line.startswith("leadout:loop_guard_events_total")]
    return sum(float(line.split()[-1]) for line in series if f'action="{action}"' in line)


@pytest.mark.parametrize(
    ("route", "fields", "mode", "budget"),
    [
        (CHAT, {}, "on", None),
        (CHAT, {"loop_guard": False, "thinking_token_budget": 0}, "off", 0),
        (CHAT, {"loop_guard": "stop", "reasoning_budget_tokens": 7}, "stop", 7),
        (CHAT, {"thinking_budget_tokens": 7}, "on", 7),
        (CHAT, {"reasoning_effort": "low"}, "on", 2048),
        (RESPONSES, {"reasoning": {"effort": "medium"}, "loop_guard": "off"}, "off", 8192),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "on", 1024),
        (MESSAGES, {"output_config": {"effort": "max"}, "loop_guard": "report"}, "report", -1),
    ],
)
def test_each_spelling_reaches_the_engine(http, engine, route, fields, mode, budget):
    assert IDLE not in http.post(route, json=BODIES[route] | fields).headers
    assert engine.requests[0].guard == GuardSettings(mode=mode, thinking_budget=budget)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"loop_guard": "maybe"}, "loop_guard"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"thinking_token_budget": True}, "thinking_token_budget"),
        ({"thinking_token_budget": 1, "thinking_budget_tokens": 2}, "keep one"),
    ],
)
def test_bad_values_are_400(http, fields, named):
    response = http.post(CHAT, json=BODIES[CHAT] | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "idle"),
    [
        (CHAT, {"reasoning_effort": "none", "thinking_token_budget": 5}, "thinking_token_budget"),
        (CHAT, {"reasoning_effort": "low", "thinking_token_budget": 5}, "reasoning_effort"),
        (CHAT, {"reasoning_effort": "heroic"}, "reasoning_effort"),
        (CHAT, {"loop_guard": "on", "ignore_eos": True}, "loop_guard"),
        (CHAT, {"loop_guard": "off", "loop_nudge": True}, "loop_nudge"),
        ("/v1/completions", {"thinking_token_budget": 5}, "thinking_token_budget"),
    ],
)
def test_a_wish_without_effect_is_named(http, route, fields, idle):
    assert http.post(route, json=BODIES[route] | fields).headers[IDLE] == idle


def test_a_request_lies_over_the_server(tmp_path):
    engine = ScriptedEngine(tmp_path)
    settings = {"loop_guard": "off", "reasoning_budget": 99, "reasoning_budget_message": "Done."}
    with serving(engine, **settings) as http:
        for fields in (
            {"reasoning_effort": "high"},
            {"loop_guard": True, "thinking_token_budget": -1},
        ):
            http.post(CHAT, json=BODIES[CHAT] | fields)
    default, asked = engine.requests
    assert default.guard == GuardSettings(mode="off", thinking_budget=99)
    assert asked.guard == GuardSettings(thinking_budget=-1)
    assert engine.info.tokenizer.decode(default.reasoning.hand_over) == "\n\nDone."


def test_a_template_that_takes_an_effort_gets_it_in_place_of_a_budget(tmp_path):
    engine = ScriptedEngine(tmp_path, "{{ reasoning_effort }}" + TAGGED)
    with serving(engine) as http:
        http.post(CHAT, json={"messages": HI, "reasoning_effort": "low"})
    assert engine.prompt().startswith("low")
    assert engine.requests[0].guard.thinking_budget == -1


SPACED = TAGGED.replace("}}</think>{{ m.content", '}}{{ "\\n</think>\\n\\n" }}{{ m.content')


@pytest.mark.parametrize(
    ("template", "fields", "closing"),
    [
        (TAGGED, {}, "</think>"),
        (SPACED, {}, "\n</think>\n\n"),
        (SPACED, {"guided_regex": "a"}, "\n</think>"),
        (HERMES, {}, "</think>"),
        (TAGGED, {"reasoning_effort": "none"}, None),
        (PLAIN, {}, None),
    ],
    ids=["Laguna", "Qwen", "grammar", "not printed", "thinking off", "no reasoning"],
)
def test_the_reasoning_is_closed_as_the_template_closes_it(tmp_path, template, fields, closing):
    engine = ScriptedEngine(tmp_path, template)
    with serving(engine) as http:
        http.post(CHAT, json=BODIES[CHAT] | fields)
    reasoning = engine.requests[0].reasoning
    assert closing == (reasoning and engine.info.tokenizer.decode(reasoning.closing))


def test_nothing_follows_the_tag_in_the_real_laguna_template(tmp_path, laguna_data):
    engine = ScriptedEngine(tmp_path, (laguna_data / "S-2.1/chat_template.jinja").read_text())
    with serving(engine) as http:
        http.post(CHAT, json=BODIES[CHAT])
    reasoning = engine.requests[0].reasoning
    written = engine.info.tokenizer.decode([*reasoning.hand_over, *reasoning.closing])
    assert written == f"\n\n{HAND_OVER}</think>"


@pytest.mark.parametrize("route", BODIES)
def test_an_event_shows_in_the_reply_the_log_and_the_metrics(http, engine, route, caplog):
    before = counted(http, "closed")
    assert "loop_guard" not in http.post(route, json=BODIES[route]).json()
    engine.say("hm</think>ok", event=CLOSED)
    assert http.post(route, json=BODIES[route]).json()["loop_guard"] == [REPORT]
    engine.say("hm</think>ok", event=CLOSED)
    chunks = events(http.post(route, json=BODIES[route] | {"stream": True}))
    reports = [chunk.get("response", chunk).get("loop_guard") for chunk in chunks]
    assert list(filter(None, reports)) == [[REPORT]]
    assert counted(http, "closed") == before + 2
    warnings = [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]
    assert [re.sub(r"^\[\w+\] ", "", each) for each in warnings] == [str(CLOSED)] * 2


def test_an_event_is_counted_although_the_client_hangs_up(http, engine):
    before = counted(http, "closed")
    script = engine.say("hm", event=CLOSED, gate=threading.Event())
    with http.stream("POST", CHAT, json={"messages": HI, "stream": True}) as response:
        next(line for line in response.iter_lines() if "reasoning" in line)
    wait_until(script.cancelled.is_set)
    assert counted(http, "closed") == before + 1


@pytest.mark.parametrize(
    ("fields", "action"),
    [({}, "reported"), ({"loop_nudge": True}, "nudged"), ({"loop_guard": "off"}, None)],
)
def test_a_loop_across_turns(http, engine, fields, action):
    before = counted(http, action)
    reply = http.post(CHAT, json={"messages": STUCK} | fields).json()
    found = [(each["cause"], each["action"]) for each in reply.get("loop_guard", [])]
    assert found == ([("repeated_call", action)] if action else [])
    assert counted(http, action) == before + len(found)
    assert engine.prompt().count(NUDGE) == (action == "nudged")


@pytest.mark.parametrize("stream", [False, True])
def test_rounds_give_each_tokens_origin_and_text(http, engine, stream):
    engine.say("Let me see.</think>It is four.", burst=4)
    response = http.post(CHAT, json={"messages": HI, "return_rounds": True, "stream": stream})
    chunks = events(response) if stream else [response.json()]
    rounds = [each for chunk in chunks for each in chunk["choices"][0].get("rounds", [])]
    assert [token["origin"] for token in rounds[0]["tokens"]] == ["dflash"] * 3 + ["target"]
    assert {each["drafted"] for each in rounds} == {4}
    for kind, text in {"reasoning": "Let me see.", "content": "It is four."}.items():
        assert "".join(token.get(kind, "") for each in rounds for token in each["tokens"]) == text
