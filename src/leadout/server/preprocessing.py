"""Preparing a parsed request: defaults, templating, tokenising and the checks on the result."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Literal

from leadout.chat.conversation import Conversation
from leadout.chat.infill import InfillFormat
from leadout.chat.parser import ReplySyntax
from leadout.chat.prompt import ChatFormat, Prompt
from leadout.chat.repeats import is_stuck, nudged
from leadout.checkpoints.tokenizer import TooManyTokensError
from leadout.engine.interface import EngineInfo, GuardEvent, GuardSettings, Request
from leadout.errors import RequestError
from leadout.sampling.params import SamplingParams, inherited
from leadout.server.failures import Failure, PromptTooLong
from leadout.server.limits import MAX_CHOICES, MAX_PROMPT_LOGPROBS
from leadout.server.requests import Gaps, ParsedRequest, PreparedRequest, RawPrompts
from leadout.server.settings import GENERATION_KEYS, ServerSettings

log = logging.getLogger(__name__)

# `/tokenize` and `/detokenize` take this many tokens, however short the context.
_ALWAYS_CONVERTED = 2**17
# The thinking budget that each effort stands for, where the template takes no effort itself.
_EFFORTS = {"minimal": 512, "low": 2048, "medium": 8192, "high": 32768, "xhigh": -1, "max": -1}


class Preprocessor:
    """Its methods take time in proportion to the prompt, so they run off the event loop."""

    def __init__(self, settings: ServerSettings, info: EngineInfo) -> None:
        self._info = info
        self._names = settings.served_model_names
        self._chat = ChatFormat.of(
            info,
            settings.chat_template,
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
            template_kwargs=settings.default_chat_template_kwargs,
            hand_over=settings.reasoning_budget_message,
        )
        self._settings = settings
        # Clients count the tokens of a text that is too long, to learn how much to cut.
        self._most_converted = max(2 * info.max_model_len, _ALWAYS_CONVERTED)
        self._efforts = _EFFORTS if self._chat.unused({"reasoning_effort": ""}) else {}
        # The engine applies the checkpoint's own defaults, to options that are still unset.
        self._defaults = settings.sampling_defaults

        log.info(
            "Tool-call parser: %s; reasoning parser: %s",
            self._chat.tool_call_parser,
            self._chat.reasoning_parser,
        )
        if keys := sorted(settings.override_generation_config.keys() - GENERATION_KEYS.keys()):
            log.warning("Generation settings that have no effect: %s", ", ".join(keys))
        if settings.reasoning_budget not in (None, -1) and self._chat.reasoning_parser == "none":
            log.warning("--reasoning-budget has no effect without a reasoning parser.")
        if keys := self._chat.unused(settings.default_chat_template_kwargs):
            log.warning("Template arguments that this template never reads: %s", ", ".join(keys))

    @property
    def chat_template(self) -> str:
        return self._chat.template.source

    @property
    def max_model_len(self) -> int:
        return self._info.max_model_len

    def restores(self, wish: bool | None = None) -> bool:
        """Whether dropped reasoning is put back, given what a request says of that."""
        wanted = self._settings.restore_reasoning if wish is None else wish
        return wanted and self._chat.reasoning_parser != "none"

    def first_with_reasoning(self, conversation: Conversation, parsed: ParsedRequest) -> int:
        """A place among the messages as they were sent, which a nudge would rearrange."""
        arguments = self._adjusted(conversation, parsed).template_kwargs
        return (
            self._chat.first_with_reasoning(replace(conversation, template_kwargs=arguments)) or 0
        )

    def check_model(self, name: str | None) -> None:
        if name and name not in self._names:
            raise Failure(
                404,
                f"the model {name!r:.200} does not exist; this server has {', '.join(self._names)}",
                code="model_not_found",
                param="model",
            )

    def prepare(self, parsed: ParsedRequest) -> PreparedRequest:
        self.check_model(parsed.model)
        params = self._params(parsed)
        guard = self._guard(parsed)
        without_effect = list(parsed.without_effect)
        if "repeat_penalty" in parsed.sampling and not params.uses_repeat_penalty:
            without_effect.append("repeat_penalty")
        if isinstance(parsed.input, Conversation):
            conversation = self._adjusted(parsed.input, parsed)
            most, scope = self._info.max_model_len, _reuse_scope(parsed)
            with self._refusing_oversized():
                prompts = [self._chat.prompt(conversation, params, most, scope)]
            if guard.mode != "off" and is_stuck(parsed.input):
                action: Literal["nudged", "reported"] = (
                    "nudged" if self._nudges(parsed) else "reported"
                )
                event = GuardEvent("repeated_call", "history", action, 0)
                prompts = [replace(prompts[0], event=event)]
        else:
            prompts = self._raw_prompts(parsed.input, parsed.n, params)
        for index, prompt in enumerate(prompts):
            self._check_length(prompt.request.prompt)
            request = replace(
                prompt.request,
                reuse_cached_prefix=parsed.reuse_cached_prefix,
                cache_salt=parsed.salt,
                speculate=parsed.speculate,
                guard=guard,
            )
            prompts[index] = replace(prompt, request=request)
            without_effect += [*prompt.without_effect, *self._idle_wishes(parsed, request)]
            if request.params.grammar and request.params.ignore_eos:
                without_effect.append("ignore_eos")  # a finished grammar allows nothing else
        _check_scores(prompts, parsed.n, params.prompt_logprobs)
        return PreparedRequest(
            model=self._names[0],
            tokenizer=self._info.tokenizer,
            prompts=prompts,
            n=parsed.n,
            without_effect=sorted(set(without_effect)),
            max_model_len=self._info.max_model_len,
            max_draft_tokens=self._info.max_draft_tokens,
            force_include_usage=self._settings.force_include_usage,
        )

    def tokenize(self, parsed: ParsedRequest) -> list[int]:
        """The tokens of a request's one prompt, which need not fit the context."""
        self.check_model(parsed.model)
        if isinstance(parsed.input, RawPrompts):
            prompt = parsed.input.prompts[0]
            return self._encode(prompt, parsed.input.add_special_tokens, self._most_converted)
        assert isinstance(parsed.input, Conversation)
        text = self._chat.render(self._adjusted(parsed.input, parsed))
        with self._refusing_oversized():
            return self._chat.encode(text, self._most_converted, _reuse_scope(parsed))

    def render(self, parsed: ParsedRequest) -> str:
        assert isinstance(parsed.input, Conversation)
        return self._chat.plain_text(self._adjusted(parsed.input, parsed))

    def detokenize(self, tokens: Sequence[int]) -> str:
        if len(tokens) > (most := max(self._info.max_model_len, _ALWAYS_CONVERTED)):
            raise RequestError(f"at most {most:,} tokens can be turned into text")
        self.check_tokens(tokens)
        return self._info.tokenizer.decode_long(tokens)

    def check_tokens(self, tokens: Sequence[int]) -> None:
        size = self._info.tokenizer.size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            stray = next(token for token in tokens if not 0 <= token < size)
            raise RequestError(f"token id {stray} is outside the vocabulary of {size} tokens")

    @cached_property
    def _infill(self) -> InfillFormat:
        return InfillFormat(self._info.tokenizer, self._info.max_model_len)

    def _params(self, parsed: ParsedRequest) -> SamplingParams:
        options = {**inherited(self._defaults, parsed.sampling), **parsed.sampling}
        if "max_tokens" not in parsed.sampling and options.get("max_tokens"):
            options["max_tokens"] = max(options["max_tokens"], options.get("min_tokens", 0))
        params = SamplingParams(**options)
        self.check_tokens([*params.logit_bias, *params.stop_token_ids])
        return params

    def _guard(self, parsed: ParsedRequest) -> GuardSettings:
        budget, effort = parsed.guard.budget, parsed.reasoning_effort
        if budget is None:
            # Agents send an effort unasked, so it must not lift the server's budget.
            stated = [] if (own := self._settings.reasoning_budget) is None else [own]
            if effort and (effort in self._efforts or not self._efforts):
                stated.append(self._efforts.get(effort, -1))  # a template may take it instead
            budget = min((each for each in stated if each >= 0), default=-1 if stated else None)
        return GuardSettings(
            mode=parsed.guard.mode or self._settings.loop_guard, thinking_budget=budget
        )

    def _nudges(self, parsed: ParsedRequest) -> bool:
        wanted = self._settings.loop_nudge if parsed.guard.nudge is None else parsed.guard.nudge
        return wanted and self._guard(parsed).mode != "off"

    def _idle_wishes(self, parsed: ParsedRequest, request: Request) -> list[str]:
        """The fields about loops and thinking that change nothing for this request."""
        traced = request.params.trace_decode_token_ids is not None
        wishes, thinks = parsed.guard, request.reasoning is not None and not traced
        budgeted = wishes.budget is not None
        idle = {
            wishes.budget_field: not thinks and budgeted and wishes.budget != -1,
            "reasoning_effort": parsed.reasoning_effort in self._efforts
            and (budgeted or not thinks),
            "loop_guard": (request.params.ignore_eos and wishes.mode not in (None, "off"))
            or (traced and wishes.mode in ("on", "stop")),
            "loop_nudge": wishes.nudge
            and not (self._nudges(parsed) and isinstance(parsed.input, Conversation)),
        }
        return [name for name, is_idle in idle.items() if is_idle]

    def _adjusted(self, conversation: Conversation, parsed: ParsedRequest) -> Conversation:
        if self._nudges(parsed):
            conversation = nudged(conversation)
        effort = parsed.reasoning_effort
        if effort is None:
            return conversation
        given, hint = conversation.template_kwargs, dict[str, object]()
        if effort != "none" and effort not in self._efforts:
            hint["reasoning_effort"] = effort
        # As in vLLM, an effort also switches thinking, unless the request does that itself.
        switches = effort == "none" or not self._chat.unused({"enable_thinking": True})
        if switches and not given.keys() & {"enable_thinking", "thinking"}:
            hint["enable_thinking"] = effort != "none"
        return replace(conversation, template_kwargs={**hint, **given})

    def _raw_prompts(self, raw: RawPrompts | Gaps, n: int, params: SamplingParams) -> list[Prompt]:
        if len(raw.prompts) * n > MAX_CHOICES:
            raise RequestError(
                f"{len(raw.prompts)} prompts with n={n} exceed the limit of {MAX_CHOICES} choices"
            )
        if isinstance(raw, Gaps):
            with self._refusing_oversized():
                return [self._infill.prompt(gap, params) for gap in raw.prompts]
        prompts, most = [], self._info.max_model_len
        for prompt in raw.prompts:
            self._check_length(tokens := self._encode(prompt, raw.add_special_tokens, most))
            prompts.append(
                Prompt(request=Request(prompt=tokens, params=params), syntax=ReplySyntax())
            )
        return prompts

    def _encode(
        self, prompt: str | Sequence[int], add_special_tokens: bool, most: int
    ) -> list[int]:
        if not isinstance(prompt, str):
            self.check_tokens(prompt)
            return list(prompt)
        with self._refusing_oversized():
            tokenizer = self._info.tokenizer
            return tokenizer.encode(prompt, add_special_tokens=add_special_tokens, most=most)

    @contextmanager
    def _refusing_oversized(self) -> Iterator[None]:
        try:
            yield
        except TooManyTokensError as error:
            raise PromptTooLong(error.estimate, self.max_model_len, is_estimate=True) from None

    def _check_length(self, tokens: Sequence[int]) -> None:
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) >= self._info.max_model_len:
            raise PromptTooLong(len(tokens), self.max_model_len)


def _reuse_scope(parsed: ParsedRequest) -> bytes | None:
    return parsed.salt if parsed.reuse_cached_prefix else None


def _check_scores(prompts: Sequence[Prompt], n: int, rivals: int | None) -> None:
    if rivals is None:
        return
    count = sum(len(prompt.request.prompt) for prompt in prompts) * n * (1 + rivals)
    if count > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"the prompts would have {count:,} log-probabilities, and the limit is "
            f"{MAX_PROMPT_LOGPROBS:,}; ask for fewer a token, or send fewer prompts at once"
        )
