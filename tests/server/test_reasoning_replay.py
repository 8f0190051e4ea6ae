import logging

from support.scripted import ScriptedEngine, serving

HEADER = "x-leadout-turns-without-reasoning"
HI = {"role": "user", "content": "hi"}
REPLY = {"role": "assistant", "content": "Hello."}
THOUGHT = " They greet.\n"


def test_every_spelling_of_earlier_reasoning_renders_alike(engine, http):
    blocks = [
        {"type": "thinking", "thinking": THOUGHT, "signature": ""},
        {"type": "text", "text": "Hello."},
    ]
    item = {
        "type": "reasoning",
        "summary": [],
        "encrypted_content": None,
        "content": [{"type": "reasoning_text", "text": THOUGHT}],
    }
    details = [
        {"type": "reasoning.summary", "summary": "A greeting."},
        *({"type": "reasoning.text", "text": piece} for piece in (THOUGHT[:3], THOUGHT[3:], "")),
    ]
    relayed = [{"thinking_blocks": blocks[:1]}, {"reasoning_details": details}]
    relayed += [relayed[0] | relayed[1], relayed[0] | {"reasoning_content": THOUGHT}]
    for path, body in (
        *(("/v1/chat/completions", {"messages": [HI, REPLY | each, HI]}) for each in relayed),
        ("/v1/chat/completions", {"messages": [HI, REPLY | {"reasoning": THOUGHT}, HI]}),
        ("/v1/chat/completions", {"messages": [HI, REPLY | {"reasoning_content": THOUGHT}, HI]}),
        ("/v1/messages", {"messages": [HI, REPLY | {"content": blocks}, HI]}),
        ("/v1/responses", {"input": [HI, item, REPLY, HI]}),
    ):
        headers = http.post(path, json=body).headers
        assert not [name for name in headers if name.startswith("x-leadout")]
    [prompt] = {engine.prompt(index) for index in range(8)}
    assert f"<think>{THOUGHT}</think>Hello." in prompt


def test_dropped_reasoning_is_reported_to_each_request_and_logged_once(tmp_path, caplog):
    body = {"messages": [HI, REPLY, HI, REPLY, HI]}
    with serving(ScriptedEngine(tmp_path)) as http:
        for path in ("/v1/chat/completions", "/v1/messages"):
            assert http.post(path, json=body).headers[HEADER] == "2"
        unthinking = body | {"reasoning_effort": "none"}
        assert HEADER not in http.post("/v1/chat/completions", json=unthinking).headers
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "without their reasoning" in warning.message
