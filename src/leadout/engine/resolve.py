"""Everything that is settled before a weight is read: files, formats and drafter."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from leadout.checkpoints.config import Config
from leadout.checkpoints.hub_cache import CachedRepository
from leadout.checkpoints.remote import peek_headers
from leadout.checkpoints.source import Source, locate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.options import EngineOptions
from leadout.errors import CheckpointError, OptionError, RequestError
from leadout.models.describe import check_model, describe_drafter, describe_model
from leadout.models.layout import DrafterLayout, ModelLayout
from leadout.models.precision import Conversion, matrices
from leadout.sampling.params import SamplingParams
from leadout.speculation.config import SpeculativeConfig
from leadout.speculation.pairing import better_drafter, paired_drafter, warn_of_bad_pair

log = logging.getLogger(__name__)

# A copy of this many and its anchor are two full tiles of the kernels.
_COPY_DEPTH = 31


@dataclass(frozen=True, kw_only=True)
class Resolved:
    source: Source
    layout: ModelLayout
    conversion: Conversion
    drafter_source: Source | None
    drafter: DrafterLayout | None
    drafter_conversion: Conversion
    max_draft_tokens: int
    fp8_cache: bool
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    end_tokens: frozenset[int]
    # Every tensor of the target, whether or not it is used.
    tensor_count: int
    checkpoint_bytes: int

    @property
    def draft_reach(self) -> int:
        """How far past its last token a request may write. A drafter may need its whole block."""
        return max(self.max_draft_tokens, self.drafter.block_size - 1 if self.drafter else 0)

    @property
    def stored_bytes(self) -> int:
        layouts = (self.layout, self.drafter)
        return sum(matrix.nbytes for layout in layouts if layout for matrix, _ in matrices(layout))

    @property
    def loaded_bytes(self) -> int:
        pairs = ((self.layout, self.conversion), (self.drafter, self.drafter_conversion))
        return sum(
            conversion.loaded_bytes(matrix, role)
            for layout, conversion in pairs
            if layout
            for matrix, role in matrices(layout)
        )

    def under(self, options: EngineOptions) -> "Resolved":
        """The same files with other precisions, or with copy drafting in place of the drafter."""
        drafts = options.speculative.method != "ngram"
        drafter = self.drafter if drafts else None
        return replace(
            self,
            conversion=Conversion.choose(
                self.layout, options.quantization, options.dense_precision
            ),
            fp8_cache=_fp8_cache(options, self.layout),
            drafter_source=self.drafter_source if drafts else None,
            drafter=drafter,
            max_draft_tokens=_max_draft_tokens(options.speculative, drafter),
        )


def resolve(options: EngineOptions) -> Resolved:
    """Downloads no weights: the layouts name the paths that they will have."""
    source = locate(options.model, options.revision)
    log.info("Model: %s", source)
    config, generation_config = source.config(), checked_generation_config(source)
    check_model(config)
    tokenizer = source.tokenizer()
    if (options.max_model_len or 0) > (positions := config.count("max_position_embeddings")):
        raise OptionError(
            f"max_model_len is {options.max_model_len}, but this model has {positions} positions"
        )
    headers = peek_headers(source)
    layout = describe_model(source, headers)
    speculative = options.speculative
    drafter_source, drafter = _drafter(speculative, source, layout, generation_config)
    return Resolved(
        source=source,
        layout=layout,
        conversion=Conversion.choose(layout, options.quantization, options.dense_precision),
        drafter_source=drafter_source,
        drafter=drafter,
        drafter_conversion=Conversion(
            dense=None if speculative.quantization == "none" else speculative.quantization
        ),
        max_draft_tokens=_max_draft_tokens(speculative, drafter),
        fp8_cache=_fp8_cache(options, layout),
        tokenizer=tokenizer,
        generation_config=generation_config.values,
        end_tokens=end_tokens(config, layout.vocab_size)
        | end_tokens(generation_config, layout.vocab_size)
        | named_end_token(source, tokenizer),
        tensor_count=len(headers),
        checkpoint_bytes=sum(tensor.nbytes for tensor in headers.values()),
    )


def drafter_is_optional(config: SpeculativeConfig) -> bool:
    """Whether nobody asked for it, so that the server may start without it."""
    return not (config.model or config.method or config.revision)


def checked_generation_config(source: Source) -> Config:
    config = source.generation_config()
    try:
        SamplingParams().with_defaults(config.values)
    except RequestError as error:
        raise config.fault(str(error)) from None
    return config


def end_tokens(config: Config, vocab_size: int) -> frozenset[int]:
    named = config.values.get("eos_token_id", [])
    tokens = named if isinstance(named, list) else [named]
    if not all(type(token) is int and 0 <= token < vocab_size for token in tokens):
        raise config.fault(f"eos_token_id must hold token ids, not {named!r}")
    return frozenset(tokens)


def named_end_token(source: Source, tokenizer: Tokenizer) -> frozenset[int]:
    """Some fine-tunes name the end of their turn only in the tokenizer's config."""
    named = source.tokenizer_config().get("eos_token")
    text = named.get("content") if isinstance(named, dict) else named
    token = tokenizer.token_id(text) if isinstance(text, str) else None
    return frozenset(() if token is None else (token,))


def _fp8_cache(options: EngineOptions, layout: ModelLayout) -> bool:
    if options.kv_cache_dtype == "auto":
        return any(layer.attention.cache_scales for layer in layout.layers)
    return "fp8" in options.kv_cache_dtype


def _drafter(
    config: SpeculativeConfig, target: Source, layout: ModelLayout, generation_config: Config
) -> tuple[Source, DrafterLayout] | tuple[None, None]:
    if config.method in ("ngram", "none") or config.num_speculative_tokens == 0:
        return None, None
    paired = paired_drafter(target, layout, generation_config.values)
    name, revision = (config.model, None) if config.model else paired or (None, None)
    if name is None:
        if config.method == "dflash":
            raise OptionError('this model names no drafter; give "model" in --speculative-config')
        return None, None
    try:
        if revision and not config.revision:
            source = _locate_paired(name, revision, target, layout)
        else:
            source = locate(name, config.revision)
        drafter = describe_drafter(source, layout, peek_headers(source))
    except CheckpointError as error:
        if not drafter_is_optional(config):
            raise
        log.warning("Going on with copy drafting alone. The model's drafter failed: %s.", error)
        return None, None
    log.info("Drafter: %s", source)
    warn_of_bad_pair(target, layout, source)
    return source, drafter


def _locate_paired(name: str, commit: str, target: Source, layout: ModelLayout) -> Source:
    """Where the paired commit cannot be had, the cache may hold another that fits as well."""
    try:
        return locate(name, commit)
    except CheckpointError:
        for folder in CachedRepository(name).candidates(None):
            if not better_drafter(target, layout, Source(name, folder, folder.name)):
                log.warning("The drafter's commit %s is out of reach, so another is used.", commit)
                return locate(name, folder.name)
        raise


def _max_draft_tokens(config: SpeculativeConfig, drafter: DrafterLayout | None) -> int:
    if config.method == "none":
        return 0
    asked = config.num_speculative_tokens
    if drafter and not config.adaptive:
        if (asked or 0) >= drafter.block_size:
            raise OptionError(
                f"this drafter's block gives at most {drafter.block_size - 1} tokens, "
                f"so num_speculative_tokens cannot be fixed at {asked}"
            )
        return asked or drafter.block_size - 1
    return _COPY_DEPTH if asked is None else asked
