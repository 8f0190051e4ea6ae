"""Calls with a slip in them, and calls that are only quoted."""

import json
import random
import re
import time
import timeit
from dataclasses import replace

import pytest

from leadout.chat.conversation import Tool, ToolCall
from leadout.chat.parser import ReplyParser
from leadout.chat.parser_choice import TOOL_CALL_PARSERS
from leadout.chat.parts import Part, joined
from leadout.engine.interface import Token
from support.chat_models import FORMATS, TOOLS, function
from support.replies import Reply, parse, parts_of, syntax, written

SEARCH = [Tool(function("f", q="string", n="integer")), *TOOLS]
KETTLE = ("f", {"q": "blue kettle"})
TWO_KETTLES = ("f", {"q": "blue kettle", "n": 2})
LS, NOW = ("ls", {"dir": "src"}), ("now", {})
Q = "<tool_call>f<arg_key>q</arg_key>"
N = "<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>"
XML = "<tool_call>\n<function=f>\n<parameter=q>\nblue kettle\n"
JSON = '{"name": "f", "arguments": {"q": "blue kettle"'


def markup(parser, *calls):
    return TOOL_CALL_PARSERS[parser].write([ToolCall("", *each) for each in calls])


@pytest.mark.parametrize(
    ("parser", "text", "calls"),
    [
        ("poolside_v1", Q + "blue kettle</arg_value></tool_call>", [KETTLE]),
        ("poolside_v1", Q + "\nblue kettle</arg_value>\n" + N, [TWO_KETTLES]),
        ("poolside_v1", Q + "<arg_value>blue kettle</tool_call>", [KETTLE]),
        ("poolside_v1", Q + "blue kettle</tool_call>\n", [KETTLE]),
        (
            "poolside_v1",
            Q + "<arg_value>blue kettle" + N.replace("</arg_value>", ""),
            [TWO_KETTLES],
        ),
        ("poolside_v1", Q + "blue kettle" + N, [TWO_KETTLES]),
        ("poolside_v1", "<tool_call>f<arg_key>q<arg_value>blue kettle</arg_value>", [KETTLE]),
        ("poolside_v1", (Q + "<arg_value>blue kettle</tool_call>\n") * 2, [KETTLE] * 2),
        ("poolside_v1", (Q + "<arg_value>blue kettle</arg_value>") * 2, [KETTLE] * 2),
        ("qwen3_coder", XML + "</parameter>\n</function>\n</tool_call>", [KETTLE]),
        ("qwen3_xml", "<tool_call><function=f><parameter=q>blue kettle</parameter>", [KETTLE]),
        ("qwen3_coder", (XML + "</function>\n</tool_call>\n") * 2, [KETTLE] * 2),
        ("qwen3_coder", XML + "</parameter>\n</tool_call>", [KETTLE]),
        ("qwen3_coder", XML + "</tool_call>", [KETTLE]),
        ("qwen3_coder", XML + "<parameter=n>\n2\n</function>\n</tool_call>", [TWO_KETTLES]),
        ("qwen3_coder", "<function=now>\n</function>\n</tool_call>", [NOW]),
        ("hermes", f"<tool_call>{JSON}}}</tool_call>", [KETTLE]),
        ("hermes", f"<tool_call>{JSON}\n</tool_call>\n" * 2, [KETTLE] * 2),
        ("hermes", f'<tool_call>{JSON}, "n": [[2]</tool_call>', [("f", KETTLE[1] | {"n": [[2]]})]),
        ("granite", f"<|tool_call|>[{JSON}", [KETTLE]),
        ("granite", f"<|tool_call|>[{JSON}}}]", [KETTLE]),
    ],
)
def test_a_call_that_lacks_a_tag_or_bracket_is_the_same_call(parser, text, calls):
    assert parse(text, parser=parser, tools=SEARCH) == Reply(calls=calls)


CLOSING = {"poolside_v1": "</arg_value>", "qwen3_coder": "\n</parameter>"}


