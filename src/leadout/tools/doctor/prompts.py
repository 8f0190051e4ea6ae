"""Whether the tokenizer, the end tokens and the chat template agree."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from leadout.chat.template import ChatTemplate
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.checkpoints.gguf.checkpoint import GgufCheckpoint
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.loader.resolve import end_tokens, named_end_token
from leadout.tools.doctor.findings import Chart

_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Goodbye"}
_THINKING = "enable_thinking"
# vLLM's parsers look for these in text from which special tokens have been removed.
_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class _Advice(NamedTuple):
    """For the files of a checkpoint, and for the engine that usually serves them."""

    add_end_token: str
    mark_special: str
    template_flag: str
    served_by_vllm: bool


_FOR_SAFETENSORS = _Advice(
    "add {} to eos_token_id in generation_config.json",
    'set "special": true for it in tokenizer.json and tokenizer_config.json',
    "--default-chat-template-kwargs",
    served_by_vllm=True,
)
_FOR_GGUF = _Advice(
    "set tokenizer.ggml.eot_token_id to {}, or convert the file again",
    "convert the file again from a later revision, so that its token type is CONTROL",
    "--chat-template-kwargs",
    served_by_vllm=False,
)


def check_vocabulary(config: Config, tokenizer: Tokenizer, chart: Chart) -> None:
    last, size = max(tokenizer.inner.get_vocab().values(), default=0), config.count("vocab_size")
    if last >= size:
        chart.fault(
            "vocabulary",
            f"the tokenizer has ids up to {last:,}, but the model's vocab_size is {size:,}",
            "use the tokenizer that came with these weights",
        )
    if config.text("model_type", "") != "laguna":
        return
    if hidden := [text for text in _MARKUP if tokenizer.token_id(text) in tokenizer.special_ids]:
        chart.warn(
            "markup_special",
            f"{', '.join(hidden)} count as special, so engines drop them before their reasoning "
            "and tool-call parsers see them",
            "use the tokenizer files of a later revision",
        )


def check_end_tokens(
    source: Checkpoint, config: Config, generation: Config, tokenizer: Tokenizer, chart: Chart
) -> frozenset[int]:
    """Returns those at which every engine stops: vLLM reads config.json's only as a fallback."""
    size = config.count("vocab_size")
    stated = end_tokens(config, size) | end_tokens(generation, size)
    named = named_end_token(source, tokenizer)
    effective = named | end_tokens(generation if "eos_token_id" in generation else config, size)
    if not stated | named:
        chart.fault(
            "end_token_missing",
            "no end token is named, so a reply ends only at its length limit",
            _advice(source).add_end_token.format("the id of the token that ends a turn"),
        )
    elif lost := sorted(stated - effective):
        chart.fault(
            "end_token_missing",
            f"config.json ends a reply at {_spelled(lost, tokenizer)}, but generation_config.json, "
            "which overrides it, does not",
            _advice(source).add_end_token.format(", ".join(map(str, lost))),
        )
    described = source.tokenizer_config().get("added_tokens_decoder")
    plain = [
        token
        for token in sorted(stated | named)
        if token not in tokenizer.special_ids or (token not in named and _denied(described, token))
    ]
    if plain:
        chart.fault(
            "end_token_not_special",
            f"{_spelled(plain, tokenizer)} ends a reply but is not marked special, so its text can "
            "show at the end of replies and pass into the history",
            _advice(source).mark_special,
        )
    return stated | named


def check_turn_end(
    source: Checkpoint,
    template: ChatTemplate,
    tokenizer: Tokenizer,
    ends: frozenset[int],
    chart: Chart,
) -> None:
    text = template.render([_QUESTION, _ANSWER], add_generation_prompt=False)
    closing = tokenizer.encode(text.rpartition(_ANSWER["content"])[2], add_special_tokens=False)
    added = tokenizer.inner.get_added_tokens_decoder()
    marks = [token for token in closing if token in added]
    if ends and marks and marks[0] not in ends and _ANSWER["content"] in text:
        chart.fault(
            "end_token_missing",
            f"the chat template ends a turn with {_spelled(marks[:1], tokenizer)}, which is not an "
            "end token, so the model talks on past its answer",
            _advice(source).add_end_token.format(str(marks[0])),
        )


def check_thinking(
    source: Checkpoint, config: Config, generation: Config, template: ChatTemplate, chart: Chart
) -> None:
    stated = generation.section("default_chat_template_kwargs").values.get(_THINKING)
    default, on, off = (
        template.render([_QUESTION], template_kwargs=arguments)
        for arguments in ({}, {_THINKING: True}, {_THINKING: False})
    )
    if on == off:
        if stated is not None:
            chart.warn(
                "thinking_default",
                f"generation_config.json sets {_THINKING}, but the chat template ignores it",
                "use the chat template that came with these weights",
            )
        return
    thinks, wanted = default == on, default == on if stated is None else bool(stated)
    advice = _advice(source)
    remedy = f"""start with {advice.template_flag} '{{"{_THINKING}": {str(wanted).lower()}}}'"""
    leak = "vLLM's parser assumes that it is off, and puts the reasoning and </think> in content"
    if wanted != thinks:
        chart.warn(
            "thinking_default",
            f"thinking is {_state(wanted)} by default in generation_config.json and "
            f"{_state(thinks)} in the chat template, so it depends on the engine",
            remedy,
        )
    elif thinks and config.text("model_type", "") == "laguna" and advice.served_by_vllm:
        if stated is None:
            problem = f"the chat template turns thinking on and nothing else says so: {leak}"
            chart.warn("thinking_default", problem, remedy)
        else:
            chart.notes.append(f"Thinking is on by default. Unless you {remedy}, {leak}.")


def _denied(described: Any, token: int) -> bool:
    """transformers takes this table of tokenizer_config.json over tokenizer.json."""
    entry = described.get(str(token)) if isinstance(described, Mapping) else None
    return isinstance(entry, Mapping) and entry.get("special") is False


def _advice(source: Checkpoint) -> _Advice:
    return _FOR_GGUF if isinstance(source, GgufCheckpoint) else _FOR_SAFETENSORS


def _spelled(tokens: list[int], tokenizer: Tokenizer) -> str:
    return ", ".join(f"token {token} ({tokenizer.inner.id_to_token(token)})" for token in tokens)


def _state(thinks: bool) -> str:
    return "on" if thinks else "off"
