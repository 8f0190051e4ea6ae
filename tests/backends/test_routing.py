"""The choice of experts, which tests of logits leave out by choosing every expert."""

from dataclasses import replace

import pytest

from support.gpu_blocks import ROUTINGS, routing_error
from support.rig import KERNELS, MLX, make_backend


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
@pytest.mark.parametrize("backend", [*KERNELS, *MLX])
def test_every_row_takes_the_references_experts(backend, routing):
    assert routing_error(make_backend(backend), routing) < 1e-4


def test_a_choice_that_ignores_the_bias_shows(monkeypatch):
    backend = make_backend(KERNELS[0])
    bind = backend.feed_forward

    def unbiased(norm, experts, *others):
        return bind(norm, replace(experts, selection_bias=None), *others)

    monkeypatch.setattr(backend, "feed_forward", unbiased)
    assert routing_error(backend, ROUTINGS[0]) > 0.2
