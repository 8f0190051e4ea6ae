import json

import pytest

from leadout.errors import LeadoutError
from leadout.tools.bench.conversations import read_all

CALL = {"id": "c1", "type": "function", "function": {"name": "ls", "arguments": '{"in": "é"}'}}
TOOLS = [{"type": "function", "function": {"name": "ls"}}]
REPLY = {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [CALL]}
RESULT = {"tool_call_id": "c1", "content": "a\u2028b"}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "List."}]},
        REPLY | {"content": None},
        RESULT | {"role": "tool"},
        {"role": "assistant", "content": "Done."},
    ],
    "tools": TOOLS,
}
ROWS = [
    {"conversation_id": "task", "turn": turn, **row}
    for turn, row in enumerate(
        [
            {"role": "user", "system": "Be brief.", "content": "List.", "tools": TOOLS},
            REPLY,
            {"role": "tool", "tool_results": [RESULT], "delay_seconds": 0.4},
            {"role": "assistant", "content": "Done."},
        ],
        1,
    )
]


def lines(records, end="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + end for record in records)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "talk.json").write_bytes(text.encode(encoding))
    return read_all([tmp_path / "talk.json"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [json.dumps(CHAT, indent=1), json.dumps([CHAT]), lines(ROWS), lines(ROWS[::-1], "\r\n\n")],
)
def test_every_form_gives_the_same_conversation(tmp_path, text, encoding):
    [found] = read(tmp_path, text, encoding)
    assert [message.model_dump(exclude_none=True) for message in found.messages] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "List."},
        REPLY | {"content": ""},
        RESULT | {"role": "tool"},
        {"role": "assistant", "content": "Done."},
    ]
    assert (found.tools, found.replies) == (TOOLS, [2, 4])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "holds no conversation"),
        (lines(ROWS)[:-9], "not JSON .* line 4"),
        (lines([*ROWS, {"text": "x"}]), "line 5: expected an object with `messages`"),
        (lines([ROWS[0], ROWS[1] | {"role": "bot"}]), "line 2: role"),
        (lines(ROWS[:1] + ROWS[2:]), "task has turn 3 where turn 2 should be"),
        (lines(ROWS[:1]), "task has no assistant's reply"),
        (lines([{"messages": [{"role": "user", "content": [{"type": "image"}]}]}]), "only text"),
        (lines([CHAT, *ROWS]), "task in .* repeats talk"),
    ],
)
def test_what_is_refused(tmp_path, text, cause):
    with pytest.raises(LeadoutError, match=cause):
        read(tmp_path, text)
