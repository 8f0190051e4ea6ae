"""OpenAI's completions: text or token ids in, text out."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import PlainValidator

from leadout.engine.interface import Token
from leadout.errors import RequestError
from leadout.server.dialects.base import Writer
from leadout.server.dialects.choices import ChoicesBody, ChoicesWriter
from leadout.server.dialects.figures import token_logprobs
from leadout.server.job import Job, Plan, RawPrompts, Step, Usage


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
    max_tokens: int | None = None
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""
    add_special_tokens: bool = True

    def job(self) -> Job:
        if self.suffix:
            raise RequestError(
                "suffix is not supported; write the model's infill tags in the prompt"
            )
        if self.echo and self.logprobs is not None:
            raise RequestError("echo with logprobs is not supported: prompt tokens are not scored")
        # The API's default applies only when the field is absent; null lifts it.
        given = "max_tokens" in self.model_fields_set
        limit = self.max_tokens if given else max(16, self.min_tokens or 0)
        return Job(
            model=self.model,
            input=RawPrompts(self.prompt, self.add_special_tokens),
            sampling=self.choice_sampling(max_tokens=limit, logprobs=self.logprobs),
            n=self.n,
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            guard=self.guard(),
            without_effect=list(self.unknown()),
        )

    def writer(self, plan: Plan, usage: Usage) -> Writer:
        return _CompletionWriter(plan, usage, self)


class _CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, plan: Plan, usage: Usage, body: CompletionBody) -> None:
        super().__init__(plan, usage, body)
        self._echoed = body.prompt if body.echo else None
        self._begun: set[int] = set()
        self._offsets = [0] * plan.choices

    def start(self) -> str:
        return ""

    def message(self, step: Step) -> dict[str, Any]:
        return self.delta(step)

    def delta(self, step: Step) -> dict[str, Any]:
        text = "".join(part.text for part in step.parts)
        if step.choice in self._begun:
            return {"text": text}
        self._begun.add(step.choice)
        if self._echoed:
            prompt = self._echoed[step.choice // self.plan.n]
            text = (
                prompt if isinstance(prompt, str) else self.plan.tokenizer.decode(prompt)
            ) + text
        return {"text": text, **self.prompt_token_ids(step.choice)}

    def logprobs(self, choice: int, tokens: Sequence[Token]) -> dict[str, Any]:
        entries = [token_logprobs(self.plan.tokenizer, token) for token in tokens]
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {rival["token"]: rival["logprob"] for rival in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }
