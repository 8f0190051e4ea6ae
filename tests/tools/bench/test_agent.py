"""Against the real engine, and against a simulated llama-server whose token is a character."""

import asyncio
import json
from contextlib import closing
from itertools import pairwise, takewhile
from pathlib import Path

import httpx
import pytest

from support import engines, tiny
from support.chat_models import TAGGED
from support.scripted import serving
from support.simulated_server import URL

END = "\x03"
PREFILL_SECONDS, DECODE_SECONDS = 0.001, 0.01


def shared(one, other):
    return sum(takewhile(bool, map(str.__eq__, one, other)))


class Peer:
    """Its template prints neither reasoning nor calls, and it keeps only its last context."""

    def __init__(self):
        self.context, self.cached, self.bodies = 4096, "", []
        self.tokenizes, self.refused = True, lambda body: False

    def prompt(self, body):
        turns = (f"<{m['role']}>{m['content']}{END}\n" for m in body["messages"])
        return "".join(turns) + "<assistant>"

    async def handle(self, request):
        body = json.loads(request.content or "{}")
        match request.url.path:
            case "/v1/models":
                answer = {"data": [{"id": "m", "owned_by": "llamacpp"}]}
            case "/props":
                answer = {"default_generation_settings": {"n_ctx": self.context}}
            case "/apply-template":
                answer = {"prompt": self.prompt(body)}
            case "/tokenize" if self.tokenizes:
                answer = {"tokens": list(map(ord, body["content"]))}
            case "/detokenize":
                answer = {"content": "".join(map(chr, body["tokens"]))}
            case "/v1/chat/completions" if not self.refused(body):
                self.bodies.append(body)
                return httpx.Response(200, content=self.stream(body))
            case _:
                return httpx.Response(400, json={"error": "refused"})
        return httpx.Response(200, json=answer)

    async def stream(self, body):
        prompt, count = self.prompt(body), body["max_tokens"]
        cached = shared(prompt, self.cached)
        self.cached = prompt + "~" * count
        await asyncio.sleep((len(prompt) - cached) * PREFILL_SECONDS)
        for place in range(count):
            await asyncio.sleep(DECODE_SECONDS * bool(place))
            yield b'data: {"choices": [{"delta": {"content": "~"}}]}\n\n'
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        last = {"choices": [{"finish_reason": "length"}], "usage": usage}
        yield f"data: {json.dumps(last | {'timings': {'cache_n': cached}})}\n\n".encode()


@pytest.fixture
def simulated():
    return Peer()


def write(name="talk", turns=3):
    messages = [{"role": "user", "content": f"Mend {name}. " * 12}]
    for turn in range(turns):
        function = {"name": "run", "arguments": json.dumps({"command": f"make {name} {turn}"})}
        call = {"id": f"c{turn}", "type": "function", "function": function}
        thought = f"The build of {name} fails, so I run it again. "
        messages += [
            {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "x" * 100},
        ]
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]
    Path(f"{name}.json").write_text(json.dumps({"messages": messages, "tools": tools}))
    return f"{name}.json"


WRITTEN = (
    "The build of talk fails, so I run it again. \n\n"
    '{"name": "run", "arguments": {"command": "make talk 0"}}' + END
)


def test_a_peer_writes_as_many_tokens_and_is_not_charged_for_the_recorded_reply(bench, server):
    result = bench("agent", URL, write(), "--json").result
    first, *later = result["samples"]
    assert result["sent_as_text"] == ["reasoning", "calls"]
    assert (first["completion_tokens"], first["traced"]) == (len(WRITTEN), False)
    assert first["catch_up_ms"] >= 1000 * PREFILL_SECONDS * len(WRITTEN)
    new = len("x" * 100 + f"{END}\n<assistant>")
    assert [s["prompt_tokens"] - s["cached_tokens"] for s in later] == [new, new]
    assert later[0]["turn_ms"] == pytest.approx(new + 10 * (len(WRITTEN) - 1))
    total = result["rows"][0]
    assert total["decode_tokens_per_second"] == pytest.approx(1 / DECODE_SECONDS)
    assert total["prefill_tokens_per_second"] == pytest.approx(1 / PREFILL_SECONDS)
    assert total["total_seconds"] * 1000 == pytest.approx(
        first["turn_ms"] + 2 * later[0]["turn_ms"]
    )
    assert not any(body.get("stream") for body in server.bodies if body["max_tokens"] == 1)
    assert sum("trace_decode_token_ids" in body for body in server.bodies) == 1