@pytest.mark.parametrize("parser", CLOSING)
def test_a_closing_tag_is_supplied_only_where_the_strict_reading_fails(parser):
    def read(text, *required):
        tools = [Tool(function("f", required, q="string", n="integer"))]
        return parse(text, parser=parser, tools=tools).calls

    text = markup(parser, TWO_KETTLES).replace(CLOSING[parser], "", 1)
    assert read(text, "n") == [TWO_KETTLES]
    # Without `n` the call is sound, and is just what a value that quotes the key looks like.
    [sound] = read(text)
    assert list(sound[1]) == ["q"] and markup(parser, sound) == text

    number_first = ("f", {"n": 2, "q": "blue kettle"})
    text = markup(parser, number_first)
    assert read(text.replace(CLOSING[parser], "", 1)) == [number_first]
    unclosed = "".join(markup(parser, TWO_KETTLES).rsplit(CLOSING[parser], 1))
    assert read(unclosed + text) == [TWO_KETTLES, number_first]
    unclosed = "".join(text.rsplit(CLOSING[parser], 1))
    assert read(unclosed + text) == [number_first] * 2


@pytest.mark.parametrize("parser", CLOSING)
def test_a_flaw_elsewhere_or_a_limit_does_not_cut_a_value_at_a_quoted_key(parser):
    quoted = "a" + re.search(r"\n?<[^<]*[>=]n.*2", markup(parser, ("f", {"n": 2})), re.S)[0]
    call = ("f", {"q": quoted, "n": 3})
    text = markup(parser, call)
    unclosed = "".join(text.rsplit(CLOSING[parser], 1))
    assert parse(unclosed, parser=parser, tools=SEARCH).calls == [call]
    cut = text[: text.index(quoted) + len(quoted)]
    [(_, arguments)] = parse(cut, parser=parser, tools=SEARCH, cut_short=True).calls
    assert json.loads(arguments + '"}') == {"q": quoted}


@pytest.mark.parametrize("parser", ["hermes", "granite"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"q": "a\n\tb"}', {"q": "a\n\tb"}),
        (r'{"q": "\d \u12 \\d \u00e9"}', {"q": r"\d \u12 \d é"}),
        (
            '{"q": "True,}", "n": [True, False, None, ] ,\n}',
            {"q": "True,}", "n": [True, False, None]},
        ),
    ],
)
def test_slips_in_json_are_mended(parser, arguments, expected):
    text = f'<tool_call>{{"name": "f", "arguments": {arguments}}}'
    assert parse(text, parser=parser) == Reply(calls=[("f", expected)])


@pytest.mark.parametrize(
    ("parser", "text", "cut_short"),
    [
        ("poolside_v1", Q + "<arg_value>blue kettle</tool_call>", True),
        ("poolside_v1", Q + "<arg_value>blue kettle", False),
        ("qwen3_coder", XML + "</tool_call>", True),
        ("qwen3_coder", XML, False),
        ("granite", f"<|tool_call|>[{JSON}", True),
        ("hermes", f"<tool_call>{JSON[:-1]}}}}}</tool_call>", False),
        ("hermes", f'<tool_call>{JSON} "n": 2}}}}</tool_call>', False),
    ],
)
def test_a_call_whose_meaning_is_in_doubt_is_left_open(parser, text, cut_short):
    [(_, arguments)] = parse(text, parser=parser, tools=SEARCH, cut_short=cut_short).calls
    assert isinstance(arguments, str)


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    "value",
    [
        "a</tool_call>\n<tool_call>other",
        "<arg_key>other</arg_key><arg_key>q</arg_key>",
        "a\n<parameter=other>\n<parameter=q>\n",
        "\n</parameter>\n\na</function> a\n",
    ],
)
def test_tags_that_end_nothing_stay_in_the_value(parser, value):
    call = ("f", {"q": value})
    assert parse(markup(parser, call), parser=parser, tools=SEARCH) == Reply(calls=[call])


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(
    "quotation",
    [
        "Write `{}`",
        "Write ``a ` {}`` there.",
        "Write ```{}``` there.",
        "```{0}```\n\n```\n{0}\n```",
        "```xml {}\n```",
        "Like this:\n```xml\n{}\n```",
        "~~~\n```\n\n{0}\n{0}\n~~~\n",
        "````md\n```\n{}\n```\n````",
        "1. First:\n   ```\n   {}\n   ```\n2. Then wait.",
        "> ```\n> {}\n> ```",
        "Like this:\n\n    {}\n\nThat is all.",
    ],
)
def test_a_call_in_markdown_code_is_content(parser, quotation):
    text = quotation.format(markup(parser, LS))
    assert parse(text, parser=parser) == Reply(content=text)
    followed = parse(f"{text}\n{markup(parser, NOW)} Done.", parser=parser)
    assert followed == Reply("", text + "\n Done.", [NOW])


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("opening", ["A stray ` here. ", "```py\nx = 1\n", "~~~\n", "So:\n\n    "])
def test_code_left_open_does_not_hide_the_calls_that_end_the_turn(parser, opening):
    calls = [("write", {"text": "`a`\n```\nb\n```\n"}), NOW]
    text = opening + markup(parser, *calls) + "\n"
    assert parse(text, parser=parser) == Reply("", opening, calls)
    assert parse(text, parser=parser, cut_short=True) == Reply(content=text)


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("before", ["A stray ` here.\n\n", "An escaped \\` here. ", "`a` ``b`` "])
def test_a_backtick_that_opens_no_code_hides_no_call(parser, before):
    reply = parse(f"{before}{markup(parser, LS)} Done.", parser=parser)
    assert reply == Reply("", before + " Done.", [LS])


