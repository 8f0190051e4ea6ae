"""OpenAI's completions: text or token ids in, text out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import PlainValidator

from leadout.errors import RequestError
from leadout.server.protocols.base import Writer
from leadout.server.protocols.choices import ChoicesBody, ChoicesWriter
from leadout.server.protocols.logprobs import LogprobColumns
from leadout.server.requests import ChoiceStep, ParsedRequest, PreparedRequest, RawPrompts, Usage


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _prompts(value: object) -> object:
    if isinstance(value, str) or _is_ids(value):
        return [value]
    if isinstance(value, list) and all(isinstance(item, str) or _is_ids(item) for item in value):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of either")


class CompletionBody(ChoicesBody):
    nullable = frozenset({"max_tokens"})

    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        """The engine still picks one token then, which is not shown."""
        return self.echo and self.max_tokens == 0

    def parse(self) -> ParsedRequest:
        if self.suffix:
            raise RequestError(
                "suffix is not supported; write the model's infill tags in the prompt"
            )
        # The API's default applies only when the field is absent; null or a trace lifts it.
        given = not self.model_fields_set.isdisjoint({"max_tokens", "trace_decode_token_ids"})
        limit = self.max_tokens if given else max(16, self.min_tokens or 0)
        rivals = [self.prompt_logprobs, self.logprobs if self.echo else None]
        return ParsedRequest(
            model=self.model,
            input=RawPrompts(self.prompt, self.add_special_tokens),
            sampling=self.choice_sampling(
                max_tokens=1 if self.only_echoes else limit,
                logprobs=self.logprobs,
                prompt_logprobs=max((each for each in rivals if each is not None), default=None),
            ),
            n=self.n,
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            speculate=self.speculation,
            guard=self.guard(),
            without_effect=list(self.unknown()),
        )

    def writer(self, prepared: PreparedRequest, usage: Usage) -> Writer:
        return _CompletionWriter(prepared, usage, self)


class _CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, prepared: PreparedRequest, usage: Usage, body: CompletionBody) -> None:
        super().__init__(prepared, usage, body)
        self._echoed = body.prompt if body.echo else None
        self._add_special_tokens = body.add_special_tokens
        self._begun: set[int] = set()
        self._only_echoes = body.only_echoes
        self._rivals = body.logprobs or 0
        self._columns: dict[int, LogprobColumns] = {}

    def whole(self, choices: Sequence[ChoiceStep]) -> dict[str, Any]:
        return super().whole(list(map(self._shown, choices)))

    def step(self, step: ChoiceStep) -> str:
        return super().step(self._shown(step))

    def start(self) -> str:
        return ""

    def message(self, step: ChoiceStep) -> dict[str, Any]:
        return self.delta(step) | self.prompt_scores(step)

    def delta(self, step: ChoiceStep) -> dict[str, Any]:
        text = "".join(part.text for part in step.parts)
        if step.choice in self._begun:
            return {"text": text}
        self._begun.add(step.choice)
        if self._echoed:
            prompt = self._echoed[step.choice // self.prepared.n]
            text = (
                prompt if isinstance(prompt, str) else self.prepared.tokenizer.decode(prompt)
            ) + text
        return {"text": text, **self.prompt_token_ids(step.choice)}

    def logprobs(self, step: ChoiceStep) -> dict[str, Any]:
        if step.choice not in self._columns:
            self._columns[step.choice] = LogprobColumns(self.prepared.tokenizer, self._rivals)
            if self._echoed:
                given = self._echoed[step.choice // self.prepared.n]
                self._columns[step.choice].echo(
                    self.prepared.prompt_of(step.choice),
                    step.prompt_logprobs,
                    given if isinstance(given, str) else None,
                    add_special_tokens=self._add_special_tokens,
                )
        return self._columns[step.choice].of(step.tokens)

    def _shown(self, step: ChoiceStep) -> ChoiceStep:
        if not (self._only_echoes and step.ending):
            return step
        ending = replace(step.ending, reason="length")
        return replace(step, parts=[], tokens=(), rounds=(), ending=ending)
