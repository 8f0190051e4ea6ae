"""The tier on disk, under real engines and servers."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import httpx
import pytest

from leadout.backends.paging import FULL
from leadout.cache.disk.folder import PageFolder
from leadout.cache.tier import Entry
from support import tiny
from support.engines import DraftRecorder, ask, request, start, submit
from support.scripted import wait_until
from support.servers import server

FREE = {"seed": 0, "ignore_eos": True, "max_tokens": 14, "logprobs": 2}
FIRST = request(tiny.random_tokens(700), **FREE)


def next_turn(reply):
    return request([*FIRST.prompt, *reply.ids, 5, 6, 7], **FREE)


def pages_in(folder):
    return sorted(folder.glob("leadout-pages/" + "?" * 32))


@pytest.fixture
def drafting(tiny_drafters):
    return {"model": str(tiny_drafters["laguna"].folder), "adaptive": False}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_cache_dtype": "int8"},
        {"backend": "reference", "threads": None, "kv_cache_dtype": "int8"},
    ],
    ids=["cpu", "int8", "reference"],
)
def test_a_restart_gives_the_same_tokens_and_drafts(tiny_model, drafting, tmp_path, options):
    options = options | {"kv_cache_dir": str(tmp_path)}
    with closing(start(tiny_model(), drafting, **options)) as engine:
        asked = next_turn(ask(engine, FIRST))
    with closing(start(tiny_model(), drafting, **options)) as engine:
        recorder = DraftRecorder(engine)
        warm, drafts = ask(engine, asked), dict(recorder.drafts)
        recorder.drafts.clear()
        cold = ask(engine, replace(asked, reuse_cached_prefix=False))
        assert warm.finish.cached_tokens == engine.stats().prefix_disk_hit_tokens == 704
    assert warm.visible == cold.visible
    assert drafts == recorder.drafts and len(drafts) > 5


def test_a_reply_that_comes_back_changed_resumes_within_it_on_two_ranks(tiny_model, tmp_path):
    options = {"kv_cache_dir": str(tmp_path), "tensor_parallel_size": 2}
    prompt = FIRST.prompt[:40]
    with closing(start(tiny_model(), **options)) as engine:
        reply = ask(engine, request(prompt, seed=0, ignore_eos=True, max_tokens=300))
    asked = request([*prompt, *reply.ids[:100], *tiny.random_tokens(40, seed=1)], **FREE)
    with closing(start(tiny_model(), **options)) as engine:
        warm, cold = ask(engine, asked), ask(engine, replace(asked, reuse_cached_prefix=False))
    assert warm.finish.cached_tokens == 128 and warm.visible == cold.visible


def test_a_short_turn_does_not_wait_for_the_long_prefill_after_anothers_restore(
    tiny_model, tmp_path
):
    options = {"kv_cache_dir": str(tmp_path), "max_num_batched_tokens": 32}
    other = request(tiny.random_tokens(500, seed=1), **FREE)
    with closing(start(tiny_model(), **options)) as engine:
        ask(engine, FIRST), ask(engine, other)
    long, order = request([*FIRST.prompt, *tiny.random_tokens(1200, seed=2)], **FREE), []
    with closing(start(tiny_model(), **options)) as engine:
        with engine._changed:  # so that both arrive in one round
            for name, asked in (("long", long), ("short", other)):
                engine.submit(asked, lambda update, name=name: order.append(name))
        wait_until(lambda: "long" in order)
    assert order[0] == "short"


def test_whatever_changes_a_pages_bits_or_its_owner_misses(tiny_model, drafting, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")

    def cached(asked=FIRST, speculative=None, **options):
        with closing(start(model, speculative, kv_cache_dir=str(tmp_path), **options)) as engine:
            return ask(engine, replace(asked, params=request([], max_tokens=1).params)).finish

    assert cached().cached_tokens == 0
    assert cached(threads=2, max_model_len=1000, max_num_batched_tokens=64).cached_tokens == 672
    others = [
        cached(replace(FIRST, cache_salt=b"another key")),
        cached(speculative=drafting),
        cached(speculative=drafting | {"quantization": "none"}),
        cached(quantization="8bit"),
        cached(dense_precision="8bit"),
        cached(kv_cache_dtype="fp8"),
        cached(backend="reference", threads=None),
    ]
    tiny.edit_config(model, rms_norm_eps=1e-3)
    others.append(cached())
    [weights] = model.glob("*.safetensors")
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    others.append(cached())
    assert [finish.cached_tokens for finish in others] == [0] * len(others)


@pytest.mark.parametrize("ranks", [1, 2])
def test_damaged_pages_are_computed_and_saved_again(tiny_model, drafting, tmp_path, ranks):
    options = {"kv_cache_dir": str(tmp_path), "tensor_parallel_size": ranks}

    def serve():
        with closing(start(tiny_model(), drafting, **options)) as engine:
            return ask(engine, FIRST)

    cold, warm = serve(), serve()
    for path in pages_in(tmp_path)[::7]:
        path.write_bytes(b"\xff" * path.stat().st_size)
    damaged, mended = serve(), serve()
    assert damaged.finish.cached_tokens < warm.finish.cached_tokens == 672
    assert mended.finish.cached_tokens > damaged.finish.cached_tokens
    assert warm.visible == damaged.visible == mended.visible == cold.visible


def test_a_rank_that_lost_its_files_gets_them_back_and_none_is_saved_after_a_failure(
    tiny_model, tmp_path
):
    options = {"kv_cache_dir": str(tmp_path), "tensor_parallel_size": 2}
    with closing(start(tiny_model(), **options)) as engine:
        disk = engine._engine._scheduler.cache.disk
        ask(engine, request(FIRST.prompt, max_tokens=1))
        wait_until(lambda: len(pages_in(tmp_path)) >= 2 * 21 and not disk.is_busy)
        saved = pages_in(tmp_path)
        for path in saved[::2]:
            path.unlink()
        ask(engine, request(FIRST.prompt, max_tokens=1))
        wait_until(lambda: pages_in(tmp_path) == saved and not disk.is_busy)
        engine._team.failure = "a rank is gone"
        assert disk.tier.save([(Entry(FULL, 0, b"wrong"), 0)]) == 1
    assert pages_in(tmp_path) == saved


def test_a_model_that_is_left_open_saves_its_pages_when_python_exits(tiny_model, tmp_path):
    script = (
        "import sys, leadout; model = leadout.load(sys.argv[1], kv_cache_dir=sys.argv[2]);"
        "stream = model.stream([5, 6] * 161, max_tokens=3000, ignore_eos=True); next(stream)"
    )
    command = [sys.executable, "-c", script, tiny_model(), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "") and len(pages_in(tmp_path)) >= 10


def test_conversations_that_evict_each_other_come_back_from_the_disk(tiny_model, tmp_path):
    options = {"kv_cache_dir": str(tmp_path), "max_model_len": 800, "max_num_batched_tokens": 64}
    system = tiny.random_tokens(320)
    asked = [request(system + tiny.random_tokens(380, n), **FREE) for n in range(1, 5)]
    with closing(start(tiny_model(), kv_cache_memory_bytes=10**6, **options)) as engine:
        first = [ask(engine, each) for each in asked]
        wait_until(lambda: not engine._scheduler.cache.disk.is_busy)
        again = [wait() for wait in [submit(engine, each) for each in asked]]
        stats = engine.stats()
    assert [reply.visible for reply in again] == [reply.visible for reply in first]
    assert {reply.finish.cached_tokens for reply in again} == {672}
    assert stats.prefix_disk_hit_tokens > 0 == stats.prefix_evicted_tokens
    # The 10 pages of the system prompt once, 12 of each conversation, and a few of the windows.
    assert 10 + 4 * 12 < len(pages_in(tmp_path)) < 4 * 22


def test_a_full_disk_is_reported_once_and_fails_no_request(
    tiny_model, tmp_path, monkeypatch, caplog
):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(PageFolder, "write", full)
    with closing(start(tiny_model(), kv_cache_dir=str(tmp_path))) as engine:
        assert ask(engine, next_turn(ask(engine, FIRST))).finish.cached_tokens == 704
    assert caplog.text.count("No space left on device") == 1


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_server_goes_on_from_the_disk_after_a_signal(tiny_model, drafting, tmp_path, stop):
    flags = f"--kv-cache-dir={tmp_path}", f"--speculative-config={json.dumps(drafting)}"

    def complete(url, prompt, **fields):
        body = {"prompt": prompt, "return_token_ids": True, "return_rounds": True, **FREE, **fields}
        return httpx.post(f"{url}/v1/completions", json=body, timeout=60, trust_env=False).json()

    with closing(start(tiny_model(), drafting, kv_cache_dir=str(tmp_path / "closed"))) as engine:
        ask(engine, FIRST)
    with server(tiny_model(), flags, tmp_path / "first.log") as (url, process):
        reply = complete(url, FIRST.prompt)["choices"][0]["token_ids"]
        if stop == signal.SIGKILL:
            wait_until(lambda: len(pages_in(tmp_path)) == len(pages_in(tmp_path / "closed")))
        process.send_signal(stop)
    with server(tiny_model(), flags, tmp_path / "second.log") as (url, _):
        prompt = [*FIRST.prompt, *reply, 5, 6, 7]
        warm, cold = complete(url, prompt), complete(url, prompt, cache_prompt=False)
        metrics = httpx.get(f"{url}/metrics", trust_env=False).text
        page = httpx.get(f"{url}/page/status", trust_env=False).json()
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 704 > 0.95 * len(prompt)
    assert warm["choices"] == cold["choices"]
    assert 'tier="disk"} 704.0' in metrics and page["prefix_disk_hit_tokens"] == 704


def test_a_request_that_declines_the_cache_leaves_nothing_in_it(tiny_model, drafting, tmp_path):
    private = replace(FIRST, reuse_cached_prefix=False)
    with closing(start(tiny_model(), drafting, kv_cache_dir=str(tmp_path))) as engine:
        ask(engine, private)
    assert not pages_in(tmp_path)
    with closing(start(tiny_model(), drafting)) as engine:
        replies = [ask(engine, asked) for asked in (private, FIRST, private, FIRST)]
        assert [reply.finish.cached_tokens for reply in replies] == [0, 0, 0, 672]
        assert engine.stats().prefix_evicted_tokens == 0
