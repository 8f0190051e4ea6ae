import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.chat.conversation import Tool, ToolCall
from leadout.chat.parser import ReplyParser
from leadout.chat.parser_choice import TOOL_CALL_PARSERS
from leadout.chat.parts import Part, joined
from leadout.chat.reasoning import thinking_after
from support.chat_models import FORMATS, call, function
from support.replies import Reply, parse, parts_of, syntax, written

LS = ("ls", {"dir": "src"})
LS_JSON = '{"name": "ls", "arguments": {"dir": "src"}}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (call("ls", dir="src"), Reply(calls=[LS])),
        (
            "\n<tool_call>ls\n<arg_key> dir </arg_key>\n<arg_value>src</arg_value>\n</tool_call>\n",
            Reply(calls=[LS]),
        ),
        ("<tool_call>now</tool_call>", Reply(calls=[("now", {})])),
        (f"A {call('now')}\n{call('ls', dir='src')} B", Reply("", "A  B", [("now", {}), LS])),
        (call("other", a="1", b="x"), Reply(calls=[("other", {"a": 1, "b": "x"})])),
        (call("ls", dir="src").removesuffix("</tool_call>"), Reply(calls=[LS])),
        (call("ls", dir="src", n="1").replace(">n<", ">dir<"), Reply(calls=[LS])),
        ("<tool_call>now<arg_key>x</arg_key></tool_call>", Reply(calls=[("now", {})])),
        (f"The <tool_call> tag: {call('now')}", Reply("", "The <tool_call> tag: ", [("now", {})])),
    ],
)
def test_where_a_call_starts_and_ends(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        'Use {"name":"my-pkg","version":"1.0"}',
        '[{"name": "ls", "arguments": {}}]',
        "a < b <tool",
        " \n",
        "It ends with <tool_call>",
        "<tool_call></tool_call>",
        '<tool_call>{"a":1}</tool_call>',
        '<tool_call>{"version": 1} is no call',
    ],
)
def test_text_that_is_no_call_is_content(parser, text):
    assert parse(text, parser=parser) == Reply(content=text)


def test_half_written_markup_is_never_content():
    parser = ReplyParser(syntax())
    parts = parser.feed(written("Checking.<tool_call>ls<arg_key>di"))
    assert [part.text for part in parts if part.kind == "content"] == ["Checking."]


@pytest.mark.parametrize(
    "value",
    [
        'a="</tool_call>"; b="</arg_value>"',
        "</arg_value> \n<arg_value></arg_value><arg_k",
        "    x = 1\n",
        "",
        "   ",
        '{"a":1}',
        '"hi"',
        "1.10",
        "true",
        "\\n\t\u2028🙂</think>",
    ],
)
def test_strings_are_kept_byte_for_byte(value):
    expected = [("write", {"old": value, "text": value})]
    assert parse(call("write", old=value, text=value)) == Reply(calls=expected)


def test_a_string_flows_before_it_ends():
    parser = ReplyParser(syntax())
    parts = parser.feed(written('<tool_call>write<arg_key>text</arg_key><arg_value>say "a'))
    assert joined(parts) == [Part("call", "write"), Part("arguments", r'{"text": "say \"a')]


def test_other_values_are_typed_by_the_schema():
    [(_, arguments)] = parse(call("ls", n="3", all="false", xs="[1]")).calls
    assert json.dumps(arguments) == '{"n": 3, "all": false, "xs": [1]}'


@pytest.mark.parametrize("parser", FORMATS)
def test_a_truncated_call_is_left_open(parser):
    text = TOOL_CALL_PARSERS[parser].write([ToolCall("", "write", {"text": "x = 1"})])
    for length in range(text.index(">") + 1, text.index("x = 1") + 6):
        reply = parse(text[:length], parser=parser, cut_short=True)
        assert reply.content == ""
        assert all('{"text": "x = 1'.startswith(arguments) for _, arguments in reply.calls)


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("open", "hm</think>4", Reply("hm", "4")),
        ("open", "\n hm \n</think>\n4</think>", Reply("\n hm \n", "\n4")),
        ("open", "<think>hm</think>4", Reply("hm", "4")),
        ("open", "never closed </thin", Reply("never closed </thin")),
        ("optional", "\n<think>hm</think>4", Reply("hm", "4")),
        ("optional", " 4 <think>", Reply("", " 4 <think>")),
        ("closed", "<think>a</think>4", Reply("", "<think>a</think>4")),
    ],
)
@pytest.mark.parametrize("parser", ["poolside_v1", "none"])
def test_reasoning_starts_where_the_prompt_left_it(parser, thinking, text, expected):
    assert parse(text, thinking=thinking, parser=parser) == expected


