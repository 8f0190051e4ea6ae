"""Writing a checkpoint again, with its experts quantised."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from leadout.backends.interface import Backend
from leadout.backends.reference.backend import ReferenceBackend
from leadout.backends.select import create_backend
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import read_json
from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from leadout.checkpoints.safetensors.index import INDEX
from leadout.checkpoints.tensors import StoredTensor
from leadout.config.engine import TensorBackendName
from leadout.errors import CheckpointError, OptionError
from leadout.models.describe import describe_model
from leadout.models.layout import ModelLayout
from leadout.quant.formats import INT8_BLOCK
from leadout.tools.convert import origin, scheme
from leadout.tools.convert.calibration import calibrate
from leadout.tools.convert.destination import RECORD, RECORD_VERSION, Destination, File
from leadout.tools.convert.encoding import QuantizedExpert
from leadout.tools.convert.patterns import ranges
from leadout.tools.convert.scales import Scales, Wanted, borrow
from leadout.tools.convert.selection import Selection, linear_modules, select
from leadout.tools.convert.shards import CopiedShard, CopiedTensor, NewShard, Piece, ShardFile
from leadout.tools.convert.sweep import Display, Tally
from leadout.tools.convert.text import DEFAULT_CONTEXT, Text

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    format: scheme.ExportFormat = "nvfp4"
    layers: Collection[int] | None = None
    # Activation and KV scales come from one of these two, or are left out.
    scales_from: Checkpoint | None = None
    calibration: Text | None = None
    backend: TensorBackendName = "auto"


def locate_safetensors(model: str, revision: str | None) -> SafetensorsCheckpoint:
    source = None if model.lower().endswith(".gguf") else locate(model, revision)
    if not isinstance(source, SafetensorsCheckpoint):
        raise OptionError(
            f"{model} is GGUF, and quantize works on safetensors; give the folder or Hub id "
            "that it was made from, or use llama.cpp's llama-quantize"
        )
    return source


def export(
    source: Checkpoint, folder: Path, recipe: ExportSettings, display: Display
) -> dict[str, Any]:
    """Returns the provenance record. All that can be refused is, before weights are downloaded."""
    lender = recipe.scales_from
    destination = Destination(folder, [source.folder, *([lender.folder] if lender else ())])
    old = source.config().section("quantization_config")
    scheme.check_extensible(source.config())
    origin.fetch_companions(source)
    headers = source.peek_headers()
    layout = describe_model(source, headers)
    if layout.is_recurrent:
        raise CheckpointError(
            f"{source} has recurrent layers, and such a model cannot be saved quantised yet; "
            "`leadout serve --quantization` converts it as it loads"
        )
    selection = select(layout, recipe.layers)
    scales, scales_origin = _scales(source, layout, selection, recipe, display)
    wanted = scales.wanted if scales else Wanted({}, {})
    if not (selection or scales):
        raise CheckpointError(
            f"there is nothing to do: {source} has no unquantised experts in these layers, and no "
            "scales are to be added; to change a format, start from the unquantised model"
        )
    converted = [module for layer in selection.values() for e in layer for module, _ in e]

    quantization = scheme.quantization_config(
        old,
        linear_modules(layout),
        converted,
        recipe.format,
        input_scales=bool(wanted.inputs),
        cache_scales=bool(wanted.caches),
    )
    config = read_json(source.folder / "config.json")
    config["quantization_config"] = (config.get("quantization_config") or {}) | quantization
    # Calibration is the likeliest step to fail, so its file is written first.
    first = [NewShard([scales])] if scales else []
    shards = _name([*first, *_shards(headers, selection, recipe)])
    sizes = {entry.name: entry.nbytes for shard in shards.values() for entry in shard.entries}
    record = {
        "version": RECORD_VERSION,
        "source": origin.describe_origin(source),
        "recipe": {
            "format": recipe.format,
            "layers": ranges(selection) or "none",
            "scales": scales_origin,
        },
        "changes": {
            "quantized_matrices": len(converted),
            "copied_tensors": len(headers) - len(_consumed(selection)),
            "activation_scales": len(converted) if wanted.inputs else 0,
            "kv_scales": 2 * len(wanted.caches),
            "source_bytes": sum(tensor.nbytes for tensor in headers.values()),
            "checkpoint_bytes": sum(sizes.values()),
        },
    }
    files = [File(name, shard.nbytes, shard.chunks) for name, shard in shards.items()]
    files += [*origin.companions(source), *_index(shards, sum(sizes.values()))]
    _announce(source, layout, quantization, selection, recipe, wanted)
    _write(source, destination, record, [*files, File.of_json("config.json", config)], display)
    return record


def _write(
    source: Checkpoint,
    destination: Destination,
    record: Mapping[str, Any],
    files: Sequence[File],
    display: Display,
) -> None:
    destination.pending(record, files, source.downloads())
    source.fetch_weights()
    with destination.claimed():
        # Once more: the download may have taken the room, or another run the folder.
        pending = destination.pending(record, files)
        if len(pending) < len(files):
            log.info("Resuming: %d of %d files are there.", len(files) - len(pending), len(files))
        if not pending:
            return
        destination.write(File.of_json(RECORD, record))
        with display("Writing") as progress:
            tally = Tally(progress, sum(file.nbytes for file in pending))
            for file in pending:
                if file is files[-1] and origin.describe_origin(source) != record["source"]:
                    raise CheckpointError(
                        f"{source} changed while it was being read; "
                        f"delete {destination.folder} and start again"
                    )
                destination.write(file, tally)


def _scales(
    source: Checkpoint,
    layout: ModelLayout,
    selection: Selection,
    recipe: ExportSettings,
    display: Display,
) -> tuple[Scales | None, dict[str, Any] | None]:
    """The scales to add, and the record of where they come from."""
    layers = enumerate(layout.layers)
    wanted = Wanted(
        inputs=selection if recipe.format == "nvfp4" else {},
        caches={index: layer for index, layer in layers if not layer.attention.cache_scales},
    )
    if (recipe.scales_from or recipe.calibration) and not (wanted.inputs or wanted.caches):
        log.warning("No scales are added: the KV scales are there, and no expert becomes NVFP4.")
    elif recipe.scales_from:
        wanted, values = borrow(source, layout, wanted, recipe.scales_from)
        lender = origin.identify(recipe.scales_from) | {"sha256": origin.digest(values)}
        return Scales(wanted, lambda: values), {"from": lender}
    elif recipe.calibration:
        context = min(DEFAULT_CONTEXT, layout.max_positions)
        sequences = recipe.calibration.sequences(source.tokenizer(), context)
        backend, tokens = create_backend(recipe.backend), sum(map(len, sequences))

        def measure() -> dict[str, float]:
            log.info("Calibrating on %d tokens, on the %s", tokens, backend.description)
            with display("Calibrating") as progress:
                return calibrate(layout, wanted, sequences, backend, progress)

        text = {"tokens": tokens, "sha256": origin.digest(sequences)}
        return Scales(wanted, measure), {"calibration": text}
    return None, None


def _consumed(selection: Selection) -> set[str]:
    return {matrix.values.name for layer in selection.values() for e in layer for _, matrix in e}


def _shards(
    headers: Mapping[str, StoredTensor], selection: Selection, recipe: ExportSettings
) -> list[ShardFile]:
    """One for each of the source's. An expert goes where its gate was."""
    consumed, backend = _consumed(selection), _converter(selection, recipe.backend)
    experts: dict[Path, list[Piece]] = defaultdict(list)
    for expert in (expert for layer in selection.values() for expert in layer):
        piece = QuantizedExpert(expert, recipe.format, backend)
        experts[expert.stored.gate.values.path].append(piece)
    by_file: dict[Path, list[StoredTensor]] = defaultdict(list)
    for tensor in headers.values():
        by_file[tensor.path].append(tensor)
    shards: list[ShardFile] = []
    for path, tensors in sorted(by_file.items()):
        copied = [tensor for tensor in tensors if tensor.name not in consumed]
        if len(copied) == len(tensors):
            shards.append(CopiedShard(tensors))
        elif pieces := [*map(CopiedTensor, copied), *experts[path]]:
            shards.append(NewShard(pieces))
    return shards


