"""Arranging a history so that a template takes all of it, and the model reads it as meant.

Each step depends only on a message and its neighbours, so a prompt stays a prefix of the next.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from leadout.chat.conversation import Message, ToolCall
from leadout.errors import RequestError

WriteCalls = Callable[[Sequence[ToolCall]], str]

_JOINT = "\n\n"
# Such as <user>, <|user|>, <</SYS>> and [INST].
_TAG = r"<<?/?[\w|]+>>?|\[/?[A-Z_]+\]"
_TEXT = "qtzq"
_BESIDE_TEXT = re.compile(rf"({_TAG})(?=\s*{_TEXT})|{_TEXT}\s*({_TAG})")


def with_context_first(messages: Sequence[Message]) -> list[Message]:
    """System messages that follow a user's go before it, or models reply to them and not to it."""
    arranged: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        follows_user = role == "system" and arranged and arranged[-1].role == "user"
        place = len(arranged) - 1 if follows_user else len(arranged)
        arranged[place:place] = run
    return arranged


def turn_tags(render: Callable[[list[Message]], str], tool: str) -> set[str]:
    """The tags that a template puts around the text of a message. `render` is as in `probe`."""
    system, user = Message("system", _TEXT), Message("user", _TEXT)
    reply = Message("assistant", _TEXT)
    call = ToolCall("call00000", tool, {"key": ""})
    result = Message("tool", _TEXT, answers=call.id, name=tool)
    exchange = [user, Message("assistant", calls=[call]), result]
    tags = set[str]()
    for messages in ([user, reply, user], [system, user], exchange):
        with suppress(RequestError):
            tags.update(before or after for before, after in _BESIDE_TEXT.findall(render(messages)))
    return tags


@dataclass(frozen=True, kw_only=True)
class TemplateSupport:
    """What a template prints in its place. The rest it would refuse, skip or move."""

    first_system: bool
    later_system: bool
    calls: bool
    text_beside_calls: bool
    parallel_calls: bool
    results: bool
    results_without_calls: bool

    @classmethod
    def probe(cls, render: Callable[[list[Message]], str], tool: str) -> "TemplateSupport":
        """`render` offers a tool of that name, if the template takes tools."""

        def prints(*messages: Message, also: Sequence[str] = ()) -> bool:
            marked = [
                m if m.calls else replace(m, content=f"q{index}zq")
                for index, m in enumerate(messages)
            ]
            try:
                text = render(marked)
            except RequestError:
                return False
            # Some templates print the first system message later.
            first, *places = (text.find(m.content) for m in marked if not m.calls)
            is_complete = min(first, *places, *map(text.find, also)) >= 0
            return is_complete and places == sorted(places)

        system, user, assistant = Message("system"), Message("user"), Message("assistant")
        # Mistral's templates take only ids of nine letters and digits.
        calls = [ToolCall(f"call0000{n}", tool, {"key": f"qv{n}zq"}) for n in range(2)]
        values = [call.arguments["key"] for call in calls]
        results = [Message("tool", answers=call.id, name=tool) for call in calls]
        one, both = (Message("assistant", calls=each) for each in (calls[:1], calls))
        told = replace(one, content=_TEXT)
        return cls(
            first_system=prints(system, user),
            later_system=prints(system, user, assistant, system, user),
            calls=prints(user, one, results[0], also=values[:1]),
            text_beside_calls=prints(user, told, results[0], also=[told.content]),
            parallel_calls=prints(user, both, *results, also=values),
            results=prints(user, one, results[0]),
            results_without_calls=prints(user, assistant, results[0]),
        )

    def fitted(self, messages: Sequence[Message], write: WriteCalls) -> list[Message]:
        """What the template lacks becomes text of the turns that it has."""
        messages = list(self._with_exchanges_fitted(messages, write))
        if self.later_system:
            return messages
        kept = int(self.first_system and messages[0].role == "system")
        return [*messages[:kept], *_without_system(messages[kept:])]

    def plainest(self, messages: Sequence[Message], write: WriteCalls) -> list[Message]:
        """Users and the assistant in turns, with nothing but text. Any template takes that."""
        bare = replace(self, later_system=False, calls=False, results_without_calls=False)
        turns = []
        for role, run in groupby(bare.fitted(messages, write), lambda message: message.role):
            same = list(run)
            # A template may insist that each of the assistant's turns has a reasoning.
            reasoning = (same[-1].reasoning or "") if role == "assistant" else None
            turns.append(Message(role, _JOINT.join(m.content for m in same), reasoning))
        first = int(turns[0].role == "system")
        if len(turns) == first or turns[first].role != "user":
            turns.insert(first, Message("user"))
        return turns

    def _with_exchanges_fitted(
        self, messages: Sequence[Message], write: WriteCalls
    ) -> Iterator[Message]:
        follows_calls = False
        for message in messages:
            if message.calls and not self._prints_turn(message):
                message = replace(message, content=message.content + write(message.calls), calls=())
            if message.role != "tool":
                follows_calls = bool(message.calls)
            elif not (self.results if follows_calls else self.results_without_calls):
                message = Message("user", message.content)
            yield message

    def _prints_turn(self, turn: Message) -> bool:
        return (
            self.calls
            and (self.text_beside_calls or not turn.content.strip())
            and (self.parallel_calls or len(turn.calls) == 1)
        )


def _without_system(messages: Sequence[Message]) -> list[Message]:
    """A system message joins the user's turn or result that follows it, or else the one before."""
    folded: list[Message] = []
    runs = [list(run) for _, run in groupby(messages, lambda message: message.role)]
    for index, run in enumerate(runs):
        if run[0].role != "system":
            folded += run
            continue
        text = _JOINT.join(message.content for message in run)
        following = runs[index + 1] if index + 1 < len(runs) else None
        if following and following[0].role != "assistant":
            following[0] = replace(following[0], content=text + _JOINT + following[0].content)
        elif folded and folded[-1].role != "assistant":
            folded[-1] = replace(folded[-1], content=folded[-1].content + _JOINT + text)
        else:
            folded.append(Message("user", text))
    return folded
