"""A running conversation with an engine in this process."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from leadout.chat.conversation import Conversation, Message
from leadout.chat.parser import ReplyParser
from leadout.chat.parts import Part
from leadout.chat.prompt import ChatFormat
from leadout.engine.blocking import updates
from leadout.engine.interface import Engine, GuardEvent
from leadout.sampling.params import SamplingParams
from leadout.server.settings import ServerSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Answer:
    content: str
    reasoning: str
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    seconds_to_first_token: float
    # Over the rounds after the first, whose time is the prompt's; `None` if there were none.
    tokens_per_second: float | None
    loop_guard: list[GuardEvent]


class Dialogue:
    def __init__(self, engine: Engine, settings: ServerSettings, system: str | None) -> None:
        """The template and the sampling defaults are those that a server would use."""
        self._engine = engine
        self._format = ChatFormat.of(
            engine.info,
            settings.chat_template,
            reasoning_parser=settings.reasoning_parser,
            template_kwargs=settings.default_chat_template_kwargs,
            hand_over=settings.reasoning_budget_message,
        )
        if unused := self._format.unused(settings.default_chat_template_kwargs):
            log.warning("No effect, as the chat template does not read them: %s", ", ".join(unused))
        if settings.reasoning_budget not in (None, -1) and self._format.reasoning_parser == "none":
            log.warning("--reasoning-budget has no effect without a reasoning parser.")
        self._guard = settings.guard
        self._params = SamplingParams(**settings.sampling_defaults)
        self._opening = [Message(role="system", content=system)] if system else []
        self._turns: list[Message] = []

    def clear(self) -> None:
        self._turns = []

    def ask(self, text: str, show: Callable[[Part], None]) -> Answer:
        """Passes the reply to `show` as it arrives. A turn that raises is not remembered."""
        question = Message(role="user", content=text)
        conversation = Conversation(messages=[*self._opening, *self._turns, question])
        prompt = self._format.prompt(conversation, self._params, salt=b"")
        parser = ReplyParser(prompt.syntax)
        parts: list[Part] = []
        # When each round's tokens arrived, and how many they were.
        rounds: list[tuple[float, int]] = []
        events: list[GuardEvent] = []
        request = replace(prompt.request, guard=self._guard)
        start = time.perf_counter()
        with closing(updates(self._engine, request)) as stream:
            for update in stream:
                rounds.append((time.perf_counter(), len(update.tokens)))
                events += [token.event for token in update.tokens if token.event]
                new = [part for token in update.tokens for part in parser.feed(token)]
                if finish := update.finish:
                    new += parser.finish(cut_short=finish.reason == "length")
                for part in new:
                    show(part)
                parts += new
        assert finish is not None
        content, reasoning = (
            "".join(part.text for part in parts if part.kind == kind)
            for kind in ("content", "reasoning")
        )
        self._turns += [question, Message(role="assistant", content=content, reasoning=reasoning)]
        drafts, seconds = finish.speculation.total(), rounds[-1][0] - rounds[0][0]
        return Answer(
            content=content,
            reasoning=reasoning,
            finish_reason=finish.reason,
            prompt_tokens=finish.prompt_tokens,
            cached_tokens=finish.cached_tokens,
            completion_tokens=finish.completion_tokens,
            drafted_tokens=drafts.drafted,
            accepted_tokens=drafts.accepted,
            seconds_to_first_token=rounds[0][0] - start,
            tokens_per_second=sum(count for _, count in rounds[1:]) / seconds if seconds else None,
            loop_guard=events,
        )
