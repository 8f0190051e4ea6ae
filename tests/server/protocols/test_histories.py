"""An agent replays its history for ever, so nothing in a history may be refused."""

import base64
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from leadout.server.notices import WITHOUT_EFFECT_HEADER
from support.chat_models import GRANITE, TAGGED
from support.scripted import ScriptedEngine, serving

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HISTORY = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages"}
PNG = {"type": "base64", "media_type": "image/png", "data": "iVBORw0K"}
NOTES = base64.b64encode("\ufeffthé notes".encode()).decode()
PDF_URL, NOTES_URL = "data:application/pdf;base64,JVBERg==", f"data:text/plain;base64,{NOTES}"


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def served(request, engine, http):
    """The prompt of a history, and what the header names."""

    def serve(path, *history):
        response = http.post(path, json={HISTORY[path]: history, "stream": request.param})
        assert response.status_code == 200, response.text
        return engine.prompt(), response.headers.get(WITHOUT_EFFECT_HEADER)

    return serve


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0K"}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}),
        (CHAT, {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}}),
        (CHAT, {"type": "file", "file": {"file_data": "data:text/plain;base64,/w=="}}),
        (RESPONSES, {"type": "input_image", "image_url": "https://example.com/a.png"}),
        (RESPONSES, {"type": "input_file", "file_id": "file-1", "filename": "a.txt"}),
        (MESSAGES, {"type": "image", "source": PNG}),
        (MESSAGES, {"type": "document", "source": PNG | {"media_type": "application/pdf"}}),
    ],
)
def test_what_the_model_cannot_read_becomes_a_note(served, path, part):
    prompt, header = served(path, user(text("Look."), part))
    assert f"<user>Look.\n[{part['type']} left out: this model reads only text]</user>" in prompt
    assert header == f"content.type={part['type']}"


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "file", "file": {"filename": "a.txt", "file_data": NOTES_URL}}),
        (RESPONSES, {"type": "input_file", "filename": "a.txt", "file_data": NOTES}),
        *(
            (MESSAGES, {"type": "document", "title": "a.txt", "source": source})
            for source in (
                {"type": "text", "media_type": "text/plain", "data": "thé notes"},
                {"type": "content", "content": [text("thé notes")]},
                {"type": "base64", "media_type": "text/plain", "data": NOTES},
            )
        ),
        (MESSAGES, {"type": "search_result", "title": "a.txt", "content": [text("thé notes")]}),
    ],
)
def test_a_plain_text_document_is_text(served, path, part):
    assert served(path, user(part)) == served(path, user(text("a.txt\nthé notes")))


@pytest.mark.parametrize("path", HISTORY)
def test_half_an_emoji_becomes_a_replacement_character(engine, http, path):
    body = json.dumps({HISTORY[path]: [user(text("done \ud83d, \U0001f600 and \\ud83d"))]})
    assert http.post(path, content=body).status_code == 200
    assert "done \ufffd, \U0001f600 and \\ud83d" in engine.prompt()


@pytest.mark.parametrize(
    "item",
    [
        {"type": "web_search_call", "id": "ws_1", "action": {"query": "q"}, "status": "completed"},
        {"type": "item_reference"},
        {"type": "compaction", "encrypted_content": "gAAAA"},
        {"type": "next_year", "role": 5, "content": 7, "tools": "x"},
    ],
)
def test_an_item_that_cannot_be_rendered_is_skipped_and_named(served, item):
    prompt, header = served(RESPONSES, user(text("a")), item, user(text("b")))
    assert prompt == served(RESPONSES, user(text("a")), user(text("b")))[0]
    assert header == f"input.type={item['type']}"
    assert served(RESPONSES, item)[0] == served(RESPONSES, user())[0]


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize("kind", ["server_tool_use", "redacted_thinking", "next_year"])
def test_a_block_that_cannot_be_rendered_is_skipped_and_named(served, path, kind):
    odd = {"type": kind, "id": 5, "input": "x", "content": {"a": 1}}
    prompt, header = served(path, user(text("a")), assistant(odd, text("b")), user(odd, text("c")))
    assert prompt == served(path, user(text("a")), assistant(text("b")), user(text("c")))[0]
    assert header == f"content.type={kind}"


