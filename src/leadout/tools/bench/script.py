"""A conversation's requests, and its replies in the tokens that the served model would write.

A reply's tokens are those that the server's own template gives it in a later prompt, so a server
that has generated them finds them in its cache.
"""

import itertools
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from leadout.tools.bench.conversations import Call, Conversation, Function, Message
from leadout.tools.bench.results import AgentResult
from leadout.tools.bench.session import Session, overlaid

# A request's `messages` and `tools`.
Prompt = dict[str, Any]

_CHARACTERS_A_TOKEN = 3.5
# A prompt may end in a few tokens that a history lacks, such as an empty reasoning.
_MOST_UNSHARED_TOKENS = 16
# Mistral's templates take only ids of nine letters and digits.
_PROBE_ID = "probe0000"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string"}}},
    },
}


@dataclass(frozen=True)
class Form:
    """What is sent in fields of its own. The rest is sent as the text of plain messages."""

    reasoning: bool = False
    calls: bool = False

    def prompt(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None) -> Prompt:
        """`messages` begin with the system's, if there are `tools`."""
        written = list(map(self._written, messages))
        if self.calls:
            return {"messages": written} | ({"tools": tools} if tools else {})
        if tools:
            listed = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
            written[0]["content"] += "\n\nTools:\n" + "\n".join(listed)
        # Many templates insist that the roles alternate.
        merged = []
        for _, same in itertools.groupby(written, lambda message: message["role"]):
            run = list(same)
            merged.append(run[0] | {"content": "\n\n".join(each["content"] for each in run)})
        return {"messages": merged}

    def _written(self, message: Message) -> dict[str, Any]:
        written, texts = message.model_dump(exclude_none=True), [message.content]
        if message.role == "developer":
            written["role"] = "system"
        if self.reasoning and message.reasoning_content:
            written["reasoning"] = message.reasoning_content  # vLLM's name
        else:
            texts.insert(0, written.pop("reasoning_content", ""))
        if not self.calls:
            for call in written.pop("tool_calls", ()):
                name, arguments = (
                    json.dumps(call["function"]["name"]),
                    call["function"]["arguments"],
                )
                texts.append(f'{{"name": {name}, "arguments": {arguments}}}')
            written.pop("tool_call_id", None)
            written["role"] = "user" if message.role == "tool" else written["role"]
        return written | {"content": "\n\n".join(filter(None, texts))}


@dataclass(frozen=True)
class Turn:
    conversation: Conversation
    number: int
    prompt: Prompt
    # A prompt that holds the recorded reply too. None for the last turn.
    with_reply: Prompt | None
    # None where the server cannot tell, and `length` is then an estimate.
    trace: list[int] | None
    length: int
    # What the prompt leaves of the context.
    room: int


class Scripter:
    def __init__(self, session: Session[AgentResult], nonce: str) -> None:
        self._session, self._nonce = session, nonce
        self.form = Form()
        self._end_token: int | None = None

    async def probe(self, *, as_text: bool) -> None:
        """Finds what the template prints, and the token with which it ends a reply."""
        if not as_text:
            whole = Form(reasoning=True, calls=True)
            calls = await self._prints(whole, "argument") and await self._prints(whole, "result")
            reasoning = await self._prints(Form(reasoning=True, calls=calls), "reasoning")
            self.form = Form(reasoning, calls)
        one, other = [await self._exchange(self.form, content=text) for text in "12"]
        if one and other and one != other:
            for token in one[len(one) - _shared(one[::-1], other[::-1]) :]:
                if not await self._is_space(token):
                    self._end_token = token
                    break

    async def turns(self, conversation: Conversation, most: int | None) -> list[Turn]:
        """Up to the first that does not fit the server's context."""
        form, turns, context = self.form, list[Turn](), self._session.result.server.context_tokens
        # The nonce leads the system turn, since a template may put its own text before a user's.
        first, *rest = conversation.messages
        if first.role in ("system", "developer"):
            messages = [Message(role="system", content=f"{self._nonce} {first.content}"), *rest]
        else:
            messages = [Message(role="system", content=self._nonce), first, *rest]
        places = [at + len(messages) - len(conversation.messages) for at in conversation.replies]
        for number, at in enumerate(places[:most], 1):
            reply = messages[at]
            prompt = form.prompt(messages[:at], conversation.tools)
            later = form.prompt([*messages[: at + 1], _sequel(reply)], conversation.tools)
            before = await self._tokens(prompt)
            trace = self._reply(before, await self._tokens(later))
            length = len(trace) if trace else _estimate(Form().prompt([reply], None))
            room = (context or sys.maxsize) - (len(before) or _estimate(prompt))
            if length >= room:
                self._session.note(
                    f"Only {len(turns)} of the {len(places)} turns of {conversation.name} fit "
                    f"the server's context of {context:,} tokens."
                )
                break
            turns.append(Turn(conversation, number, prompt, later, trace, length, room))
        return turns[:-1] + [replace(last, with_reply=None) for last in turns[-1:]]

    def _reply(self, before: list[int], after: list[int]) -> list[int] | None:
        start = _shared(before, after)
        if before and self._end_token is not None and len(before) - start <= _MOST_UNSHARED_TOKENS:
            with suppress(ValueError):
                return after[start : after.index(self._end_token, start) + 1]
        return None

    async def _prints(self, form: Form, part: str) -> bool:
        one, other = [await self._exchange(form, **{part: text}) for text in "12"]
        return one != other

    async def _exchange(
        self,
        form: Form,
        content: str = "",
        reasoning: str = "",
        argument: str = "",
        result: str = ".",
    ) -> list[int]:
        """The tokens of a short conversation, whose reply is `content`, or else a call."""
        function = Function(name="probe", arguments=json.dumps({"key": argument}))
        reply = Message(
            role="assistant",
            content=content,
            reasoning_content=reasoning,
            tool_calls=None if content else [Call(id=_PROBE_ID, function=function)],
        )
        messages = [
            Message(role="system", content="."),
            Message(role="user", content="?"),
            reply,
            _sequel(reply, result),
        ]
        return await self._tokens(form.prompt(messages, [_PROBE_TOOL]))

    async def _tokens(self, prompt: Prompt) -> list[int]:
        """Empty if the server cannot tell. The user's fields may hold the template's arguments."""
        answer = await self._session.sizer.tokenize(overlaid(prompt, self._session.extra_body))
        tokens = answer.get("tokens")
        return tokens if isinstance(tokens, list) and all(type(t) is int for t in tokens) else []

    async def _is_space(self, token: int) -> bool:
        body = {"model": self._session.result.server.model, "tokens": [token]}
        answer = await self._session.client.optional("/detokenize", body)
        return str(answer.get("prompt") or answer.get("content")).isspace()


def _sequel(reply: Message, text: str = ".") -> Message:
    """A message to follow a reply. After a user's, some templates would drop the reasoning."""
    answers = reply.tool_calls[0].id if reply.tool_calls else _PROBE_ID
    return Message(role="tool", content=text, tool_call_id=answers)


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of their common beginning."""
    places = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(places, min(len(one), len(other)))


def _estimate(prompt: Prompt) -> int:
    characters = sum(len(message["content"]) for message in prompt["messages"])
    return 1 + round(characters / _CHARACTERS_A_TOKEN)
