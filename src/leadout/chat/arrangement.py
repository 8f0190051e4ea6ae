"""Arranging a history so that a template takes all of it, and the model reads it as meant.

Each step depends only on a message and its neighbours, so a prompt stays a prefix of the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from leadout.chat.conversation import Message, ToolCall
from leadout.chat.parser import THINK_CLOSE, THINK_OPEN
from leadout.errors import RequestError

WriteCalls = Callable[[Sequence[ToolCall]], str]

_JOINT = "\n\n"


def with_reasoning_apart(message: Message) -> Message:
    """Many clients keep a turn's reasoning in its content, between tags."""
    text = message.content.lstrip()
    if message.role != "assistant" or not text.startswith(THINK_OPEN):
        return message
    reasoning, _, content = text.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    if message.reasoning and message.reasoning.strip() != reasoning.strip():
        return message  # an answer that happens to begin with the tag
    return replace(message, reasoning=message.reasoning or reasoning or None, content=content)


def leaves_reasoning_open(message: Message) -> bool:
    """Whether a model that continues this message is still thinking."""
    if message.role != "assistant" or message.calls:
        return False
    if not message.content:
        return bool(message.reasoning)
    return not with_reasoning_apart(message).content and THINK_CLOSE not in message.content


def with_context_first(messages: Sequence[Message]) -> list[Message]:
    """System messages that follow a user's go before it, or models reply to them and not to it."""
    arranged: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        follows_user = role == "system" and arranged and arranged[-1].role == "user"
        place = len(arranged) - 1 if follows_user else len(arranged)
        arranged[place:place] = run
    return arranged


@dataclass(frozen=True, kw_only=True)
class TemplateSupport:
    """What a template prints in its place. The rest it would refuse, skip or move."""

    first_system: bool
    later_system: bool
    calls: bool
    results: bool

    @classmethod
    def probe(cls, render: Callable[[list[Message]], str], tool: str) -> "TemplateSupport":
        """`render` offers a tool of that name."""

        def prints(*messages: Message, also: str = "") -> bool:
            marked = [replace(m, content=f"q{index}zq") for index, m in enumerate(messages)]
            try:
                text = render(marked)
            except RequestError:
                return False
            # Some templates print the first system message later, and no text beside a call.
            wanted = [m.content for m in marked[1:] if not m.calls]
            places = [text.find(each) for each in (marked[0].content, also, *wanted)]
            return min(places) >= 0 and places[2:] == sorted(places[2:])

        system, user, assistant = Message("system"), Message("user"), Message("assistant")
        # Mistral's templates take only ids of nine letters and digits.
        call = ToolCall("call01234", tool, {"key": "qvzq"})
        exchange = Message("assistant", calls=[call]), Message("tool", answers=call.id, name=tool)
        return cls(
            first_system=prints(system, user),
            later_system=prints(system, user, assistant, system, user),
            calls=prints(user, *exchange, also="qvzq"),
            results=prints(user, *exchange),
        )

    def fitted(self, messages: Sequence[Message], write: WriteCalls) -> list[Message]:
        """What the template lacks becomes text of the turns that it has."""
        if not self.calls:
            messages = [
                replace(m, content=m.content + write(m.calls), calls=()) if m.calls else m
                for m in messages
            ]
        if not self.results:
            messages = [Message("user", m.content) if m.role == "tool" else m for m in messages]
        if self.later_system:
            return list(messages)
        kept = int(self.first_system and messages[0].role == "system")
        return [*messages[:kept], *_without_system(messages[kept:])]

    def plainest(self, messages: Sequence[Message], write: WriteCalls) -> list[Message]:
        """Users and the assistant in turns, with nothing but text. Any template takes that."""
        bare = replace(self, later_system=False, calls=False, results=False)
        turns = []
        for _, run in groupby(bare.fitted(messages, write), lambda message: message.role):
            same = list(run)
            turns.append(replace(same[-1], content=_JOINT.join(m.content for m in same)))
        first = int(turns[0].role == "system")
        if len(turns) == first or turns[first].role != "user":
            turns.insert(first, Message("user"))
        return turns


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
