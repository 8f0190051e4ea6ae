"""Everything that is settled before a weight is read: files, formats and drafter."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from leadout.checkpoints.config import Config
from leadout.checkpoints.files import read_json
from leadout.checkpoints.source import Source, locate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.options import EngineOptions
from leadout.errors import CheckpointError, OptionError, RequestError
from leadout.models.describe import check_model, describe_drafter, describe_model
from leadout.models.layout import DrafterLayout, ModelLayout
from leadout.models.precision import Conversion, matrices
from leadout.sampling.params import SamplingParams
from leadout.speculation.config import SpeculativeConfig
from leadout.speculation.pairing import paired_drafter, warn_of_bad_pair

log = logging.getLogger(__name__)

# A copy of this many and its anchor are two full tiles of the kernels.
_COPY_DEPTH = 31


@dataclass(frozen=True, kw_only=True)
class Resolved:
    source: Source
    layout: ModelLayout
    conversion: Conversion
    drafter: DrafterLayout | None
    drafter_conversion: Conversion
    max_draft_tokens: int
    fp8_cache: bool
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    end_tokens: frozenset[int]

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


def resolve(options: EngineOptions) -> Resolved:
    source = locate(options.model, options.revision)
    log.info("Model: %s", source)
    # What can be refused without the weights is refused before they are downloaded.
    config, generation_config = Config.load(source.folder), _generation_config(source)
    check_model(config)
    tokenizer = Tokenizer.load(source.folder)
    if (options.max_model_len or 0) > (positions := config.count("max_position_embeddings")):
        raise OptionError(
            f"max_model_len is {options.max_model_len}, but this model has {positions} positions"
        )
    layout = describe_model(source)
    speculative = options.speculative
    drafter = _drafter(speculative, source, layout, generation_config)
    scaled = any(layer.attention.cache_scales for layer in layout.layers)
    return Resolved(
        source=source,
        layout=layout,
        conversion=Conversion.choose(layout, options.quantization, options.dense_precision),
        drafter=drafter,
        drafter_conversion=Conversion(
            dense=None if speculative.quantization == "none" else speculative.quantization
        ),
        max_draft_tokens=_max_draft_tokens(speculative, drafter),
        fp8_cache=scaled if options.kv_cache_dtype == "auto" else "fp8" in options.kv_cache_dtype,
        tokenizer=tokenizer,
        generation_config=generation_config.values,
        end_tokens=_end_tokens(config, layout)
        | _end_tokens(generation_config, layout)
        | _named_end_token(source, tokenizer),
    )


def _generation_config(source: Source) -> Config:
    path = source.folder / "generation_config.json"
    config = Config(read_json(path, optional=True), str(path))
    try:
        SamplingParams().with_defaults(config.values)
    except RequestError as error:
        raise config.fault(str(error)) from None
    return config


def _end_tokens(config: Config, layout: ModelLayout) -> frozenset[int]:
    named = config.values.get("eos_token_id", [])
    tokens = named if isinstance(named, list) else [named]
    if not all(type(token) is int and 0 <= token < layout.vocab_size for token in tokens):
        raise config.fault(f"eos_token_id must hold token ids, not {named!r}")
    return frozenset(tokens)


def _named_end_token(source: Source, tokenizer: Tokenizer) -> frozenset[int]:
    """Some fine-tunes name the end of their turn only in the tokenizer's config."""
    named = read_json(source.folder / "tokenizer_config.json", optional=True).get("eos_token")
    text = named.get("content") if isinstance(named, dict) else named
    token = tokenizer.token_id(text) if isinstance(text, str) else None
    return frozenset(() if token is None else (token,))


def _drafter(
    config: SpeculativeConfig, target: Source, layout: ModelLayout, generation_config: Config
) -> DrafterLayout | None:
    if config.method in ("ngram", "none") or config.num_speculative_tokens == 0:
        return None
    paired = paired_drafter(target, layout, generation_config.values)
    name, revision = (config.model, None) if config.model else paired or (None, None)
    if name is None:
        if config.method == "dflash":
            raise OptionError('this model names no drafter; give "model" in --speculative-config')
        return None
    try:
        source = locate(name, config.revision or revision)
        drafter = describe_drafter(source, layout)
    except CheckpointError as error:
        if config.model or config.method:
            raise
        log.warning("Going on with copy drafting alone. The model's drafter failed: %s.", error)
        return None
    log.info("Drafter: %s", source)
    warn_of_bad_pair(target, layout, source)
    return drafter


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
