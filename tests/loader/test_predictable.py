"""What holds of every plan, over random models, machines and options."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from leadout.backends.device_memory import DeviceMemory
from leadout.backends.paging import CacheGroup
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.loader.estimate import estimate
from leadout.loader.fitting import WORKING_CONTEXT, fit
from leadout.loader.resolve import resolve
from support import tiny
from support.plans import machine

BITS = {None: 16, "bfloat16": 16, "8bit": 8, "int8": 8, "fp8": 8, "nvfp4": 4}
FLAGS = {
    "max_model_len": [2000, 50_000],
    "max_num_batched_tokens": [64, 1024],
    "max_num_seqs": [1, 4],
    "kv_cache_dtype": ["bfloat16", "fp8"],
    "quantization": ["checkpoint", "8bit"],
    "dense_precision": ["checkpoint", "8bit"],
    "kv_cache_memory_bytes": [3_000_000, 40_000_000],
    "n_cpu_moe": [2],
}
SEEDS = range(12)


class Case:
    """Its memory lies between what the leanest plan and the plan without steps need."""

    def __init__(self, seed, models):
        self.random = rng = random.Random(seed)
        flags = {name: rng.choice(values) for name, values in FLAGS.items() if rng.random() < 0.15}
        self.options = EngineOptions(model="any", gpu_memory_utilization=1, **flags)
        files = rng.choice(models)
        layout = files.layout
        factor, depth = rng.choice([1, 16, 32]), rng.choice([1, 3])
        layers = [_with_more_experts(layer, factor) for layer in layout.layers] * depth
        positions = rng.choice([4096, 65_536, 262_144])
        layout = replace(layout, layers=layers, max_positions=max(positions, 50_000 * bool(flags)))
        self.files = replace(files, layout=layout)
        self.kind = rng.choice(["host", "host", "gpu", "gpu", "unified", "metal"])
        self.slow_bytes = rng.choice([0, 2**28 + 2**22, 2**40, 2**40])
        leanest = self.plan(1)
        movable = sum(each.loaded_bytes for each in leanest.weights if each.kind == "experts")
        self.least = sum(leanest.parts.values()) - (movable if self.slow_bytes else 0)
        self.most = sum(estimate(self.options, self.files, self._machine(1)).parts.values())

    def sizes(self, count):
        """Ascending, and as close together near the least as the steps are."""
        span = max(self.most - self.least, 2**24)
        return sorted(self.least + int(span / 300 ** self.random.random()) for _ in range(count))

    def plan(self, size, free=None, **flags):
        return fit(replace(self.options, **flags), self.files, self._machine(size, free))

    def _machine(self, size, free=None):
        def memory(usable):
            return usable if self.kind == "gpu" else usable * 32 // 31  # a host keeps a reserve

        free = free or size
        held = DeviceMemory(memory(size), memory(free), self.kind)
        idle = machine(self.files, held, self.slow_bytes)
        return replace(idle, slow_bytes=self.slow_bytes * free // size)


def _with_more_experts(layer, factor):
    if not layer.experts:
        return layer
    return replace(layer, experts=replace(layer.experts, mlps=[*layer.experts.mlps] * factor))


@pytest.fixture(scope="module")
def models(tiny_model, tiny_drafters):
    drafting = SpeculativeConfig(model=str(tiny_drafters["laguna"].folder))
    drafted = resolve(EngineOptions(model=str(tiny_model()), speculative=drafting))
    plain = [resolve(EngineOptions(model=str(tiny_model(family)))) for family in tiny.FAMILIES]
    return [drafted] * 3 + plain


def bits(plan):
    return BITS[plan.kv_cache_dtype], BITS[plan.conversion.experts], BITS[plan.conversion.dense]


def assert_no_worse(plans):
    served = [(plan.max_model_len, *bits(plan)) if plan.fits else (0, 0, 0, 0) for plan in plans]
    for figures in zip(*served, strict=True):
        assert list(figures) == sorted(figures)


@pytest.mark.parametrize("seed", SEEDS)
def test_more_memory_never_gives_a_shorter_context_or_fewer_bits(models, seed):
    case = Case(seed, models)
    sizes = case.sizes(6)
    assert_no_worse([case.plan(size) for size in sizes])
    plans = []
    for case.slow_bytes in (0, 2**28 + 2**22, 2**40):
        plans.append(case.plan(sizes[2]))
    assert_no_worse(plans)


@pytest.mark.parametrize("seed", SEEDS)
def test_precisions_do_not_depend_on_what_is_free(models, seed):
    case = Case(seed, models)
    *smaller, size = case.sizes(4)
    plans = [*(case.plan(size, free) for free in smaller), case.plan(size)]
    assert {bits(plan) for plan in plans} == {bits(plans[-1])}
    assert_no_worse(plans)


@pytest.mark.parametrize("seed", SEEDS)
def test_4_bits_come_only_where_8_would_be_refused_a_working_context(models, seed):
    case = Case(seed, models)
    length = case.options.max_model_len or min(WORKING_CONTEXT, case.files.layout.max_positions)
    for size in case.sizes(3):
        if case.plan(size).conversion.experts == "nvfp4":
            other = case.plan(size, quantization="8bit")
            assert not other.fits or other.max_model_len < length


def test_a_mixer_of_another_kind_is_planned_by_what_it_says_of_itself(tiny_model):
    files = resolve(options := EngineOptions(model=str(tiny_model("llama"))))
    first, *others = files.layout.layers
    mixer = SimpleNamespace(
        cache_group=(group := CacheGroup("window", 2)),
        head_dim=32,
        cached_heads=3,
        shape=first.mixer.shape,
        projections=[first.mixer.output],
        sensitive=[],
        gates=[],
        head_page_bytes=lambda sizes, dtype: 1000,
        head_slot_bytes=lambda rows: 0,
    )
    layout = replace(files.layout, layers=[*others, replace(first, mixer=mixer)])
    mixed, here = replace(files, layout=layout), machine(files, DeviceMemory(2**34, 2**34))
    plan, before = fit(options, mixed, here), fit(options, files, here)
    assert plan.fits and plan.demand.page_bytes[group] == 3000 and plan.cache.pages[group]
    dropped = sum(matrix.nbytes for matrix in first.mixer.projections[:3])
    assert before.parts["weights"] - plan.parts["weights"] == dropped
