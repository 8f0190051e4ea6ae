"""The start-up check passes sound kernels, and stops at wrong ones with a clear message."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from leadout.backends.checking.kinds import DeltaKind, MlpKind
from leadout.backends.checking.samples import Samples
from leadout.backends.coding import Coding
from leadout.backends.cuda import attention, residual, weights
from leadout.backends.cuda.backend import CudaBackend
from leadout.backends.cuda.delta_net import DeltaNet
from leadout.backends.cuda.trials import checked_backend
from leadout.backends.interface import DeltaSettings, Routing
from leadout.backends.reference import ops
from leadout.errors import OptionError, SelfCheckError
from leadout.tools.doctor.card.random_laguna import BF16, NVFP4, RandomLaguna


@pytest.fixture
def start(device, tiny_shape):
    """Binds a tiny Laguna. Graphs would only add to the time."""

    def bind(enforce_eager=True, **changes):
        backend = checked_backend(device, enforce_eager=enforce_eager)
        RandomLaguna(backend, replace(tiny_shape, **changes), 64, 64)
        return backend

    return bind


@pytest.fixture
def corrupt(monkeypatch):
    """Has `damage(result, spans)` follow each pass through a given type of block."""

    def install(kind, damage):
        chain = CudaBackend.chain

        def damaging(backend, blocks):
            sound, chosen = chain(backend, blocks), type(blocks[0]).__name__ == kind

            def run(hidden, spans):
                result = sound(hidden, spans)
                if chosen:
                    damage(result, spans)
                    # What follows the block sees the same damage, as it would on a wrong kernel.
                    chain(backend, blocks[1:])(result, spans)
                return result

            return run

        monkeypatch.setattr(CudaBackend, "chain", damaging)

    return install


def test_each_kind_of_block_passes_and_is_checked_once(start, tiny_shape, monkeypatch, caplog):
    backend = start(enforce_eager=False)
    monkeypatch.setattr(backend, "_compare", None)
    RandomLaguna(backend, replace(tiny_shape, layers=3), 64, 64)
    assert not backend.not_bit_equal
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_w4a4_passes_and_its_rounds_are_held_to_16_bits(start, corrupt, fp4_cores):
    options = {"expert_coding": NVFP4._replace(w4a4=True), "dense_layers": 0, "draft_layers": 0}
    start(**options)
    corrupt("FeedForward", lambda rows, spans: len(rows) == 16 and rows.add_(0.05))
    with pytest.raises(OptionError, match=r"MLP differs .* in a round of 16"):
        start(**options)


def test_w4a4_attention_passes_though_its_prefill_fills_the_cache(start, fp4_cores):
    assert not start(dense_coding=NVFP4._replace(w4a4=True), layers=1).not_bit_equal


@pytest.mark.parametrize("kind", ["function", "Attention", "FeedForward"])
@pytest.mark.parametrize(
    ("damage", "when"),
    [
        (lambda rows, spans: rows[256:288].fill_(1e6), "a prefill"),
        (lambda rows, spans: len(rows) == 1 and rows.normal_(), r"a round of 1 row"),
        (lambda rows, spans: rows[101:102].mul_(1.3), "a prefill"),
        (lambda rows, spans: len(rows) == 24 and rows[-1, 0].fill_(torch.nan), "a round of 24"),
    ],
    ids=["rows 256 to 287", "the one-row round", "one row of many", "one NaN"],
)
def test_no_row_of_any_round_is_excused(start, corrupt, kind, damage, when):
    corrupt(kind, damage)
    with pytest.raises(OptionError, match=f"self-check failed on .* in {when}.*; try another"):
        start(dense_layers=0)


def test_a_second_sequence_that_reads_the_firsts_pages(start, monkeypatch):
    attend = attention.Attention.attend

    def one_slot(block, queries, gates, spans):
        spans = spans.clone()
        spans[:, 3] = 1
        return attend(block, queries, gates, spans)

    monkeypatch.setattr(attention.Attention, "attend", one_slot)
    with pytest.raises(OptionError, match="attention differs from the reference"):
        start()


def test_a_window_of_lagunas_that_does_not_end(start, monkeypatch):
    build = attention.Attention.__init__

    def endless(block, *arguments):
        build(block, *arguments)
        block._reach = 2**30, 0

    monkeypatch.setattr(attention.Attention, "__init__", endless)
    with pytest.raises(OptionError, match="attention differs from the reference"):
        start(window=512)


def test_a_wrong_norm_after_a_block(start, monkeypatch):
    advance = residual.advance

    def skewed(device, hidden, update, tap, block):
        return advance(device, hidden, update, tap, block) * (1.2 if update else 1)

    monkeypatch.setattr(residual, "advance", skewed)
    with pytest.raises(OptionError, match="attention differs from the reference"):
        start()


def test_a_wrong_context(start, monkeypatch):
    write = attention.Attention.write_context
    monkeypatch.setattr(
        attention.Attention,
        "write_context",
        lambda block, rows, spans, normalize: write(block, -rows, spans, normalize=normalize),
    )
    with pytest.raises(OptionError, match="the drafter's context differs"):
        start()


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("kernel", "old", "new", "name"),
    [
        ("route", r"\bmax\.f32", "min.f32", "MLP"),
        ("copy_rows", r"rsqrt\.approx", "sqrt.approx", "the norm"),
        ("rank", r"\bmax\.f32", "min.f32", "sampling"),
    ],
)
def test_a_miscompiled_kernel(gpu, start, kernel, old, new, name):
    with (
        gpu.miscompiling(lambda each, ptx: re.sub(old, new, ptx) if each == kernel else ptx),
        pytest.raises(OptionError, match=name),
    ):
        start()


def test_rounds_that_are_only_close_to_the_prefill_are_reported(start, corrupt, caplog):
    corrupt("Attention", lambda rows, spans: len(rows) == 1 and rows.mul_(1.00001))
    assert start(draft_layers=0, layers=1).not_bit_equal == ["attention"]
    assert "attention rounds differently for few rows" in caplog.text


@pytest.mark.parametrize("score", ["sigmoid", "softmax"])
@pytest.mark.parametrize("top_k", [1, 2, 10, 32])
def test_rounding_cannot_change_the_experts_of_the_rows_that_are_checked(score, top_k):
    routing = Routing(top_k=top_k, score=score, normalize=True)
    kind = MlpKind(128, (), (routing, BF16, (BF16,) * 3))
    norm, experts = kind._norm_and_experts(Samples())
    logits = ops.project(ops.normalize(kind.clear_rows(328), norm), experts.router)
    # BF16 inputs move a logit by about 0.002.
    noisy = logits + 0.01 * Samples(seed=5).normal(*logits.shape)
    exact, rounded = (
        ops.route(each, routing, experts.selection_bias)[0] for each in (logits, noisy)
    )
    assert torch.equal(exact.sort().values, rounded.sort().values)
    assert len(exact.sort().values.unique(dim=0)) > 1


def test_a_wrong_product_is_named(device, samples, monkeypatch):
    tiles = weights._tiles
    monkeypatch.setattr(weights, "_tiles", lambda *arguments: tiles(*arguments).flip(3))
    with pytest.raises(OptionError, match=r"self-check failed on .* bf16 product differs .* try"):
        checked_backend(device).linear(samples.matrix(BF16, 8, 32))


def test_a_compilers_failure_is_one_message(device, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler.\nmore\nPlease specify CC.")

    monkeypatch.setattr(device, "start", fail)
    with pytest.raises(OptionError, match=r"could not be compiled .* find C compiler.* specify CC"):
        checked_backend(device)


@pytest.mark.parametrize("coding", [Coding("8bit", 32, torch.float16), Coding("fp8", 128)])
def test_a_delta_net_of_real_heads_passes_and_a_damaged_state_fails(device, coding, monkeypatch):
    heads, plain = DeltaSettings(head_dim=128, key_heads=2, value_heads=6), Coding("bf16")
    rows = device.card.few_rows + 2
    kind = DeltaKind(256, (coding, coding, plain, plain, coding), heads, rows)
    checked = checked_backend(device)
    checked._trials.few_rows = 40  # a shorter prefill
    kind.build(checked, Samples())
    assert checked.not_bit_equal == []

    def forgetful(block, normed, spans, gated=DeltaNet._gated):
        result = gated(block, normed, spans)
        block._slots[:, : 6 * 128 * 128] *= 0.5
        return result

    monkeypatch.setattr(DeltaNet, "_gated", forgetful)
    with pytest.raises(SelfCheckError, match="the delta net differs"):
        replace(kind, width=128).build(checked, Samples())
