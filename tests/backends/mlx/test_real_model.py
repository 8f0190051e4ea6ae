"""SmolLM2 through the mlx back end."""

import pytest

pytest.importorskip("mlx.core")

import leadout
from leadout.checkpoints.locate import locate
from leadout.checkpoints.tokenizer import Tokenizer
from support.harness import prose
from support.rig import Rig, mean_kl

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_it_answers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with leadout.load(MODEL, backend="mlx", max_model_len=256) as model:
        assert "Paris" in model.generate(question, temperature=0, max_tokens=12).text


def test_in_bf16_it_stays_close_to_the_reference():
    source = locate(MODEL)
    source.fetch_weights()
    tokens = Tokenizer.load(source.folder).encode(prose(), add_special_tokens=False)[:48]
    found = Rig(source.folder, "mlx-bf16").logits(tokens, 44)
    assert mean_kl(found, Rig(source.folder).logits(tokens)) < 0.01
