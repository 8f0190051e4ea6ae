"""Recorded agents under Laguna's template, with the real scheduler and cache, and no model."""

import json
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken

from leadout.backends.paging import FULL
from leadout.cache.sizing import CacheDemand
from leadout.chat.conversation import Conversation, Message, Tool, ToolCall
from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.sampling.params import SamplingParams
from support.harness import GRANITE
from support.page_model import CHUNK, FakeJob, Server, group_of

pytestmark = pytest.mark.real_model

# All 34 take 40 seconds to tokenise. Two of these reason at length, under one system prompt.
NAMES = "miniswe-qwen3-django-10973", "miniswe-qwen3-sphinx-8595", "miniswe-mlperf-flask-5014"


def laguna_chat(folder):
    """Laguna's own vocabulary is not among the samples, so its added tokens stand on Granite's."""
    granite = Path(snapshot_download(GRANITE, allow_patterns=["tokenizer*.json"]))
    inner = Tokenizer.load(granite).inner
    listed = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    inner.add_tokens([AddedToken(**each) for each in listed.values()])
    config = json.loads((folder / "generation_config.json").read_text())
    return ChatFormat(ChatTemplate.load(folder), Tokenizer(inner), config, model_type="laguna")


def message_of(recorded):
    functions = ((each["id"], each["function"]) for each in recorded.get("tool_calls") or ())
    calls = [ToolCall(key, each["name"], json.loads(each["arguments"])) for key, each in functions]
    content, reasoning = recorded.get("content") or "", recorded.get("reasoning_content")
    return Message(recorded["role"], content, reasoning, calls, recorded.get("tool_call_id"))


def before_tidying(message):
    """What the model wrote, if its client trims the reasoning and reorders the arguments."""
    calls = [replace(c, arguments=dict(reversed(c.arguments.items()))) for c in message.calls]
    return replace(message, reasoning=message.reasoning and message.reasoning + "\n", calls=calls)


def turns_of(chat, path):
    """Each turn's request, and its reply both as recorded and before tidying."""
    recorded = json.loads(path.read_text())
    messages = list(map(message_of, recorded["messages"]))
    tools = [Tool(each["function"]) for each in recorded["tools"]]
    for index, message in enumerate(messages):
        if message.role == "assistant":
            asked = Conversation(messages=messages[:index], tools=tools)
            text, replies = chat.render(asked), []
            for written in (message, before_tidying(message)):
                whole = chat.render(replace(asked, messages=[*asked.messages, written]))
                assert whole.startswith(text)
                reply, end, _ = whole[len(text) :].partition("</assistant>")
                replies.append(chat.encode(reply + end))
            yield chat.prompt(asked, SamplingParams()).request, replies


def common_length(first, second):
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def cached_shares(conversations, at_once, is_tidied):
    """Ours, and that of a cache which forgets nothing and resumes at any token."""
    demand = CacheDemand(
        page_bytes={FULL: 12, group_of(512): 42},
        max_model_len=262_144,
        max_num_seqs=32,
        max_round_rows=CHUNK,
        max_draft_tokens=15,
    )
    served = Server(demand.plan(demand.bytes_with(1), take_all=False).pages)
    lanes = [
        [(number, *turn) for number, turns in conversations[lane::at_once] for turn in turns]
        for lane in range(at_once)
    ]
    computed, ideal = {}, 0
    for turns in zip_longest(*lanes):
        texts = {}
        for number, request, replies in filter(None, turns):
            prompt, text = list(request.prompt), [*request.prompt, *replies[is_tidied]]
            texts[FakeJob(prompt, len(text), request.branch_points, request.reasoning)] = text
            reusable = np.array(prompt[:-1])
            ideal += max((common_length(reusable, each) for each in computed.values()), default=0)
            computed[number] = np.array(text[:-1])
        served.serve(texts)
    stats = served.stats
    return stats.prefix_hit_tokens / stats.prompt_tokens, ideal / stats.prompt_tokens


@pytest.fixture(scope="module")
def conversations(laguna_data):
    chat, folder = laguna_chat(laguna_data / "S-2.1"), laguna_data.parent / "trajectories"
    return [(name, list(turns_of(chat, folder / f"{name}.json"))) for name in NAMES]


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize("is_tidied", [False, True], ids=["as written", "tidied"])
def test_the_cached_share_is_within_half_a_point_of_the_ideal(conversations, at_once, is_tidied):
    ours, ideal = cached_shares(conversations, at_once, is_tidied)
    assert 0.85 < ideal - 0.005 < ours <= ideal
