"""Prefix reuse, preemption, cancelling and failure, on a real engine."""

import logging
import queue
import threading
import weakref
from contextlib import closing
from dataclasses import replace

import pytest

import leadout
from leadout.engine import progress
from leadout.errors import LeadoutError, OptionError, OverloadedError, RequestError
from leadout.sampling.params import Grammar
from support import tiny
from support.engines import DraftRecorder, ask, request, start, submit

FREE = {"seed": 0, "ignore_eos": True}


@pytest.fixture(params=["laguna", "generic"])
def drafting(request, tiny_drafters):
    return {"model": str(tiny_drafters[request.param].folder), "adaptive": False}


def test_a_growing_conversation_reuses_its_past_with_the_same_drafts(tiny_model, drafting):
    with (
        closing(start(tiny_model(), drafting)) as warm,
        closing(start(tiny_model(), drafting, enable_prefix_caching=False)) as cold,
    ):
        recorders, history = (DraftRecorder(warm), DraftRecorder(cold)), []
        for turn in range(10):
            asked = request(history + tiny.random_tokens(70, turn), max_tokens=30, **FREE)
            reply, expected = ask(warm, asked), ask(cold, asked)
            assert reply.visible == expected.visible
            assert len(history) - 32 <= reply.finish.cached_tokens <= len(history)
            assert expected.finish.cached_tokens == 0
            previous, history = len(history), [*asked.prompt, *reply.ids]
        assert reply.finish.cached_tokens >= 0.95 * previous
        assert len(recorders[0].drafts) > 100
        assert recorders[0].drafts == recorders[1].drafts


def test_a_branch_resumes_from_the_nearest_snapshot(tiny_model):
    shared = tiny.random_tokens(700)
    with closing(start(tiny_model())) as engine:
        ask(engine, replace(request(shared, max_tokens=1), branch_points=[200]))
        branch = request(shared[:450] + tiny.random_tokens(40, 1), max_tokens=20, **FREE)
        reply, cold = ask(engine, branch), ask(engine, replace(branch, reuse_cached_prefix=False))
        assert (reply.finish.cached_tokens, cold.finish.cached_tokens) == (192, 0)
        assert [update.cached_tokens for update in reply.updates if update.cached_tokens] == [192]
        assert reply.updates[0].cached_tokens == 192
        assert reply.visible == cold.visible
        assert ask(engine, request(shared, max_tokens=1)).finish.cached_tokens == 672


def test_a_third_prompt_resumes_where_two_parted(tiny_model):
    document = tiny.random_tokens(450)
    asked = [
        request(document + tiny.random_tokens(90, n), max_tokens=20, **FREE) for n in (1, 2, 3)
    ]
    with closing(start(tiny_model())) as engine:
        replies = [ask(engine, each) for each in asked]
        assert [reply.finish.cached_tokens for reply in replies] == [0, 0, 448]
        cold = ask(engine, replace(asked[-1], reuse_cached_prefix=False))
        assert replies[-1].visible == cold.visible


def test_a_full_cache_preempts_and_resumes_with_the_same_tokens_and_drafts(tiny_model, drafting):
    asked = [request(tiny.random_tokens(90, n), max_tokens=250, **FREE) for n in range(8)]
    small = {
        "max_model_len": 400,
        "kv_cache_memory_bytes": 1_300_000,
        "max_num_seqs": 512,
        "max_num_batched_tokens": 64,
    }
    with (
        closing(start(tiny_model("llama"), drafting, **small)) as tight,
        closing(start(tiny_model("llama"), drafting)) as roomy,
    ):
        squeezed, free = DraftRecorder(tight), DraftRecorder(roomy)
        waits = [submit(tight, each) for each in asked]
        assert [wait().visible for wait in waits] == [ask(roomy, each).visible for each in asked]
        assert all(free.drafts.get(key, draft) == draft for key, draft in squeezed.drafts.items())
        assert tight.stats().preemptions > 0
        assert tight.stats().cache_usage == 0


class Gate:
    """A listener that holds the engine's thread at its first update until it is opened."""

    def __init__(self):
        self.reached, self.opened, self.updates = (
            threading.Event(),
            threading.Event(),
            queue.SimpleQueue(),
        )

    def __call__(self, update):
        self.reached.set()
        self.opened.wait(60)
        self.updates.put(update)


