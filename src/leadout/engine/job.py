"""A request inside the engine."""

import time
from collections.abc import Collection

from leadout.backends.scores import Logprobs
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.detokenizer import Detokenizer, StopStrings
from leadout.engine.interface import Finish, Listener, Origin, Request, Token
from leadout.engine.line_limits import LineLimits
from leadout.engine.loop_guard import LoopGuard
from leadout.sampling.grammar import Constraint
from leadout.sampling.sampler import Sampler
from leadout.speculation.stats import SpeculationStats


class Job:
    """`tokens[:computed]` are in the cache. A decoding job has just its last token left."""

    def __init__(
        self,
        request: Request,
        listener: Listener,
        *,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        max_model_len: int,
        constraint: Constraint | None,
    ) -> None:
        params = request.params
        self.request = request
        self.listener = listener
        self.tokens = list(request.prompt)
        self.prompt_length = len(self.tokens)
        self.scope = request.cache_salt if request.reuse_cached_prefix else None
        self.likely_text = request.likely_text
        self.max_length = min(
            self.prompt_length + (params.max_tokens or max_model_len), max_model_len
        )
        self.computed = 0
        self.slot = 0
        # `None` until it is first admitted.
        self.cached_tokens: int | None = None
        self.prompt_logprobs: list[Logprobs] = []
        # On the clock of `time.monotonic`.
        self.arrived_at = self.admitted_at = self._first_token_at = time.monotonic()
        self.speculation = SpeculationStats()
        self.finish: Finish | None = None
        # Set from any thread.
        self.cancelled = False
        # A finished grammar allows nothing but an end token, so those cannot be ignored.
        self._end_tokens = () if params.ignore_eos and not constraint else end_tokens
        self.sampler = Sampler(
            params,
            self.tokens,
            {*self._end_tokens, *params.stop_token_ids},
            constraint,
            request.grammar_starts_after,
        )
        self.guard = LoopGuard(request, self.max_length - self.prompt_length)
        self._detokenizer = Detokenizer(tokenizer, self.tokens, params.skip_special_tokens)
        self._stop_strings = StopStrings(params)
        self._line_limits = LineLimits(params)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def traced(self) -> int | None:
        """The next token, if the request's trace has one.

        The trace's length stays out of `max_length`, where it would shorten the last drafts.
        """
        trace = self.request.params.trace_decode_token_ids or ()
        place = len(self.tokens) - self.prompt_length
        return trace[place] if place < len(trace) else None

    def unscored(self, rows: int) -> range:
        """The positions among its next `rows` whose logits have yet to score a prompt token."""
        if self.request.params.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), min(self.computed + rows, self.prompt_length - 1))

    def commit(self, token: int, origin: Origin, logprobs: Logprobs | None) -> Token:
        """Add one token, and set `finish` if it is the last."""
        params = self.request.params
        if len(self.tokens) == self.prompt_length:
            self._first_token_at = time.monotonic()
        self.tokens.append(token)
        asked_to_stop = token in params.stop_token_ids
        ended = asked_to_stop or token in self._end_tokens
        trace_is_over = params.trace_decode_token_ids is not None and self.traced is None
        last = ended or trace_is_over or len(self.tokens) >= self.max_length
        shown = not ended or (asked_to_stop and params.include_stop_str_in_output)
        text = self._detokenizer.add(token) if shown else ""
        event = self.guard.see(token, text)
        before_answer = len(text) - self.guard.answer_characters
        if event and event.action == "closed":
            self._keep_reasoning_closed()
        last = last or (event is not None and event.action == "stopped")
        if last:
            text += self._detokenizer.incomplete()
        seconds = time.monotonic() - self._first_token_at
        if (kept := self._line_limits.end(text[before_answer:], seconds)) is not None:
            text, last = text[: before_answer + kept], True
        may_stop = len(self.tokens) - self.prompt_length > params.min_tokens
        released, stop = self._stop_strings.add(text[before_answer:], may_stop=may_stop)
        text = text[:before_answer] + released
        if stop is None and not last:
            self.sampler.advance(token)
            return Token(token, text, origin, logprobs, event, len(self._stop_strings.held))
        self.finish = Finish(
            reason="stop" if ended or stop else "length",
            stop_reason=stop or (token if asked_to_stop else None),
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens or 0,
            completion_tokens=len(self.tokens) - self.prompt_length,
            speculation=self.speculation,
            queue_seconds=self.admitted_at - self.arrived_at,
            prefill_seconds=self._first_token_at - self.admitted_at,
            decode_seconds=time.monotonic() - self._first_token_at,
        )
        return Token(token, text + self._stop_strings.held, origin, logprobs, event)

    def _keep_reasoning_closed(self) -> None:
        """A model that was cut off may open another block, where no budget would hold it."""
        if self.request.reasoning and (start := self.request.reasoning.start.token) is not None:
            self.sampler.forbid(start)
