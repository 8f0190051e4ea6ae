"""Finding a model and its drafter, and reading all of them but their weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.checkpoints.hub_cache import CachedRepository
from leadout.checkpoints.locate import locate
from leadout.checkpoints.room import Download
from leadout.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.errors import CheckpointError, OptionError, RequestError
from leadout.loader.weights import Alike, group_alike
from leadout.models.describe import check_model, describe_drafter, describe_model
from leadout.models.layout import DrafterLayout, ModelLayout
from leadout.sampling.params import SamplingParams
from leadout.speculation.pairing import better_drafter, paired_drafter, warn_of_bad_pair

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DrafterFiles:
    source: Checkpoint
    layout: DrafterLayout

    @cached_property
    def matrix_groups(self) -> Sequence[Alike]:
        return group_alike(self.layout)


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """What the checkpoints say. No option about memory or precision changes it."""

    source: Checkpoint
    layout: ModelLayout
    drafter: DrafterFiles | None
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    end_tokens: frozenset[int]
    # Every tensor of the target, whether or not it is used.
    tensor_count: int
    checkpoint_bytes: int

    @cached_property
    def matrix_groups(self) -> Sequence[Alike]:
        return group_alike(self.layout)

    def downloads(self, *, drafter: bool = True) -> list[Download]:
        """The weights that are still missing."""
        other = self.other_source if drafter else None
        return self.source.downloads() + (other.downloads() if other else [])

    @property
    def other_source(self) -> Checkpoint | None:
        """The drafter's checkpoint, unless that is the model's own."""
        source = self.drafter.source if self.drafter else None
        return None if source is self.source else source


def resolve(options: EngineOptions) -> ModelFiles:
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
    headers = source.peek_headers()
    layout = describe_model(source, headers)
    return ModelFiles(
        source=source,
        layout=layout,
        drafter=_drafter(options.speculative, source, layout, generation_config),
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


def checked_generation_config(source: Checkpoint) -> Config:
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


def named_end_token(source: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    """Some fine-tunes name the end of their turn only in the tokenizer's config."""
    named = source.tokenizer_config().get("eos_token")
    text = named.get("content") if isinstance(named, dict) else named
    token = tokenizer.token_id(text) if isinstance(text, str) else None
    return frozenset(() if token is None else (token,))


def _drafter(
    config: SpeculativeConfig, target: Checkpoint, layout: ModelLayout, generation_config: Config
) -> DrafterFiles | None:
    if config.method in ("ngram", "none") or config.num_speculative_tokens == 0:
        return None
    paired = paired_drafter(target, layout, generation_config.values)
    name, revision = (config.model, None) if config.model else paired or (None, None)
    if config.method == "mtp" or (layout.mtp and name is None and config.method is None):
        return _own_head(config, target, layout)
    if name is None:
        if config.method == "dflash":
            raise OptionError('this model names no drafter; give "model" in --speculative-config')
        return None
    try:
        if revision and not config.revision:
            source = _locate_paired(name, revision, target, layout)
        else:
            source = locate(name, config.revision, drafter=True)
        drafter = describe_drafter(source, layout, source.peek_headers())
        source.downloads()  # the plan needs them, and must not fail for an optional drafter
    except CheckpointError as error:
        if not drafter_is_optional(config):
            raise
        log.warning("Going on with ngram drafting alone. The model's drafter failed: %s.", error)
        return None
    log.info("Drafter: %s", source)
    warn_of_bad_pair(target, layout, source)
    return DrafterFiles(source, drafter)


def _own_head(config: SpeculativeConfig, target: Checkpoint, layout: ModelLayout) -> DrafterFiles:
    if config.model not in (None, target.name):
        raise OptionError(
            f"the method 'mtp' drafts with the model's own head, and takes no other model, such as "
            f"{config.model}"
        )
    if not layout.mtp:
        raise OptionError(
            f"{target} has no MTP head; leave out the speculative method, or use a checkpoint that "
            "has kept its head"
        )
    log.info("Drafter: the model's own MTP head")
    return DrafterFiles(target, layout.mtp)


def _locate_paired(name: str, commit: str, target: Checkpoint, layout: ModelLayout) -> Checkpoint:
    """Where the paired commit cannot be had, the cache may hold another that fits as well."""
    try:
        return locate(name, commit)
    except CheckpointError:
        for folder in CachedRepository(name).candidates(None):
            if not better_drafter(target, layout, SafetensorsCheckpoint(name, folder, folder.name)):
                log.warning("The drafter's commit %s is out of reach, so another is used.", commit)
                return locate(name, folder.name)
        raise
