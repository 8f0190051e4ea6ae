"""Noticing an agent that makes the same calls, and gets the same results, turn after turn."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from leadout.chat.conversation import Conversation, Message

_COPIES = 3
_LONGEST_PERIOD = 6

NUDGE = (
    "\n\n[Note: you have now made this same call several times, and its result has not changed. "
    "Do not repeat it. Try something different, or say what is blocking you.]"
)
# Codex heads each command's output with lines that never come out the same.
_STAMP = re.compile(r"^(?:Chunk ID|Wall time): .*\n", re.MULTILINE)

# One assistant turn's calls and their results, in no order.
_Exchange = tuple[frozenset[tuple[str, str]], frozenset[str]]


def is_stuck(conversation: Conversation) -> bool:
    """Whether the latest assistant turn completes a loop."""
    messages = conversation.messages
    last = max(_looping_results(messages), default=None)
    return last is not None and all(message.role != "assistant" for message in messages[last:])


def nudged(conversation: Conversation) -> Conversation:
    """The conversation with a note on each result that completed a loop.

    Clients never see the notes. Writing the earlier ones again keeps each turn's prompt a prefix
    of the next, which the cache needs.
    """
    messages = conversation.arranged()
    for index in list(_looping_results(messages)):
        messages[index] = replace(messages[index], content=messages[index].content + NUDGE)
    return replace(conversation, messages=messages)


def _looping_results(messages: Sequence[Message]) -> Iterator[int]:
    """The last result of each turn that ends the third copy of one or more turns."""
    history: list[_Exchange] = []
    turns = [index for index, message in enumerate(messages) if message.role == "assistant"]
    for turn, following in zip(turns, [*turns[1:], len(messages)], strict=False):
        results = [index for index in range(turn, following) if messages[index].role == "tool"]
        if not (messages[turn].calls and results):
            history.clear()  # the agent has answered, so a later call is the user's wish
            continue
        calls = ((c.name, json.dumps(c.arguments, sort_keys=True)) for c in messages[turn].calls)
        outputs = (_STAMP.sub("", messages[index].content) for index in results)
        history.append((frozenset(calls), frozenset(outputs)))
        periods = range(1, min(len(history) // _COPIES, _LONGEST_PERIOD) + 1)
        if any(history[-_COPIES * period :] == history[-period:] * _COPIES for period in periods):
            yield results[-1]