def test_the_state_comes_from_the_end_of_the_prompt():
    history = "<assistant><think>a</think>b</assistant><user><think></user><assistant>"
    assert thinking_after(history + "<think>\n") == "open"
    assert thinking_after(history + "</think>") == "closed"
    assert thinking_after(history) == "optional"


def test_calls_that_end_the_turn_inside_the_reasoning_are_recovered():
    mention = f"Not {call('now')}, nor a bare <tool_call>. "
    reply = parse(f"{mention}{call('read', path='a.py')}\n{call('now')}\n", thinking="open")
    assert reply == Reply(mention, "", [("read", {"path": "a.py"}), ("now", {})])


@pytest.mark.parametrize(
    ("thought", "rest"),
    [
        (f"I could try {call('read', path='x')} but no.", "</think>Done."),
        (f"I could try {call('read', path='x')}", "</think>Done."),
        ("Like <tool_call>read<arg_key>path</arg_key><arg_value>x", "</think>Done."),
        (f"Undeclared: {call('rm', path='x')}", ""),
        ("Unclosed: <tool_call>read<arg_key>path</arg_key><arg_value>x", ""),
    ],
)
def test_other_calls_in_the_reasoning_stay_there(thought, rest):
    assert parse(thought + rest, thinking="open") == Reply(thought, rest.removeprefix("</think>"))


def test_a_call_in_reasoning_that_a_limit_ended_is_not_recovered():
    assert parse(call("now"), thinking="open", cut_short=True) == Reply(call("now"))


def test_the_end_of_reasoning_and_two_calls_in_one_piece():
    reply = parse(f"a</think>{call('ls', dir='src')}{call('now')}", thinking="open")
    assert reply == Reply("a", "", [LS, ("now", {})])


@pytest.mark.parametrize(
    ("parser", "text", "calls"),
    [
        ("hermes", f"<tool_call>\n{LS_JSON}\n</tool_call>\n" * 2, [LS, LS]),
        ("hermes", f"<tool_call>{LS_JSON}", [LS]),
        ("hermes", '<tool_call>{"arguments": {"dir": "src"}, "name": "ls"}</tool_call>', [LS]),
        ("hermes", '<tool_call>{"name": "ls", "id": 4, "parameters": {"dir": "src"}}', [LS]),
        ("hermes", r'<tool_call>{"name": "ls", "arguments": "{\"dir\": \"src\"}"}', [LS]),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}</tool_call>', [("now", {})]),
        ("granite", f'<|tool_call|>[{LS_JSON}, {{"name": "now"}}]', [LS, ("now", {})]),
        ("granite", f"<tool_call> [\n {LS_JSON}\n]\n", [LS]),
        ("granite", f"<|tool_call|>{LS_JSON}", [LS]),
    ],
)
def test_json_calls(parser, text, calls):
    assert parse(text, parser=parser) == Reply(calls=calls)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
FRAGMENTS = [
    *TOOL_CALL_PARSERS["poolside_v1"].tags,
    *("<think>", "</think>", "<|tool_call|>", "<tool_call>ls", "<arg_key>n</arg_key><arg_value>"),
    *("<function=ls>", "</function>", "<parameter=dir>", "</parameter>", "`", "```"),
    *('{"name": "ls"', ', "arguments": {', '"dir"', "dir", "</arg", *'<{}[]":,\\ \n3'),
]


@pytest.mark.parametrize("parser", FORMATS)
@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.text() | st.sampled_from(FRAGMENTS), ANY_JSON), min_size=1, max_size=2)
)
def test_written_calls_read_back(parser, values):
    tools = [Tool(function("f", text="string", data="array"))]
    calls = [("f", {"text": text, "data": [data]}) for text, data in values]
    text = TOOL_CALL_PARSERS[parser].write([ToolCall("", *each) for each in calls])
    assert parse(text, parser=parser, tools=tools) == Reply(calls=calls)


@pytest.mark.parametrize("parser", FORMATS)
@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=24),
    st.sampled_from(["open", "optional", "closed"]),
    st.booleans(),
)
def test_any_text_parses_alike_however_it_is_split(parser, pieces, thinking, cut_short):
    reply_syntax, text = syntax(parser, thinking), "".join(pieces)
    whole = parts_of([text], reply_syntax, cut_short)
    assert parts_of(pieces, reply_syntax, cut_short) == whole
    assert parts_of(text, reply_syntax, cut_short) == whole
    for before, part in zip([Part("content"), *whole], whole, strict=False):
        assert part.kind not in ("arguments", "call_end") or before.kind in ("call", "arguments")
