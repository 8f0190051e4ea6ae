"""Splitting generated text into reasoning, content and tool calls, as it arrives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from leadout.chat.conversation import Tool
from leadout.chat.markdown import MarkdownCode
from leadout.chat.parts import Part
from leadout.chat.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from leadout.chat.scanner import Reading, Scanner
from leadout.chat.stray_tags import Prose
from leadout.chat.tools.base import CallFormat
from leadout.chat.tools.calls import Calls
from leadout.chat.tools.schema import Parameters
from leadout.engine.interface import Token


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """What to look for in a reply. The default takes everything as content."""

    thinking: Thinking = "closed"
    # Whether the prompt ends with the tag that closes a reasoning.
    follows_reasoning: bool = False
    # `None` when no call is expected.
    calls: CallFormat | None = None
    tools: Sequence[Tool] = ()
    parallel_calls: bool = True
    # The tags that are tokens of the vocabulary, by id. Spelt in other tokens, they are text.
    tag_tokens: Mapping[int, str] = field(default_factory=dict)


class ReplyParser:
    """Parses one reply. The parts join into the same reply however the text is split."""

    def __init__(self, syntax: ReplySyntax) -> None:
        # Whether the next text would be reasoning.
        self.thinking = syntax.thinking == "open"
        self._syntax = syntax
        self._tools = {tool.name: Parameters(tool.parameters) for tool in syntax.tools}
        self._parts: list[Part] = []
        self._calls = Calls(syntax.tools, self._parts.append, parallel=syntax.parallel_calls)
        self._code, self._prose = MarkdownCode(), Prose()
        self._scanner = Scanner(syntax.tag_tokens.values())
        self._reading = self._read_reply()

    @property
    def called_tools(self) -> bool:
        """Whether the reply holds calls, all of them whole."""
        return self._calls.all_whole

    def feed(self, token: Token) -> list[Part]:
        self._scanner.add(token.text)
        if tag := self._syntax.tag_tokens.get(token.id):
            self._scanner.note_token(tag, token.held)
        return self._advance() if token.text else []

    def finish(self, *, cut_short: bool) -> list[Part]:
        """Release what was held back. `cut_short` says that a limit ended the reply."""
        self._scanner.end(cut_short=cut_short)
        return self._advance()

    def _advance(self) -> list[Part]:
        next(self._reading, None)
        parts = self._parts.copy()
        self._parts.clear()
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
        may_reason = self._syntax.thinking != "closed" or self._syntax.follows_reasoning
        strays = (THINK_CLOSE,) if may_reason else ()
        if may_reason:
            yield from self._skip_closing_tags()
        if self._syntax.calls is None:
            while (yield from scanner.until(strays, self._emit_content)):
                yield from self._read_closing_tag()
        else:
            yield from self._read_answer(self._syntax.calls, strays)

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        if self._syntax.calls is None:
            yield from scanner.until((THINK_CLOSE,), self._emit_reasoning)
        else:
            # A scanner of its own, so that the closing tag ends the reasoning even inside a call.
            thought = scanner.branch()
            reading = self._read_thought(thought, self._syntax.calls)

            def forward(text: str) -> None:
                thought.add(text)
                next(reading, None)

            closed = yield from scanner.until((THINK_CLOSE,), forward)
            thought.end(cut_short=bool(closed) or scanner.cut_short)
            next(reading, None)

    def _skip_closing_tags(self) -> Reading[None]:
        """Models sometimes close their reasoning twice."""
        while True:
            space = yield from self._scanner.space()
            if not (yield from self._scanner.accept(THINK_CLOSE)):
                self._scanner.put_back(space)
                return

    def _read_closing_tag(self) -> Reading[None]:
        """A model that reasons on in its answer closes that too. A quoted tag is content."""
        tag = self._scanner.take(len(THINK_CLOSE))
        if self._code.is_open() or (yield from self._prose.quotes_tag(self._scanner)):
            self._emit_content(tag)
        else:
            self._code, self._prose = MarkdownCode(), Prose()

    def _read_thought(self, scanner: Scanner, calls: CallFormat) -> Reading[None]:
        while (yield from scanner.until(calls.openers, self._emit_reasoning)):
            self._emit_reasoning((yield from self._read_mention(scanner, calls)))

    def _read_mention(self, scanner: Scanner, calls: CallFormat) -> Reading[str]:
        """Calls in the reasoning or in code are only text, unless the model ends its turn on them.

        Returns that text.
        """
        scanner.start_recording()
        held: list[Part] = []
        whole = True
        while whole and (opener := (yield from scanner.peek(*calls.openers))):
            # Half of a quoted call must not swallow a real one.
            whole = yield from scanner.within(
                opener, lambda inner: calls.read(inner, self._tools, held.append)
            )
            yield from scanner.space()
        text = scanner.stop_recording()
        declared = all(part.text in self._tools for part in held if part.kind == "call")
        if not (whole and declared and scanner.exhausted and not scanner.cut_short):
            return text
        for part in held:
            self._calls.add(part)
        return ""

    def _read_answer(self, calls: CallFormat, strays: Sequence[str]) -> Reading[None]:
        scanner, tags = self._scanner, (*calls.openers, *strays)
        while not scanner.exhausted:
            # White space that stands alone beside a call is layout, not content.
            space = yield from scanner.space()
            if (yield from scanner.peek(*calls.openers)):
                if not self._code.is_open():
                    yield from self._read_call(calls, space)
                    continue
            elif scanner.exhausted and self._calls.begun:
                return
            self._emit_content(space)
            if not (tag := (yield from scanner.until(tags, self._emit_content))):
                return
            if tag in strays:
                yield from self._read_closing_tag()
            elif self._code.is_open():
                self._emit_content((yield from self._read_mention(scanner, calls)))
            else:
                yield from self._read_call(calls, "")

    def _read_call(self, calls: CallFormat, space: str) -> Reading[None]:
        scanner, begun = self._scanner, self._calls.begun
        scanner.start_recording()
        yield from calls.read(scanner, self._tools, self._calls.add)
        markup = scanner.stop_recording()
        if self._calls.begun > begun:
            self._code, self._prose = MarkdownCode(), Prose()
        # Markup that began no call is text, unless a limit fell before the call's name.
        elif not (scanner.cut_short and scanner.exhausted):
            self._emit_content(space + markup)

    def _emit_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Part("reasoning", text))

    def _emit_content(self, text: str) -> None:
        if text:
            self._parts.append(Part("content", text))
            self._code.add(text)
            self._prose.add(text)
