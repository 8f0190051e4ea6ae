"""Recognising the replies that a server gave in a history, and putting their reasoning back.

A reply is stored with *marks*: digests of its text and calls, each together with something that
came before it. A mark that two different replies have leads to neither. Agents change their system
prompts, prune old results and compact their histories, so there are several. A reply is known by
the first of these that leads to one:

1. The id of its first call, which is random.
2. All the messages before it. Tools are left out, since agents add them as they go.
3. The reply before it, if that is known, and the user's messages and the results since.
4. All the messages before it, with the dates and times of system messages left out.
5. All that the user and the model wrote before it, and the results since the last reply, if the
   model has written too much for a coincidence.
6. The user's latest message, if the reply's own text is too long for a coincidence.
7. The reply after it, if that is known and this one was known when that was written.

Reasoning, call ids, the order of arguments and white space at the ends of a text count for nothing.
Marks outlast releases, so a change to one must come with a new mark beside it.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from leadout.chat.conversation import (
    FREEFORM_KEY,
    Conversation,
    Message,
    Tool,
    ToolCall,
    decode_arguments,
)
from leadout.chat.parts import Part, joined
from leadout.chat.reasoning import with_reasoning_apart

_DISTINCT_DIALOGUE_CHARACTERS = 100
_DISTINCT_REPLY_CHARACTERS = 200
_CLOCK = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?")


class Mementos(Protocol):
    """Both give `None` for what is not there."""

    def read(self, name: str) -> Any: ...

    def follow(self, mark: str) -> str | None: ...


@dataclass(frozen=True)
class Memento:
    """What is to be stored of one reply."""

    name: str
    value: Mapping[str, Any]
    marks: Mapping[str, str | None]


@dataclass(frozen=True)
class Restoration:
    # With no reasoning but what the client sent.
    sent: Conversation
    # The replies whose reasoning is put back, by their places in the messages.
    replies: Mapping[int, Message]
    # Replies that came without reasoning, and never had any.
    thoughtless: int = 0

    @property
    def conversation(self) -> Conversation:
        messages = [self.replies.get(*each) for each in enumerate(self.sent.messages)]
        return replace(self.sent, messages=messages)

    def without_oldest(self, characters: float) -> "Restoration":
        """With at least that much less reasoning. The latest turns make the model think."""
        kept = dict(self.replies)
        for place in sorted(kept):
            if characters > 0:
                characters -= len(kept.pop(place).reasoning or "")
        return replace(self, replies=kept)


class Recognition:
    """One history's replies. It takes time in proportion to the history's length."""

    def __init__(self, conversation: Conversation, stored: Mementos) -> None:
        self._conversation = conversation
        self._stored = stored
        self._past = past = _Past()
        turns: list[tuple[str, str | None]] = []
        for message in map(with_reasoning_apart, conversation.arranged()):
            if message.role != "assistant":
                past.add(message)
                continue
            said = _said(message)
            name = next(filter(None, map(stored.follow, past.marks(message, said))), None)
            past.add_reply(message, said, name)
            turns.append((said, name))
        # The names of the replies, the last first.
        self._names: list[str | None] = []
        following = None
        for said, name in reversed(turns):
            following = name or (following and stored.follow(_digest("before", following, said)))
            self._names.append(following)

    def restored(self, most_characters: int, first: int = 0) -> Restoration:
        """The latest replies, up to that much reasoning, become as the model wrote them.

        A reply that the client sent with other reasoning, or wants continued, is the client's own.
        The template would print no reasoning before the place `first`.
        """
        messages, replies, thoughtless = list(self._conversation.messages), {}, 0
        places = [place for place, message in enumerate(messages) if message.role == "assistant"]
        continued = len(messages) - 1 if self._conversation.ending == "continue" else None
        seen: set[str] = set()
        for place, name in zip(reversed(places), self._names, strict=True):
            if not name or name in seen or place == continued or place < first:
                continue
            seen.add(name)
            if (stored := self._stored.read(name)) is None:
                continue
            if (most_characters := most_characters - len(stored["reasoning"])) < 0:
                break
            sent = with_reasoning_apart(messages[place])
            own = (sent.reasoning or "").strip()
            if not stored["reasoning"]:
                thoughtless += sent.reasoning is None
            elif not own and (reply := _as_written(sent, stored)):
                replies[place] = reply
            elif own == stored["reasoning"].strip():
                # Reordered arguments or trimmed white space would still miss the prefix cache.
                messages[place] = _as_written(sent, stored) or sent
        return Restoration(replace(self._conversation, messages=messages), replies, thoughtless)

    def memento(self, parts: Sequence[Part], call_ids: Sequence[str]) -> Memento | None:
        """Of a reply to this history. One without text or calls could not be told again."""
        reply, past = _message(parts, call_ids, self._conversation.tools), self._past
        if self._conversation.ending != "reply" or not (reply.content.strip() or reply.calls):
            return None
        value = {
            "reasoning": reply.reasoning,
            "content": reply.content,
            "calls": [(call.name, call.arguments) for call in reply.calls],
        }
        name = "reply " + _digest(past.whole, json.dumps(value))
        marks: dict[str, str | None] = dict.fromkeys(past.marks(reply, _said(reply)), name)
        if past.last_said:
            marks[_digest("before", name, past.last_said)] = past.last_name
        return Memento(name, value, marks)


class _Past:
    """Digests of the messages so far, each of which leaves something else out."""

    def __init__(self) -> None:
        self.whole = self.last_said = ""
        self.last_name: str | None = None
        self._timeless = self._dialogue = self._since_reply = self._question = ""
        self._written = 0

    def add(self, message: Message) -> None:
        text = message.content.strip()
        timeless = digest = _digest(message.role, text)
        if message.role == "system":
            timeless = _digest(message.role, _CLOCK.sub("", text))
        else:
            self._since_reply = _digest(self._since_reply, digest)
        if message.role == "user":
            self._dialogue, self._question = _digest(self._dialogue, digest), digest
        self.whole, self._timeless = _digest(self.whole, digest), _digest(self._timeless, timeless)

    def add_reply(self, reply: Message, said: str, name: str | None) -> None:
        self.whole, self._timeless = _digest(self.whole, said), _digest(self._timeless, said)
        self._dialogue, self._since_reply = _digest(self._dialogue, said), ""
        self.last_said, self.last_name = said, name
        self._written = self._written_with(reply)

    def marks(self, reply: Message, said: str) -> Iterator[str]:
        if reply.calls and reply.calls[0].id:
            names = (call.name for call in reply.calls)
            yield _digest("call", reply.calls[0].id, reply.content.strip(), *names)
        yield _digest("whole", self.whole, said)
        if self.last_name:
            yield _digest("after", self.last_name, self._since_reply, said)
        if self._timeless != self.whole:
            yield _digest("timeless", self._timeless, said)
        if self._written_with(reply) >= _DISTINCT_DIALOGUE_CHARACTERS:
            yield _digest("dialogue", self._dialogue, self._since_reply, said)
        if len(reply.content.strip()) >= _DISTINCT_REPLY_CHARACTERS:
            yield _digest("long", self._question, said)

    def _written_with(self, reply: Message) -> int:
        """It stops counting once there is enough."""
        if self._written >= _DISTINCT_DIALOGUE_CHARACTERS:
            return self._written
        return self._written + sum(map(len, _texts(reply)))


def _digest(*texts: str) -> str:
    return hashlib.sha256("".join(f"{len(t)}:{t}" for t in texts).encode()).hexdigest()[:32]


def _said(reply: Message) -> str:
    return _digest("assistant", *_texts(reply))


def _texts(reply: Message) -> Iterator[str]:
    yield reply.content.strip()
    for call in reply.calls:
        yield from (call.name, _canonical(call.arguments))


def _canonical(value: Any) -> str:
    """JavaScript has one type of number, so its clients send 1.0 back as 1."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def _message(parts: Sequence[Part], call_ids: Sequence[str], tools: Sequence[Tool]) -> Message:
    """A reply as a client that changed nothing would send it back."""
    texts, written = {"reasoning": "", "content": ""}, list[list[str]]()
    for kind, text in joined(parts):
        if kind == "call":
            written.append([text, ""])
        elif kind == "arguments":
            written[-1][1] += text
        elif kind in texts:
            texts[kind] += text
    freeform = {tool.name for tool in tools if tool.freeform}
    calls = [
        ToolCall(each, name, {FREEFORM_KEY: text} if name in freeform else decode_arguments(text))
        for each, (name, text) in zip(call_ids, written, strict=True)
    ]
    return Message("assistant", texts["content"], texts["reasoning"], calls)


def _as_written(sent: Message, stored: Mapping[str, Any]) -> Message | None:
    """A call that was known by its id may have other arguments.

    Clients fill in defaults, and drop what their schema lacks or what they have pruned. Those calls
    stay as they were sent. A value that was changed makes it another reply.
    """
    calls = []
    for call, (_, arguments) in zip(sent.calls, stored["calls"], strict=True):
        shared = [key for key in arguments if key in call.arguments]
        ours, theirs = ([each[key] for key in shared] for each in (arguments, call.arguments))
        if ours != theirs and _canonical(ours) != _canonical(theirs):
            return None
        is_same = arguments.keys() == call.arguments.keys()
        calls.append(replace(call, arguments=arguments) if is_same else call)
    return replace(sent, content=stored["content"], reasoning=stored["reasoning"], calls=calls)
