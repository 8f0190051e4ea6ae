"""Qwen3.5's GGUF files, whose value heads, norms and rates are not as in its checkpoints."""

import unicodedata
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from leadout.checkpoints.gguf.vocabulary import SPLITTINGS
from support import ggufs
from support.engines import ask, request, start
from support.recurrent import recorded_draft_logits
from support.rig import BACKENDS, Rig, worst_error

MODEL = Path(__file__).parent / "converted" / "qwen35moe.gguf"
STORED = load_file(MODEL.with_name("logits.safetensors"))
TOKENS = STORED["tokens"].tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_its_logits_match_llama_cpps(backend):
    assert worst_error(Rig(MODEL, backend).logits(TOKENS, 20), STORED["target"].float()) < 0.03


def test_its_head_drafts_as_the_checkpoints_does():
    drafting = {"adaptive": False, "num_speculative_tokens": 1, "quantization": "none"}
    with closing(start(MODEL, drafting)) as engine:
        asked = request(TOKENS[:-1], trace_decode_token_ids=[TOKENS[-1], 5, 5, 5])
        _, [(tokens, logits), *_] = recorded_draft_logits(engine, asked)
    assert tokens == TOKENS and worst_error(logits, STORED["draft"].float()) < 0.02


def test_projections_that_llama_cpp_has_merged(tmp_path):
    def merge(tensors):
        found = {name: (array, kind) for name, array, kind in tensors}
        for name, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            arrays, kinds = zip(*(found.pop(f"blk.0.{each}.weight") for each in parts), strict=True)
            found[f"blk.0.{name}.weight"] = np.concatenate(arrays), kinds[0]
        return [(name, *each) for name, each in found.items()]

    merged = ggufs.rewrite(MODEL, tmp_path / "merged.gguf", {}, merge)
    assert Rig(merged).logits(TOKENS).equal(Rig(MODEL).logits(TOKENS))


@pytest.mark.parametrize("kind", [Type.BF16, Type.Q5_0])
def test_two_ranks_share_its_tiled_heads(tmp_path, kind):
    def quantize(name, array, own):
        if name.endswith("ssm_out.weight") and kind != own:
            return name, ggufs.random_blocks(kind, (32, 192), np.random.default_rng(0)), kind
        return name, array, own

    path = ggufs.rewrite(MODEL, tmp_path / "m.gguf", {}, lambda old: [quantize(*x) for x in old])
    scores = []
    for ranks in (1, 2):
        with closing(start(path, tensor_parallel_size=ranks)) as engine:
            reply = ask(engine, request(TOKENS[:5], logprobs=0, trace_decode_token_ids=TOKENS[5:]))
        scores.append(torch.tensor([token.logprobs.chosen for token in reply.tokens]))
    assert (scores[0] - scores[1]).abs().max() < 0.02


def test_its_splitting_keeps_combining_marks_with_their_letters():
    text = "हिन्दी भाषा"
    assert any(unicodedata.category(letter).startswith("M") for letter in text)
    counts = [
        len(SPLITTINGS[n].pre_tokenizer().pre_tokenize_str(text)) for n in ("qwen35", "qwen2")
    ]
    assert counts[0] == 2 < counts[1]
