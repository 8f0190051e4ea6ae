"""The real model, through the command that the README gives."""

import socket
import subprocess
import sys

import openai
import pytest
import torch

import accuracy
from support.harness import GRANITE, granite_folder
from support.rig import KERNELS, mean_kl

pytestmark = pytest.mark.real_model


def test_the_server_answers_the_openai_sdk():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--quantization", "nvfp4", "--kv-cache-dtype", "fp8", "--port", str(port)]
    command = [sys.executable, "-m", "leadout", "serve", GRANITE, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while f":{port}" not in log:
                line = server.stderr.readline()
                assert line, log
                log += line
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            reply = client.chat.completions.create(model=GRANITE, messages=messages, temperature=0)
        finally:
            server.terminate()
    assert f"{KERNELS[0]} kernels" in log
    assert "at commit " in log
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"


@torch.inference_mode()
def test_the_kernels_stay_close_to_the_reference():
    folder = granite_folder()
    texts = [tokens[:150] for tokens in accuracy.sample_texts(folder)]
    found, expected = (
        accuracy.logits_of(folder, texts, backend, accuracy.NVFP4)
        for backend in (KERNELS[0], "reference")
    )
    assert mean_kl(found, expected) < 0.01
