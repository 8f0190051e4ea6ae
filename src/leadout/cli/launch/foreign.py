"""Flags of vLLM, llama-server and recipe runners that Leadout does not act on.

A flag is accepted only if the server does what its user wants without it. One that guards the
server or changes the model is refused.
"""

from leadout.cli.launch import values
from leadout.cli.launch.parser import Flag

# Commas join the spellings of one flag.
_SWITCHES = """
    --async-scheduling --calculate-kv-scales --disable-cascade-attn --disable-custom-all-reduce
    --disable-fastapi-docs --disable-hybrid-kv-cache-manager --disable-log-stats
    --enable-auto-tool-choice --enable-chunked-prefill --enable-expert-parallel,-ep
    --enable-flashinfer-autotune --enable-mamba-cache-stochastic-rounding
    --enable-prompt-tokens-details --enable-sleep-mode --headless --language-model-only
    --scheduler-reserve-full-isl --trust-remote-code --use-tqdm-on-load -O0 -O1 -O2 -O3

    --cont-batching,-cb --context-shift --direct-io,-dio --jinja --kv-unified,-kvu --metrics
    --mlock --mmap --slots --swa-full --warmup --webui

    --ray --setup --solo
"""
_VALUED = """
    --attention-backend --attention-config,-ac --block-size --chat-template-content-format
    --compilation-config,-cc --distributed-executor-backend --dtype --kernel-config
    --limit-mm-per-prompt --linear-backend --load-format --long-prefill-token-threshold
    --mamba-backend --mamba-cache-dtype --mamba-cache-mode --mamba-cache-philox-rounds
    --mamba-ssm-cache-dtype --max-cudagraph-capture-size --max-parallel-loading-workers
    --model-loader-extra-config --moe-backend --mxfp4-backend --mxfp4-layers --optimization-level
    --prefix-caching-hash-algo --prefix-match-unit --reasoning-config --safetensors-load-strategy
    --seed --stream-interval --structured-outputs-config --swap-space --tokenizer-mode
    --uvicorn-log-level

    --batch-size,-b --cache-ram,-cram --cache-reuse --ctx-checkpoints --fit-target,-fitt
    --gpu-layers,-ngl,--n-gpu-layers --gpu-layers-draft,-ngld,--n-gpu-layers-draft
    --n-cpu-moe,-ncmoe --numa --override-tensor,-ot --poll --spec-draft-n-min,--draft-min
    --spec-draft-override-tensor,-otd --threads-batch,-tb --threads-http
"""

_REFUSALS = {
    "--ssl-certfile --ssl-keyfile --ssl-ca-certs --ssl-cert-file --ssl-key-file": (
        "Leadout speaks plain HTTP; put a reverse proxy in front of it for TLS"
    ),
    "--rope-scaling --rope-scale --rope-freq-base --yarn-orig-ctx --hf-overrides": (
        "these settings come from the checkpoint; choose a --revision that has them, or edit "
        "config.json in a copy"
    ),
    "--tokenizer": "the checkpoint's own is used; put another tokenizer.json in its folder",
    "--enable-lora --lora-modules --lora": "merge the adapter into the checkpoint first",
    "--middleware --tool-parser-plugin --reasoning-parser-plugin": "Leadout loads no plug-ins",
    "--download-dir": "set HF_HUB_CACHE",
    "--hf-token": "set HF_TOKEN",
    "--cpu-offload-gb": "a model runs on one device; --backend cpu keeps all of it in main memory",
    "--gpu-memory-utilization-gb": "give a share of the memory with --gpu-memory-utilization",
    "--build-only --download-only": "there is no image to build, and `hf download` fetches a model",
}


def _inert(table: str) -> list[str]:
    return [entry.replace(",", " ") for entry in table.split()]


FOREIGN = (
    *(Flag(names, values.boolean, has_effect=False) for names in _inert(_SWITCHES)),
    *(Flag(names, has_effect=False) for names in _inert(_VALUED)),
    Flag("--cudagraph-capture-sizes", takes="many", has_effect=False),
    Flag("--flash-attn -fa", takes="optional", has_effect=False),
    *(Flag(names, refusal=reason) for names, reason in _REFUSALS.items()),
)
