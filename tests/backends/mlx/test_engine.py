"""A tiny Laguna with its drafter, through the loader, the self-check, the engine and the server."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

pytest.importorskip("mlx.core")

import mlx.core as mx
import openai

from leadout.engine.pacing import Pacer
from leadout.sampling.params import Grammar
from leadout.speculation.policy import FixedDepth
from support import engines, tiny
from support.servers import server

OPTIONS = {"quantization": "nvfp4", "threads": None}
SCHEMA = {"type": "array", "items": {"enum": ["ab", "cdef", 12]}, "minItems": 30}
SAMPLERS = {
    "greedy": {"temperature": 0},
    "filters": {"temperature": 1.2, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 9},
    "a grammar": {"grammar": Grammar("json_schema", json.dumps(SCHEMA)), "logprobs": 3},
}


@pytest.fixture(scope="module")
def engine(tiny_model, tiny_drafters):
    drafting = {"model": str(tiny_drafters["laguna"].folder)}
    with closing(engines.start(tiny_model(), drafting, backend="mlx", **OPTIONS)) as started:
        started.planner = started._runner.policy
        yield started


@pytest.fixture(scope="module")
def reference(tiny_model):
    with closing(engines.start(tiny_model(), backend="reference", **OPTIONS)) as started:
        yield started


def ask(engine, policy, *requests):
    engine._runner = replace(engine._runner, policy=policy)
    return [wait() for wait in [engines.submit(engine, each) for each in requests]]


def request(length=50, prefix=(), **options):
    options = {"max_tokens": 20, "seed": length, "logit_bias": {tiny.END: -100}} | options
    return engines.request([*prefix, *tiny.random_tokens(length, length)], **options)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_any_draft_gives_the_references_reply(engine, reference, sampler):
    asked = request(**SAMPLERS[sampler])
    expected = engines.ask(reference, asked)
    oracle = engines.Oracle([*asked.prompt, *expected.ids], 0.8)
    for policy in (None, engine.planner, FixedDepth(oracle, 11)):
        [reply] = ask(engine, policy, asked)
        assert reply.ids == expected.ids and len(reply.ids) == 20
    assert len(reply.updates) < 15
    for ours, theirs in zip(reply.tokens, expected.tokens, strict=True):
        if theirs.logprobs:
            assert ours.logprobs.chosen == pytest.approx(theirs.logprobs.chosen, abs=0.01)
            assert ours.logprobs.top[0][0] == theirs.logprobs.top[0][0]


def test_a_prompt_is_scored_as_by_the_reference(engine, reference):
    asked = request(150, max_tokens=1, prompt_logprobs=1)
    found, expected = (
        [each.chosen for update in reply.updates for each in update.prompt_logprobs or () if each]
        for reply in (ask(engine, None, asked)[0], engines.ask(reference, asked))
    )
    assert len(found) == 149 and found == pytest.approx(expected, abs=0.02)


def test_a_batch_that_shares_a_prefix_is_evaluated_at_most_twice_a_round(
    engine, reference, monkeypatch
):
    """Its sequences outgrow each other's pages."""
    prefix, counts = tiny.random_tokens(70, 1), [0]
    ask(engine, None, request(1, prefix, max_tokens=1))
    evaluate, observe = mx.eval, Pacer.observe

    def counting(*arrays):
        counts[-1] += 1
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", counting)
    monkeypatch.setattr(Pacer, "observe", lambda *all: (counts.append(0), observe(*all))[1])
    asked = [request(15 + index, prefix, max_tokens=12, logprobs=1) for index in range(20)]
    replies = ask(engine, FixedDepth(engine.planner._model, 7), *asked)
    assert max(counts) == 2
    assert all(reply.finish.cached_tokens == 64 for reply in replies)
    assert [reply.ids for reply in replies[::4]] == [
        engines.ask(reference, each).ids for each in asked[::4]
    ]
    counts[:] = [0]
    ask(engine, None, request(max_tokens=40, **SAMPLERS["a grammar"]))
    assert max(counts) == 1


def test_a_drafter_with_a_full_layer_reads_pages_wherever_they_lie(tiny_model, tiny_drafters):
    """It drafts for one of two requests at a time, which must not move their shared prefix."""
    drafting, prefix = {"model": str(tiny_drafters["generic"].folder)}, tiny.random_tokens(70, 1)
    asked, drafts = [request(25 + index, prefix, max_tokens=12) for index in range(2)], []

    class InTurn:
        def propose(self, streams, depth):
            before = placement and placement.places.copy()
            own = [model.propose([stream], depth)[0] for stream in streams]
            assert not placement or (placement.places == before).all()
            drafts[-1].update(
                (tuple(s.tokens), d.tokens) for s, d in zip(streams, own, strict=True)
            )
            return own

    for backend in ("mlx", "reference"):
        with closing(engines.start(tiny_model(), drafting, backend=backend, **OPTIONS)) as engine:
            groups = getattr(engine._runner.backend, "_passes", {})
            placement = next((v.group.placement for (_, full), v in groups.items() if full), None)
            model = engine._runner.policy._model
            ask(engine, None, request(1, prefix, max_tokens=1))
            drafts.append({})
            ask(engine, FixedDepth(InTurn(), 7), *asked)
    assert drafts[0] == drafts[1] and len(drafts[0]) >= 4


@pytest.mark.parametrize("cache", ["bfloat16", "int8"])
def test_pages_return_from_the_disk_to_other_places(tiny_model, tiny_drafters, tmp_path, cache):
    drafting = {"model": str(tiny_drafters["generic"].folder)}
    options = {"backend": "mlx", "kv_cache_dir": str(tmp_path), "kv_cache_dtype": cache, **OPTIONS}
    asked, others = request(200, logprobs=0), [request(length) for length in (90, 40)]
    with closing(engines.start(tiny_model(), drafting, **options)) as engine:
        ask(engine, None, *others, asked)
        [expected] = ask(engine, None, asked)
    with closing(engines.start(tiny_model(), drafting, **options)) as engine:
        ask(engine, None, request(33), request(70))
        [reply] = ask(engine, None, asked)
    assert reply.finish.cached_tokens == 192 and reply.visible == expected.visible


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_server_gives_the_references_tokens_cold_and_from_the_cache(
    tiny_model, tiny_drafters, reference, tmp_path
):
    asked = engines.request(tiny.random_tokens(130), max_tokens=24, seed=3, temperature=0.8)
    expected = engines.ask(reference, asked)
    drafting = json.dumps({"model": str(tiny_drafters["laguna"].folder)})
    flags = ["--backend=mlx", "--quantization=nvfp4", f"--speculative-config={drafting}"]
    with server(tiny_model(), flags, tmp_path / "log") as (url, process):
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
            [model] = client.models.list()
            for cached in (0, 128):
                reply = client.completions.create(
                    model=model.id,
                    prompt=asked.prompt,
                    max_tokens=24,
                    seed=3,
                    temperature=0.8,
                    extra_body={"return_token_ids": True},
                )
                assert reply.choices[0].token_ids == expected.ids
                assert reply.usage.prompt_tokens_details.cached_tokens == cached
        process.terminate()
        assert process.wait(60) == 0
    log = (tmp_path / "log").read_text()
    assert "mlx back end" in log and "dflash and ngram" in log and log.count("may vary") <= 1
