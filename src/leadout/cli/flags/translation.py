"""Settings of other engines whose meaning here depends on other settings."""

from typing import Any

from leadout.chat.reasoning import THINK_CLOSE, THINK_OPEN
from leadout.cli.flags.parser import Arguments
from leadout.config.hub_id import split_hub_id
from leadout.errors import OptionError

# For each of llama-server's types of cache. Leadout has none under 8 bits.
_SMALLER_CACHES = ("q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
NEAREST_CACHE = {
    **dict.fromkeys(("f32", "f16", "bf16"), "bfloat16"),
    **dict.fromkeys(("q8_0", *_SMALLER_CACHES), "int8"),
}

_OTHER_PARALLELISM = ("pipeline_parallel_size", "data_parallel_size")
# Values of --quantization that only name what a checkpoint already holds.
_STORED_FORMATS = ("compressed-tensors", "modelopt", "modelopt_fp4")
# Second limits on what Leadout limits once, so that the lower one binds.
_CEILINGS = {
    "max_num_scheduled_tokens": "max_num_batched_tokens",
    "max_num_active_seqs": "max_num_seqs",
    "kv_unified_per_slot": "max_model_len",
}
# Settings that take a part of the checkpoint from elsewhere, with the setting that they must equal.
_PARTS = {"tokenizer": "model", "hf_config_path": "model", "tokenizer_revision": "revision"}
_HOST_BUFFERS = ("CPU", "CUDA_HOST")
_IDLE_GRAMMAR_KEYS = ("backend", "disable_any_whitespace", "disable_fallback")


def translate(given: dict[str, Any], report: Arguments) -> None:
    """Put `given` into Leadout's own terms, and say in `report` what that changed."""
    _check_machines(given, report)
    _check_parts(given, report)
    _hub_file(given, report)
    _precisions(given, report)
    _placement(given, report)
    _ceilings(given)
    _seed(given, report)
    _check_penalties(given)
    _reasoning(given, report)
    _structured_outputs(given, report)


def _check_machines(given: dict[str, Any], report: Arguments) -> None:
    for name in _OTHER_PARALLELISM:
        if given.get(name, 1) != 1:
            raise OptionError(
                f"{_flag(name)} {given[name]} is not supported: Leadout divides a model with "
                "--tensor-parallel-size alone"
            )
    limits_replies = "max_new_tokens" in given.get("override_generation_config", {})
    if limits_replies and "master_addr" in given and "nnodes" not in given:
        raise OptionError("--master-addr needs --nnodes; -n limits a reply, as in llama-server")
    if given.get("headless"):
        if not given.get("node_rank"):
            raise OptionError("--headless needs a --node-rank above 0, since machine 0 serves HTTP")
        report.no_effect.append("--headless")


def _check_parts(given: dict[str, Any], report: Arguments) -> None:
    for name, own in _PARTS.items():
        if name not in given:
            continue
        if given[name] != given.get(own, "main"):
            raise OptionError(
                f"{_flag(name)} must equal {_flag(own)}, because all of a checkpoint's files are "
                "read from one place; to mix them, put them in one folder"
            )
        report.no_effect.append(_flag(name))


def _hub_file(given: dict[str, Any], report: Arguments) -> None:
    if (file := given.get("hf_file")) is None:
        return
    if not file.endswith(".gguf"):
        raise OptionError(f"--hf-file must name a .gguf file, not {file!r}")
    if not (hub_id := split_hub_id(given["model"])):
        raise OptionError(f"--hf-file needs a repository on the Hub, not {given['model']}")
    repository, choice = hub_id
    if choice:
        report.notes.append(f"--hf-file is taken in place of {choice}.")
    given["model"] = f"{repository}:{file}"


def _precisions(given: dict[str, Any], report: Arguments) -> None:
    if given.get("quantization") in _STORED_FORMATS:
        report.no_effect.append(f"--quantization {given.pop('quantization')}")
    if cache_types := {given[name] for name in ("cache_type_k", "cache_type_v") if name in given}:
        if "kv_cache_dtype" in given:
            report.no_effect.append("-ctk and -ctv beside --kv-cache-dtype")
        else:
            given["kv_cache_dtype"] = _nearest_cache(cache_types, report)


def _nearest_cache(types: set[str], report: Arguments) -> str:
    nearest = {NEAREST_CACHE[each] for each in types}
    dtype, reason = "bfloat16" if "bfloat16" in nearest else "int8", ""
    if len(nearest) > 1:
        reason = ", the more precise of the two, because keys and values share one type"
    elif smaller := sorted(types.intersection(_SMALLER_CACHES)):
        reason = f", the nearest to {' and '.join(smaller)}; it takes more memory"
    report.notes.append(f"-ctk and -ctv are taken as --kv-cache-dtype {dtype}{reason}.")
    return dtype


def _placement(given: dict[str, Any], report: Arguments) -> None:
    overrides = given.get("override_tensor", ())
    patterns = [pattern for pattern, device in overrides if device.upper() in _HOST_BUFFERS]
    if len(patterns) < len(overrides):
        report.no_effect.append("--override-tensor for a GPU")
    given["cpu_tensors"] = (*patterns, *(["_exps"] if given.get("cpu_moe") else []))
    if "gpu_layers" in given:
        if given["gpu_layers"] == "0" and given.get("backend", "auto") in ("auto", "cpu"):
            given["backend"] = "cpu"
        else:
            report.no_effect.append("-ngl")


def _ceilings(given: dict[str, Any]) -> None:
    for name, own in _CEILINGS.items():
        if name in given:
            given[own] = min(given[name], given.get(own, given[name]))


def _seed(given: dict[str, Any], report: Arguments) -> None:
    if "request_seed" not in given:
        return
    generation = given.get("override_generation_config", {})
    given["override_generation_config"] = generation | {"seed": given["request_seed"]}
    report.notes.append(
        "--seed is the seed of every request that has none, so equal requests get equal replies."
    )


def _check_penalties(given: dict[str, Any]) -> None:
    generation = given.get("override_generation_config", {})
    if None not in (generation.get("repetition_penalty"), generation.get("repeat_penalty")):
        raise OptionError(
            "--repetition-penalty sees the whole context and --repeat-penalty only its end; "
            "keep one"
        )


def _reasoning(given: dict[str, Any], report: Arguments) -> None:
    for key, value in given.get("reasoning_config", {}).items():
        if not value or (key, value) in (
            ("reasoning_start_str", THINK_OPEN),
            ("reasoning_end_str", THINK_CLOSE),
        ):
            report.no_effect.append(f"--reasoning-config.{key}")
        elif key == "reasoning_parser":
            given.setdefault(key, str(value))
        elif key == "reasoning_end_str" and str(value).endswith(THINK_CLOSE):
            given.setdefault("reasoning_budget_message", value.removesuffix(THINK_CLOSE))
        else:
            raise OptionError(
                f"--reasoning-config.{key} is not supported with this value: a reasoning lies "
                f"between {THINK_OPEN} and {THINK_CLOSE}"
            )


def _structured_outputs(given: dict[str, Any], report: Arguments) -> None:
    for key, value in given.get("structured_outputs_config", {}).items():
        if not value or key in _IDLE_GRAMMAR_KEYS:
            report.no_effect.append(f"--structured-outputs-config.{key}")
        elif key == "reasoning_parser":
            given.setdefault(key, str(value))
        else:
            raise OptionError(
                f"--structured-outputs-config.{key} is not supported: a request's format applies "
                "as it is written, once the reasoning has closed"
            )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
