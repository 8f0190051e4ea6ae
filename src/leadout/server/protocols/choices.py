"""What chat completions and completions share: a list of choices, streamed as unnamed events."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, StrictInt

from leadout.errors import RequestError
from leadout.server.failures import Failure
from leadout.server.limits import MAX_CHOICES
from leadout.server.protocols.base import Fields, GenerationBody, Writer, encode, new_id
from leadout.server.protocols.errors import openai_error
from leadout.server.protocols.figures import guard_report, round_figures, speculation_metrics
from leadout.server.protocols.logprobs import ranked_prompt_logprobs
from leadout.server.protocols.options import Items, OutputFormat, SamplingFields
from leadout.server.requests import ChoiceStep, PreparedRequest, Usage, whole_choices

_DONE = "data: [DONE]\n\n"


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: OutputFormat | None = None


class ChoicesBody(GenerationBody, SamplingFields):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    best_of: int | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_rounds: bool = False
    prompt_logprobs: int | None = None
    trace_decode_token_ids: Items[StrictInt] | None = None

    def choice_sampling(self, **options: int | None) -> dict[str, Any]:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not supported; use n, and choose among the results")
        if self.prompt_logprobs is not None and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed; set stream to false")
        output = None
        if asked := self.response_format:
            schema = asked.json_schema and asked.json_schema.json_schema
            output = OutputFormat.model_construct(type=asked.type, json_schema=schema)
        own = {name: getattr(self, name) for name in ("prompt_logprobs", "trace_decode_token_ids")}
        return self.sampling(output, **own | options)


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, prepared: PreparedRequest, usage: Usage, body: ChoicesBody) -> None:
        super().__init__(prepared, usage)
        self.return_token_ids = body.return_token_ids
        self._return_rounds = body.return_rounds
        self._options = body.stream_options
        self._prompt_rivals = body.prompt_logprobs
        self._logprobs = prepared.prompts[0].request.params.logprobs is not None
        self._head = {
            "id": new_id(self.id_prefix),
            "created": int(time.time()),
            "model": prepared.model,
        }
        self._chunk_head = f"data: {encode({**self._head, 'object': self.chunk_object})[:-1]},"
        # Benchmarks count token ids only on chunks with text, so other tokens wait for one.
        self._waiting: list[list[ChoiceStep]] = [[] for _ in range(prepared.choices)]

    @abstractmethod
    def message(self, step: ChoiceStep) -> dict[str, Any]:
        """The members of a whole choice that hold its text."""

    @abstractmethod
    def delta(self, step: ChoiceStep) -> dict[str, Any]:
        """The members of a streamed choice that hold its new text."""

    @abstractmethod
    def logprobs(self, step: ChoiceStep) -> dict[str, Any]: ...

    def whole(self, choices: Sequence[ChoiceStep]) -> dict[str, Any]:
        return {
            **self._head,
            "object": self.whole_object,
            "choices": [self._choice(step, self.message(step)) for step in choices],
            **self._totals(),
            **guard_report({step.choice: step.ending for step in choices}),
        }

    def step(self, step: ChoiceStep) -> str:
        steps = self._waiting[step.choice]
        steps.append(step)
        if not step.ending and not any(part.text for part in step.parts):
            return ""
        self._waiting[step.choice] = []
        choice = self._choice(whole_choices(steps)[0] if steps[1:] else step, self.delta(step))
        return self.chunk(choice, **guard_report({step.choice: step.ending}))

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def end(self) -> str:
        if not (self._options.include_usage or self.prepared.force_include_usage):
            return _DONE
        return self._frame({"choices": [], **self._totals()}) + _DONE

    def fail(self, failure: Failure) -> str:
        return f"data: {encode(openai_error(failure))}\n\n{_DONE}"

    def chunk(self, choice: dict[str, Any], **others: object) -> str:
        if self._options.continuous_usage_stats or self.prepared.force_include_usage:
            others["usage"] = self._usage()
        return self._frame({"choices": [choice], **others})

    def prompt_token_ids(self, choice: int) -> dict[str, Any]:
        if not self.return_token_ids:
            return {}
        return {"prompt_token_ids": self.prepared.prompt_of(choice)}

    def prompt_scores(self, step: ChoiceStep) -> dict[str, Any]:
        if self._prompt_rivals is None:
            return {}
        prompt, scores = self.prepared.prompt_of(step.choice), step.prompt_logprobs
        ranked = ranked_prompt_logprobs(
            self.prepared.tokenizer, prompt, scores, self._prompt_rivals
        )
        return {"prompt_logprobs": ranked}

    def _frame(self, members: dict[str, Any]) -> str:
        return f"{self._chunk_head}{encode(members)[1:]}\n\n"

    def _choice(self, step: ChoiceStep, text: dict[str, Any]) -> dict[str, Any]:
        choice = {
            "index": step.choice,
            **text,
            "logprobs": self.logprobs(step) if self._logprobs else None,
            "finish_reason": step.ending and step.ending.reason,
        }
        if step.ending:
            choice["stop_reason"] = step.ending.finish.stop_reason
        if self.return_token_ids:
            choice["token_ids"] = [token.id for token in step.tokens]
        if self._return_rounds:
            choice["rounds"] = list(map(round_figures, step.rounds))
        return choice

    def _totals(self) -> dict[str, Any]:
        return {"usage": self._usage(), **speculation_metrics(self.prepared, self.usage)}

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