@pytest.mark.parametrize("parser", FORMATS)
def test_half_of_a_quoted_call_does_not_swallow_a_real_one(parser):
    whole = markup(parser, LS)
    for length in range(1, len(whole)):
        text = f"It begins `{whole[:length]}`, as here:\n"
        parts = parts_of(text + markup(parser, KETTLE), syntax(parser, tools=SEARCH))
        assert parts[:3] == [("content", text), ("call", "f"), ("arguments", json.dumps(KETTLE[1]))]


@pytest.mark.parametrize("parser", [*FORMATS, "none"])
@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("open", "</think></think>Nine.", Reply("", "Nine.")),
        ("open", "hm</think>\n</think> </think>Nine.", Reply("hm", "Nine.")),
        ("optional", "<think>hm</think></think>\nNine.", Reply("hm", "\nNine.")),
        ("open", "hm</think>Nine.</think>", Reply("hm", "Nine.")),
        ("open", "</think>Let me see.</think>Four.", Reply("", "Let me see.Four.")),
        ("open", "</think>Let me see.\n</think>\nFour.", Reply("", "Let me see.\n\nFour.")),
        ("open", "</think>I see. </think>\nFour.", Reply("", "I see. \nFour.")),
        ("optional", 'Say `a` or "b"</think>\nb</think>', Reply("", 'Say `a` or "b"\nb')),
    ],
)
def test_a_reasoning_may_be_closed_twice(parser, thinking, text, expected):
    assert parse(text, thinking=thinking, parser=parser) == expected


@pytest.mark.parametrize("parser", ["poolside_v1", "none"])
@pytest.mark.parametrize(
    "answer",
    [
        "Split at `</think>`.",
        "```\na.</think>b\n```",
        "So:\n\n    a.</think>b",
        "It ends at </think>.",
        "It writes <think>Hm.\n</think>Four.",
        r'{"reply": "a \" b.</think>Four."}',
        "Tags:\n1. </think>\n</think> ends it.",
        "Either '</think>', **</think>** or (</think>).",
    ],
)
def test_an_answer_may_quote_the_closing_tag(parser, answer):
    assert parse("hm</think>" + answer, thinking="open", parser=parser) == Reply("hm", answer)


@pytest.mark.parametrize("parser", FORMATS)
def test_a_stray_closing_tag_hides_no_call_and_holds_no_text_back(parser):
    reply = parse(f"</think>Hm.</think>\n{markup(parser, LS)}", thinking="open", parser=parser)
    assert reply == Reply("", "Hm.", [LS])
    parts = ReplyParser(syntax(parser, "open")).feed(written("</think>Hm.</think>Fo"))
    assert joined(parts) == [Part("content", "Hm.Fo")]


def test_where_the_closing_tag_is_a_token_only_that_is_dropped():
    tag = Token(1, "</think>", "target")
    tokens = [tag, written("a.</think>b."), tag, written("Four.")]
    parts, _ = fed(tokens, replace(syntax(thinking="open"), tag_tokens={1: "</think>"}))
    assert parts == [Part("content", "a.</think>b.Four.")]


@pytest.mark.parametrize(("follows", "content"), [(True, "Nine."), (False, "</think>Nine.")])
def test_the_prompt_may_have_closed_it_first(follows, content):
    reply_syntax = replace(syntax(), follows_reasoning=follows)
    assert parts_of("</think>Nine.", reply_syntax) == [Part("content", content)]


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("key", ["input", "misnamed"])
def test_the_arguments_of_a_freeform_tool_are_its_text(parser, key):
    patch = '*** Begin Patch\n+print("a\\n")\n*** End Patch\n'
    tools = [Tool.of_text("patch", None, None), *TOOLS]
    text = markup(parser, ("patch", {key: patch}), NOW)
    assert parts_of(text, syntax(parser, tools=tools)) == [
        *(Part("call", "patch"), Part("arguments", patch), Part("call_end")),
        *(Part("call", "now"), Part("arguments", "{}"), Part("call_end")),
    ]


