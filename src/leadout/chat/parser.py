"""Splitting generated text into reasoning, content and tool calls, as it arrives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from leadout.chat.conversation import Tool
from leadout.chat.parts import Part
from leadout.chat.scanner import Reading, Scanner
from leadout.chat.tools.base import CallFormat
from leadout.chat.tools.schema import Parameters
from leadout.engine.interface import Token

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

# Where the prompt leaves the model: inside its reasoning, free to begin it, or past it.
Thinking = Literal["open", "optional", "closed"]


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """What to look for in a reply. The default takes everything as content."""

    thinking: Thinking = "closed"
    # `None` when no call is expected.
    calls: CallFormat | None = None
    tools: Sequence[Tool] = ()
    parallel_calls: bool = True
    # The tags that are tokens of the vocabulary, by id. Spelt in other tokens, they are text.
    tag_tokens: Mapping[int, str] = field(default_factory=dict)


def thinking_after(prompt: str) -> Thinking:
    """Only the end of the prompt counts: tags in earlier turns say nothing of this one."""
    tail = prompt.rstrip()
    if tail.endswith(THINK_OPEN):
        return "open"
    return "closed" if tail.endswith(THINK_CLOSE) else "optional"


class ReplyParser:
    """Parses one reply. The parts join into the same reply however the text is split."""

    def __init__(self, syntax: ReplySyntax) -> None:
        # Whether the next text would be reasoning.
        self.thinking = syntax.thinking == "open"
        self._syntax = syntax
        self._tools = {tool.name: Parameters(tool.parameters) for tool in syntax.tools}
        self._parts: list[Part] = []
        self._calls_begun = 0
        self._calls_ended = 0
        self._scanner = Scanner(syntax.tag_tokens.values())
        self._reading = self._read_reply()

    @property
    def called_tools(self) -> bool:
        """Whether the reply holds calls, all of them whole."""
        return self._calls_ended == self._calls_begun > 0

    def feed(self, token: Token) -> list[Part]:
        self._scanner.unread += token.text
        if tag := self._syntax.tag_tokens.get(token.id):
            self._scanner.note_token(tag, token.held)
        return self._advance() if token.text else []

    def finish(self, *, cut_short: bool) -> list[Part]:
        """Release what was held back. `cut_short` says that a limit ended the reply."""
        self._scanner.end(cut_short=cut_short)
        return self._advance()

    def _advance(self) -> list[Part]:
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _read_reply(self) -> Reading[None]:
        scanner = self._scanner
        space = ""
        if self._syntax.thinking != "closed":
            space = yield from scanner.space()
            if (yield from scanner.accept(THINK_OPEN)):
                self.thinking, space = True, ""
        scanner.put_back(space)
        if self.thinking:
            yield from self._read_reasoning()
            self.thinking = False
        if self._syntax.calls is None:
            yield from scanner.until((), self._emit_content)
        else:
            yield from self._read_answer(self._syntax.calls)

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        if self._syntax.calls is None:
            yield from scanner.until((THINK_CLOSE,), self._emit_reasoning)
        else:
            # A scanner of its own, so that the closing tag ends the reasoning even inside a call.
            thought = scanner.branch()
            reading = self._read_thought(thought, self._syntax.calls)

            def forward(text: str) -> None:
                thought.unread += text
                next(reading, None)

            closed = yield from scanner.until((THINK_CLOSE,), forward)
            thought.end(cut_short=bool(closed) or scanner.cut_short)
            next(reading, None)
        yield from scanner.accept(THINK_CLOSE)

    def _read_thought(self, scanner: Scanner, calls: CallFormat) -> Reading[None]:
        """Calls in the reasoning are only thoughts, unless the model ends its turn on them."""
        while (yield from scanner.until(calls.openers, self._emit_reasoning)):
            scanner.start_recording()
            held: list[Part] = []
            whole = True
            while whole and (yield from scanner.accept(*calls.openers)):
                whole = yield from calls.read(scanner, self._tools, held.append)
                yield from scanner.space()
            text = scanner.stop_recording()
            declared = all(part.text in self._tools for part in held if part.kind == "call")
            if whole and declared and scanner.exhausted and not scanner.cut_short:
                for part in held:
                    self._emit_call(part)
            else:
                self._emit_reasoning(text)

    def _read_answer(self, calls: CallFormat) -> Reading[None]:
        scanner = self._scanner
        while not scanner.exhausted:
            # White space that stands alone beside a call is layout, not content.
            space = yield from scanner.space()
            if not (yield from scanner.peek(*calls.openers)):
                if scanner.exhausted and self._calls_begun:
                    return
                self._emit_content(space)
                space = ""
                if not (yield from scanner.until(calls.openers, self._emit_content)):
                    return
            begun = self._calls_begun
            scanner.start_recording()
            yield from scanner.accept(*calls.openers)
            yield from calls.read(scanner, self._tools, self._emit_call)
            markup = scanner.stop_recording()
            # Markup that began no call is text, unless a limit fell before the call's name.
            if self._calls_begun == begun and not (scanner.cut_short and scanner.exhausted):
                self._emit_content(space + markup)

    def _emit_reasoning(self, text: str) -> None:
        self._parts.append(Part("reasoning", text))

    def _emit_content(self, text: str) -> None:
        if text:
            self._parts.append(Part("content", text))

    def _emit_call(self, part: Part) -> None:
        self._calls_begun += part.kind == "call"
        self._calls_ended += part.kind == "call_end"
        if self._syntax.parallel_calls or self._calls_begun == 1:
            self._parts.append(part)