def held_stream(engine):
    gate = Gate()
    cancel = engine.submit(request([5], **FREE), gate)
    assert gate.reached.wait(60)
    return gate, cancel


def test_a_stream_and_a_short_prompt_go_on_during_a_long_prefill(tiny_model):
    with closing(start(tiny_model(), max_num_batched_tokens=50)) as engine:
        gate, _ = held_stream(engine)
        rounds, done = {}, threading.Semaphore(0)
        for name, length in [("long", 1500), ("also long", 600), ("short", 10)]:

            def note(_, name=name):
                rounds[name] = gate.updates.qsize()
                done.release()

            engine.submit(request(tiny.random_tokens(length), max_tokens=1), note)
        gate.opened.set()
        assert all(done.acquire(timeout=60) for _ in range(3))
        assert rounds["long"] >= 30
        assert rounds["short"] <= 3


def test_the_queue_is_bounded_and_cancelling_frees_everything(tiny_model):
    with closing(start(tiny_model(), max_queued_requests=2, max_num_seqs=1)) as engine:
        gate, cancel = held_stream(engine)
        cancel_waiting = engine.submit(request([5], **FREE), pytest.fail)
        wait = submit(engine, request([5], max_tokens=3, **FREE))
        with pytest.raises(OverloadedError, match="2 requests are waiting"):
            submit(engine, request([5]))
        cancel(), cancel_waiting(), gate.opened.set()
        assert len(wait().ids) == 3
        stats = engine.stats()
        assert (stats.running, stats.waiting, stats.cache_usage, stats.generated_tokens) == (
            0,
            0,
            0,
            4,
        )


def test_a_queue_that_one_key_has_filled_still_takes_anothers_share(tiny_model):
    with closing(start(tiny_model(), max_queued_requests=4, max_num_seqs=1)) as engine:
        gate, cancel = held_stream(engine)
        waits = []
        for owner, places in ((b"busy", 4), (b"other", 2)):
            asked = replace(request([5], max_tokens=1), owner=owner)
            waits += [submit(engine, asked) for _ in range(places)]
            with pytest.raises(OverloadedError):
                submit(engine, asked)
        cancel(), gate.opened.set()
        assert [len(wait().ids) for wait in waits] == [1] * 6


def test_one_requests_failure_harms_no_other(tmp_path):
    poison = 200
    tiny.edit_tensors(
        tiny.write_model(tmp_path),
        lambda tensors: tensors["model.embed_tokens.weight"][poison].fill_(float("nan")),
    )
    sound = request(tiny.random_tokens(5), max_tokens=60, logit_bias={poison: -100}, **FREE)
    with closing(start(tmp_path, {}, quantization="nvfp4")) as engine:
        expected = ask(engine, sound).visible
        wait = submit(engine, sound)
        engine.submit(request([5], **FREE), lambda _: 1 / 0)
        with pytest.raises(LeadoutError, match="logits are not finite"):
            ask(engine, request([poison] * 70))
        [x] = engine.info.tokenizer.encode("x", add_special_tokens=False)
        with pytest.raises(RequestError, match="allow no token"):
            ask(
                engine,
                request([5], grammar=Grammar("regex", "x"), min_tokens=3, stop_token_ids=(x,)),
            )
        assert wait().visible == expected
        assert ask(engine, sound).visible == expected  # on the pages that held the NaNs


def test_closing_ends_requests_with_an_error(tiny_model):
    engine = start(tiny_model(), max_num_seqs=1)
    waits = [submit(engine, request([5], **FREE)) for _ in range(50)]
    engine.close()
    assert not engine.alive
    with pytest.raises(OverloadedError, match="shut down"):
        waits[-1]()
    with pytest.raises(OverloadedError, match="shut down"):
        submit(engine, request([5]))


