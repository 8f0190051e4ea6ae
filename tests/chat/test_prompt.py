import json
from dataclasses import replace

import pytest

from leadout.chat.conversation import (
    Conversation,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    decode_arguments,
)
from leadout.chat.parts import Part
from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.errors import RequestError
from leadout.sampling.params import Grammar, SamplingParams
from support.chat_models import GRANITE, HERMES, PLAIN, TAGGED, TOOLS, call, tokenizer
from support.replies import parts_of

HI = Message("user", "hi")
DIGITS = Grammar("regex", "[0-9]+")


def chat_format(source, config=None, **options):
    return ChatFormat(ChatTemplate(source), tokenizer(), config or {}, **options)


def prompt(source, messages=(HI,), grammar=None, **options):
    chat, conversation = chat_format(source), Conversation(messages=messages, **options)
    return chat.prompt(conversation, SamplingParams(grammar=grammar))


def text(result):
    return tokenizer().decode(result.request.prompt)


@pytest.mark.parametrize(
    ("source", "config", "flags", "expected"),
    [
        (TAGGED, {}, {}, ("poolside_v1", "poolside_v1")),
        (HERMES, {}, {}, ("hermes", "qwen3")),
        (GRANITE, {}, {}, ("granite", "none")),
        (PLAIN, {}, {}, ("none", "none")),
        ("<tool_call><function=", {}, {}, ("none", "none")),
        ("<tool_call><function=<parameter=", {}, {}, ("qwen3_coder", "none")),
        ("<seed:tool_call><function=<parameter=", {}, {}, ("none", "none")),
        (PLAIN, {"tool_call_parser": "hermes", "reasoning_parser": [1]}, {}, ("hermes", "none")),
        (
            TAGGED,
            {},
            {"tool_call_parser": "granite", "reasoning_parser": "none"},
            ("granite", "none"),
        ),
    ],
)
def test_parsers_come_from_flags_then_the_config_then_the_template(source, config, flags, expected):
    chat = chat_format(source, config, **flags)
    assert (chat.tool_call_parser, chat.reasoning_parser) == expected


@pytest.mark.parametrize(
    ("variant", "thinking"), [("S-2.1", "open"), ("XS-2.1-NVFP4-mlx", "closed")]
)
def test_real_laguna_templates_replay_a_generated_turn_exactly(laguna_data, variant, thinking):
    chat = ChatFormat(ChatTemplate.load(laguna_data / variant), tokenizer(), {})
    first = Conversation(messages=[HI], tools=TOOLS)
    opening = chat.render(first)
    assert chat.tool_call_parser == "poolside_v1"
    assert chat.prompt(first, SamplingParams()).syntax.thinking == thinking

    turn = Message("assistant", "Ok.", "hm\n", [ToolCall("1", "ls", {"dir": " é", "xs": [1, 2]})])
    generated = "hm\n</think>" * (thinking == "open") + "Ok." + call("ls", dir=" é", xs="[1, 2]")
    assert chat.render(replace(first, messages=[HI, turn])).startswith(opening + generated)


def test_template_arguments_layer_checkpoint_server_and_request():
    config = {"default_chat_template_kwargs": {"a": 1, "b": 1, "c": 1}}
    chat = chat_format("{{ a }}{{ b }}{{ c }}", config, template_kwargs={"b": 2, "c": 2})
    assert chat.render(Conversation(messages=[HI], template_kwargs={"c": 3})) == "123"


def test_calls_that_the_template_would_drop_are_written_into_the_turn():
    turn = Message("assistant", calls=[ToolCall("1", "now", {})])
    assert '[assistant]<|tool_call|>[{"name": "now", "arguments": {}}]' in text(
        prompt(GRANITE, [HI, turn, Message("tool", "noon")])
    )


def test_special_tokens_are_kept_only_where_a_parser_needs_one():
    assert not prompt(GRANITE, tools=TOOLS).request.params.skip_special_tokens
    assert prompt(GRANITE).request.params.skip_special_tokens
    assert prompt(TAGGED, tools=TOOLS).request.params.skip_special_tokens


@pytest.mark.parametrize("source", [TAGGED, HERMES])
@pytest.mark.parametrize("thinking", [True, False])
def test_a_grammar_waits_for_the_reasoning_to_close(source, thinking):
    result = prompt(source, grammar=DIGITS, template_kwargs={"enable_thinking": thinking})
    closer = tokenizer().token_id("</think>") if thinking else None
    assert result.request.grammar_starts_after == closer
    assert text(result).endswith("<think>") == thinking == (result.syntax.thinking == "open")


def test_allowed_tools_are_the_only_ones_shown():
    shown = text(prompt(TAGGED, tools=TOOLS, tool_choice=ToolChoice("auto", ["now"])))
    assert [tool.name for tool in TOOLS if json.dumps(tool.definition) in shown] == ["now"]


def test_a_deferred_tool_is_not_listed_but_can_be_called():
    late = replace(TOOLS[1], deferred=True)
    result = prompt(TAGGED, tools=[TOOLS[0], late])
    assert result.request.prompt == prompt(TAGGED, tools=TOOLS[:1]).request.prompt
    # Only a declared tool's call is recovered from the reasoning.
    assert parts_of(call("now"), replace(result.syntax, tag_tokens={}))[0] == Part("call", "now")


def test_a_freeform_tool_is_shown_with_its_grammar_and_one_argument():
    shown = text(prompt(TAGGED, tools=[Tool.of_text("patch", "Edits files.", "start: hunk+")]))
    assert all(each in shown for each in ("Edits files.", "start: hunk+", '"required": ["input"]'))


def test_branch_points_lie_just_before_where_later_prompts_differ():
    system, reply = Message("system", "Be careful. " * 20), Message("assistant", "b" * 50, "hm")
    history = [system, Message("user", "one " * 9), reply, Message("user", "two " * 9)]
    request = prompt(TAGGED, history).request
    later = [[system, HI], [*history[:3], HI], [*history, HI]]
    assert len(request.branch_points) == len(later)
    for point, messages in zip(request.branch_points, later, strict=True):
        pairs = zip(request.prompt, prompt(TAGGED, messages).request.prompt, strict=False)
        shared = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
        assert shared - 2 <= point <= shared


def test_what_the_model_cannot_use_is_reported_or_refused():
    result = prompt(PLAIN, tools=TOOLS, template_kwargs={"enable_thinking": True})
    assert result.without_effect == ["enable_thinking", "tools"]
    with pytest.raises(RequestError, match="--tool-call-parser"):
        prompt(PLAIN, tools=TOOLS, tool_choice=ToolChoice("required"))
    with pytest.raises(RequestError, match="only a JSON output format"):
        prompt(TAGGED, tools=TOOLS, grammar=DIGITS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ('{"b":1,"a":"x"}', {"b": 1, "a": "x"}),
        ('{"a": 1, "b": "cut sh', {"a": 1}),
        ("[1]", {"arguments": "[1]"}),
        ("not json", {"arguments": "not json"}),
    ],
)
def test_any_replayed_arguments_can_be_rendered(arguments, expected):
    assert decode_arguments(arguments) == expected
