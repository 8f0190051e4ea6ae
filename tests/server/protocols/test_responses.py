import json

import openai
import pytest

from leadout.errors import LeadoutError
from support.chat_models import END, FUNCTIONS, call
from support.scripted import MODEL, events

TOOLS = [{"type": "function", **definition} for definition in FUNCTIONS]
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, gpt):
    def ask(input=HI, **options):
        if request.param == "whole":
            return gpt.responses.create(model=MODEL, input=input, **options)
        with gpt.responses.stream(model=MODEL, input=input, **options) as stream:
            return list(stream)[-1].response

    return ask


def test_reasoning_and_text_are_separate_items(engine, ask):
    engine.say("hm</think>Four.", cached_tokens=3)
    response = ask("hi", instructions="Be brief.")
    assert engine.prompt().startswith("<system>Be brief.</system><user>hi</user>")
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert response.output[0].content[0].text == "hm"
    assert (response.output_text, response.status) == ("Four.", "completed")
    assert response.usage.input_tokens_details.cached_tokens == 3
    assert response.usage.output_tokens_details.reasoning_tokens == 3


def test_tool_round_trip_merges_the_items_into_one_turn(engine, ask):
    generated = "Look.\n</think>Checking." + call("ls", dir="src", n=3) + call("now")
    engine.say(generated, burst=3)
    output = ask(tools=TOOLS).output
    calls = [item for item in output if item.type == "function_call"]
    assert [json.loads(item.arguments) for item in calls] == [{"dir": "src", "n": 3}, {}]

    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": item.name}
        for item in reversed(calls)
    ]
    ask([*HI, *(item.model_dump() for item in output), *results], tools=TOOLS)
    tail = "<tool>ls</tool><tool>now</tool><assistant><think>"
    assert engine.prompt(1) == engine.prompt(0) + generated + END + tail


def test_codex_opening_request_and_a_namespaced_call(engine, http):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "role": role, "content": parts}

    body = {
        "model": MODEL,
        "input": [message("developer", "a", "b"), message("developer", "c"), message("user", "d")],
        "tools": [
            TOOLS[1],
            {"type": "namespace", "name": "files", "description": "", "tools": [TOOLS[0]]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "store": False,
        "stream": True,
        "prompt_cache_key": "k",
    }
    engine.say("</think>" + call("files.ls", dir="7"))
    response = http.post("/v1/responses", json=body)
    [item] = events(response)[-1]["response"]["output"]
    assert (item["namespace"], item["name"], item["arguments"]) == ("files", "ls", '{"dir": "7"}')
    assert "<system>a\nb\n\nc</system><user>d</user>" in engine.prompt()
    assert response.headers["x-leadout-without-effect"] == "prompt_cache_key, tools.type=web_search"

    http.post("/v1/responses", json=body | {"input": [*body["input"], item]})
    assert call("files.ls", dir="7") in engine.prompt()


def test_events_are_named_numbered_and_in_order(engine, http):
    engine.say("a</think>b" + call("now"), burst=99)
    response = http.post("/v1/responses", json={"input": "hi", "tools": TOOLS, "stream": True})
    stream = events(response)
    names = [line[7:] for line in response.text.splitlines() if line.startswith("event: ")]
    assert names == [event["type"] for event in stream]
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(stem):
        return item("content_part.added", f"{stem}.delta", f"{stem}.done", "content_part.done")

    assert [name.removeprefix("response.") for name in names] == [
        "created",
        "in_progress",
        *text("reasoning_text"),
        *text("output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]


def test_a_truncated_call_is_incomplete(engine, ask):
    engine.say("</think>" + call("write", text="z" * 99))
    response = ask(tools=TOOLS, max_output_tokens=40)
    assert (response.status, response.output[-1].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.output[-1].arguments.endswith("z")


def test_named_tools_and_formats_become_grammars(engine, ask):
    ask(tools=TOOLS, tool_choice={"type": "function", "name": "now"})
    ask(text={"format": {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}})
    assert [request.params.grammar.kind for request in engine.requests] == ["lark", "json_schema"]


def test_a_failure_during_generation_is_raised_by_the_sdk(engine, ask):
    engine.say("text", error=LeadoutError("the logits are not finite"))
    with pytest.raises(openai.APIError, match="logits are not finite"):
        ask()