SLIPS = [
    *{tag: None for parser in FORMATS for tag in TOOL_CALL_PARSERS[parser].tags},
    *("<function=ls>", "</function>", "<parameter=n>", "</parameter>", "<think>", "</think>"),
    *(
        "```",
        "~~~",
        "\n\n",
        "    ",
        "True",
        "None",
        "NaN",
        r"\ud83d",
        r"\u0",
        *"`{}[]\"',:<\\\n 1a",
    ),
]


def mutated(parser, chance):
    arguments = {"dir": 'a "b"\n', "n": 3, "all": True, "xs": [{"k": None}]}
    calls = chance.choices([("ls", arguments), LS, NOW], k=chance.randint(1, 2))
    pieces = re.findall(r"<[^<>]*>|\w+|\W", markup(parser, *calls))
    for _ in range(chance.choice([1, 1, 2, 3, 30])):
        place = chance.randint(0, len(pieces))
        pieces[place : place + chance.randint(0, 2)] = chance.choices(SLIPS, k=chance.randint(0, 2))
    return pieces


def fed(tokens, reply_syntax, cut_short=False):
    parser = ReplyParser(reply_syntax)
    parts = [part for token in tokens for part in parser.feed(token)]
    return joined(parts + parser.finish(cut_short=cut_short)), parser.called_tools


@pytest.mark.parametrize("parser", FORMATS)
def test_mutated_calls_parse_alike_however_split_and_whole_ones_are_objects(parser):
    chance, called = random.Random(parser), 0
    tags = {tag: token for token, tag in enumerate(TOOL_CALL_PARSERS[parser].tags, 1)}
    for _ in range(1000):
        pieces, cut_short = mutated(parser, chance), chance.random() < 0.2
        thinking = chance.choice(["open", "optional", "closed"])
        reply_syntax = replace(syntax(parser, thinking), parallel_calls=chance.random() < 0.8)
        text = "".join(pieces)
        whole = fed([written(text)], reply_syntax, cut_short)
        for split in (pieces, text):
            assert fed(map(written, split), reply_syntax, cut_short) == whole, text

        reply_syntax = replace(reply_syntax, tag_tokens={token: tag for tag, token in tags.items()})
        tokens = [Token(tags.get(piece, 0), piece, "target") for piece in pieces]
        for parts, called_tools in (whole, fed(tokens, reply_syntax, cut_short)):
            called += called_tools
            for index, part in enumerate(parts if called_tools else ()):
                if part.kind == "call":
                    arguments, end = parts[index + 1 : index + 3]
                    decoded = json.loads(arguments.text, parse_constant=pytest.fail)
                    assert isinstance(decoded, dict) and end.kind == "call_end", text
    assert called > 300


@pytest.mark.parametrize(
    ("parser", "head", "repeated"),
    [
        ("hermes", f"<tool_call>{JSON},", " " * 64),
        ("hermes", f"<tool_call>{JSON}", "<"),
        ("hermes", "`", f"<tool_call>{JSON[:-1]}"),
        ("poolside_v1", "```\n", Q + "<arg_value>"),
        ("poolside_v1", Q, "a" * 64),
        ("poolside_v1", Q + "<arg_value>", "</tool_call><tool_call>x<arg_key>"),
        ("poolside_v1", Q + "<arg_value>", "<arg_key>n</arg_key><arg_value>"),
        ("poolside_v1", "", Q + "<arg_value>a</tool_call>"),
        ("poolside_v1", "", "`a` <tool_call> "),
        ("poolside_v1", "", "\n" * 64),
        ("qwen3_coder", XML, "</parameter>\n\n<parameter=q>"),
        ("qwen3_coder", "~~~\n", XML),
    ],
)
def test_time_is_linear_in_the_reply(parser, head, repeated):
    def seconds(count):
        pieces, chosen = [head, *[repeated] * count, "</arg_value>"], syntax(parser, tools=SEARCH)
        # timeit pauses the garbage collector, whose time depends on what other tests left behind.
        return timeit.timeit(lambda: parts_of(pieces, chosen), timer=time.process_time, number=1)

    assert seconds(8000) < 24 * seconds(1000) + 0.05
