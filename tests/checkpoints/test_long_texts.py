"""A long text is tokenised in pieces, and gets the ids that it would get whole."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import processors

from leadout.checkpoints import tokenizer as module
from leadout.checkpoints.tokenizer import Tokenizer, TooManyTokensError
from support.chat_models import tokenizer as small_tokenizer

REAL = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
BITS = [
    "it",
    "'s",
    " ",
    "\n\n",
    "    ",
    "12345",
    "é",
    "日本語",
    "。",
    "<|im_end|>",
    "</think>",
    "=" * 70,
]


@pytest.fixture(params=[None, *(pytest.param(each, marks=pytest.mark.real_model) for each in REAL)])
def tokenizer(request, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_CHARACTERS", 600)
    if request.param:
        return Tokenizer.load(
            Path(snapshot_download(request.param, allow_patterns="tokenizer.json"))
        )
    own = Tokenizer(type(small_tokenizer().inner).from_str(small_tokenizer().inner.to_str()))
    marks = [("</assistant>", 0), ("<|tool_call|>", 1)]
    own.inner.post_processor = processors.TemplateProcessing(
        single="</assistant> $A <|tool_call|>", special_tokens=marks
    )
    return own


@pytest.mark.parametrize("special", [False, True])
def test_pieces_give_the_ids_of_the_whole(tokenizer, special):
    mixed = "".join(random.Random(0).choices(BITS, k=20_000))
    for text in (Path(json.__file__).read_text(), mixed, "a" * 5000):
        expected = tokenizer.inner.encode(text, add_special_tokens=special).ids
        assert tokenizer.encode(text, add_special_tokens=special) == expected


@pytest.mark.parametrize("unit", ["some words, ", "a", "="])
def test_no_piece_is_long_and_too_long_a_text_is_given_up_early(monkeypatch, unit):
    tokenizer, lengths, text = (
        Tokenizer(small_tokenizer().inner),
        [],
        unit * (8 * 10**6 // len(unit)),
    )
    encode = tokenizer._encode
    monkeypatch.setattr(
        tokenizer, "_encode", lambda piece: lengths.append(len(piece)) or encode(piece)
    )
    with pytest.raises(TooManyTokensError) as raised:
        tokenizer.encode(text, add_special_tokens=False, most=1000)
    assert sum(lengths) <= 2**19
    assert raised.value.estimate == pytest.approx(
        len(encode(unit * 999)) * len(text) / len(unit * 999), rel=0.01
    )
