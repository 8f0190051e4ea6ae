"""llama.cpp's own `/completion` and `/infill`, which editors call."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from leadout.chat.infill import Gap, Snippet
from leadout.server.failures import Failure
from leadout.server.limits import MAX_CHOICES, MAX_RESPONSE_FIELDS
from leadout.server.protocols.base import Fields, GenerationBody, Writer, encode
from leadout.server.protocols.completions import Prompts
from leadout.server.protocols.errors import openai_error
from leadout.server.protocols.figures import guard_report
from leadout.server.protocols.options import Items, Messages, SamplingFields
from leadout.server.requests import (
    ChoiceStep,
    Gaps,
    ParsedRequest,
    PreparedRequest,
    RawPrompts,
    Usage,
)

# llama.cpp's `infill` sampler keeps only tokens about half as likely as the best, or more.
_INFILL_MIN_P = 0.5


class _NativeBody(GenerationBody, SamplingFields):
    # 0 only fills the cache, and -1 and -2 set no limit.
    n_predict: int | None = Field(
        None, ge=-2, validation_alias=AliasChoices("n_predict", "max_tokens")
    )
    n_cmpl: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n_cmpl", "n"))
    n_indent: int = 0
    t_max_predict_ms: float = 0
    samplers: Items[str] | str = ()
    response_fields: Annotated[Items[str], Field(max_length=MAX_RESPONSE_FIELDS)] = ()
    return_tokens: bool = False

    def parsed(self, prompts: RawPrompts | Gaps) -> ParsedRequest:
        options: dict[str, object] = {
            "n_indent": max(self.n_indent, 0),
            "t_max_predict_ms": max(self.t_max_predict_ms, 0),
        }
        if self.n_predict is not None and self.n_predict >= 0:
            options["max_tokens"] = self.n_predict or 1  # the engine picks one, which is not shown
        without_effect = list(self.unknown())
        if "infill" in self.samplers and self.min_p is None:
            options["min_p"] = _INFILL_MIN_P
        elif self.samplers:
            without_effect.append("samplers")
        return ParsedRequest(
            model=self.model,
            input=prompts,
            sampling=self.sampling(None, **options),
            n=self.n_cmpl,
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            speculate=self.speculation,
            guard=self.guard(),
            without_effect=without_effect,
        )

    def writer(self, prepared: PreparedRequest, usage: Usage) -> Writer:
        return _NativeWriter(prepared, usage, self)


class NativeCompletionBody(_NativeBody):
    prompt: Prompts

    def parse(self) -> ParsedRequest:
        return self.parsed(RawPrompts(self.prompt))


class Extra(Fields):
    text: str
    filename: str = "tmp"


class InfillBody(_NativeBody):
    input_prefix: str
    input_suffix: str
    input_extra: Messages[Extra] = ()
    prompt: str = ""

    def parse(self) -> ParsedRequest:
        snippets = [Snippet(extra.filename, extra.text) for extra in self.input_extra]
        gap = Gap(self.input_prefix, self.input_suffix, self.prompt, snippets, may_cut=True)
        return self.parsed(Gaps([gap]))


class _NativeWriter(Writer):
    def __init__(self, prepared: PreparedRequest, usage: Usage, body: _NativeBody) -> None:
        super().__init__(prepared, usage)
        self._body = body
        self._is_silent = body.n_predict == 0
        self._counts = [0] * prepared.choices
        self._broke_line: set[int] = set()
        self._prompt_text = cache(
            lambda index: prepared.tokenizer.decode(prepared.prompts[index].request.prompt)
        )

    def whole(self, choices: Sequence[ChoiceStep]) -> dict[str, Any]:
        results = []
        for step in choices:
            text, tokens = self._take(step)
            results.append(self._result(step, text, tokens if self._body.return_tokens else []))
        return {"results": results}

    def sent(self, whole: dict[str, Any]) -> object:
        results = whole["results"]
        return results if results[1:] else results[0]

    def start(self) -> str:
        return ""

    def step(self, step: ChoiceStep) -> str:
        text, tokens = self._take(step)
        events = [self._head(step.choice, text, tokens) | {"stop": False}] if tokens else []
        if step.ending:
            events.append(self._result(step, "", []))
        return "".join(f"data: {encode(event)}\n\n" for event in events)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def end(self) -> str:
        return ""

    def fail(self, failure: Failure) -> str:
        return f"data: {encode(openai_error(failure))}\n\n"

    def _take(self, step: ChoiceStep) -> tuple[str, list[int]]:
        if self._is_silent:
            return "", []
        self._counts[step.choice] += len(step.tokens)
        if "\n" in (text := "".join(part.text for part in step.parts)):
            self._broke_line.add(step.choice)
        return text, [token.id for token in step.tokens]

    def _head(self, choice: int, text: str, tokens: list[int]) -> dict[str, Any]:
        return {
            "index": choice,
            "content": text,
            "tokens": tokens,
            "tokens_predicted": self._counts[choice],
            "tokens_evaluated": len(self.prepared.prompt_of(choice)),
        }

    def _result(self, step: ChoiceStep, text: str, tokens: list[int]) -> dict[str, Any]:
        assert step.ending is not None
        finish, context = step.ending.finish, self.prepared.max_model_len
        index, wanted = step.choice // self.prepared.n, self._body.response_fields
        prompt = self.prepared.prompts[index]
        length = finish.prompt_tokens + finish.completion_tokens
        word = finish.stop_reason if isinstance(finish.stop_reason, str) else ""
        is_limited = finish.reason == "length" or self._is_silent
        own = Usage(finish.prompt_tokens, finish.cached_tokens, self._counts[step.choice])
        own.add(finish)
        result = {
            **self._head(step.choice, text, tokens),
            "stop": True,
            "model": self.prepared.model,
            "generation_settings": {
                "n_ctx": context,
                "n_predict": 0 if self._is_silent else prompt.request.params.max_tokens or -1,
                "stop": prompt.request.params.stop,
            },
            "has_new_line": step.choice in self._broke_line,
            "truncated": prompt.is_truncated or length >= context,
            "stop_type": "limit" if is_limited else "word" if word else "eos",
            "stopping_word": word,
            # What the cache holds afterwards. The hits are `timings.cache_n`.
            "tokens_cached": length - 1,
            "timings": own.timings(),
            **guard_report({step.choice: step.ending}),
        }
        if not wanted or "prompt" in wanted:
            result["prompt"] = self._prompt_text(index)
        return _selected(result, wanted) if wanted else result


def _selected(result: dict[str, Any], paths: Sequence[str]) -> dict[str, Any]:
    """Each stands under its whole path, such as `timings/prompt_n`. Unknown ones are left out."""
    members = result | {
        f"{name}/{inner}": value
        for name, member in result.items()
        if isinstance(member, dict)
        for inner, value in member.items()
    }
    return {path: members[path] for path in paths if path in members}
