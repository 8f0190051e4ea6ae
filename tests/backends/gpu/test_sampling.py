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
    assert found == [(token, pytest.approx(chance, rel=1e-3)) for token, chance in expected]
    assert torch.equal(own.cpu(), logits)
    total, top = reference.rank(logits, 1, 3)
    assert cuda.rank(own, 1, 3) == (pytest.approx(total), top)


def test_noise_alone_decides_among_equal_logits_of_a_reduced_vocabulary(cuda, reference):
    logits, names = torch.zeros(1, 3000), torch.arange(7, 90007, 30, dtype=torch.int32)
    picks = [Pick(0, 1.0, noise_key=key * 0x9E3779B97F4A7C15 % 2**64) for key in range(8)]
    found = cuda.pick(logits.to(cuda.device), picks, tokens=names.to(cuda.device))
    assert [token for token, _ in found] == [
        token for token, _ in reference.pick(logits, picks, tokens=names)
    ]


def test_more_picks_than_one_launch_takes(cuda):
    picked = cuda.pick(torch.eye(66, device=cuda.device), [Pick(row) for row in range(66)])
    assert [token for token, _ in picked] == list(range(66))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(cuda, value):
    logits = torch.tensor([[0.0, value, 1.0]], device=cuda.device)
    assert [token for token, _ in cuda.pick(logits, [Pick(0), Pick(0, 1.0)])] == [NO_TOKEN] * 2
