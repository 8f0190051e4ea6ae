"""Well-formed calls come back as they were written, whatever their values quote."""

import json
import random
import re

import pytest

from leadout.chat.conversation import Message, Tool, ToolCall
from leadout.chat.parser import ReplyParser
from leadout.chat.parser_choice import TOOL_CALL_PARSERS
from leadout.chat.parts import joined
from leadout.chat.template import ChatTemplate
from support.chat_models import END, FORMATS, call, function
from support.replies import Reply, parse, parts_of, syntax, written

WRITE = function(
    "write", ("path",), content="string", path="string", note="string", n="integer", edits="array"
)
TOOLS = [Tool(WRITE), Tool(function("now"))]
KEYS = [*WRITE["parameters"]["properties"], "other"]
QUOTED = [
    *{tag: None for parser in FORMATS for tag in TOOL_CALL_PARSERS[parser].tags},
    *(f"<arg_key>{key}</arg_key>{rest}" for key in KEYS for rest in ("", "<arg_value>")),
    *(f"\n<parameter={key}>\n" for key in KEYS),
    *("</tool_call><tool_call>write", "</arg_value>\n<tool_call>now", "<function=write>"),
    *("</parameter>", "</function>", "\n</function>\n</tool_call>", "</parameter></tool_call>"),
    *("<think>", "</think>", "```", '"}}', ",]", "True", "1.10", *'`"\\<{[\n a\u00e9'),
]
# What a string cannot hold, as the docs say. JSON escapes everything.
AMBIGUOUS = {
    "poolside_v1": r"</arg_value>\s*(<arg_key>|</tool_call>)",
    "qwen3_coder": r"</parameter>\s*(<parameter=|</function>)",
}


def random_call(chance, parser):
    def text():
        return "".join(chance.choices(QUOTED, k=chance.randint(0, 6)))

    def string():
        while re.search(AMBIGUOUS.get(parser, "(?!)"), value := text()):
            pass
        return value

    whole_call = TOOL_CALL_PARSERS[parser].write([ToolCall("", "write", {"note": "", "path": ""})])
    values = {"content": string(), "note": string(), "n": 3, "edits": [{text(): whole_call}]}
    members = [*chance.sample(list(values.items()), chance.randint(0, 4)), ("path", string())]
    chance.shuffle(members)
    return ("write", dict(members)) if chance.random() < 0.9 else ("now", {})


def as_parts(calls):
    """Compared as text, so that the keys' order counts."""
    return [
        part
        for name, arguments in calls
        for part in [
            ("call", name),
            ("arguments", json.dumps(arguments, ensure_ascii=False)),
            ("call_end", ""),
        ]
    ]


def in_pieces(text, chance, longest):
    start = 0
    while start < len(text):
        yield text[start : (start := start + chance.randint(1, longest))]


@pytest.mark.parametrize("parser", FORMATS)
def test_random_calls_that_quote_tags_and_keys_come_back_unchanged(parser):
    chance, reply_syntax = random.Random(parser), syntax(parser, "open", TOOLS)
    for _ in range(200):
        calls = [random_call(chance, parser) for _ in range(chance.randint(1, 3))]
        text = "</think>" + TOOL_CALL_PARSERS[parser].write([ToolCall("", *c) for c in calls])
        for pieces in ([text], in_pieces(text, chance, chance.choice([2, 8, 40]))):
            assert parts_of(pieces, reply_syntax) == as_parts(calls), text


def test_a_file_that_quotes_a_later_key_is_whole_and_flows():
    arguments = {"content": "Write <arg_key>path</arg_key> first.", "path": "a.md"}
    text = call("write", **arguments)
    assert parse(text, tools=TOOLS) == Reply(calls=[("write", arguments)])
    parts = ReplyParser(syntax(tools=TOOLS)).feed(written(text.partition("</arg_value>")[0]))
    assert joined(parts)[-1].text.endswith(arguments["content"])


def shape(kind, value):
    return function("", ("kind",), kind={"const": kind}, value=value, z="string")["parameters"]


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("keyword", ["oneOf", "anyOf"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"kind": "text", "value": "1.10"},
        {"kind": "text", "value": "7"},
        {"value": "7", "z": "a", "kind": "text"},
        {"value": 7, "z": "a", "kind": "count"},
        {"version": "1.10"},
        {"version": "7"},
    ],
)
def test_the_branch_that_a_call_takes_decides_its_types(parser, keyword, arguments):
    branches = [shape("text", "string"), {"$ref": "#/$defs/count"}, {"$ref": "#/$defs/version"}]
    definitions = {
        "count": shape("count", "number"),
        "version": function("", ("version",), version="string")["parameters"],
    }
    tools = [Tool.of("f", parameters={keyword: branches, "$defs": definitions})]
    text = TOOL_CALL_PARSERS[parser].write([ToolCall("", "f", arguments)])
    assert parts_of(text, syntax(parser, tools=tools)) == as_parts([("f", arguments)])


def test_only_qwens_template_writes_pythons_constants():
    tools = [Tool(function("f", a={"type": ["string", "null"]}, b="string"))]
    for parser, a in (("qwen3_coder", None), ("poolside_v1", "None")):
        text = TOOL_CALL_PARSERS[parser].write([ToolCall("", "f", {"a": "None", "b": "None"})])
        assert parse(text, parser=parser, tools=tools).calls == [("f", {"a": a, "b": "None"})]


def test_the_recorded_calls_of_real_agents_come_back_from_lagunas_template(laguna_data):
    paths = sorted((laguna_data.parent / "trajectories").glob("*.json"))
    if not paths:
        pytest.skip("the recorded conversations are not part of this repository")
    template = ChatTemplate((laguna_data / "S-2.1" / "chat_template.jinja").read_text())
    chance, count = random.Random(0), 0
    for path in paths:
        recorded = json.loads(path.read_text())
        tools = [Tool(tool["function"]) for tool in recorded["tools"]]
        for message in recorded["messages"]:
            functions = [each["function"] for each in message.get("tool_calls") or ()]
            if not (calls := [(f["name"], json.loads(f["arguments"])) for f in functions]):
                continue
            turn = Message("assistant", calls=[ToolCall("", *each) for each in calls])
            rendered = template.render([turn.for_template()], add_generation_prompt=False)
            text = rendered.partition("<think>")[2].rpartition(END)[0]
            for pieces in ([text], in_pieces(text, chance, 64)):
                parts = parts_of(pieces, syntax(thinking="open", tools=tools))
                assert parts == as_parts(calls), path.name
            count += len(calls)
    assert count > 900