def _converter(selection: Selection, asked: str) -> Backend:
    """Always on the CPU, where the bytes are known to equal compressed-tensors'."""
    widths = {matrix.shape[1] for layer in selection.values() for matrix in layer[0].stored}
    if asked == "reference" or any(width % INT8_BLOCK for width in widths):
        return ReferenceBackend(torch.device("cpu"))
    return create_backend("cpu")


def _name(shards: Sequence[ShardFile]) -> dict[str, ShardFile]:
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, start=1)
    }


def _index(shards: Mapping[str, ShardFile], total_bytes: int) -> list[File]:
    places = {entry.name: name for name, shard in shards.items() for entry in shard.entries}
    index = {"metadata": {"total_size": total_bytes}, "weight_map": dict(sorted(places.items()))}
    return [File.of_json(INDEX, index)] if len(shards) > 1 else []


def _announce(
    source: Checkpoint,
    layout: ModelLayout,
    quantization: Mapping[str, Any],
    selection: Selection,
    recipe: ExportSettings,
    wanted: Wanted,
) -> None:
    if selection:
        log.info("Quantising %s to %s (layers: %s)", source, recipe.format, ranges(selection))
    scaled = any(group.get("input_activations") for group in quantization["config_groups"].values())
    if selection and recipe.format == "nvfp4" and scaled and not wanted.inputs:
        log.warning(
            "These layers will be weight-only (W4A16), unlike the others, and vLLM will run "
            "them on other kernels. For W4A4, give --scales-from or --calibration-text."
        )
    if wanted.caches:
        log.info(
            "With KV scales, Leadout defaults to an int8 cache and vLLM to FP8; "
            "--kv-cache-dtype bfloat16 keeps the 16-bit one."
        )
    stacked = any(experts[0].is_stacked for experts in selection.values())
    if layout.is_mixture and (stacked or quantization["format"] != "float-quantized"):
        log.info("The result is for Leadout and vLLM. transformers 5.27 misreads such experts.")
