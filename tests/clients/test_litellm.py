"""Real LiteLLM counts tokens through the server, and not with its own stand-in for a tokenizer."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from support.chat_models import FUNCTIONS
from support.scripted import MODEL, ScriptedEngine, serving

pytestmark = pytest.mark.clients

PROGRAM = """
import asyncio, json, sys
import litellm

litellm.telemetry = False
asked = json.load(sys.stdin)
count = asyncio.run(litellm.acount_tokens(**asked))
print(json.dumps([count.tokenizer_type, count.total_tokens]))
"""


def test_litellm_counts_the_tokens_that_a_request_then_takes(tmp_path):
    if not (program := shutil.which("litellm")):
        pytest.skip("litellm is not on the PATH; see docs/clients.md")
    body = {
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
        "tools": [{"type": "function", "function": FUNCTIONS[0]}],
    }
    with serving(ScriptedEngine(tmp_path), api_keys=("sesame",)) as http:
        server = {"api_base": str(http.base_url.join("/v1")), "api_key": "sesame"}
        output = subprocess.check_output(
            [Path(program).resolve().with_name("python"), "-c", PROGRAM],
            input=json.dumps({"model": f"openai/{MODEL}", **server, **body}),
            env={"HOME": str(tmp_path), "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
            cwd=tmp_path,
            text=True,
        )
        reply = http.post("/v1/chat/completions", json=body, headers={"x-api-key": "sesame"})
    taken = reply.json()["usage"]["prompt_tokens"]
    assert json.loads(output.splitlines()[-1]) == ["openai_api", taken]
