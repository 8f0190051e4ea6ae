"""Experts on disk: the same bits, and a disk that is full."""

import logging
import os
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from leadout.backends.batch import Segment
from leadout.errors import LeadoutError, OptionError
from leadout.models.precision import Conversion
from support import ggufs, tiny
from support.engines import ask, request, start
from support.rig import KERNELS, Rig

TOKENS = tiny.random_tokens(90)
WANTED = request(TOKENS, max_tokens=24, seed=1, logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its layers' experts differ in size, and some need a codebook."""
    return ggufs.convert(tmp_path_factory.mktemp("mixed"), "laguna", tuple(ggufs.FACTORS))


def shuffle(tiers, generator):
    for size in np.unique(tiers.sizes):
        fast, slow = (np.flatnonzero((tiers.sizes == size) & (tiers.fast == x)) for x in (1, 0))
        count = generator.integers(min(len(fast), len(slow)) + 1)
        tiers.swap(generator.permutation(slow)[:count], generator.permutation(fast)[:count])


@pytest.mark.parametrize("share", [0, 0.2, 0.5, 0.99])
@pytest.mark.parametrize("kind", ["bf16", "nvfp4", "gguf"])
@pytest.mark.parametrize("kernels", KERNELS[:2])
def test_logits_keep_their_bits_while_experts_move(
    tiny_model, mixed, tmp_path, kernels, kind, share
):
    model = mixed if kind == "gguf" else tiny_model()
    conversion, generator = (
        Conversion("nvfp4" if kind == "nvfp4" else None),
        np.random.default_rng(0),
    )
    expected = Rig(model, kernels, conversion=conversion).logits(TOKENS)
    for _ in ("writes the copy", "reuses it"):
        rig, at = Rig(model, kernels, conversion=conversion, offload=(share, tmp_path / "copy")), 0
        while at < len(TOKENS):
            part = TOKENS[at : at + generator.choice([1, 1, 1, 2, 5, 30])]
            found = rig.round(Segment(0, at, part, len(part)))
            assert torch.equal(found, expected[at : at + len(part)])
            at += len(part)
            shuffle(rig.tiers, generator)
        # A sound expert whose pages were summed wrongly would be read again.
        assert 0 < rig.tiers.take_usage().misses <= rig.backend.experts_read


def test_a_chunk_reads_each_expert_once_and_a_kept_one_is_never_read_again(tiny_model, tmp_path):
    rig = Rig(tiny_model(), KERNELS[0], offload=(0.5, tmp_path / "copy"))
    rig.logits(TOKENS)
    first = rig.tiers.take_usage()
    assert first.misses == np.count_nonzero(first.routed_rows) == rig.backend.experts_read
    rig.logits(TOKENS)
    assert rig.tiers.take_usage().misses <= np.count_nonzero(first.routed_rows[~rig.tiers.fast])


def test_an_engine_gives_the_same_reply_with_drafts_and_counts_its_misses(
    tiny_model, tiny_drafters, expert_copies
):
    with closing(start(tiny_model())) as engine:
        expected = ask(engine, WANTED).visible
        assert engine.info.slow_tier is None and not expert_copies.exists()
    drafting = {"model": str(tiny_drafters["laguna"].folder)}
    with closing(start(tiny_model(), drafting, expert_memory_bytes=100_000)) as engine:
        assert ask(engine, WANTED).visible == expected
        stats = engine.stats()
    assert engine.info.slow_tier == "disk" and 0 < stats.expert_misses < stats.expert_reads


def test_a_full_disk_is_refused_before_anything_is_written(tiny_model, expert_copies, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OptionError, match=f"experts need .* in {expert_copies}, where 0.00 GiB"):
        start(tiny_model(), expert_memory_bytes=0)
    assert not expert_copies.exists()


def test_a_write_that_fails_leaves_nothing(tiny_model, expert_copies, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(LeadoutError, match=r"cannot write a copy .* No space left"):
        start(tiny_model(), expert_memory_bytes=0)
    assert not list(expert_copies.iterdir())


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"expert_memory_bytes": 0}, "no routed experts"),
        ("laguna", {"expert_memory_bytes": 0, "backend": "reference"}, "keeps every expert"),
        ("laguna", {"n_cpu_moe": 2}, "without a GPU"),
    ],
)
def test_flags_that_cannot_place_anything_say_so(tiny_model, caplog, family, options, reason):
    with closing(start(tiny_model(family), **options)) as engine:
        assert engine.info.slow_tier is None
    assert any(reason in r.message and r.levelno == logging.WARNING for r in caplog.records)
