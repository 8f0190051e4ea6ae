"""`leadout quantize`."""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from leadout.cli.flags import values
from leadout.cli.flags.parser import Flag, Parser
from leadout.cli.terminal import loading_progress
from leadout.config.choices import choices, in_words
from leadout.config.engine import TensorBackendName
from leadout.errors import OptionError
from leadout.tools.convert.text import DEFAULT_TOKENS, Text

SUMMARY = "Write a checkpoint with its experts in NVFP4 or FP8, as compressed-tensors."

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


def _layers(value: str) -> frozenset[int]:
    layers: set[int] = set()
    for item in () if value.lower() == "none" else value.replace(" ", "").split(","):
        match = _RANGE.fullmatch(item)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"must be numbers and rising ranges, as in 3,40-47, not {value!r}")
        layers.update(span)
    return frozenset(layers)


_OPERANDS = (
    Flag("SRC", values.location, "a folder of safetensors, or a Hub id"),
    Flag("DST", values.location, "a new folder; the same command resumes in it after a stop"),
)
_WEIGHTS = (
    Flag(
        "--format",
        values.choice({"nvfp4": "nvfp4", "fp8": "fp8", "8bit": "fp8"}),
        "nvfp4 (the default) or fp8",
    ),
    Flag("--layers", _layers, "such as 40-47, counted from 0, or none; all by default"),
    Flag("--revision", help="SRC's branch, tag or commit on the Hub"),
    Flag("--json", values.boolean, "print the provenance record as JSON"),
)
_SCALES = (
    Flag("--scales-from", values.location, "take them from another revision: a folder or Hub id"),
    Flag("--scales-revision", help="its branch, tag or commit on the Hub"),
    Flag("--calibration-text", values.location, "measure them on this text file"),
    Flag("--max-tokens", values.integer, f"how much of it to use ({DEFAULT_TOKENS} by default)"),
    Flag(
        "--backend",
        values.one_of(choices(TensorBackendName)),
        f"{in_words(choices(TensorBackendName))}, to run that text on",
    ),
)


def parser() -> Parser:
    sections = {"weights": _WEIGHTS, "activation and KV scales (none by default)": _SCALES}
    return Parser("leadout quantize", SUMMARY, sections, _OPERANDS)


def run(words: Sequence[str]) -> None:
    given = parser().parse(words).settings()
    if "scales_from" in given and "calibration_text" in given:
        raise OptionError("give either --scales-from or --calibration-text")
    if "scales_revision" in given and "scales_from" not in given:
        raise OptionError("--scales-revision needs --scales-from")
    if "max_tokens" in given and "calibration_text" not in given:
        raise OptionError("--max-tokens needs --calibration-text")
    if given.get("backend") == "cuda" and "calibration_text" not in given:
        raise OptionError(
            "--backend cuda needs --calibration-text; weights are converted on the CPU"
        )
    text = None
    if path := given.get("calibration_text"):
        text = Text.read(Path(path), given.get("max_tokens", DEFAULT_TOKENS))

    # Imported late: it brings in torch, which --help should not wait for.
    from leadout.tools.convert.export import ExportSettings, export, locate_safetensors

    source = locate_safetensors(given["src"], given.get("revision"))
    lender = given.get("scales_from")
    recipe = ExportSettings(
        format=given.get("format", "nvfp4"),
        layers=given.get("layers"),
        scales_from=locate_safetensors(lender, given.get("scales_revision")) if lender else None,
        calibration=text,
        backend=given.get("backend", "auto"),
    )
    folder = Path(given["dst"])
    record = export(source, folder, recipe, partial(loading_progress, Console(stderr=True)))
    if given.get("json"):
        print(json.dumps(record, indent=2))
        return
    changes = record["changes"]
    print(
        f"{folder}: {changes['checkpoint_bytes'] / 1e9:.2f} GB, "
        f"from {changes['source_bytes'] / 1e9:.2f} GB\n"
        f"  {changes['quantized_matrices']:,} matrices quantised to {recipe.format.upper()} "
        f"(layers: {record['recipe']['layers']})\n"
        f"  {changes['copied_tensors']:,} tensors copied byte for byte\n"
        f"  {changes['activation_scales']:,} activation scales and "
        f"{changes['kv_scales']:,} KV scales added"
    )
