"""The fixed text of calls, which drafts draw on."""

import pytest

from leadout.chat.conversation import Tool, ToolCall
from leadout.chat.parser_choice import TOOL_CALL_PARSERS
from leadout.chat.tools.outlines import outlines

FORMATS = [calls for calls in TOOL_CALL_PARSERS.values() if calls]


@pytest.mark.parametrize("calls", FORMATS)
@pytest.mark.parametrize("keys", [["path", "text"], ["path", "mode", "text"]])
def test_all_of_a_call_but_its_values_is_outlined(calls, keys):
    schema = {"properties": {"path": {}, "mode": {}, "text": {}}, "required": ["path", "text"]}
    pieces = outlines(calls, [Tool.of("look"), Tool.of("write", parameters=schema)])
    written = calls.write([ToolCall("", "write", dict.fromkeys(keys, "VALUE"))])
    assert {*written.split("VALUE"), calls.write([ToolCall("", "look", {})])} <= set(pieces)


@pytest.mark.parametrize("required", [None, "a", [["a"], {}, 3]])
@pytest.mark.parametrize("members", [None, ["a"], {"a": 1}, {str(n) * 99: {} for n in range(999)}])
def test_any_schema_gives_a_small_outline(required, members):
    schema = {"properties": members, "required": required}
    pieces = outlines(FORMATS[0], [Tool.of(f"tool{n}", parameters=schema) for n in range(300)])
    assert 0 < sum(map(len, pieces)) <= 2**16
