"""What needs no repair gets none: the prompts of all three APIs, against transformers."""

import json
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.chat.template import ChatTemplate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.server.preprocessing import Preprocessor
from leadout.server.protocols.chat import ChatBody
from leadout.server.protocols.messages import MessagesBody
from leadout.server.protocols.responses import ResponsesBody
from leadout.server.settings import ServerSettings
from support.chat_models import TAGGED, tokenizer
from support.scripted import MODEL, ScriptedEngine

REAL = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PERSONA = "{{ '<system>Be kind.</system>' if messages[0].role != 'system' }}"
TEXT = st.lists(
    st.sampled_from(["a", "Hello there", " ", "\n", "é世", "<b>", "</", ">", "{{ x }}", '"', "1"]),
    max_size=3,
).map("".join)


def preprocessor(folder, template, vocabulary, **info):
    engine = ScriptedEngine(folder, template, tokenizer=vocabulary, **info)
    return Preprocessor(ServerSettings(served_model_names=(MODEL,)), engine.info)


def prepare(server, protocol, **body):
    return server.prepare(protocol.read(json.dumps(body).encode()).parse())


def judge_of(template, vocabulary):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary.inner, chat_template=template
    )


@pytest.fixture(
    params=["tagged", "laguna", *(pytest.param(n, marks=pytest.mark.real_model) for n in REAL)]
)
def model(request):
    """A template and its tokenizer. Laguna's template stands on another vocabulary."""
    if request.param in REAL:
        folder = Path(snapshot_download(request.param, allow_patterns=["tokenizer*.json"]))
        return ChatTemplate.load(folder).source, Tokenizer.load(folder)
    if request.param == "tagged":
        return PERSONA + TAGGED, tokenizer()
    return ChatTemplate.load(request.getfixturevalue("laguna_data") / "S-2.1").source, tokenizer()


@st.composite
def conversations(draw):
    """A system message stands first or after a reply. Elsewhere it is joined or moved."""
    turns = st.sampled_from(["user", "assistant", "assistant system"])
    roles = ["system"] * draw(st.booleans())
    roles += " ".join(draw(st.lists(turns, max_size=4))).split()
    return [{"role": role, "content": draw(TEXT)} for role in [*roles, "user"]]


def test_plain_conversations_get_the_ids_of_transformers(tmp_path, model):
    server, judge = preprocessor(tmp_path, *model), judge_of(*model)

    @settings(max_examples=100)
    @given(conversations(), st.booleans())
    def holds(messages, as_parts):
        expected = judge.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        opening = messages[0]["content"] if messages[0]["role"] == "system" else None
        if as_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        rest = messages[opening is not None :]
        for protocol, body in (
            (ChatBody, {"messages": messages}),
            (ResponsesBody, {"input": messages}),
            (ResponsesBody, {"instructions": opening, "input": rest}),
            (MessagesBody, {"messages": messages}),
            (MessagesBody, {"system": opening, "messages": rest}),
        ):
            prepared = prepare(server, protocol, **body)
            assert (prepared.prompt_of(0), prepared.without_effect) == (expected, []), body

    holds()


def test_the_turns_of_real_agents_are_accepted(tmp_path, laguna_data):
    """Each history is cut before its last reply, and so holds all the earlier requests."""
    paths = sorted((laguna_data.parent / "trajectories").glob("*.json"))
    template = ChatTemplate.load(laguna_data / "S-2.1").source
    server = preprocessor(tmp_path, template, tokenizer(), max_model_len=2**20)
    judge = judge_of(template, tokenizer())
    assert paths
    for path in paths:
        record = json.loads(path.read_text())
        messages, tools = record["messages"], record["tools"]
        last = max(i for i, message in enumerate(messages) if message["role"] == "assistant")
        prepared = prepare(server, ChatBody, messages=messages[:last], tools=tools)
        assert not prepared.without_effect, path.name
        if any((message["content"] or "").startswith("<think>") for message in messages):
            continue  # that is read as the turn's reasoning
        for call in (call for message in messages for call in message.get("tool_calls") or ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        expected = judge.apply_chat_template(
            messages[:last], tools=tools or None, add_generation_prompt=True, tokenize=False
        )
        assert tokenizer().decode(prepared.prompt_of(0)) == expected, path.name
