"""Everything that is settled before a weight is read: files, formats, drafter and memory."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from leadout.checkpoints.config import Config
from leadout.checkpoints.files import read_json
from leadout.checkpoints.source import Source, locate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.options import EngineOptions
from leadout.errors import CheckpointError, OptionError, RequestError
from leadout.memory.cache_plan import CacheDemand, CachePlan, page_bytes
from leadout.memory.machine import DeviceMemory, gibibytes
from leadout.models.describe import describe_drafter, describe_model
from leadout.models.layout import DrafterLayout, ModelLayout
from leadout.models.precision import Conversion, matrices
from leadout.sampling.params import SamplingParams
from leadout.speculation.config import SpeculativeConfig
from leadout.speculation.pairing import paired_drafter, warn_of_bad_pair

log = logging.getLogger(__name__)

# Drafted rows in one round, over all requests. Each needs a row of logits.
MAX_DRAFT_ROWS = 128
# A copy of this many and its anchor are two full tiles of the kernels.
_COPY_DEPTH = 31
# Workspaces, logits and the server itself.
_RESERVE_BYTES = 2**29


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
    layout = describe_model(source)
    config, generation_config = Config.load(source.folder), _generation_config(source)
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
        tokenizer=Tokenizer.load(source.folder),
        generation_config=generation_config.values,
        end_tokens=_end_tokens(config, layout) | _end_tokens(generation_config, layout),
    )


def max_round_rows(options: EngineOptions) -> int:
    return options.max_num_batched_tokens + options.max_num_seqs + MAX_DRAFT_ROWS


def plan_cache(
    options: EngineOptions, resolved: Resolved, memory: DeviceMemory
) -> tuple[int, CachePlan]:
    """The context length, and the cache for it."""
    positions = resolved.layout.max_positions
    if (options.max_model_len or 0) > positions:
        raise OptionError(
            f"max_model_len is {options.max_model_len}, but this model has {positions} positions"
        )
    weights = resolved.loaded_bytes
    ceiling = min(int(options.gpu_memory_utilization * memory.total_bytes), memory.available_bytes)
    budget = ceiling - weights - _RESERVE_BYTES
    if budget < (options.kv_cache_memory_bytes or 1):
        cache = options.kv_cache_memory_bytes
        raise OptionError(
            f"the weights need {gibibytes(weights)}, workspaces {gibibytes(_RESERVE_BYTES)} and "
            f"the cache {gibibytes(cache) if cache else 'more'}, but only {gibibytes(ceiling)} may "
            "be used; try --quantization nvfp4 or --dense-precision 8bit, free some memory, or "
            "raise --gpu-memory-utilization"
        )
    budget = options.kv_cache_memory_bytes or budget
    layers = [*resolved.layout.layers, *(resolved.drafter.layers if resolved.drafter else ())]
    demand = CacheDemand(
        page_bytes=page_bytes(layers, 1 if resolved.fp8_cache else 2),
        max_model_len=options.max_model_len or positions,
        max_num_seqs=options.max_num_seqs,
        max_round_rows=max_round_rows(options),
        max_draft_tokens=draft_reach(resolved),
    )
    if (longest := demand.longest_context(budget)) < demand.max_model_len:
        shortfall = (
            f"a context of {demand.max_model_len} tokens needs {gibibytes(demand.least_bytes)} "
            f"of cache, and {gibibytes(budget)} is left for it, enough for {longest} tokens"
        )
        if options.max_model_len or longest < 2:
            raise OptionError(f"{shortfall}; lower --max-model-len or use --kv-cache-dtype fp8")
        log.warning("Using --max-model-len %d: %s.", longest, shortfall)
        demand = replace(demand, max_model_len=longest)
    take_all = options.kv_cache_memory_bytes is not None
    return demand.max_model_len, demand.plan(budget, take_all=take_all)


def draft_reach(resolved: Resolved) -> int:
    """How far past its last token a request may write. A drafter may need its whole block."""
    return max(
        resolved.max_draft_tokens, resolved.drafter.block_size - 1 if resolved.drafter else 0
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
