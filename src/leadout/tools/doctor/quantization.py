"""Whether a checkpoint's quantisation is complete, and is what its config says."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from leadout.checkpoints.config import Config
from leadout.checkpoints.tensors import StoredTensor
from leadout.tools.doctor.findings import DOWNLOAD_AGAIN, Chart, examples
from leadout.tools.doctor.schemes import Declared, declared, stored_kinds

_FOLDED = ("weight_input", "weight_output")
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
_FUSED = {"up_proj": "gate_proj", "k_proj": "q_proj", "v_proj": "q_proj"}
_LAYER = re.compile(r"(.*?layers\.)(\d+)(\..*)")
_LONGEST_ENTRIES = 600
_CALIBRATE = "`leadout quantize --scales-from` or `--calibration-text` writes them"


def check_modules(settings: Config, tensors: Mapping[str, StoredTensor], chart: Chart) -> None:
    kinds = stored_kinds(tensors)
    quantized = [module for module, kind in kinds.items() if kind]
    if lacking := [name for module in quantized for name in _lacking(module, kinds, tensors)]:
        chart.fault("scale_missing", f"quantised weights lack {examples(lacking)}", DOWNLOAD_AGAIN)
    if quantized and not settings.values:
        chart.fault(
            "ignore_list",
            f"config.json has no quantization_config, yet {examples(quantized)} are quantised",
            "restore the config.json that came with these weights",
        )
    if not (config := declared(settings)):
        return
    schemes = {module: config.scheme(module) for module in kinds}
    if plain := [module for module, scheme in schemes.items() if scheme and not kinds[module]]:
        remedy = f"add {_entries(plain, quantized, config)} to"
        chart.fault(
            "ignore_list",
            f"the config says that {examples(plain)} are quantised, but they are stored in "
            "floating point; vLLM then fails to load them or gives NaN",
            f"{'take them out of' if config.lists_targets else remedy} `{config.list_name}` in the "
            "quantisation config",
        )
    if undeclared := [module for module in quantized if not schemes[module]]:
        chart.fault(
            "ignore_list",
            f"{examples(undeclared)} are quantised, but the config ignores or does not target them",
            f"{'add them to' if config.lists_targets else 'take them out of'} "
            f"`{config.list_name}`, or restore the config of these weights",
        )
    other, uncalibrated = [], []
    for module in quantized:
        scheme = schemes[module]
        if scheme and scheme.kind not in (None, kinds[module]):
            other.append(f"{module} ({kinds[module]}, not {scheme.kind})")
        elif scheme and scheme.static_inputs:
            names = (f"{module}.input_global_scale", f"{module}.input_scale")
            uncalibrated += [] if any(name in tensors for name in names) else [module]
    if other:
        chart.fault(
            "ignore_list",
            f"the config gives another format for {examples(other)}",
            "restore the config.json that came with these weights",
        )
    if uncalibrated:
        chart.fault(
            "input_scale_missing",
            f"the config asks for quantised activations, but {examples(uncalibrated)} have no "
            "input scale, so an engine that honours it gives NaN or empty replies",
            f"{DOWNLOAD_AGAIN}, or set input_activations to null for 16-bit activations",
        )


def check_cache_scales(settings: Config, tensors: Mapping[str, StoredTensor], chart: Chart) -> None:
    modules = dict.fromkeys(
        f"{name.partition('.self_attn.')[0]}.self_attn" for name in tensors if ".self_attn." in name
    )
    lacking = [
        f"{module}.{kind}_scale"
        for module in modules
        for kind in "kv"
        if f"{module}.{kind}_scale" not in tensors
        and f"{module}.{kind}_proj.{kind}_scale" not in tensors
    ]
    scheme = settings.values.get("kv_cache_scheme")
    promised = isinstance(scheme, dict) and not scheme.get("dynamic")
    if lacking and (promised or len(lacking) < 2 * len(modules)):
        chart.fault(
            "kv_scale_missing",
            f"an FP8 cache is {'declared' if promised else 'calibrated in some layers'}, "
            f"but there is no {examples(lacking)}",
            f"{DOWNLOAD_AGAIN}; {_CALIBRATE}",
        )
    elif lacking and declared(settings):
        chart.notes.append(
            "There are no KV scales. With an FP8 cache vLLM then uses 1.0, which rounds small "
            f"values coarsely; {_CALIBRATE}. Leadout derives its own."
        )


def check_fused_scales(scales: Mapping[str, float], chart: Chart) -> None:
    unequal = []
    for name, scale in scales.items():
        parent, projection, kind = ("", "", *name.rsplit(".", 2))[-3:]
        partner = f"{parent}.{_FUSED.get(projection)}.{kind}"
        if kind in _GLOBAL_SCALES and scales.get(partner, scale) != scale:
            unequal.append(parent)
    if unequal:
        chart.warn(
            "fused_scales",
            f"projections that vLLM fuses have different global scales in "
            f"{examples(dict.fromkeys(unequal))}; it uses one for all, and loses accuracy",
            "serve it with Leadout, which keeps each, or quantise the original weights again with "
            "`leadout quantize`",
        )


def check_rotation(settings: Config, chart: Chart) -> None:
    groups = settings.section("transform_config").section("config_groups")
    steps = [
        step for name in groups.values for step in groups.section(name).items("apply", dict, [])
    ]
    if online := [repr(place) for step in steps if (place := step.get("location")) not in _FOLDED]:
        chart.fault(
            "rotation",
            f"activations must be rotated at run time (at {examples(online)}), which Leadout and "
            "llama.cpp do not do",
            "use a revision without a transform_config",
        )
    elif steps:
        chart.warn(
            "rotation",
            "the weights are rotated, so a drafter or tensors of any other release do not fit them",
            "use a later revision without the rotation, or the drafter that was trained on it",
        )


def _lacking(
    module: str, kinds: Mapping[str, str | None], tensors: Mapping[str, StoredTensor]
) -> list[str]:
    needed = [("weight_scale", "weight_scale_inv")]
    if f"{module}.qweight" in tensors:
        needed = [("scales", ""), ("qzeros", "")]
    elif kinds[module] == "MLX":
        scales = tensors.get(f"{module}.scales")
        needed = [("biases" if scales and scales.dtype.is_floating_point else "scales", "")]
    if kinds[module] == "NVFP4":
        needed.append((_GLOBAL_SCALES[f"{module}.weight_packed" not in tensors], ""))
    return [
        f"{module}.{name}"
        for name, other in needed
        if f"{module}.{name}" not in tensors and f"{module}.{other}" not in tensors
    ]


def _entries(plain: Sequence[str], quantized: Sequence[str], config: Declared) -> str:
    """List entries that match all of `plain` and none of `quantized`."""
    mixed = {module.rpartition(".experts.")[0] for module in quantized}
    # A name that ends in a dot stands for all of a layer's experts.
    names = dict.fromkeys(
        f"{parent}.experts."
        if (parent := module.rpartition(".experts.")[0]) and parent not in mixed
        else module
        for module in plain
    )
    if config.takes_regex:
        layers = defaultdict[tuple[str, str], list[str]](list)
        for name in names:
            before, layer, after = (
                found.groups() if (found := _LAYER.match(name)) else ("", "", name)
            )
            layers[before, after].append(layer)
        entries = [
            f"re:^{re.escape(before)}({'|'.join(numbers)}){re.escape(after)}"
            + (".*" if after.endswith(".") else "$")
            if before
            else after
            for (before, after), numbers in layers.items()
        ]
    else:
        entries = [name.removesuffix(".") for name in names]
    text = json.dumps(entries)[1:-1]
    return text if len(text) <= _LONGEST_ENTRIES else "them"
