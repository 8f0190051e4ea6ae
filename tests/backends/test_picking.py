"""Choosing tokens: the right distribution, and the same choice on every back end."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import generation

from leadout.backends.interface import NO_TOKEN, Pick
from leadout.sampling.params import SamplingParams
from leadout.sampling.sampler import Sampler
from support.rig import BACKENDS, KERNELS, make_backend

LOGITS = torch.randn(1, 45, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def backends():
    return [make_backend(name) for name in BACKENDS]


def transformers_distribution(temperature=1.0, min_p=0.0, top_k=45, top_p=1.0):
    """In vLLM's order."""
    scores = LOGITS.double()
    for warper in (
        generation.TemperatureLogitsWarper(temperature),
        generation.MinPLogitsWarper(min_p),
        generation.TopKLogitsWarper(top_k),
        generation.TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_p": 0.95},
        {"temperature": 1.6, "top_k": 9},
        {"min_p": 0.02},
        {"temperature": 1.3, "min_p": 0.005, "top_k": 20, "top_p": 0.85},
    ],
)
def test_draws_follow_the_distribution(options, varied):
    draws, first = 40_000, Sampler(SamplingParams(seed=0, **options), [0], ())
    picks = [
        first.draft_pick(0, index)
        if varied == "position"
        else Sampler(SamplingParams(seed=index, **options), [0], ()).picks(0)[0]
        for index in range(draws)
    ]
    tokens = [each.token for each in make_backend(KERNELS[0]).pick(LOGITS, picks)]
    counts, expected = np.bincount(tokens, minlength=45), transformers_distribution(**options)
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], draws * expected[expected > 0]).pvalue > 0.001


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([1, 31, 32, 500, 5003]),
    temperature=st.sampled_from([0.0, 0.01, 0.7, 5.0]),
    top_k=st.sampled_from([0, 1, 20, 10**6]),
    top_p=st.sampled_from([1.0, 0.9, 0.11, 1e-9]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    ties=st.booleans(),
    edited=st.booleans(),
    masked=st.booleans(),
)
def test_back_ends_agree(
    backends, seed, size, temperature, top_k, top_p, min_p, ties, edited, masked
):
    random = np.random.default_rng(seed)
    logits = torch.from_numpy(random.normal(0, 3, (2, size)).astype(np.float32))
    logits = logits.round() if ties else logits
    pick = Pick(1, temperature, top_k, top_p, min_p, int(random.integers(2**64, dtype=np.uint64)))
    if edited:
        tokens = random.permutation(size)[:40].astype(np.int32)
        edits = random.uniform([-5, 0.5, -2], [5, 2, 2], (len(tokens), 3)).astype(np.float32)
        pick = pick._replace(edited=tokens, edits=edits)
    if masked:
        pick = pick._replace(allowed=random.integers(-(2**31), 2**31, size // 32 + 1, np.int32))
    before = logits.clone()
    (token, chance), *others = (
        each.pick(logits, [pick], confidence=True)[0][:2] for each in backends
    )
    assert others == [(token, pytest.approx(chance, rel=1e-3))] * len(others)
    assert torch.equal(logits, before)

    forced = [Pick(0, forced=size // 2, logprobs=5)]
    (token, _, expected), *others = (each.pick(logits, forced)[0] for each in backends)
    assert token == size // 2
    assert expected.chosen == pytest.approx(float(logits[0].log_softmax(0)[token]), abs=1e-5)
    for name, other in zip(BACKENDS[1:], others, strict=True):
        margin = 5e-5 if name == "mlx" else 1e-5  # its CPU device sums in one chain of FP32
        assert (other.token, other.logprobs.chosen) == (
            token,
            pytest.approx(expected.chosen, abs=margin),
        )
        assert other.logprobs.top == [
            (top, pytest.approx(each, abs=margin)) for top, each in expected.top
        ]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(backends, value):
    logits = LOGITS.clone()
    logits[0, 40] = value
    for backend in backends:
        picked = backend.pick(logits, [Pick(0), Pick(0, 1.0)])
        assert [each.token for each in picked] == [NO_TOKEN] * 2


def test_a_reduced_vocabulary_shares_the_noise_of_the_whole(backends):
    kept = torch.arange(3, 45, 2, dtype=torch.int32)
    whole = torch.full_like(LOGITS, -torch.inf).index_copy(1, kept.long(), LOGITS[:, kept])
    picks = [Pick(0, 1.0, noise_key=key * 0x9E3779B97F4A7C1) for key in range(20)]
    for backend in backends:
        reduced = backend.pick(LOGITS[:, kept], picks, tokens=kept)
        assert [each.token for each in reduced] == [
            each.token for each in backend.pick(whole, picks)
        ]
