"""A store of version 1 still opens, and each of its marks still leads to its reply."""

import json
import shutil
import time

from leadout.config.replies import store_path
from support.scripted import ScriptedEngine, serving


def message(role, content):
    return {"role": role, "content": content}


def test_version_1_gives_its_responses_and_its_reasoning(stored, tmp_path, monkeypatch):
    def prompt(**body):
        http.post("/v1/responses", json=body | unchanged).raise_for_status()
        return engine.prompt()

    responses = json.loads((stored / "replies-1/responses.json").read_text())
    monkeypatch.setattr(time, "time", lambda: responses[0]["created_at"] + 60)
    store_path(tmp_path).parent.mkdir()
    shutil.copy(stored / "replies-1/replies.sqlite3", store_path(tmp_path))
    engine, unchanged = ScriptedEngine(tmp_path), {"cache_salt": "salt", "cache_prompt": False}
    call, long, bye = (response["output"][1] for response in responses)
    renamed = call | {"call_id": "0"}
    look, thanks, other = (message("user", text) for text in ("Look.", "Thanks.", "Other."))
    result = {"type": "function_call_output", "call_id": "0", "output": "a.py"}
    with serving(engine, kv_cache_dir=str(tmp_path), api_keys=("key",)) as http:
        http.headers["x-api-key"] = "key"
        for response in responses:
            assert http.get(f"/v1/responses/{response['id']}?cache_salt=salt").json() == response
        continued = prompt(previous_response_id=responses[2]["id"], restore_reasoning=False)
        assert continued.startswith("<user>Look.</user><assistant><think>First.</think>")
        for instructions, history, thought in (
            ("", [other, call], "First."),
            ("It is 9:00.", [look, renamed], "First."),
            ("It is 9:01.", [look, renamed], "First."),
            ("", [other, call, result, long], "Second."),
            ("", [look, long], "Second."),
            ("", [look, renamed, result | {"output": "pruned"}, long, thanks, bye], "First."),
        ):
            assert f"<think>{thought}</think>" in prompt(instructions=instructions, input=history)