def test_a_second_run_shares_no_prompt_with_the_first(bench, server):
    prompts = []
    for _ in range(2):
        shown = bench("agent", URL, write(), "--turns", 1).out
        prompts.append(server.prompt(server.bodies[-1]))
    assert shared(*prompts) < len("<system>") + 9
    assert "In 1 of 1 turns" in shown and "gain is then not comparable" in shown


def test_runs_are_compared_on_the_turns_that_fit_both_contexts(bench, server):
    whole = bench("agent", URL, write(), "-o", "long.json", "--json").result
    server.context = whole["samples"][2]["prompt_tokens"] + len(WRITTEN)
    assert (
        "Only 2 of the 3 turns of talk fit" in bench("agent", URL, write(), "-o", "short.json").out
    )
    assert json.loads(Path("short.json").read_text())["samples"][-1]["catch_up_ms"] is None
    shown = bench("compare", "long.json", "short.json", "--markdown", "--html", "page.html").out
    assert "| long | 2 |" in shown and "| short | 2 |" in shown and "every run completed" in shown
    assert "Seconds of a turn" in Path("page.html").read_text()
    bench("agent", URL, write("other"), "-o", "apart.json")
    assert "no turn in common" in bench("compare", "long.json", "apart.json").out
    server.context = 200
    assert "no turn fits" in bench("agent", URL, write()).err


def test_a_failed_turn_ends_only_its_conversation(bench, server):
    server.refused = lambda body: "make bad 0" in str(body) and body["max_tokens"] > 1
    outcome = bench("agent", URL, write("bad"), write(), "--json")
    found = [(s["conversation"], bool(s["error"])) for s in outcome.result["samples"]]
    assert found == [("bad", False), ("bad", True), *[("talk", False)] * 3]
    assert (outcome.status, outcome.result["rows"][0]["turns"]) == (1, 4)


def test_the_default_is_labelled_and_needs_neither_tokenizer_nor_trace(bench, server):
    server.tokenizes, server.context = False, 10**5
    server.refused = lambda body: "trace_decode_token_ids" in body
    outcome = bench("agent", URL, "--concurrency", 2, "--turns", 2)
    assert outcome.status == 0 and "generated 2" in outcome.out
    for note in "not a real agent's", "length is an estimate", "slowed the other conversations":
        assert note in outcome.out


@pytest.fixture(scope="module")
def leadout(tiny_model):
    copying = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 5}
    with closing(engines.start(tiny_model(), copying)) as engine:
        end = engine.info.tokenizer.decode([tiny.END])
        with serving(engine, chat_template=TAGGED.replace("</assistant>", f"{end}\n")) as http:
            yield str(http.base_url), engine


@pytest.mark.parametrize("as_text", [[], ["--as-text"]])
def test_leadout_follows_the_trace_and_finds_it_in_its_cache(bench, leadout, as_text):
    url, engine = leadout
    for _ in range(2):
        result = bench(
            "agent", url, write(), write("more"), "--concurrency=2", "--json", *as_text
        ).result
        samples = [sample for sample in result["samples"] if sample["conversation"] == "talk"]
        assert len(result["sent_as_text"]) == 2 * len(as_text)
        assert all(sample["traced"] and not sample["catch_up_ms"] for sample in samples)
        assert {s["finish_reason"] for s in samples} == {"stop" if as_text else "tool_calls"}
        assert min(sample["cached_tokens"] for sample in result["samples"]) == 0
        for earlier, later in pairwise(samples):
            computed = earlier["prompt_tokens"] + earlier["completion_tokens"] - 1
            assert later["cached_tokens"] == computed - computed % engine.info.page_tokens
        assert result["rows"][0]["tokens_per_step"] > 2


def test_the_trace_can_be_taken_away(bench, leadout):
    untraced = ["--extra-body", '{"trace_decode_token_ids": null}', "--turns", 2, "--json"]
    first, second = bench("agent", leadout[0], write(), *untraced).result["samples"]
    assert not first["traced"] and not first["notes"]
    assert second["cached_tokens"] > first["prompt_tokens"] + first["completion_tokens"] - 32
