"""The grammars of forced calls, as llguidance runs them."""

import functools
import json
import random
from dataclasses import replace

import pytest
from llguidance import LLMatcher, LLTokenizer

from leadout.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from leadout.chat.parser_choice import TOOL_CALL_PARSERS
from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.errors import RequestError
from leadout.sampling.params import Grammar, SamplingParams
from support.chat_models import END, FORMATS, TOOLS, call, function, tokenizer
from support.replies import parse

REQUIRED = ToolChoice("required")
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
EDIT = function(
    "edit",
    ("mode", "place"),
    mode={"enum": ["a", "a b", None]},
    place={"$ref": "#/$defs/place"},
    note={"type": "string", "maxLength": 4},
    flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": True},
)
EDIT["parameters"]["$defs"] = {
    "place": {
        "type": "object",
        "properties": {"line": DIGIT},
        "required": ["line"],
        "additionalProperties": False,
    }
}


@functools.cache
def vocabulary():
    return LLTokenizer(tokenizer().inner.to_str(), eos_token=tokenizer().token_id(END))


def forced(parser, tools, choice, answer=None):
    chat = ChatFormat(ChatTemplate("{{ tools }}"), tokenizer(), {}, tool_call_parser=parser)
    conversation = Conversation(messages=[Message("user")], tools=tools, tool_choice=choice)
    return chat.prompt(conversation, "hi", SamplingParams(grammar=answer))


def matcher(parser, tools, choice, answer=None):
    grammar = forced(parser, tools, choice, answer).request.params.grammar
    result = LLMatcher(vocabulary(), LLMatcher.grammar_from_lark(grammar.source), log_level=0)
    assert not result.is_error(), result.get_error()
    return result


def accepts(start, text):
    state, tokens = start.deep_copy(), tokenizer().encode(text, add_special_tokens=False)
    return state.try_consume_tokens(tokens) == len(tokens) and state.is_accepting()


def written(parser, *calls):
    return TOOL_CALL_PARSERS[parser].write([ToolCall("", *each) for each in calls])


