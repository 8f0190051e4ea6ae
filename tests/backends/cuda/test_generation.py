"""A tiny Laguna with its drafter, through the real loader, self-check, graphs and engine."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

pytest.importorskip("triton")

from leadout.engine.interface import GuardSettings, Reasoning, Tag
from leadout.engine.rounds import RoundRunner
from leadout.sampling.params import Grammar
from leadout.speculation.policy import FixedDepth
from support import engines, tiny
from support.gpu_bare import is_installed

OPTIONS = {"quantization": "nvfp4", "kv_cache_dtype": "int8", "max_model_len": 512, "threads": None}
SCHEMA = {"type": "array", "items": {"enum": ["ab", "cdef", 12]}, "minItems": 30}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 9}
GRAMMAR = {"grammar": Grammar("json_schema", json.dumps(SCHEMA))}
SAMPLERS = {
    "plain": {},
    "penalties": PENALTIES,
    "log-probabilities": {"logprobs": 3},
    "a grammar": GRAMMAR,
    "all": PENALTIES | GRAMMAR | {"logprobs": 3},
}


@pytest.fixture(scope="module")
def engine(gpu, checkpoints):
    model, drafter = checkpoints
    drafting = {"model": str(drafter)}
    options = {"backend": "cuda", "max_num_batched_tokens": 160, **OPTIONS}
    with closing(engines.start(model, drafting, **options)) as started:
        started.planner = started._runner.policy
        yield started


def ask(engine, policy, *requests):
    engine._runner = replace(engine._runner, policy=policy)
    return [wait() for wait in [engines.submit(engine, each) for each in requests]]


def request(length=25, **options):
    if "grammar" in options and not is_installed("llguidance"):
        pytest.skip("grammars need llguidance")
    options = {"max_tokens": 20, "seed": length, "logit_bias": {tiny.END: -100}} | options
    return engines.request(tiny.random_tokens(length, length), **options)


def test_it_generates_the_references_tokens(engine, checkpoints):
    asked = request(50, max_tokens=8, temperature=0.7, top_k=20)
    with closing(engines.start(checkpoints[0], backend="reference", **OPTIONS)) as reference:
        expected = engines.ask(reference, asked)
    [reply] = ask(engine, engine.planner, asked)
    assert reply.ids == expected.ids and len(reply.ids) == 8


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_any_draft_gives_the_plain_reply(engine, sampler):
    asked = request(**SAMPLERS[sampler])
    [expected] = ask(engine, None, asked)
    for depth, chance, rounds in [(15, 1.0, 3), (4, 0.7, 14)]:
        oracle = engines.Oracle([*asked.prompt, *expected.ids], chance)
        [reply] = ask(engine, FixedDepth(oracle, depth), asked)
        assert reply.visible == expected.visible and len(reply.updates) <= rounds


@pytest.mark.emulated
@pytest.mark.parametrize("sampler", ["plain", "penalties", "a grammar", "all"])
@pytest.mark.parametrize("depth", [1, 4, 15])
def test_a_round_waits_twice_at_any_depth(engine, waits_by_round, sampler, depth):
    """The model drafts, which is one wait, and then the right tokens are put in its draft."""
    asked = request(max_tokens=depth + 8, **SAMPLERS[sampler] | {"min_tokens": 3})
    [expected] = ask(engine, None, asked)
    assert {len(waits) for waits in waits_by_round} == {1}
    model, oracle = engine.planner._model, engines.Oracle([*asked.prompt, *expected.ids])

    class Corrected:
        def propose(self, streams, depth):
            assert model.propose(streams, depth)[0].tokens
            return oracle.propose(streams, depth)

    [reply] = ask(engine, FixedDepth(Corrected(), depth), asked)
    assert reply.visible == expected.visible and len(reply.updates[1].tokens) == depth + 1
    assert max(map(len, waits_by_round)) == 2, waits_by_round


@pytest.mark.emulated
def test_many_requests_wait_twice_though_their_drafts_take_several_passes(engine, waits_by_round):
    asked = [
        request(20 + index, max_tokens=4, logprobs=1, **PENALTIES | {"min_tokens": 0})
        for index in range(10)
    ]
    replies = ask(engine, FixedDepth(engine.planner._model, 15), *asked)
    assert max(map(len, waits_by_round)) == 2, waits_by_round
    assert replies[3].visible == ask(engine, None, asked[3])[0].visible


@pytest.mark.emulated
def test_the_guards_words_cost_no_wait(engine, waits_by_round):
    tags = {"start": Tag("<think>", 280), "end": Tag("</think>", 281)}
    reasoning = Reasoning(is_open=True, hand_over=[70], closing=[281], **tags)
    free = request(max_tokens=8, logprobs=1)
    asked = replace(free, reasoning=reasoning, guard=GuardSettings(thinking_budget=3))
    oracle = engines.Oracle([*free.prompt, *ask(engine, None, free)[0].ids])
    [expected], [reply] = (ask(engine, each, asked) for each in (None, FixedDepth(oracle, 7)))
    assert reply.visible == expected.visible and reply.ids[3:5] == [70, 281]
    assert {len(waits) for waits in waits_by_round} == {1}


@pytest.mark.emulated
def test_the_pacer_times_finished_chunks(engine, waits_by_round):
    ask(engine, engine.planner, request(380, max_tokens=2))
    assert len(waits_by_round) == 4 and None not in waits_by_round
    assert max(map(len, waits_by_round)) <= 2


@pytest.mark.emulated
def test_no_request_waits_for_the_compiler(gpu, checkpoints):
    model, drafter = checkpoints
    options = {"backend": "cuda", "max_num_batched_tokens": 160, **OPTIONS}
    with (
        gpu.miscompiling(lambda name, ptx: ptx),  # which starts with no kernel loaded
        closing(engines.start(model, {"model": str(drafter)}, **options)) as engine,
    ):
        loaded = set(gpu.kernels)
        asked = [request(length, max_tokens=2, logprobs=1) for length in (1, 30, 70, 300)]
        for each in [*([each] for each in asked[:2]), asked[2:]]:
            ask(engine, engine._runner.policy, *each)
        assert set(gpu.kernels) == loaded


def test_the_planner_is_told_the_experts_of_its_round(engine):
    told = []

    class Listening(FixedDepth):
        def observe(self, load, seconds, experts, misses):
            told.append(experts)

    ask(engine, Listening(engines.Oracle([]), 0), request(max_tokens=4))
    assert told == [2 * tiny.MIXTURE["num_experts_per_tok"]] * 3


def test_a_round_that_runs_out_of_memory_fails_alone_and_says_why(engine, monkeypatch):
    def exhaust(*arguments):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(RoundRunner, "forward", exhaust)
        with pytest.raises(Exception, match=r"GPU ran out of memory; .* --gpu-memory-utilization"):
            ask(engine, None, request())
    assert len(ask(engine, None, request(max_tokens=2))[0].ids) == 2


def test_a_restart_goes_on_from_the_disk_with_no_wait_added(gpu, checkpoints, tmp_path):
    if not is_installed("xxhash"):
        pytest.skip("the cache on disk needs xxhash")
    drafting = {"model": str(checkpoints[1]), "adaptive": False}
    options = {"backend": "cuda", "kv_cache_dir": str(tmp_path), **OPTIONS}
    first = request(128, max_tokens=2)
    with closing(engines.start(checkpoints[0], drafting, **options)) as engine:
        reply = engines.ask(engine, first)
    asked = replace(request(max_tokens=3, logprobs=2), prompt=[*first.prompt, *reply.ids, 5])
    with closing(engines.start(checkpoints[0], drafting, **options)) as engine:
        recorder = engines.DraftRecorder(engine)
        warm, drafts = engines.ask(engine, asked), dict(recorder.drafts)
        recorder.drafts.clear()
        cold = engines.ask(engine, replace(asked, reuse_cached_prefix=False))
    assert warm.finish.cached_tokens == 128 > max(tiny.WINDOW, 0.95 * len(asked.prompt))
    assert warm.visible == cold.visible and drafts == recorder.drafts != {}
    assert not gpu or not [
        wait for wait in gpu.stream.waits if "copy_in" in wait or "copy_out" in wait
    ]


@pytest.mark.skipif(not is_installed("mlx_lm"), reason="mlx-lm is not installed")
@pytest.mark.parametrize("mode", ["nvfp4", "affine"])
def test_a_laguna_in_mlx_format_gives_the_same_reply_with_any_draft(checkpoints, tmp_path, mode):
    """In NVFP4 it has poolside's layout, where only the experts are quantised."""
    from support import foreign

    def is_quantized(path, module):
        return mode == "affine" or "switch_mlp" in path or "shared_expert" in path

    model, drafter = checkpoints
    source = shutil.copytree(model, tmp_path / "source")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    folder = foreign.to_mlx(source, tmp_path / "mlx", q_mode=mode, quant_predicate=is_quantized)
    asked = request(max_tokens=10, temperature=0.7)
    with closing(
        engines.start(folder, {"model": str(drafter)}, backend="cuda", **OPTIONS)
    ) as engine:
        planner = engine._runner.policy
        [plain] = ask(engine, None, asked)
        oracle = engines.Oracle([*asked.prompt, *plain.ids], 0.7)
        for policy in (FixedDepth(planner._model, 3), FixedDepth(oracle, 4)):
            assert ask(engine, policy, asked)[0].visible == plain.visible
