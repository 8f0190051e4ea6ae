"""Loops across an agent's turns."""

import pytest

from leadout.chat.conversation import Conversation, Message, ToolCall
from leadout.chat.repeats import NUDGE, is_stuck, nudged


def turn(command, result="failed", **arguments):
    call = ToolCall("id", "run", {"command": command, **arguments})
    return [Message("assistant", calls=[call]), Message("tool", result, answers="id")]


def history(*turns):
    return Conversation(messages=[Message("user", "Mend it."), *(m for t in turns for m in t)])


def codex(n):
    return f"Chunk ID: {n:06x}\nWall time: 0.{n} seconds\nProcess exited with code 1\nOutput:\n"


TEST, READ = turn("test"), turn("read")
ANSWER = [Message("assistant", "It still fails."), Message("user", "Run it again.")]


@pytest.mark.parametrize(
    "turns",
    [
        [TEST] * 3,
        [READ, *[TEST] * 7],
        [TEST, READ] * 3,
        [[*TEST, Message("system", "A reminder."), Message("user", "Another.")]] * 3,
        [turn("test", a=1, b=2), turn("test", b=2, a=1), turn("test", a=1, b=2)],
        [turn("test", codex(n)) for n in range(3)],
    ],
)
def test_the_same_call_with_the_same_result_is_a_loop(turns):
    assert is_stuck(history(*turns))


@pytest.mark.parametrize(
    "turns",
    [
        [],
        [TEST] * 2,
        [turn("status", f"{n}% done") for n in range(9)],
        [each for n in range(5) for each in (turn(f"edit {n}", "ok"), TEST)],
        [TEST, ANSWER] * 2 + [TEST],
        [TEST, TEST, TEST, READ],
        [TEST, TEST, TEST, ANSWER],
        [TEST, TEST, TEST[:1]],
    ],
)
def test_progress_is_not(turns):
    assert not is_stuck(history(*turns))


def test_notes_stay_where_they_were_so_that_prompts_stay_prefixes():
    turns = [TEST] * 4 + [READ] * 2
    before = []
    for count in range(len(turns) + 1):
        messages = nudged(history(*turns[:count])).messages
        assert messages[: len(before)] == before
        before = messages
    noted = [message.content.endswith(NUDGE) for message in before if message.role == "tool"]
    assert noted == [False, False, True, True, False, False]