def test_bad_requests_and_the_end_of_the_context(tiny_model, drafting):
    with closing(start(tiny_model(), drafting, max_model_len=64)) as engine:
        for asked, message in [
            (request([]), "empty"),
            (request([5] * 64), "has 64 tokens, but the maximum context length is 64"),
            (request([tiny.VOCAB]), "ids are from 0 to 287"),
            (request([5], logit_bias={-1: 1}), "logit_bias holds the token -1"),
            (request([5], grammar=Grammar("regex", "(")), "grammar is not valid"),
            (request([5], grammar=Grammar("json_schema", '{"type": 3}')), "grammar is not valid"),
        ]:
            with pytest.raises(RequestError, match=message):
                submit(engine, asked)
        finish = ask(engine, request([5] * 40, max_tokens=1000, **FREE)).finish
        assert (finish.reason, finish.completion_tokens) == ("length", 24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 5000}, "this model has 4096 positions"),
        ({"kv_cache_memory_bytes": 300_000}, "2,048 tokens needs .* with --max-model-len"),
        ({"gpu_memory_utilization": 0.0001}, "may be used"),
    ],
)
def test_what_does_not_fit_is_refused_before_loading(tiny_model, options, message):
    with pytest.raises(OptionError, match=message):
        start(tiny_model(), **options)


def test_the_checkpoints_own_drafter_and_defaults(tmp_path, tiny_drafters, caplog):
    tiny.write_model(tmp_path)
    for drafter, expected in [(tiny_drafters["laguna"].folder, 2), (tmp_path / "absent", 1)]:
        named = {"method": "dflash", "model": str(drafter)}
        tiny.edit_config(
            tmp_path, "generation_config.json", speculative_config=named, top_k=1, max_new_tokens=9
        )
        with closing(start(tmp_path, {})) as engine:
            assert len(engine.info.drafters) == expected
            replies = [
                ask(engine, request([5], ignore_eos=True, temperature=t)).ids for t in (0, None)
            ]
            assert replies[0] == replies[1]
            assert len(replies[0]) == 9
    assert "ngram drafting alone" in caplog.text


def test_the_python_api(tiny_model):
    options = {"seed": 1, "max_tokens": 12, "ignore_eos": True}
    with leadout.load(tiny_model(), quantization="nvfp4") as model:
        whole = model.generate([{"role": "user", "content": "abc"}], **options)
        parts = list(model.stream("[user]abc\n[assistant]", **options))
        assert (len(whole.token_ids), whole.finish_reason) == (12, "length")
        assert "".join(part.text for part in parts) == whole.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        with pytest.raises(leadout.LeadoutError, match="top_p must be from 0 to 1"):
            model.generate([5], top_p=2, stop=None)
        with pytest.raises(leadout.LeadoutError, match="each stop string"):
            model.generate([5], stop=[b"x"])
        decoder = weakref.ref(model._engine._runner.decoder)
    assert decoder() is None


def test_an_idle_engine_takes_more_requests_than_its_queue_holds(tiny_model):
    with closing(start(tiny_model(), max_queued_requests=1)) as engine:
        waits = [submit(engine, request([5], max_tokens=2, **FREE)) for _ in range(16)]
        assert [len(wait().ids) for wait in waits] == [2] * 16


def test_a_shortened_context_leaves_room_for_several_requests(tiny_model, caplog):
    with closing(start(tiny_model(), max_model_len=None, kv_cache_memory_bytes=900_000)) as engine:
        assert 1000 < engine.info.max_model_len < 4096
        assert engine._scheduler.cache.slots >= 12
    assert f"(--max-model-len {engine.info.max_model_len}" in caplog.text
    assert "not --max-num-seqs 32" in caplog.text


def test_the_tokenizers_end_token_ends_a_reply(tmp_path):
    (tiny.write_model(tmp_path) / "tokenizer_config.json").write_text('{"eos_token": "<mask>"}')
    with closing(start(tmp_path)) as engine:
        assert ask(engine, request([5], logit_bias={tiny.MASK: 100})).ids == [tiny.MASK]


def test_a_long_prefill_logs_its_progress(tiny_model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, progress.log.name)
    with closing(start(tiny_model(), max_num_batched_tokens=64)) as engine:
        ask(engine, request(tiny.random_tokens(200), max_tokens=1))
        assert "Prefill" not in caplog.text
        monkeypatch.setattr(progress, "_REPORT_SECONDS", 0)
        ask(engine, request(tiny.random_tokens(300), max_tokens=1))
    assert "Prefill: 256 of 300 tokens (85%, 192 cached)" in caplog.text
