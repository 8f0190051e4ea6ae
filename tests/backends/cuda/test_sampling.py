"""Picking tokens on the device."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.interface import NO_TOKEN, Pick


def random_pick(random, size):
    options = [
        (0.0, 0.01, 0.7, 5.0),
        (0, 1, 20, 4500, 10**6),
        (1.0, 0.9, 0.11, 1e-9),
        (0.0, 0.0, 0.05, 1.0),
    ]
    chosen = (each[random.integers(len(each))] for each in options)
    pick = Pick(int(random.integers(2)), *chosen, int(random.integers(2**64, dtype=np.uint64)))
    if random.random() < 0.5:
        tokens = random.permutation(size)[:600].astype(np.int32)
        edits = random.uniform([-5, 0.5, -2], [5, 2, 2], (len(tokens), 3)).astype(np.float32)
        pick = pick._replace(edited=tokens, edits=edits)
    if random.random() < 0.5:
        words = random.integers(size // 64, size // 32 + 2)
        pick = pick._replace(allowed=random.integers(-(2**31), 2**31, words, np.int32))
    return pick


@pytest.mark.parametrize(("size", "count"), [(1, 4), (31, 14), (5003, 14)])
def test_picks_agree_with_the_reference(cuda, reference, size, count):
    random = np.random.default_rng(size)
    logits = torch.from_numpy(random.normal(0, 3, (2, size + 3)).astype(np.float32))
    logits[1] = logits[1].round()  # ties
    picks, own = (
        [random_pick(random, size) for _ in range(count)],
        logits.to(cuda.device, copy=True),
    )
    found = cuda.pick(own[:, 3:], picks, confidence=True)
    expected = reference.pick(logits[:, 3:], picks, confidence=True)
    assert [each[:2] for each in found] == [
        (each.token, pytest.approx(each.confidence, rel=1e-3)) for each in expected
    ]
    assert torch.equal(own.cpu(), logits)


@pytest.mark.parametrize("size", [1, 31, 9001])
def test_log_probabilities_agree_with_the_reference(cuda, reference, size):
    logits = 3 * torch.randn(4, size, generator=torch.Generator().manual_seed(size))
    logits[1] = logits[1].round()  # ties, which go to the lower token
    logits[2, 5::4096] = 20  # several of the likeliest in one pile
    logits[3, 3:] = -torch.inf
    picks = [Pick(row, 1.0, logprobs=count) for row in range(4) for count in (None, 0, 20)]
    picks.append(Pick(0, forced=size // 2, logprobs=2))
    found, expected = cuda.pick(logits.to(cuda.device), picks), reference.pick(logits, picks)
    for ours, (token, _, theirs) in zip(found, expected, strict=True):
        assert (ours.token, ours.logprobs is None) == (token, theirs is None)
        if theirs:
            assert ours.logprobs.chosen == pytest.approx(theirs.chosen, abs=1e-5)
            top = [(each, pytest.approx(value, abs=1e-5)) for each, value in theirs.top]
            assert (ours.logprobs.rank, ours.logprobs.top) == (theirs.rank, top)


def test_noise_alone_decides_among_equal_logits_of_a_reduced_vocabulary(cuda, reference):
    logits, names = torch.zeros(1, 3000), torch.arange(7, 90007, 30, dtype=torch.int32)
    picks = [Pick(0, 1.0, noise_key=key * 0x9E3779B97F4A7C15 % 2**64) for key in range(8)]
    found = cuda.pick(logits.to(cuda.device), picks, tokens=names.to(cuda.device))
    assert [each.token for each in found] == [
        each.token for each in reference.pick(logits, picks, tokens=names)
    ]


def test_results_may_be_read_in_any_order_and_after_later_work(cuda):
    logits = torch.eye(66, device=cuda.device)
    first, second = (
        cuda.pick(each, [Pick(row) for row in range(66)]) for each in (logits, logits.flip(0))
    )
    assert [each.token for each in second[-2:]] == [1, 0]
    assert [each.token for each in first] == list(range(66))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(cuda, value):
    logits = torch.tensor([[0.0, value, 1.0]], device=cuda.device)
    picks = [Pick(0), Pick(0, 1.0, logprobs=2), Pick(0, forced=2, logprobs=2)]
    assert [each.token for each in cuda.pick(logits, picks)] == [NO_TOKEN, NO_TOKEN, 2]