@pytest.mark.parametrize(
    "turn",
    [
        assistant({"type": "thinking", "thinking": "Hm."}, text("Nine.")),
        assistant({"type": "thinking", "thinking": [text("Hm.")]}, text("Nine.")),
        assistant({"type": "reasoning", "text": "Hm."}, text("Nine.")),
        assistant(text("<think>Hm.</think>Nine.")),
    ],
)
@pytest.mark.parametrize("path", HISTORY)
def test_each_spelling_of_earlier_reasoning_gives_one_prompt(served, path, turn):
    field = {"role": "assistant", "reasoning_content": "Hm.", "content": "Nine."}
    expected = served(CHAT, user(text("a")), field, user(text("b")))
    assert served(path, user(text("a")), turn, user(text("b"))) == expected


def test_each_spelling_of_a_call_and_its_result_gives_one_prompt(served):
    function = {"name": "shell", "arguments": '{"commands": ["ls"]}'}
    use = {"type": "tool_use", "id": "1", "name": "shell", "input": {"commands": ["ls"]}}
    output = {"stdout": "a.txt"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": json.dumps(output)}
    spellings = [
        (MESSAGES, assistant(use), user(result)),
        (CHAT, assistant(use), user(result)),
        (
            CHAT,
            {"role": "assistant", "function_call": function},
            {"role": "function", "content": output},
        ),
        (
            RESPONSES,
            {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "1", "output": [output]},
        ),
    ]
    [(prompt, header)] = {served(path, user(text("a")), *turns) for path, *turns in spellings}
    assert header is None
    assert '["ls"]</arg_value></tool_call></assistant><tool>{"stdout": "a.txt"}</tool>' in prompt


def test_a_compaction_stands_for_everything_before_it(served):
    old, new = user(text("old")), user(text("new"))
    summary = {"type": "compaction", "content": "So far."}
    expected = served(MESSAGES, user(text("So far.")), assistant(text("Next.")), new)
    assert served(MESSAGES, old, assistant(text("x"), summary, text("Next.")), new) == expected
    assert served(MESSAGES, old, assistant(summary)) == served(MESSAGES, user(text("So far.")))
    failed = assistant(summary | {"content": None}, text("Next."))
    assert served(MESSAGES, old, failed, new) == served(
        MESSAGES, old, assistant(text("Next.")), new
    )


WORDS = st.sampled_from(["", "a", "<think>", "</think>", "</assistant>", "{", "é\n"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "name", "data"]), inner, max_size=3)
    ),
    max_leaves=4,
)


def shaped(kinds, keys, **fixed):
    optional = dict.fromkeys(keys.split(), VALUES)
    return st.fixed_dictionaries(
        {"type": st.sampled_from(kinds.split()), **fixed}, optional=optional
    )


BLOCKS = st.lists(
    shaped(
        "text image document search_result file input_file thinking refusal tool_use tool_result "
        "tool_reference tool_addition tool_removal compaction server_tool_use next_year",
        "text source content title file file_data thinking name input tool tool_name tool_changes",
    ),
    max_size=3,
)


def turns(*roles):
    return st.fixed_dictionaries({"role": st.sampled_from(roles), "content": WORDS | BLOCKS})


CALLS = st.fixed_dictionaries({"name": st.just("f"), "arguments": VALUES})
ITEMS = {
    CHAT: turns("system", "developer", "user", "assistant", "tool", "function")
    | CALLS.map(lambda call: {"role": "assistant", "tool_calls": [{"function": call}]})
    | st.just({"role": "assistant", "tool_calls": [{"type": "next_year"}]}),
    MESSAGES: turns("system", "user", "assistant"),
    RESPONSES: turns("system", "developer", "user", "assistant")
    | CALLS.map(lambda call: {"type": "function_call", **call})
    | shaped("reasoning function_call_output", "", summary=BLOCKS, output=WORDS | BLOCKS)
    | shaped("custom_tool_call", "input", name=st.just("f"))
    | shaped("tool_search_output additional_tools", "", tools=st.just([{"type": "next_year"}]))
    | shaped("next_call next_call_output", "arguments action output status", call_id=WORDS)
    | shaped("web_search_call compaction next_year", "id role content output tools"),
}
STRICT = """{% for m in messages %}\
{% if m.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("no") }}{% endif %}\
[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"""


