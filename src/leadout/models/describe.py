"""From a checkpoint to its layout."""

import logging
from collections.abc import Callable, Mapping

from leadout.checkpoints.catalog import Catalog
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.checkpoints.gguf.checkpoint import GgufCheckpoint
from leadout.checkpoints.hub import MASK_EMBEDDING
from leadout.checkpoints.quantization import check_rotation, read_quantization
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError
from leadout.models.families import dflash, granitemoe, laguna, llama, qwen3, qwen3_5
from leadout.models.families.dflash_gguf_keys import key_faults
from leadout.models.layout import DFlashLayout, ModelLayout
from leadout.models.parts import Parts

log = logging.getLogger(__name__)

Headers = Mapping[str, StoredTensor]

FAMILIES: Mapping[str, Callable[[Parts], ModelLayout]] = {
    "granitemoe": granitemoe.describe,
    "laguna": laguna.describe,
    "llama": llama.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3.describe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe,
}


def check_model(config: Config) -> None:
    """The faults that show without the weights."""
    if dflash.is_drafter(config):
        raise config.fault("this is a drafter; give it as the model of --speculative-config")
    if (model_type := config.text("model_type")) not in FAMILIES:
        raise config.fault(
            f"the architecture {model_type!r} is not supported; "
            f"the supported ones are {', '.join(FAMILIES)}"
        )
    read_quantization(config)


def describe_model(source: Checkpoint, headers: Headers | None = None) -> ModelLayout:
    """With `headers` that were read elsewhere, no weights are fetched or opened."""
    config = source.config()
    check_model(config)
    check_rotation(config)
    catalog = _catalog(source, config, headers)
    layout = FAMILIES[config.text("model_type")](Parts(config, catalog))
    catalog.finish()
    return layout


def describe_drafter(
    source: Checkpoint, target: ModelLayout, headers: Headers | None = None
) -> DFlashLayout:
    config = _checked_config(source)
    dflash.check_config(config, target)
    return _drafter(source, config, target, headers)


def describe_lone_drafter(source: Checkpoint) -> DFlashLayout:
    config = _checked_config(source)
    dflash.check_kind(config)
    return _drafter(source, config, None, None)


def drafter_config(source: Checkpoint) -> Config:
    """In its plain form. It refuses whatever would be lost on the way to the drafts."""
    config = dflash.plain_config(source.config())
    if (source.folder / MASK_EMBEDDING).exists():
        raise CheckpointError(
            f"{source} keeps its mask token's embedding in {MASK_EMBEDDING}, and pickles are never "
            f"loaded; {dflash.OTHER_DRAFTER}"
        )
    return config


def _checked_config(source: Checkpoint) -> Config:
    file = source.gguf if isinstance(source, GgufCheckpoint) else None
    if file and file.architecture == "dflash" and (faults := key_faults(file)):
        log.warning(
            "%s lacks keys, so its drafts may be poor: %s. Mend it with `leadout gguf repair`.",
            source,
            "; ".join(map(str, faults)),
        )
    return drafter_config(source)


def _drafter(
    source: Checkpoint, config: Config, target: ModelLayout | None, headers: Headers | None
) -> DFlashLayout:
    catalog = _catalog(source, config, headers)
    layout = dflash.describe(Parts(config, catalog, root=""), target)
    catalog.finish()
    return layout


def _catalog(source: Checkpoint, config: Config, headers: Headers | None) -> Catalog:
    quantization = read_quantization(config)  # which refuses before any weight is fetched
    return Catalog(source.name, source.headers() if headers is None else headers, quantization)
