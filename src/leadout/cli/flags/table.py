"""The flags that Leadout honours: vLLM's names first, then llama-server's."""

import re
from collections.abc import Callable
from dataclasses import fields

from leadout.chat.parser_choice import REASONING_PARSERS, TOOL_CALL_PARSERS
from leadout.cli.flags import keys, values
from leadout.cli.flags.parser import Flag
from leadout.cli.flags.translation import NEAREST_CACHE
from leadout.config.choices import choices, in_words
from leadout.config.engine import BackendName, DensePrecision, ExpertPrecision, KVCacheDtype
from leadout.config.speculative import SpeculativeConfig

_CACHE_TYPES = values.one_of(NEAREST_CACHE)


def _speculation_method(value: str) -> str | None:
    kinds = set(values.comma_separated(value))
    copying = {kind for kind in kinds if kind.startswith("ngram-")}
    if not kinds or kinds - copying - {"draft-dflash", "draft-mtp", "mtp", "none"}:
        raise ValueError(f"must list draft-dflash, draft-mtp, ngram-* or none, not {value!r}")
    if "draft-dflash" in kinds:
        return None if copying else "dflash"
    if kinds & {"draft-mtp", "mtp"}:
        return "mtp"
    return "ngram" if copying else "none"


def _token_limit(value: str) -> int | None:
    """llama-server's -1 and -2 both leave only the context as a limit."""
    return None if value in ("-1", "-2") else values.integer(value)


def _overrides(value: str) -> list[tuple[str, str]]:
    """Patterns, each with the device that it names."""
    pairs = [item.rpartition("=")[::2] for item in values.comma_separated(value)]
    for pattern, _ in pairs:
        try:
            re.compile(pattern or "(")
        except re.error:
            raise ValueError(f"must be PATTERN=DEVICE, such as exps=CPU, not {value!r}") from None
    return [(pattern, device) for pattern, device in pairs]


def _generation(spellings: str, key: str, read: Callable[[str], object] = values.number) -> Flag:
    return Flag(spellings, read, f"default {key}", into=f"override_generation_config.{key}")


def _choices(option_type: object) -> str:
    return in_words(choices(option_type))


HF_FILE = Flag("--hf-file -hff", help="a GGUF file's path in the repository, in place of QUANT")
BACKEND = Flag("--backend", help=_choices(BackendName))
KV_CACHE_DTYPE = Flag("--kv-cache-dtype", help=_choices(KVCacheDtype))

_MODEL = (
    Flag("--model -m", values.location, "a Hub id, a folder or a GGUF file, in place of MODEL"),
    Flag("--hf-repo -hf -hfr", help="REPOSITORY:QUANT, for a GGUF file on the Hub", into="model"),
    HF_FILE,
    Flag("--revision", help="the branch, tag or commit on the Hub"),
    BACKEND,
    Flag(
        "--quantization -q",
        help=f"{_choices(ExpertPrecision)}, for routed experts or a dense model's MLPs",
    ),
    Flag(
        "--dense-precision",
        help=f"{_choices(DensePrecision)}, for attention, shared experts and the head",
    ),
    Flag("--activation-precision", help="auto, or nvfp4 for W4A4 with the checkpoint's scales"),
    Flag("--enforce-eager", values.boolean, "on a GPU, do not replay rounds as CUDA graphs"),
    Flag("--threads -t", values.integer_or_auto, "CPU threads"),
)

_DEVICES = (
    Flag("--tensor-parallel-size -tp --tensor-parallel", values.integer, "devices to divide over"),
    Flag("--nnodes", values.integer, "machines that hold them"),
    Flag("--node-rank", values.integer, "this machine's number; 0 serves the requests"),
    Flag("--master-addr", help="the address of machine 0"),
    Flag("--master-port", values.integer, "the port at which the others join it"),
    Flag("--pipeline-parallel-size -pp", values.integer),
    Flag("--data-parallel-size -dp", values.integer),
)