@pytest.fixture(
    scope="module", params=[TAGGED, GRANITE, STRICT], ids=["laguna", "granite", "strict"]
)
def any_template(request, tmp_path_factory):
    with serving(ScriptedEngine(tmp_path_factory.mktemp("model"), request.param)) as client:
        yield client


@pytest.mark.parametrize("path", HISTORY)
@settings(max_examples=80, suppress_health_check=[HealthCheck.too_slow])
@given(data=st.data())
def test_no_history_of_arbitrary_blocks_is_refused(any_template, path, data):
    history = data.draw(st.lists(ITEMS[path], min_size=1, max_size=5))
    response = any_template.post(path, json={HISTORY[path]: history})
    assert response.status_code == 200, response.text


BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=5f;"


def system(*content):
    return {"role": "system", "content": list(content)}


@pytest.mark.parametrize("path", HISTORY)
def test_only_the_billing_line_goes(served, path):
    hi, told = user(text("hi")), f"Be brief.\nNever say\n{BILLING}"
    expected = served(path, system(text(told)), hi)
    assert told in expected[0]
    assert served(path, system(text(f"{BILLING}\r\n{told}")), hi) == expected
    assert served(path, system(text(BILLING), text(told)), hi) == expected
    assert served(path, system(text(BILLING)), system(text(told)), hi) == expected
    assert served(path, system(text(BILLING)), hi) == served(path, hi)
    assert served(path, system(text(BILLING))) == served(path, user())
    assert BILLING in served(path, user(text(BILLING)))[0]


@pytest.mark.parametrize("path", HISTORY)
def test_a_system_message_that_was_left_out_is_not_an_empty_one(served, path):
    hi = user(text("hi"))
    assert served(path, system({"type": "next_year"}), hi)[0] == served(path, hi)[0]
    assert served(path, system(text("")), hi)[0].startswith("<system></system>")


@pytest.mark.parametrize("path", HISTORY)
def test_text_under_the_key_content_is_read(served, path):
    assert served(path, user({"type": "text", "content": "hi"})) == served(path, user(text("hi")))


FUNCTION = {"name": "f", "arguments": "{}"}
USE = {"type": "tool_use", "id": "1", "name": "f"}


@pytest.mark.parametrize(
    ("path", "item", "named"),
    [
        *((path, user(text("a") | {"lang": "en"}), "content.lang") for path in HISTORY),
        *((path, user({"type": "text", "value": "a"}), "content.value") for path in HISTORY),
        *((path, user() | {"parts": ["a"]}, f"{key}.parts") for path, key in HISTORY.items()),
        (CHAT, user() | {"tool_calls": [{"function": FUNCTION}]}, "messages.tool_calls"),
        (CHAT, assistant() | {"thinking": "Hm."}, "messages.thinking"),
        (
            CHAT,
            assistant() | {"tool_calls": [{"function": {"name": "f", "args": {"a": 1}}}]},
            "messages.tool_calls.function.args",
        ),
        (MESSAGES, assistant(USE | {"arguments": {"a": 1}}), "content.arguments"),
        (MESSAGES, user({"type": "tool_result", "output": "a"}), "content.output"),
        (RESPONSES, {"type": "function_call_output", "content": "a"}, "input.content"),
        (RESPONSES, {"type": "shell_call_output", "stdout": "a"}, "input.stdout"),
        (RESPONSES, {"type": "reasoning", "encrypted_content": "gA"}, "input.encrypted_content"),
        # What clients and SDKs send unasked.
        (CHAT, assistant() | {"refusal": None, "annotations": [], "audio": None}, None),
        (CHAT, assistant() | {"tool_calls": [{"index": 0, "function": FUNCTION}]}, None),
        (MESSAGES, user(text("a") | {"cache_control": {"type": "ephemeral"}}), None),
        (MESSAGES, assistant({"type": "thinking", "thinking": "a", "signature": "s"}, USE), None),
        (RESPONSES, {"type": "reasoning", "id": "1", "encrypted_content": None}, None),
        (RESPONSES, {"type": "function_call", "id": "1", "status": "completed", **FUNCTION}, None),
        (RESPONSES, {"type": "custom_tool_call", "name": "f", "input": "a"}, None),
        (RESPONSES, assistant(text("a") | {"annotations": [], "logprobs": []}), None),
    ],
)
def test_a_field_that_is_not_read_is_named(served, path, item, named):
    assert served(path, item, user(text("b")))[1] == named
