import json
import shutil

import pytest

import leadout

QUESTION = [{"role": "user", "content": "abc"}]


def test_a_thinking_budget_closes_the_reasoning(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{# </think> #}<think>")
    (folder / "generation_config.json").write_text(json.dumps({"reasoning_parser": "poolside_v1"}))
    options = {"seed": 0, "max_tokens": 150, "min_tokens": 150, "thinking_token_budget": 5}
    with leadout.load(folder, threads=1, max_model_len=512) as model:
        reply = model.generate(QUESTION, **options)
        assert "</think>" in reply.text
        [event] = reply.loop_guard
        assert "at token 5; it was closed" in event
        with pytest.raises(leadout.LeadoutError, match="needs chat messages"):
            model.generate("abc", **options)
        with pytest.raises(leadout.LeadoutError, match="loop_guard must be one of"):
            model.generate(QUESTION, loop_guard="sometimes")