@pytest.mark.parametrize(("parser", "skipped"), [("poolside_v1", True), ("hermes", False)])
def test_a_pattern_or_format_that_is_not_enforced_is_named(parser, skipped):
    members = {"a": {"type": "string", "pattern": "^x$"}, "b": {"type": "string", "format": "date"}}
    tools = [Tool.of("f", parameters={"properties": members})]
    named = forced(parser, tools, REQUIRED).without_effect
    assert sorted(named) == ["tools.format", "tools.pattern"] * skipped
    start = matcher(parser, tools, REQUIRED)
    assert accepts(start, written(parser, ("f", {"a": "y"}))) == skipped


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    ("schema", "keyword", "valid", "invalid"),
    [
        ({"type": "string", "pattern": "^(?!-).*$", "maxLength": 3}, "pattern", "a", "long"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "minimum", -5, "a"),
        ({"type": "array", "items": {"$ref": "#/$defs/gone"}}, "$ref", [1], 1),
        ({"type": "array", "items": {"type": "string", "pattern": "(?=a)"}}, "pattern", ["b"], [1]),
        ({"type": "integer", "not": {"const": 1}}, "not", 2, "a"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_skipped_alone(
    parser, schema, keyword, valid, invalid
):
    tools = [Tool(function("odd", ("a",), a=schema)), *TOOLS]
    assert forced(parser, tools, REQUIRED).without_effect == [f"tools.{keyword}"]
    start = matcher(parser, tools, REQUIRED)
    assert accepts(start, written(parser, ("odd", {"a": valid})))
    for bad in (("odd", {"a": invalid}), ("odd", {}), ("read", {})):
        assert not accepts(start, written(parser, bad)), bad


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    ("parameters", "keyword"),
    [
        ({"$ref": "#/$defs/gone"}, "$ref"),
        ({"properties": {"a": {"allOf": [DIGIT, {"type": "string"}]}}}, "parameters"),
        ({"properties": {"a": {"$ref": "#/x"}}, "x": {"pattern": "(?!a)"}}, "parameters"),
    ],
)
def test_a_tool_whose_schema_is_of_no_use_takes_any_arguments(parser, parameters, keyword):
    tools = [Tool.of("odd", parameters=parameters), *TOOLS]
    assert forced(parser, tools, REQUIRED).without_effect == [f"tools.{keyword}"]
    start = matcher(parser, tools, REQUIRED)
    assert accepts(start, written(parser, ("odd", {"a": 1})))
    assert not accepts(start, written(parser, ("read", {})))


@pytest.mark.parametrize("parser", FORMATS)
def test_deferred_and_freeform_tools_can_be_forced(parser):
    tools = [replace(TOOLS[1], deferred=True), Tool.of_text("patch", None, "start: /.+/")]
    start = matcher(parser, tools, REQUIRED)
    assert accepts(start, written(parser, ("now", {}), ("patch", {"input": "+a\n-b"})))


@pytest.mark.parametrize("parser", FORMATS)
def test_required_admits_valid_calls_and_nothing_else(parser):
    start = matcher(parser, [*TOOLS, Tool(EDIT)], REQUIRED)
    edit = {"mode": "a b", "place": {"line": 3}, "note": "é<", "flags": [True]}
    for calls in (
        [("now", {})],
        [("ls", {"dir": ' a\n"<b> ', "n": -3, "xs": [1, "a"]}), ("read", {"path": ""})],
        [("edit", edit)],
    ):
        assert accepts(start, written(parser, *calls))
    for bad in (
        ("rm", {}),
        ("read", {}),
        ("ls", {"n": "three"}),
        ("ls", {"undeclared": 1}),
        ("edit", edit | {"mode": "c"}),
        ("edit", edit | {"note": "too long"}),
        ("edit", edit | {"place": {"line": 10}}),
    ):
        assert not accepts(start, written(parser, bad)), bad
    assert not accepts(start, "Sure")
    assert not accepts(start, "")


@pytest.mark.parametrize("parser", FORMATS)
def test_a_named_tool_is_called_once(parser):
    start = matcher(parser, TOOLS, ToolChoice("required", ["now"], parallel=False))
    assert accepts(start, written(parser, ("now", {})))
    assert not accepts(start, written(parser, ("ls", {})))
    assert not accepts(start, written(parser, ("now", {}), ("now", {})))


@pytest.mark.parametrize("parser", FORMATS)
def test_an_output_format_leaves_the_tools_callable(parser):
    start = matcher(parser, TOOLS, ToolChoice(), Grammar("json_schema", json.dumps(DIGIT)))
    assert accepts(start, "7")
    assert accepts(start, written(parser, ("now", {})))
    assert not accepts(start, "seven")


@pytest.mark.parametrize("parser", FORMATS)
def test_an_argument_may_refer_to_another(parser):
    tools = [Tool(function("move", x=DIGIT, y={"$ref": "#/properties/x"}))]
    start = matcher(parser, tools, REQUIRED)
    assert accepts(start, written(parser, ("move", {"x": 1, "y": 2})))
    assert not accepts(start, written(parser, ("move", {"y": 10})))


def test_a_grammar_that_outgrows_its_request_is_refused():
    references = {f"k{n}": {"$ref": "#"} for n in range(500)}
    with pytest.raises(RequestError, match="too large to enforce"):
        matcher("poolside_v1", [Tool(function("f", x=DIGIT, **references))], REQUIRED)


def test_an_argument_carries_only_the_definitions_that_it_needs():
    tools = []
    for index in range(10):
        tool = function(f"f{index}", **{f"k{n}": {"$ref": f"#/$defs/a~1{n}"} for n in range(15)})
        arrays = {"type": "array", "items": {"$ref": "#/$defs/digit"}, "description": "x" * 2000}
        tool["parameters"]["$defs"] = {f"a/{n}": arrays for n in range(20)} | {"digit": DIGIT}
        tools.append(Tool(tool))
    start = matcher("poolside_v1", tools, REQUIRED)
    assert accepts(start, written("poolside_v1", ("f3", {"k2": [1, 2]})))
    assert not accepts(start, written("poolside_v1", ("f3", {"k2": [10]})))


def test_a_tool_with_free_keys_takes_any():
    tools = [Tool.of("env", parameters={"additionalProperties": {"type": "string"}})]
    assert accepts(matcher("poolside_v1", tools, REQUIRED), call("env", A="1", B=""))


@pytest.mark.parametrize("parser", FORMATS)
def test_whatever_the_grammar_allows_parses_as_a_valid_call(parser):
    tools = [Tool(EDIT)]
    start = matcher(parser, tools, ToolChoice("required", parallel=False))
    for seed in range(12):
        state, choose, tokens = start.deep_copy(), random.Random(seed).choice, []
        while not state.is_accepting():
            allowed = [token for token, bias in enumerate(state.compute_logit_bias()) if bias]
            tokens.append(choose(allowed))
            assert state.consume_token(tokens[-1]), state.get_error()
        reply = parse(tokenizer().decode(tokens), parser=parser, tools=tools)
        [(name, arguments)] = reply.calls
        assert (name, reply.content) == ("edit", "")
        assert arguments["mode"] in ("a", "a b", None)
        assert arguments["place"]["line"] in range(10)
        assert len(arguments.get("note", "")) <= 4
