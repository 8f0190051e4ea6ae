"""The grammars of forced calls, as llguidance runs them."""

import functools
import itertools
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
    return chat.prompt(conversation, SamplingParams(grammar=answer))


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
        ({"allOf": [{"properties": {"a": DIGIT}}], "additionalProperties": False}, "parameters"),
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
    references = {f"k{n}": {"$ref": "#/properties/x", "minimum": n} for n in range(100)}
    tool = function("f", x={"type": "integer", "$defs": {"x" * 50_000: {}}}, **references)
    with pytest.raises(RequestError, match="too large to enforce"):
        matcher("poolside_v1", [Tool(tool)], REQUIRED)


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


def shape(required=(), **properties):
    return function("", required, **properties)["parameters"]


def allows(start, parser, arguments):
    return accepts(start, written(parser, ("f", arguments)))


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("answer", [None, Grammar("json_schema", '{"type": "object"}')])
def test_keys_come_in_any_order_and_each_once(parser, answer):
    tools = [Tool(function("f", ("b",), a="string", b=DIGIT, c="boolean", ab="array"))]
    start = matcher(parser, tools, ToolChoice() if answer else REQUIRED, answer)
    values = {"a": "x", "b": 1, "c": True, "ab": [1]}
    for keys in (keys for n in range(5) for keys in itertools.permutations(values, n)):
        assert allows(start, parser, {key: values[key] for key in keys}) == ("b" in keys), keys
    text = written(parser, ("f", {"a": "x", "b": 1, "twin": "y"}))
    assert not accepts(start, text.replace("twin", "a"))


POINT = shape(("y",), x=DIGIT, y=DIGIT, next={"$ref": "#/$defs/point"})
TO_POINT = {"$ref": "#/$defs/point"}


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    ("schema", "around"),
    [
        ({"anyOf": [TO_POINT, {"type": "null"}]}, lambda point: point),
        (TO_POINT, lambda point: {"next": {"next": point, "y": 1}, "free": [], "y": 1}),
        ({"type": "array", "items": TO_POINT}, lambda point: [point, point]),
        ({"type": "array", "prefixItems": [DIGIT, TO_POINT]}, lambda point: [1, point, "a"]),
        ({"type": "object", "additionalProperties": TO_POINT}, lambda point: {"k": point}),
    ],
)
def test_so_do_the_keys_of_inner_objects(parser, schema, around):
    tools = [Tool.of("f", parameters=shape(v=schema) | {"$defs": {"point": POINT}})]
    start = matcher(parser, tools, REQUIRED)
    assert allows(start, parser, {"v": around({"y": 1, "x": 2})})
    for bad in ({"x": 2}, {"y": 1, "x": 10}):
        assert not allows(start, parser, {"v": around(bad)})


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("required", [0, 64, 70])
def test_a_wide_object_takes_any_order_with_a_small_grammar(parser, required):
    keys = [f"k{n}" for n in range(100)]
    tools = [Tool(function("f", keys[:required], **dict.fromkeys(keys, DIGIT)))]
    assert len(forced(parser, tools, REQUIRED).request.params.grammar.source) < 300 * len(keys)
    start, fixed = matcher(parser, tools, REQUIRED), max(required - 64, 0)
    order = keys[:fixed] + keys[fixed:][::-1]
    assert allows(start, parser, dict.fromkeys(order, 1))
    assert allows(start, parser, dict.fromkeys(order[:-1], 1)) == (not required)


