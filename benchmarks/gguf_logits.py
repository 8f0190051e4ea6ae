"""Our logits and llama.cpp's, on Granite as llama.cpp's own tools write it in Q4_K_M.

python benchmarks/gguf_logits.py [FILE.gguf]

It needs the `peer` extra. The reference back end computes exactly what the file's weights say, so
the distance from it is what an engine's own rounding costs.
"""

import sys
from pathlib import Path

import llama_cpp
import torch

from accuracy import compare
from leadout.checkpoints.locate import locate
from peer import prepare
from support.harness import WORK_FOLDER, code, granite_folder, print_table, prose
from support.rig import KERNELS, Rig

TOKENS_EACH = 512


def our_logits(path, texts, backend, cache_dtype):
    rig = Rig(path, backend, cache_dtype=cache_dtype, length=TOKENS_EACH, slots=1, threads=1)
    return torch.cat([rig.logits(tokens) for tokens in texts])


def peer_logits(path, texts):
    peer = llama_cpp.Llama(
        str(path), n_ctx=TOKENS_EACH, n_threads_batch=1, logits_all=True, verbose=False
    )
    parts = []
    for tokens in texts:
        peer.reset()
        peer.eval(tokens)
        parts.append(torch.tensor(peer.scores[: len(tokens)]))
    return torch.cat(parts)


@torch.inference_mode()
def main(arguments):
    path = (
        Path(*arguments) if arguments else prepare(granite_folder(), WORK_FOLDER / "peer", "q4_k_m")
    )
    tokenizer = locate(str(path)).tokenizer()
    texts = [tokenizer.encode(t, add_special_tokens=True)[:TOKENS_EACH] for t in (prose(), code())]
    logits = {
        "Leadout": our_logits(path, texts, KERNELS[0], torch.bfloat16),
        "llama.cpp": peer_logits(path, texts),
        "exact": our_logits(path, texts, "reference", torch.float32),
    }
    pairs = [("Leadout", "llama.cpp"), ("Leadout", "exact"), ("llama.cpp", "exact"), ("exact",) * 2]
    print_table(
        f"{path.name}, {sum(map(len, texts))} tokens",
        ["Logits", "Against", "Mean KL", "Same top token", "Perplexity"],
        ((a, b, *compare(logits[a], logits[b], texts)) for a, b in pairs),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
