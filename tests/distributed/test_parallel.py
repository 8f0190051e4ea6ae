"""Tensor parallelism over real processes, on loopback."""

import os
import queue
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx
import psutil
import pytest
import torch

from leadout.distributed import link
from leadout.distributed.group import Group
from leadout.distributed.leader import check_identity
from leadout.errors import LeadoutError, OptionError
from support import tiny
from support.engines import Oracle, ask, draft_with, request, start, submit

PROMPT = tiny.random_tokens(150)
GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}


def ranks_of(process):
    return [child for child in process.children() if "follower" in " ".join(child.cmdline())]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(model, *flags):
    command = [sys.executable, "-m", "leadout", "serve", model, "--max-model-len", 256, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, text):
    log = ""
    while text not in log:
        line = process.stderr.readline()
        assert line, log
        log += line


def test_two_ranks_serve_as_one_does(tiny_model, tiny_drafters):
    speculative = {"model": str(tiny_drafters["laguna"].folder), "adaptive": False}
    options = {"max_num_batched_tokens": 64, "quantization": "nvfp4"}
    scored = request(PROMPT, logprobs=20, **GREEDY)
    sampled = request(PROMPT[::-1], temperature=2, seed=3, max_tokens=60, ignore_eos=True)
    with closing(start(tiny_model(), speculative, **options)) as engine:
        alone = ask(engine, scored)

    with closing(start(tiny_model(), speculative, tensor_parallel_size=2, **options)) as engine:
        [rank] = ranks_of(psutil.Process())
        drafted = [wait() for wait in [submit(engine, scored), submit(engine, sampled)]]
        assert drafted[0].finish.speculation.total("dflash").drafted > 0
        draft_with(engine._engine, Oracle(PROMPT + drafted[0].ids, 0.8))
        accepted = ask(engine, scored)
        assert accepted.finish.speculation.total("ngram").accepted > 15
        assert accepted.finish.cached_tokens > tiny.WINDOW
        draft_with(engine._engine, Oracle([]), depth=0)
        plain = [ask(engine, scored), ask(engine, sampled)]
    assert not rank.is_running()

    assert [reply.visible for reply in drafted] == [reply.visible for reply in plain]
    assert accepted.visible == plain[0].visible
    # Rounding differs, and the 8-bit activations and the BF16 cache enlarge it.
    assert plain[0].ids[:5] == alone.ids[:5]
    for ours, theirs in zip(plain[0].tokens[:5], alone.tokens[:5], strict=True):
        values = ([value for _, value in token.logprobs.top] for token in (ours, theirs))
        assert next(values) == pytest.approx(next(values), abs=0.05)


def test_the_logits_are_those_of_one_rank_within_rounding(tiny_model):
    logits = []
    for ranks in (1, 2):
        with closing(start(tiny_model(), tensor_parallel_size=ranks)) as engine:
            reply = ask(engine, request(PROMPT, logprobs=20, **GREEDY))
        logits.append(torch.tensor([token.logprobs.top for token in reply.tokens]))
    assert torch.equal(logits[0][:, 0, 0], logits[1][:, 0, 0])
    assert (logits[0][..., 1] - logits[1][..., 1]).abs().max() < 5e-3


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_rows_sum_is_the_same_on_every_rank_and_in_any_company(ranks):
    store, added = torch.distributed.HashStore(), torch.randn(ranks, 700, 96) * 100

    def run(rank):
        device = torch.device("cpu")
        group = Group(
            store, rank=rank, ranks=ranks, address="127.0.0.1", device=device, shape=(700, 96)
        )
        block = group.summed(lambda hidden, rows: hidden.add_(added[rank, rows]))
        return block(torch.ones(700, 96), slice(None)), block(torch.ones(1, 96), slice(650, 651))

    with ThreadPoolExecutor(ranks) as pool:
        (whole, row), *others = pool.map(run, range(ranks))
    assert torch.allclose(whole, 1 + added.sum(0), atol=1e-3)
    assert torch.equal(whole[650:651], row)
    assert all(torch.equal(whole, other) for other, _ in others)


def test_an_abort_releases_a_rank_that_waits_for_another():
    store, device = torch.distributed.HashStore(), torch.device("cpu")

    def join(rank):
        return Group(store, rank=rank, ranks=2, address="127.0.0.1", device=device, shape=(1, 8))

    with ThreadPoolExecutor(2) as pool:
        silent, waiting = pool.map(join, range(2))
        blocked = pool.submit(waiting.share, torch.zeros(1, 8))
        with pytest.raises(TimeoutError):
            blocked.result(timeout=0.7)
        waiting.abort()
        with pytest.raises(ConnectionAbortedError):
            blocked.result(timeout=30)
    silent.share(torch.zeros(1, 8))


def test_a_rank_killed_in_a_reply_ends_it_with_an_error(tiny_model):
    with closing(start(tiny_model(), tensor_parallel_size=2)) as engine:
        wait = submit(engine, request(PROMPT, max_tokens=1800, ignore_eos=True))
        while not engine.stats().generated_tokens:
            time.sleep(0.001)
        ranks_of(psutil.Process())[0].kill()
        with pytest.raises(LeadoutError, match="rank 1 is gone"):
            wait()
        assert not engine.alive
        with pytest.raises(LeadoutError, match="rank 1 is gone"):
            submit(engine, request(PROMPT))


def test_two_machines_serve_and_an_idle_server_ends_with_its_rank(tiny_model):
    port, master = free_port(), free_port()
    flags = "-tp", 2, "--nnodes", 2, "--master-port", master, "--port", port, "--threads", 1
    with ExitStack() as stack:
        first = stack.enter_context(serving(tiny_model(), *flags))
        read_until(first, "Waiting for the other machines")
        stranger = socket.create_connection(("127.0.0.1", master))
        with stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        second = stack.enter_context(serving(tiny_model(), *flags, "--node-rank", 1))
        read_until(first, "Serving")
        body = {"prompt": PROMPT, **GREEDY}
        reply = httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=60)
        assert reply.json()["usage"]["completion_tokens"] == 40
        os.kill(ranks_of(psutil.Process(second.pid))[0].pid, signal.SIGKILL)
        assert (first.wait(30), second.wait(30)) == (1, 1)
        assert "rank 1 is gone" in first.stderr.read()
        assert "rank 1 was killed by signal 9" in second.stderr.read()


def test_a_silent_peer_is_reported(monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.1)
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.enter_context(socket.create_connection(listener.getsockname()))
        ours = stack.enter_context(closing(link.Link(listener.accept()[0])))
        losses = queue.SimpleQueue()
        ours.listen(losses.put, losses.put)
        assert "has been silent" in losses.get(timeout=30)


def test_what_cannot_work_is_refused_by_name(tiny_model):
    with pytest.raises(OptionError, match="must divide the 2 KV head"):
        start(tiny_model(), tensor_parallel_size=4)
    with pytest.raises(OptionError, match="cannot share"):
        start(tiny_model(), tensor_parallel_size=3, nnodes=2)
    with pytest.raises(OptionError, match="commit is b on rank 1 and a on rank 0"):
        check_identity({"commit": "a"}, {"commit": "b"}, 1)
