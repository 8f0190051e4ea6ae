"""Examining a target, with every check that its readable parts allow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from leadout.chat.template import ChatTemplate
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.checkpoints.gguf.checkpoint import GgufCheckpoint
from leadout.checkpoints.gguf.container import GgufFile
from leadout.checkpoints.quantization import read_quantization
from leadout.checkpoints.tensors import StoredTensor
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.loader.resolve import checked_generation_config
from leadout.models.describe import check_model, describe_model
from leadout.models.layout import ModelLayout
from leadout.tools.doctor import positions, prompts, quantization
from leadout.tools.doctor.findings import DOWNLOAD_AGAIN, Chart
from leadout.tools.doctor.gguf_keys import check_target_keys
from leadout.tools.doctor.schemes import quantization_settings
from leadout.tools.doctor.shards import read_shards
from leadout.tools.doctor.values import check_values

RESTORE = "restore the file from the revision that the weights have"
# With one of these, the layout would only fail for the same reason again.
LAYOUT_FAULTS = ("scale_missing", "rotation", "window", "unsupported")


@dataclass
class Target:
    """`None` is a part that could not be read."""

    source: Checkpoint
    config: Config | None = None
    generation: Config | None = None
    tokenizer: Tokenizer | None = None
    layout: ModelLayout | None = None


def examine_target(source: Checkpoint, chart: Chart) -> Target:
    config, goes_on = examine_config(source, check_target_keys, chart)
    target = Target(source, config)
    if not goes_on:
        return target
    with chart.checking("config", RESTORE):
        target.generation = checked_generation_config(source)
    with chart.checking("tokenizer", RESTORE):
        target.tokenizer = source.tokenizer()
    tensors = examine_weights(source, config, chart)
    if config is None:
        return target
    with chart.checking("unsupported", "use a model that docs/models.md lists"):
        check_model(config)
    for check in (positions.check_window, positions.check_rotary):
        with chart.checking("config", RESTORE):
            check(config, chart)
    _examine_prompts(target, config, chart)
    if tensors is None or chart.has(*LAYOUT_FAULTS):
        chart.notes.append("The tensors' names and shapes were not compared with the config.")
    else:
        with chart.checking("layout", "use a config and weights of one revision"):
            target.layout = describe_model(source, tensors)
    return target


def examine_config(
    source: Checkpoint, check_keys: Callable[[GgufFile, Chart], None], chart: Chart
) -> tuple[Config | None, bool]:
    """Also whether more can be read: in GGUF, all the rest is in the same header."""
    config, has_other_files = None, True
    if isinstance(source, GgufCheckpoint):
        has_other_files = False
        with chart.checking("shard_damaged", DOWNLOAD_AGAIN):
            check_keys(source.gguf, chart)
    with chart.checking("config", RESTORE):
        config = source.config()
    return config, config is not None or has_other_files


def examine_weights(
    source: Checkpoint, config: Config | None, chart: Chart
) -> Mapping[str, StoredTensor] | None:
    """Returns the tensors if all could be found."""
    if isinstance(source, GgufCheckpoint):
        return _examine_gguf(source, chart)
    return _examine_shards(source, config, chart)


def _examine_gguf(source: Checkpoint, chart: Chart) -> Mapping[str, StoredTensor] | None:
    tensors = None
    with chart.checking("layout", DOWNLOAD_AGAIN):
        tensors = source.peek_headers()
    with chart.checking("shard_damaged", DOWNLOAD_AGAIN):
        check_values(source, tensors or {}, chart)
    return tensors


def _examine_shards(
    source: Checkpoint, config: Config | None, chart: Chart
) -> Mapping[str, StoredTensor] | None:
    tensors, complete = read_shards(source, chart)
    with chart.checking("shard_damaged", DOWNLOAD_AGAIN):
        quantization.check_fused_scales(check_values(source, tensors, chart), chart)
    if config:
        with chart.checking("config", RESTORE):
            read_quantization(config)
    if config and not chart.has("unsupported"):
        with chart.checking("config", RESTORE):
            quantization.check_rotation(quantization_settings(source, config), chart)
        # A module's tensors may straddle two shards, so a lost shard would look like lost scales.
        for check in (quantization.check_modules, quantization.check_cache_scales) * complete:
            with chart.checking("config", RESTORE):
                check(quantization_settings(source, config), tensors, chart)
    return tensors if complete else None


def _examine_prompts(target: Target, config: Config, chart: Chart) -> None:
    source, tokenizer, ends = target.source, target.tokenizer, frozenset[int]()
    generation = target.generation or Config({}, "")
    if tokenizer:
        with chart.checking("config", RESTORE):
            prompts.check_vocabulary(config, tokenizer, chart)
        with chart.checking("config", RESTORE):
            ends = prompts.check_end_tokens(source, config, generation, tokenizer, chart)
    with chart.checking("template", "use the chat template that came with these weights"):
        template = ChatTemplate.of(source)
        if template.source:
            prompts.check_thinking(source, config, generation, template, chart)
            if tokenizer:
                prompts.check_turn_end(source, template, tokenizer, ends, chart)
        elif source.tokenizer_config().get("chat_template"):
            chart.fault(
                "template",
                "the chat template only includes a file that is not there",
                "pass the model's chat_template.jinja with --chat-template-file",
            )
        else:
            chart.notes.append("There is no chat template, so only plain prompts work.")
