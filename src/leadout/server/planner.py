"""From a job to engine requests: defaults, templating, tokenising and the checks on the result."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from leadout.chat.conversation import Conversation
from leadout.chat.parser import ReplySyntax
from leadout.chat.prompt import ChatFormat, Prompt
from leadout.chat.template import ChatTemplate
from leadout.engine.interface import EngineInfo, Request
from leadout.errors import RequestError
from leadout.sampling.params import SamplingParams
from leadout.server.failures import Failure, prompt_too_long
from leadout.server.job import Job, Plan, RawPrompts
from leadout.server.limits import MAX_CHOICES
from leadout.server.settings import GENERATION_KEYS, ServerSettings

log = logging.getLogger(__name__)

_PIECE_CHARACTERS = 2**18


class Planner:
    """Its methods take time in proportion to the prompt, so they run off the event loop."""

    def __init__(self, settings: ServerSettings, info: EngineInfo) -> None:
        self._info = info
        self._names = settings.served_model_names
        self._chat = ChatFormat(
            ChatTemplate.load(info.folder, settings.chat_template),
            info.tokenizer,
            info.generation_config,
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
            template_kwargs=settings.default_chat_template_kwargs,
        )
        # The engine applies the checkpoint's own defaults, to options that are still unset.
        self._defaults = settings.sampling_defaults

        log.info(
            "Tool-call parser: %s; reasoning parser: %s",
            self._chat.tool_call_parser,
            self._chat.reasoning_parser,
        )
        if keys := sorted(settings.override_generation_config.keys() - GENERATION_KEYS.keys()):
            log.warning("Generation settings that have no effect: %s", ", ".join(keys))
        if keys := self._chat.unused(settings.default_chat_template_kwargs):
            log.warning("Template arguments that this template never reads: %s", ", ".join(keys))

    def check_model(self, name: str | None) -> None:
        if name and name not in self._names:
            raise Failure(
                404,
                f"the model {name!r:.200} does not exist; this server has {', '.join(self._names)}",
                code="model_not_found",
                param="model",
            )

    def plan(self, job: Job) -> Plan:
        self.check_model(job.model)
        params = self._params(job)
        without_effect = list(job.without_effect)
        if isinstance(job.input, Conversation):
            conversation = self._with_effort(job.input, job.reasoning_effort)
            text = self._chat.render(conversation)
            self._refuse_oversized(text)
            prompts = [self._chat.prompt(conversation, text, params)]
        else:
            prompts = self._raw_prompts(job.input, job.n, params)
        for index, prompt in enumerate(prompts):
            self._check_length(prompt.request.prompt)
            request = replace(prompt.request, reuse_cached_prefix=job.reuse_cached_prefix)
            prompts[index] = replace(prompt, request=request)
            without_effect += prompt.without_effect
            if request.params.grammar and request.params.ignore_eos:
                without_effect.append("ignore_eos")  # a finished grammar allows nothing else
        return Plan(
            model=self._names[0],
            tokenizer=self._info.tokenizer,
            prompts=prompts,
            n=job.n,
            without_effect=sorted(set(without_effect)),
            max_draft_tokens=self._info.max_draft_tokens,
        )

    def tokenize(self, job: Job) -> list[int]:
        """The tokens of a job's one prompt, which need not fit the context."""
        self.check_model(job.model)
        if isinstance(job.input, RawPrompts):
            return self._encode(job.input.prompts[0], job.input.add_special_tokens)
        text = self._chat.render(self._with_effort(job.input, job.reasoning_effort))
        return self._encode(text, add_special_tokens=False)

    def check_tokens(self, tokens: Sequence[int]) -> None:
        size = self._info.tokenizer.size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            stray = next(token for token in tokens if not 0 <= token < size)
            raise RequestError(f"token id {stray} is outside the vocabulary of {size} tokens")

    def _params(self, job: Job) -> SamplingParams:
        options = {**self._defaults, **job.sampling}
        if "max_tokens" not in job.sampling and options.get("max_tokens"):
            options["max_tokens"] = max(options["max_tokens"], options.get("min_tokens", 0))
        params = SamplingParams(**options)
        self.check_tokens([*params.logit_bias, *params.stop_token_ids])
        return params

    def _with_effort(self, conversation: Conversation, effort: str | None) -> Conversation:
        if effort is None:
            return conversation
        hint = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        return replace(conversation, template_kwargs={**hint, **conversation.template_kwargs})

    def _raw_prompts(self, raw: RawPrompts, n: int, params: SamplingParams) -> list[Prompt]:
        if len(raw.prompts) * n > MAX_CHOICES:
            raise RequestError(
                f"{len(raw.prompts)} prompts with n={n} exceed the limit of {MAX_CHOICES} choices"
            )
        return [
            Prompt(
                request=Request(prompt=self._encode(prompt, raw.add_special_tokens), params=params),
                syntax=ReplySyntax(),
            )
            for prompt in raw.prompts
        ]

    def _encode(self, prompt: str | Sequence[int], add_special_tokens: bool) -> list[int]:
        if not isinstance(prompt, str):
            self.check_tokens(prompt)
            return list(prompt)
        self._refuse_oversized(prompt)
        return self._info.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def _refuse_oversized(self, text: str) -> None:
        """Tokenising takes a hundred times the text's size in memory, which a full machine lacks.

        So a text that may be far beyond the context is first counted in pieces.
        """
        limit = self._info.max_model_len
        if len(text) <= max(_PIECE_CHARACTERS, 8 * limit):
            return
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self._info.tokenizer.encode(piece, add_special_tokens=False))
            if count > 2 * limit:
                raise prompt_too_long(f"about {count * len(text) // (start + len(piece))}", limit)

    def _check_length(self, tokens: Sequence[int]) -> None:
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) >= self._info.max_model_len:
            raise prompt_too_long(str(len(tokens)), self._info.max_model_len)