_MEMORY = (
    Flag("--max-model-len -c --ctx-size", values.context_length, "context length, or auto"),
    Flag("--max-num-seqs -np --parallel", values.integer_or_auto, "requests that run at once"),
    Flag("--max-num-batched-tokens -ub --ubatch-size", values.integer, "tokens in one round"),
    Flag("--max-num-scheduled-tokens", values.integer),
    Flag("--max-num-active-seqs", values.integer),
    Flag("--kv-unified-per-slot", values.context_length),
    Flag(
        "--gpu-memory-utilization --gpu-mem --device-memory-utilization",
        values.number,
        "the share of the device's memory to use, all of it if given; at most 0.9 otherwise",
    ),
    Flag("--gpu-memory-utilization-gb", values.number),
    Flag(
        "--fit",
        values.choice({"auto": "auto", "on": "auto", "strict": "strict", "off": "strict"}),
        "auto takes steps to fit the memory; strict refuses instead",
        takes="optional",
    ),
    Flag("--kv-cache-memory-bytes", values.integer, "size of the KV cache, such as 8G"),
    Flag(
        "--kv-cache-dir", values.location, "keep the KV cache in this folder too, across restarts"
    ),
    Flag("--kv-cache-dir-bytes", values.integer, "its limit; half the free space, up to 100G"),
    KV_CACHE_DTYPE,
    Flag("--cache-type-k -ctk", _CACHE_TYPES),
    Flag("--cache-type-v -ctv", _CACHE_TYPES),
    Flag("--enable-prefix-caching", values.boolean, "on unless --no-enable-prefix-caching"),
)

_PLACEMENT = (
    Flag("--expert-memory-bytes", values.integer, "the most routed experts to hold, such as 12G"),
    Flag("--cpu-offload-gb", values.number, "GiB of routed experts to keep off the GPU"),
    Flag("--n-cpu-moe -ncmoe", values.integer, "as many as the first N layers have"),
    Flag("--cpu-moe -cmoe", values.boolean, "all of them"),
    Flag("--override-tensor -ot", _overrides, "PATTERN=CPU: as many as it names", adds=True),
    Flag("--gpu-layers -ngl --n-gpu-layers", help="0 selects the CPU"),
)

_SPECULATION = (
    Flag(
        "--speculative-config -sc",
        values.json_object,
        ", ".join(setting.name for setting in fields(SpeculativeConfig)),
    ),
    Flag(
        "--model-draft -md --spec-draft-model --spec-model",
        values.location,
        "a DFlash drafter",
        into="speculative_config.model",
    ),
    Flag(
        "--spec-draft-hf -hfd -hfrd --hf-repo-draft",
        help="a drafter on the Hub, as REPOSITORY:QUANT or REPOSITORY:FILE",
        into="speculative_config.model",
    ),
    Flag("--spec-method", into="speculative_config.method"),
    Flag(
        "--spec-type",
        _speculation_method,
        "a list of draft-dflash, ngram-* or none",
        into="speculative_config.method",
    ),
    Flag(
        "--spec-draft-n-max --draft-max --spec-tokens",
        values.integer,
        "the longest draft",
        into="speculative_config.num_speculative_tokens",
    ),
    Flag("--draft --draft-n", values.integer, into="speculative_config.num_speculative_tokens"),
    Flag(
        "--spec-draft-p-min --draft-p-min",
        values.number,
        "end a draft before a token of lower confidence",
        into="speculative_config.min_confidence",
    ),
)

_GENERATION = (
    Flag("--override-generation-config", values.json_object, "defaults over the checkpoint's"),
    Flag(
        "--generation-config",
        values.one_of(["auto", "vllm"]),
        "auto, or vllm to disregard the checkpoint's sampling defaults",
    ),
    _generation("--temperature --temp", "temperature"),
    _generation("--top-p", "top_p"),
    _generation("--top-k", "top_k", values.integer),
    _generation("--min-p", "min_p"),
    _generation("--repetition-penalty", "repetition_penalty"),
    _generation("--repeat-penalty", "repeat_penalty"),
    _generation("--repeat-last-n", "repeat_last_n", values.integer),
    _generation("--presence-penalty", "presence_penalty"),
    _generation("--frequency-penalty", "frequency_penalty"),
    _generation("--max-tokens -n --n-predict --predict", "max_new_tokens", _token_limit),
    Flag("--chat-template", values.template, "a Jinja file, or the template itself"),
    Flag("--chat-template-file", values.file_text, into="chat_template"),
    Flag(
        "--default-chat-template-kwargs --chat-template-kwargs",
        values.json_object,
        "template arguments, such as enable_thinking",
    ),
    Flag(
        "--reasoning -rea",
        values.choice({**values.BOOLEANS, "auto": None}),
        "on, off or auto: sets enable_thinking",
        takes="optional",
        into="default_chat_template_kwargs.enable_thinking",
    ),
    Flag(
        "--reasoning-preserve",
        values.boolean,
        "sets preserve_thinking",
        into="default_chat_template_kwargs.preserve_thinking",
    ),
    Flag(
        "--reasoning-effort",
        lambda value: None if value == "default" else values.text(value),
        into="default_chat_template_kwargs.reasoning_effort",
    ),
    Flag("--reasoning-parser", help=f"{', '.join(REASONING_PARSERS)}; chosen from the checkpoint"),
    Flag(
        "--reasoning-format",
        values.choice({"auto": None, "deepseek": None, "none": "none"}),
        into="reasoning_parser",
    ),
)

