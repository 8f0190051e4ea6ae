"""Our logits and llama.cpp's, on Granite as llama.cpp's own tools quantise it.

It needs the `peer` extra. The reference back end computes exactly what the file's weights say, so
the distance from it is what an engine's own rounding costs.
"""

from pathlib import Path

import torch

from benchmarks.accuracy.formats import compare
from benchmarks.models import WORK_FOLDER
from benchmarks.tables import print_table
from leadout.checkpoints.locate import locate
from support.harness import code, granite_folder, prose
from support.rig import KERNELS, Rig

TOKENS_EACH = 512
MIXTURES = "q4_k_m", "iq4_xs", "q3_k_m", "iq3_xxs", "iq2_m"


def our_logits(path, texts, backend, cache_dtype):
    rig = Rig(path, backend, cache_dtype=cache_dtype, length=TOKENS_EACH, slots=1, threads=2)
    return torch.cat([rig.logits(tokens) for tokens in texts])


def peer_logits(path, texts):
    import llama_cpp

    peer = llama_cpp.Llama(
        str(path), n_ctx=TOKENS_EACH, n_threads_batch=2, logits_all=True, verbose=False
    )
    parts = []
    for tokens in texts:
        peer.reset()
        peer.eval(tokens)
        parts.append(torch.tensor(peer.scores[: len(tokens)]))
    return torch.cat(parts)


@torch.inference_mode()
def distances(name):
    from benchmarks.peer import prepare

    path = Path(name)
    if path.suffix != ".gguf":
        path = prepare(granite_folder(), WORK_FOLDER / "peer", name)
    tokenizer = locate(str(path)).tokenizer()
    texts = [tokenizer.encode(t, add_special_tokens=True)[:TOKENS_EACH] for t in (prose(), code())]
    exact = our_logits(path, texts, "reference", torch.float32)
    engines = our_logits(path, texts, KERNELS[0], torch.bfloat16), peer_logits(path, texts)
    ours, theirs = (compare(logits, exact, texts) for logits in engines)
    both = (f"{a} / {b}" for a, b in zip(ours, theirs, strict=True))
    return name, *both, compare(exact, exact, texts)[-1]


def main(parser, words):
    parser.add_argument("files", nargs="*", help=f"GGUF files, or of {', '.join(MIXTURES)}")
    files = parser.parse_args(words).files or MIXTURES
    print_table(
        f"Leadout / llama.cpp, against the exact logits of {2 * TOKENS_EACH} tokens",
        ["File", "Mean KL", "Same top token", "Perplexity", "Exact perplexity"],
        map(distances, files),
    )
