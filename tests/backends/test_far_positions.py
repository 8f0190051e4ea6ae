"""A plan for a million tokens is of use only if the last of them are computed rightly."""

import math

import torch

from leadout.backends.batch import BatchBuffer, Segment
from leadout.backends.paging import PAGE_TOKENS
from leadout.checkpoints.locate import locate
from leadout.models.decoder import Decoder
from leadout.models.describe import describe_model
from support import laguna_files, tiny
from support.rig import BACKENDS, KERNELS, make_backend, make_binder, worst_error

LENGTH = 2**20
YARN = laguna_files.target_config("f8fdfcdc")["rope_parameters"]["full_attention"]


def write_model(folder, kind):
    """Two layers of one kind, with the rotary table of Laguna's 1M revision."""
    return tiny.write_model(
        folder,
        num_hidden_layers=2,
        num_key_value_heads=1,
        num_attention_heads_per_layer=[4, 4],
        layer_types=[kind] * 2,
        mlp_layer_types=["dense"] * 2,
        max_position_embeddings=LENGTH,
        rope_parameters={kind: YARN},
    )


def far_logits(folder, backend, first_page, start, tokens):
    """Every page before `start` is the first one, so that no unwritten memory is read."""
    layout = describe_model(locate(str(folder)))
    binder = make_binder(make_backend(backend), layout.layers, torch.bfloat16, LENGTH)
    [cache] = binder.caches.values()
    cache.page_table[0, : start // PAGE_TOKENS] = int(cache.page_table[0, 0])
    decoder, buffer = Decoder(layout, binder), BatchBuffer(128, torch.device("cpu"))
    decoder(buffer.fill([Segment(0, 0, first_page, 0)]))
    return decoder(buffer.fill([Segment(0, start, tokens, len(tokens))]))


@torch.no_grad()
def test_window_layers_match_transformers_at_the_last_positions(tmp_path):
    folder, tokens = write_model(tmp_path, "sliding_attention"), tiny.random_tokens(128)
    start = LENGTH - len(tokens)
    positions = torch.arange(start, LENGTH)[None]
    expected = tiny.judge(folder)(torch.tensor([tokens]), position_ids=positions).logits[0]
    for backend in BACKENDS:
        found = far_logits(folder, backend, tokens[:PAGE_TOKENS], start, tokens)
        # Earlier rows can still see, through two windows, what lies before the first token.
        assert worst_error(found[2 * tiny.WINDOW :], expected[2 * tiny.WINDOW :]) < 0.01


@torch.no_grad()
def test_full_layers_match_transformers_over_a_million_keys(tmp_path):
    """Every page but the last is the first one. To transformers, that is a bias on its scores."""
    folder, tokens = write_model(tmp_path, "full_attention"), tiny.random_tokens(PAGE_TOKENS + 4)
    last_page = LENGTH - PAGE_TOKENS
    found = far_logits(folder, KERNELS[0], tokens[:PAGE_TOKENS], last_page, tokens[PAGE_TOKENS:])

    mask = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)
    mask[PAGE_TOKENS:, :PAGE_TOKENS] = math.log(last_page / PAGE_TOKENS)

    def expected(start):
        positions = torch.tensor([[*range(PAGE_TOKENS), *range(start, start + 4)]])
        inputs = {"position_ids": positions, "attention_mask": mask[None, None]}
        return tiny.judge(folder)(torch.tensor([tokens]), **inputs).logits[0, PAGE_TOKENS:]

    assert worst_error(found, expected(last_page)) < 0.01
    assert worst_error(found, expected(last_page - 1)) > 0.05
