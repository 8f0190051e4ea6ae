"""The Python API: `load` a model, then `generate` or `stream`."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypedDict, Unpack

from leadout.chat.prompt import ChatFormat
from leadout.chat.records import read_conversation
from leadout.config.engine import (
    BackendName,
    DensePrecision,
    EngineOptions,
    ExpertPrecision,
    KVCacheDtype,
)
from leadout.config.speculative import SpeculativeConfig
from leadout.engine.blocking import updates
from leadout.engine.interface import Engine, GuardMode, GuardSettings, Request, Update
from leadout.errors import RequestError
from leadout.sampling.params import SamplingParams

# Raw text, token ids, or chat messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class SamplingOptions(TypedDict, total=False):
    """As in the HTTP API. Those left out take the checkpoint's defaults."""

    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    ignore_eos: bool
    loop_guard: GuardMode
    thinking_token_budget: int


@dataclass(frozen=True)
class Completion:
    """A whole reply, or in a stream the part that one round added."""

    text: str
    token_ids: tuple[int, ...]
    # `None` on all but the last part of a stream.
    finish_reason: Literal["stop", "length"] | None
    # What the loop guard saw and did, a sentence each.
    loop_guard: tuple[str, ...] = ()


class Model:
    """Made by `load`. Calls from several threads are batched together."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._close = weakref.finalize(self, engine.close)
        self._format = ChatFormat.of(engine.info)

    def generate(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Completion:
        parts = list(self.stream(prompt, **options))
        return Completion(
            "".join(part.text for part in parts),
            tuple(token for part in parts for token in part.token_ids),
            parts[-1].finish_reason,
            tuple(event for part in parts for event in part.loop_guard),
        )

    def stream(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Iterator[Completion]:
        """Leaving the iterator early cancels the request."""
        settings: dict[str, Any] = {
            key: value for key, value in options.items() if value is not None
        }
        stop = settings.get("stop", ())
        settings["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        guard = GuardSettings(
            mode=settings.pop("loop_guard", "on"),
            thinking_budget=settings.pop("thinking_token_budget", None),
        )
        request = replace(self._request(prompt, SamplingParams(**settings)), guard=guard)
        if guard.thinking_budget not in (None, -1) and request.reasoning is None:
            raise RequestError("thinking_token_budget needs chat messages and a model that thinks")
        with closing(updates(self._engine, request)) as rounds:
            yield from map(_completion, rounds)

    def close(self) -> None:
        """Stop the engine and free its memory. Unfinished requests end with an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, prompt: Prompt, params: SamplingParams) -> Request:
        if isinstance(prompt, str):
            prompt = self._engine.info.tokenizer.encode(prompt, add_special_tokens=True)
        items: list[Any] = list(prompt)
        if not any(isinstance(item, Mapping) for item in items):
            return Request(prompt=items, params=params)
        return self._format.prompt(read_conversation(items), params, salt=b"").request


def _completion(update: Update) -> Completion:
    return Completion(
        "".join(token.text for token in update.tokens),
        tuple(token.id for token in update.tokens),
        update.finish.reason if update.finish else None,
        tuple(str(token.event) for token in update.tokens if token.event),
    )


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    backend: BackendName = "auto",
    quantization: ExpertPrecision | None = None,
    dense_precision: DensePrecision = "auto",
    kv_cache_dtype: KVCacheDtype = "auto",
    kv_cache_memory_bytes: int | None = None,
    kv_cache_dir: str | os.PathLike[str] | None = None,
    kv_cache_dir_bytes: int | None = None,
    expert_memory_bytes: int | None = None,
    max_model_len: int | None = None,
    threads: int | None = None,
    speculative_config: Mapping[str, Any] | None = None,
) -> Model:
    """Load a Hub id, a folder or a GGUF file. The options are those of `leadout serve`."""
    from leadout.loader.load import load_engine

    options = EngineOptions(
        model=os.fspath(model),
        revision=revision,
        backend=backend,
        quantization=quantization,
        dense_precision=dense_precision,
        kv_cache_dtype=kv_cache_dtype,
        kv_cache_memory_bytes=kv_cache_memory_bytes,
        kv_cache_dir=None if kv_cache_dir is None else os.fspath(kv_cache_dir),
        kv_cache_dir_bytes=kv_cache_dir_bytes,
        expert_memory_bytes=expert_memory_bytes,
        max_model_len=max_model_len,
        threads=threads,
        speculative=SpeculativeConfig.parse(speculative_config or {}),
    )
    return Model(load_engine(options))
