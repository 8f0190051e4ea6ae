import anthropic
import pytest

from leadout.errors import LeadoutError
from support.chat_models import END, FUNCTIONS, call
from support.scripted import MODEL

TOOLS = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, claude):
    def ask(messages=HI, max_tokens=500, **options):
        options |= {"model": MODEL, "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def test_thinking_and_text_are_separate_blocks(engine, ask):
    engine.say(" hm\n</think>Four.", cached_tokens=3)
    message = ask()
    assert (message.content[0].thinking, message.content[1].text) == (" hm\n", "Four.")
    assert message.stop_reason == "end_turn"
    assert message.usage.cache_read_input_tokens == 3
    assert message.usage.input_tokens == len(engine.requests[0].prompt) - 3


def test_tool_round_trip_replays_what_was_generated(engine, ask):
    generated = "Look.</think>Checking." + call("ls", dir="src", all="false") + call("now")
    engine.say(generated, burst=4)
    message = ask(tools=TOOLS)
    first, second = message.content[2:]
    assert message.stop_reason == "tool_use"
    assert (first.name, first.input, second.input) == ("ls", {"dir": "src", "all": False}, {})

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    results = [
        {"type": "tool_result", "tool_use_id": second.id, "content": "no clock", "is_error": True},
        {"type": "tool_result", "tool_use_id": first.id, "content": [image]},
        {"type": "text", "text": "Go on."},
    ]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    ask([*HI, *turns], tools=TOOLS)
    assert engine.prompt(1) == engine.prompt(0) + generated + END + (
        "<tool>[image left out: this model reads only text]</tool><tool>Error: no clock</tool>"
        "<user>Go on.</user><assistant><think>"
    )


def test_claude_code_turns_keep_the_earlier_prompt_as_a_prefix(engine, http):
    def send(billing, *messages):
        system = [f"x-anthropic-billing-header: {billing}", "Be careful."]
        body = {
            "system": [{"type": "text", "text": text} for text in system],
            "messages": [*HI, *messages],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "max_tokens": 32000,
            "tools": TOOLS,
        }
        return http.post("/v1/messages?beta=true", json=body).json()["content"]

    block = {"type": "text", "text": "Note.", "cache_control": {"type": "ephemeral"}}
    note = {"role": "system", "content": "Note."}
    engine.say("So.</think>" + call("now"))
    content = send("1", {"role": "system", "content": [block]})
    result = {"type": "tool_result", "tool_use_id": content[1]["id"], "content": "noon"}
    send(
        "2",
        note,
        {"role": "assistant", "content": content},
        {"role": "user", "content": [result]},
        note,
    )
    assert "billing" not in engine.prompt()
    assert engine.prompt(1).startswith(engine.prompt(0) + "So.</think>")
    assert engine.prompt(1).endswith("<tool>noon</tool><system>Note.</system><assistant><think>")


def test_a_stop_sequence_is_named(engine, ask):
    engine.say("a END b")
    message = ask(stop_sequences=["END"], thinking={"type": "disabled"})
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")
    assert message.content[0].text == "a "


def test_a_truncated_call_has_no_half_written_value(engine, ask):
    engine.say("</think>" + call("write", old="a", text="z" * 99))
    message = ask(tools=TOOLS, max_tokens=70)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"old": "a"})


def test_a_final_assistant_message_is_continued(engine, ask):
    engine.say("1}")
    assert ask([*HI, {"role": "assistant", "content": '{"a":'}]).content[0].text == "1}"
    assert engine.prompt().endswith('{"a":')


@pytest.mark.parametrize(
    ("choice", "forced"),
    [({"type": "auto"}, False), ({"type": "any"}, True), ({"type": "tool", "name": "ls"}, True)],
)
def test_tool_choice(engine, ask, choice, forced):
    ask(tools=TOOLS, tool_choice=choice)
    assert (engine.requests[0].params.grammar is not None) == forced


def test_count_tokens_equals_the_prompt(engine, claude):
    options = {"model": MODEL, "messages": HI, "system": "Be brief.", "tools": TOOLS}
    claude.messages.create(max_tokens=5, **options)
    assert claude.messages.count_tokens(**options).input_tokens == len(engine.requests[0].prompt)


def test_a_failure_during_generation_is_raised_by_the_sdk(engine, ask):
    engine.say("text", error=LeadoutError("the logits are not finite"))
    with pytest.raises(anthropic.APIError, match="logits are not finite"):
        ask()
