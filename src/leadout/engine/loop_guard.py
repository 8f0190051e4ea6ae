"""Ending a reasoning that loops or runs over its budget, so that an answer follows.

The guard sees committed tokens only, one at a time, so speculation and preemption change nothing.
"""

from collections import deque
from typing import Literal

from leadout.engine.interface import GuardCause, GuardEvent, Request, Tag
from leadout.engine.repetition import Detector, LongCycle, Loop

# An output limit under this is the caller's wish for a short reply, and is left alone.
_SHORTEST_GUARDED_LIMIT = 2048
_ANSWER_SHARE = 4
_MOST_ANSWER_TOKENS = 8192
# A budget that leaves this much of the limit is obeyed in place of the answer's share.
_FEWEST_ANSWER_TOKENS = 512
# Without an output limit, a reasoning that circles in fresh words would fill the context.
_UNLIMITED_REPLY_BUDGET = 32_768
# They stand for the tags that are tokens. No decoded text holds half of a surrogate pair.
_START_TOKEN, _END_TOKEN = "\ud800", "\ud801"


class LoopGuard:
    """One request's guard. While `forced` is not `None`, that is the next token."""

    def __init__(self, request: Request, output_limit: int) -> None:
        self._reasoning = reasoning = request.reasoning
        self._mode = "off" if request.params.ignore_eos else request.guard.mode
        # A traced reply is watched, and never changed.
        self._is_traced = request.params.trace_decode_token_ids is not None
        if self._is_traced and self._acts:
            self._mode = "report"
        self._status = request.status
        self._min_tokens = request.params.min_tokens
        self._budget = budget = request.guard.thinking_budget
        if budget is None and request.params.max_tokens is None and self._acts:
            self._budget = _UNLIMITED_REPLY_BUDGET
        # The length of the reply at which the reasoning must end, to leave room for an answer.
        self._deadline: int | None = None
        budget_leaves_room = (
            budget is not None and 0 <= budget <= output_limit - _FEWEST_ANSWER_TOKENS
        )
        if self._acts and output_limit >= _SHORTEST_GUARDED_LIMIT and not budget_leaves_room:
            self._deadline = output_limit - min(output_limit // _ANSWER_SHARE, _MOST_ANSWER_TOKENS)
        self._place: Literal["start", "reasoning", "answer"] = "start" if reasoning else "answer"
        # The end of the text, as far as it may belong to a tag.
        self._tail = ""
        # How many characters at the end of the last token's text belong to the answer. Where a
        # model may think, the answer begins after the white space that sets it off.
        self.answer_characters = 0
        self._answer_has_begun = reasoning is None
        self._tokens = 0
        self._tokens_before_reasoning = 0
        self._detector = self._new_detector()
        self._long_cycle = LongCycle()
        self._forced = deque[int]()
        # Told with the first forced token: a reply that ends before it was never changed.
        self._closure: GuardEvent | None = None
        if reasoning and reasoning.is_open:
            self._place = "reasoning"
            self._check_length()

    @property
    def forced(self) -> int | None:
        return self._forced[0] if self._forced else None

    def see(self, token: int, text: str) -> GuardEvent | None:
        """Take the next committed token. An event whose action is `stopped` ends the reply."""
        self._tokens += 1
        if self._forced:
            self._forced.popleft()
            event, self._closure = self._closure, None
            return event
        answer = text if self._place == "answer" else self._follow_tags(token, text)
        if not self._answer_has_begun:
            answer = answer.lstrip()
            self._answer_has_begun = bool(answer)
        self.answer_characters = len(answer)
        event = None
        if self._detector and (loop := self._detector.feed(text)):
            event = self._act_on(loop)
        if self._place == "reasoning":
            self._check_length()
        elif self._acts and self._long_cycle.feed(token) and self._tokens >= self._min_tokens:
            return GuardEvent("cycle", "answer", "stopped", self._tokens)
        return event

    @property
    def _acts(self) -> bool:
        return self._mode in ("on", "stop")

    def _new_detector(self) -> Detector | None:
        return None if self._mode == "off" else Detector()

    def _follow_tags(self, token: int, text: str) -> str:
        """Returns the end of `text` that is answer.

        As in the reply's parser, a tag that is a token counts only as that token.
        """
        assert self._reasoning is not None
        start, end = (
            _as_seen(self._reasoning.start, _START_TOKEN),
            _as_seen(self._reasoning.end, _END_TOKEN),
        )
        self._tail += (
            start.text if token == start.token else end.text if token == end.token else text
        )
        if self._place == "start":
            self._tail = self._tail.lstrip()
            if self._tail.startswith(start.text):
                self._place, self._tokens_before_reasoning = "reasoning", self._tokens
            elif not start.text.startswith(self._tail):
                self._place = "answer"
                return text
        if self._place == "reasoning":
            if end.text in self._tail:
                self._begin_answer()
                return self._tail.partition(end.text)[2]
            self._tail = self._tail[-len(end.text) :]
        return ""

    def _begin_answer(self) -> None:
        # Afresh, because a sound answer repeats what the reasoning drafted.
        self._place, self._detector = "answer", self._new_detector()

    def _act_on(self, loop: Loop) -> GuardEvent | None:
        self._detector = None
        if self._place == "reasoning":
            if not self._acts:
                return GuardEvent(loop, "reasoning", "reported", self._tokens)
            self._close(loop)
            return None
        stops = self._mode == "stop" and self._tokens >= self._min_tokens
        return GuardEvent(loop, "answer", "stopped" if stops else "reported", self._tokens)

    def _check_length(self) -> None:
        if self._is_traced:
            return
        if self._tokens - self._tokens_before_reasoning == self._budget:
            self._close("budget")
        elif self._tokens == self._deadline:
            self._close("answer_reserve")
        elif self._status.wants_answer:
            self._close("answer_now")

    def _close(self, cause: GuardCause) -> None:
        assert self._reasoning is not None
        if self._tokens > self._tokens_before_reasoning:
            self._forced += self._reasoning.hand_over
        self._forced += self._reasoning.closing
        self._closure = GuardEvent(cause, "reasoning", "closed", self._tokens)
        self._begin_answer()


def _as_seen(tag: Tag, stand_in: str) -> Tag:
    return tag if tag.token is None else Tag(stand_in, tag.token)
