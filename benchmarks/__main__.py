"""Leadout's benchmarks. Run them from the root of a checkout, with nothing else running."""

import argparse
import importlib
import sys

# Each module has a `main(parser, words)`, and its docstring is its help.
BENCHMARKS = {
    "builds": ("builds.command", "this build against another: its speed and its tokens"),
    "speed": ("speed.command", "the CPU, against llama.cpp and the machine's limits"),
    "agent": ("peers.agent", "whole turns of agents' conversations, against llama-server programs"),
    "short": ("peers.short", "a short prefill and decoding, against llama-server programs"),
    "qwen": ("qwen", "a slice of Qwen3.6 to time, and tiny ones against llama.cpp"),
    "preparation": ("preparation", "the server's own time for one more turn of a long history"),
    "accuracy": ("accuracy.formats", "what each format of weights and cache costs"),
    "foreign": ("accuracy.foreign", "MLX, AWQ and GPTQ files, against the tools that made them"),
    "gguf-logits": ("accuracy.gguf_logits", "our logits and llama.cpp's, on the same files"),
    "speculation": ("speculation.command", "plain decoding, fixed depths and the planner"),
    "drafter": ("speculation.drafter", "prompts to train a draft model on, and what it gains"),
    "simulation": ("speculation.simulation", "the planner, on a simulated Laguna-S"),
    "replay": ("speculation.replay", "n-gram drafting, simulated on recorded conversations"),
    "offload": ("offload.command", "models that are larger than the memory"),
    "disk-cache": ("disk_cache", "what the KV cache on disk gains and costs"),
    "memory-peak": ("memory_peak", "a server's peak memory, against its plan"),
    "loop-guard": ("loop_guard", "the loop guard's false alarms and finds"),
    "gpu": ("gpu.command", "test and time the cuda back end on this machine's GPU"),
    "gpu-compile": ("gpu.compile", "compile the GPU's kernels, without a card"),
    "apple": ("apple", "the mlx back end's accuracy"),
}


def main(words):
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        usage="%(prog)s NAME [--help | ...]",
        description=__doc__,
        epilog="\n".join(f"  {name:13}{line}" for name, (_, line) in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", metavar="NAME", choices=BENCHMARKS, help="one of those below")
    name = parser.parse_args(words[:1]).name
    module = importlib.import_module(f"benchmarks.{BENCHMARKS[name][0]}")
    own = argparse.ArgumentParser(
        f"{parser.prog} {name}", description=module.__doc__, formatter_class=parser.formatter_class
    )
    module.main(own, words[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