_LOOPS = (
    Flag(
        "--loop-guard",
        values.choice(
            {word: "on" if on else "off" for word, on in values.BOOLEANS.items()}
            | {"report": "report", "stop": "stop"}
        ),
        "on closes a reasoning that loops; stop also ends an answer that does; report; off",
    ),
    Flag(
        "--no-loop-guard",
        lambda value: "off" if values.boolean(value) else "on",
        takes="optional",
        into="loop_guard",
    ),
    Flag("--reasoning-budget", values.integer, "the most tokens to think; -1 is no limit"),
    Flag("--reasoning-budget-message", str, "the sentence with which a reasoning is closed"),
)

# For every command that runs a model, by the titles under which the help shows them.
INFERENCE = {
    "model": _MODEL,
    "memory and batching": _MEMORY,
    "experts beyond the memory": _PLACEMENT,
    "several devices": _DEVICES,
    "speculation": _SPECULATION,
    "sampling and templates": _GENERATION,
    "loops and thinking budgets": _LOOPS,
}

SERVER = (
    Flag("--host", help="the address to bind; 127.0.0.1 by default"),
    Flag("--port", values.integer, "8000 by default"),
    Flag("--root-path --api-prefix", values.url_path, "the path under which a proxy serves it"),
    Flag("--served-model-name", help="names for requests to use", takes="many"),
    Flag("--alias -a", values.comma_separated, takes="many", into="served_model_name"),
    Flag(
        "--api-key",
        help="keys that requests must carry; or set VLLM_API_KEY or LLAMA_API_KEY",
        takes="many",
    ),
    Flag("--api-key-file", values.key_file, "more keys, one a line"),
    Flag(
        "--named-keys", keys.named_file, "a TOML file of more keys, with names and administrators"
    ),
    Flag(
        "--allowed-origins",
        values.json_origins,
        "sites whose pages may call the server, or localhost",
    ),
    Flag("--cors-origins", values.listed_origins, into="allowed_origins"),
    Flag("--tool-call-parser", help=f"{', '.join(TOOL_CALL_PARSERS)}; chosen from the checkpoint"),
    Flag("--loop-nudge", values.boolean, "tell the model when it keeps repeating a tool call"),
    Flag(
        "--restore-reasoning",
        values.boolean,
        "put back reasoning that a client drops; on unless --no-restore-reasoning",
    ),
    Flag(
        "--reply-store-bytes",
        values.integer,
        "the room for stored replies: 32M, or 1G under --kv-cache-dir; 0 keeps none",
    ),
    Flag("--max-queued-requests", values.integer, "requests that may wait"),
    Flag(
        "--enable-force-include-usage",
        values.boolean,
        "send usage in every stream, whatever the request says",
        into="force_include_usage",
    ),
    Flag("--enable-log-requests", values.boolean, "on unless --no-enable-log-requests"),
    Flag("--disable-log-requests --disable-uvicorn-access-log", values.boolean),
    Flag(
        "--disable-access-log-for-endpoints",
        values.comma_separated,
        "paths to leave out of the log, with commas between",
    ),
    Flag("--cache-prompt", values.boolean, into="enable_prefix_caching"),
    # What these mean depends on the rest, and `translation` settles it.
    Flag("--seed -s", values.integer_or_auto, into="request_seed"),
    Flag("--headless", values.boolean),
    Flag("--tokenizer", values.location),
    Flag("--tokenizer-revision"),
    Flag("--hf-config-path", values.location),
    Flag("--reasoning-config", values.json_object),
    Flag("--structured-outputs-config", values.json_object),
)