TEXT = shape(("kind", "v"), kind={"const": "text"}, v={"type": "string", "maxLength": 4})
COUNT = shape(("kind", "n"), kind={"const": "count"}, n=DIGIT)
CANDIDATES = {"kind": ["text", "count"], "v": ["1.10", "too long"], "n": [1, 10]}


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    ("root", "valid"),
    [
        ({"oneOf": [TEXT, COUNT]}, {"text 1.10", "count 1"}),
        ({"$ref": "#/$defs/text", "$defs": {"text": TEXT}}, {"text 1.10"}),
        (
            {"allOf": [TEXT, shape(n=DIGIT), shape(n="integer", v="string")]},
            {"text 1.10", "text 1.10 1"},
        ),
        (
            shape(v={"anyOf": [TEXT["properties"]["v"], {"type": "null"}]})
            | {"anyOf": [{"required": ["v"]}, shape(("n",), n=DIGIT)]},
            {"1.10", "1", "1.10 1"},
        ),
    ],
)
def test_a_root_of_branches_is_enforced(parser, root, valid):
    tools = [Tool.of("f", parameters=root)]
    assert not forced(parser, tools, REQUIRED).without_effect
    start, taken = matcher(parser, tools, REQUIRED), set()
    for values in itertools.product(*([None, *each] for each in CANDIDATES.values())):
        arguments = {k: v for k, v in zip(CANDIDATES, values, strict=True) if v is not None}
        if allows(start, parser, dict(reversed(arguments.items()))):
            taken.add(" ".join(map(str, arguments.values())))
    assert taken == valid


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    ("root", "keyword"),
    [
        (shape(a=DIGIT, b=DIGIT) | {"oneOf": [{"required": [k]} for k in "ab"]}, "oneOf"),
        (shape(a={"oneOf": [DIGIT, {"type": "integer", "minimum": 5}]}), "oneOf"),
        (shape(a=DIGIT, b=DIGIT) | {"minProperties": 1}, "minProperties"),
        (shape(a=DIGIT) | {"patternProperties": {"^x": DIGIT}}, "patternProperties"),
        ({"anyOf": [shape(a=DIGIT, **{f"k{n}": DIGIT}) for n in range(400)]}, "anyOf"),
    ],
)
def test_what_is_not_enforced_of_an_object_is_named(parser, root, keyword):
    tools = [Tool.of("f", parameters=root)]
    assert forced(parser, tools, REQUIRED).without_effect == [f"tools.{keyword}"]
    assert allows(matcher(parser, tools, REQUIRED), parser, {"a": 1})


@pytest.mark.parametrize("parser", FORMATS)
def test_a_value_does_not_rule_out_a_branch_that_admits_it(parser):
    kinds = {"text": "string", "count": DIGIT, "mode": {"enum": ["7"]}, "point": shape(x=DIGIT)}
    root = {"oneOf": [shape(("kind",), kind={"const": k}, v=v) for k, v in kinds.items()]}
    tools = [Tool.of("f", parameters=root)]
    start = matcher(parser, tools, REQUIRED)
    for kind, value in (("text", "7"), ("count", 7), ("mode", "7"), ("point", {"x": 1})):
        assert allows(start, parser, {"v": value, "kind": kind}), kind
    is_tagged = parser in ("poolside_v1", "qwen3_coder")
    assert forced(parser, tools, REQUIRED).without_effect == ["tools.oneOf"] * is_tagged


@pytest.mark.parametrize(("parser", "skipped"), [("poolside_v1", True), ("hermes", False)])
def test_the_limits_of_a_number_that_may_be_raw_text_are_named(parser, skipped):
    tools = [Tool(function("f", a={"anyOf": [{"type": "string"}, DIGIT]}))]
    named = forced(parser, tools, REQUIRED).without_effect
    assert sorted(named) == ["tools.maximum", "tools.minimum"] * skipped
    assert allows(matcher(parser, tools, REQUIRED), parser, {"a": 10}) == skipped


@pytest.mark.parametrize("parser", FORMATS)
def test_a_listed_value_must_have_the_declared_type(parser):
    tools = [Tool(function("f", v={"type": "string", "enum": ["a", None]}))]
    start = matcher(parser, tools, REQUIRED)
    assert allows(start, parser, {"v": "a"}) and not allows(start, parser, {"v": None})


@pytest.mark.parametrize("parser", FORMATS)
def test_a_declared_object_does_not_rule_out_a_free_one(parser):
    tools = [Tool(function("f", v={"anyOf": [shape(x=DIGIT), {"type": "object"}]}))]
    assert allows(matcher(parser, tools, REQUIRED), parser, {"v": {"x": "a", "y": 1}})
