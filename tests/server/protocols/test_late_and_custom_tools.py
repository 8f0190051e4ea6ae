"""Tools that a conversation loads on its way, and tools that take plain text."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support.chat_models import FUNCTIONS, call
from support.scripted import MODEL, events

HI = {"role": "user", "content": "hi"}
LS, NOW = FUNCTIONS[:2]
SEARCH = {"name": "search", "input_schema": {"type": "object"}}
LATE = {"name": "ls", "description": LS["description"], "input_schema": LS["parameters"]}
PATCH = '*** Begin Patch\n+print("é")\n*** End Patch\n'
GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin Patch"'}


def searched(*names):
    use = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": name} for name in names]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def added(kind, tool):
    return [*searched(), {"role": "system", "content": [{"type": kind, "tool": tool}]}]


def respond(http, **body):
    """The reply, once its stream has passed the SDK's validation and agreed with it."""
    stream = events(http.post("/v1/responses", json={**body, "stream": True}))
    for event in stream:
        TypeAdapter(ResponseStreamEvent).validate_python(event, strict=True)
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert done == stream[-1]["response"]["output"]
    return stream


@pytest.mark.parametrize(
    ("declared", "later"),
    [
        ([LATE | {"defer_loading": True}], searched("ls")),
        ([LATE | {"defer_loading": True}], searched("ls", "ls") * 2),
        ([LATE | {"defer_loading": True}], added("tool_addition", {"name": "ls"})),
        ([], added("tool_addition", {"type": "tool_definition", "definition": LATE})),
    ],
    ids=["reference", "again", "addition", "definition"],
)
def test_a_late_tool_is_shown_where_it_was_loaded_and_can_be_called(
    engine, claude, declared, later
):
    ask = {"model": MODEL, "max_tokens": 500}
    claude.messages.create(**ask, messages=[HI], tools=[SEARCH])
    engine.say("</think>" + call("ls", n=3))
    reply = claude.messages.create(**ask, messages=[HI, *later], tools=[SEARCH, *declared])
    before, after = engine.prompt(0), engine.prompt(1)
    assert after.startswith(before)
    assert after.count(json.dumps(LS)) == 1
    assert (reply.content[-1].name, reply.content[-1].input) == ("ls", {"n": 3})


@pytest.mark.parametrize("others", [[], [SEARCH, {"type": "tool_search_tool_regex_20251119"}]])
def test_a_deferred_tool_that_no_search_could_find_is_listed(engine, http, others):
    tools = [LATE | {"defer_loading": True}, *others]
    http.post("/v1/messages", json={"messages": [HI], "tools": tools})
    assert LS["description"] in engine.prompt()


@pytest.mark.parametrize("later", [searched("ls"), added("tool_removal", {"name": "ls"})])
def test_the_model_is_told_of_a_tool_that_is_gone(engine, http, later):
    http.post("/v1/messages", json={"messages": [HI, *later], "tools": [SEARCH]})
    assert "The tool ls is no longer available." in engine.prompt()


def test_codex_searches_for_a_tool_and_calls_it(engine, http):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    engine.say("Hm.</think>" + call("tool_search", query="files"))
    output = respond(http, input=[HI], tools=tools)[-1]["response"]["output"]
    assert (output[-1]["type"], output[-1]["arguments"]) == ("tool_search_call", {"query": "files"})

    space = {"type": "namespace", "name": "fs", "tools": [{"type": "function", **LS}]}
    found = {"type": "tool_search_output", "call_id": output[-1]["call_id"], "tools": [space]}
    engine.say("</think>" + call("fs.ls", n=3))
    made = respond(http, input=[HI, *output, found], tools=tools)[-1]["response"]["output"][-1]
    assert (made["namespace"], made["name"], made["arguments"]) == ("fs", "ls", '{"n": 3}')
    written = "Hm.</think>" + call("tool_search", query="files")
    assert engine.prompt(1).startswith(engine.prompt(0) + written)
    assert engine.prompt(1).count(LS["description"]) == 1


def test_additional_tools_head_the_prompt_only_before_the_first_turn(engine, http):
    tools = [{"type": "function", **NOW}]
    item = {"type": "additional_tools", "role": "developer", "tools": tools}
    for body in ({"input": [HI], "tools": tools}, {"input": [item, HI]}):
        http.post("/v1/responses", json=body)
    assert engine.prompt(0) == engine.prompt(1)
    later = item | {"tools": [{"type": "function", **LS}]}
    turn = {"role": "assistant", "content": "ok"}
    http.post("/v1/responses", json={"input": [item, HI, turn, later, HI]})
    assert LS["description"] in engine.prompt(2).removeprefix(engine.prompt(0))


def test_a_custom_tool_is_offered_called_and_replayed_in_responses(engine, http):
    tools = [{"type": "custom", "name": "apply_patch", "format": {"type": "grammar", **GRAMMAR}}]
    written = "Hm.</think>" + call("apply_patch", input=PATCH)
    for _ in range(2):
        engine.say(written)
    stream = respond(http, input=[HI], tools=tools)
    assert "*** Begin Patch" in engine.prompt()
    deltas = [e["delta"] for e in stream if e["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == PATCH

    reply = http.post("/v1/responses", json={"input": [HI], "tools": tools}).json()
    made = Response.model_validate(reply, strict=True).output[-1]
    assert (made.type, made.name, made.input) == ("custom_tool_call", "apply_patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Done."}
    http.post("/v1/responses", json={"input": [HI, *reply["output"], result], "tools": tools})
    assert engine.prompt().startswith(f"{engine.prompt(0)}{written}</assistant><tool>Done.")


def test_a_custom_tool_is_offered_called_and_replayed_in_chat(engine, http):
    custom = {"name": "apply_patch", "format": {"type": "grammar", "grammar": GRAMMAR}}
    body = {"messages": [HI], "tools": [{"type": "custom", "custom": custom}]}
    written = "Hm.</think>" + call("apply_patch", input=PATCH)
    for _ in range(2):
        engine.say(written)
    chunks = events(http.post("/v1/chat/completions", json=body | {"stream": True}))
    assert "*** Begin Patch" in engine.prompt()
    pieces = [c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(piece["custom"]["input"] for piece in pieces) == PATCH

    reply = http.post("/v1/chat/completions", json=body).json()
    [made] = ChatCompletion.model_validate(reply, strict=True).choices[0].message.tool_calls
    assert (made.custom.name, made.custom.input) == ("apply_patch", PATCH)
    result = {"role": "tool", "tool_call_id": made.id, "content": "Done."}
    messages = [HI, reply["choices"][0]["message"], result]
    http.post("/v1/chat/completions", json=body | {"messages": messages})
    assert engine.prompt().startswith(f"{engine.prompt(0)}{written}</assistant><tool>Done.")


def test_a_custom_tool_can_be_forced(engine, http):
    tools = [{"type": "custom", "name": "apply_patch"}, {"type": "function", **NOW}]
    respond(http, input=[HI], tools=tools, tool_choice={"type": "custom", "name": "apply_patch"})
    grammar = engine.requests[0].params.grammar.source
    assert "apply_patch" in grammar and "now" not in grammar
