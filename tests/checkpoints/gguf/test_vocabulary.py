"""Embedded tokenizers against the `tokenizer.json` that they came from, and against llama.cpp."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import decoders, models, pre_tokenizers, trainers

from leadout.chat.template import ChatTemplate
from leadout.checkpoints.gguf.vocabulary import SPLITTINGS, splitting_name
from leadout.checkpoints.locate import locate
from leadout.errors import CheckpointError, RequestError
from leadout.sampling.grammar import GrammarCompiler
from leadout.sampling.params import Grammar
from support import ggufs, tiny

PIECES = ["the", "The", "then", " ", "  ", "\n", "\n\n", "\t", "12", "3456", "'s", "'T", "():"]
PIECES += ["camelCase", "é", "中文", "🙂", "/", "$", ".", "</s>"]


def texts(count, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices(PIECES, k=generator.randint(0, 12))) for _ in range(count)]


def embed(path, keys):
    return locate(str(ggufs.write(path, "llama", keys)))


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Its merges cross every boundary, so a wrong cut changes the ids."""
    folder, inner = tmp_path_factory.mktemp("vocabulary"), tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<s>", "</s>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([t.replace("</s>", "") for t in texts(2000, seed=1)], trainer)
    inner.save(str(folder / "tokenizer.json"))
    return ggufs.vocabulary(folder)


# llama.cpp only approximates Laguna's rule for line breaks.
@pytest.mark.parametrize("name", [*sorted(SPLITTINGS.keys() - {"laguna"}), "sentence piece"])
def test_ids_equal_llama_cpps(tmp_path, keys, name):
    llama_cpp = pytest.importorskip("llama_cpp", reason="the `peer` extra is not installed")
    chosen = keys | {"tokenizer.ggml.pre": name} if name in SPLITTINGS else ggufs.sentence_piece()
    source = embed(tmp_path / "v.gguf", chosen)
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=source.name, params=params, verbose=False)
    tokenizer = source.tokenizer()
    for text in texts(200):
        if name == "tekken":  # llama.cpp knows the case of ASCII letters only
            text = text.encode("ascii", "ignore").decode()
        expected = peer.tokenize(text.encode(), add_bos=True, special=True)
        assert tokenizer.encode(text, add_special_tokens=True) == expected, repr(text)


def test_sentence_piece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    tokenizer = embed(tmp_path / "v.gguf", ggufs.sentence_piece()).tokenizer()
    ids = tokenizer.encode("then 12\n", add_special_tokens=True)
    assert list(map(tokenizer.inner.id_to_token, ids)) == ["<s>", "▁the", "n", "▁", "12", "<0x0A>"]
    for text in (text.replace("</s>", "") for text in texts(50)):
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


def test_laguna_joins_line_breaks_to_what_follows():
    pieces = SPLITTINGS["laguna"].pre_tokenizer().pre_tokenize_str("a:\r\n\n  \n12")
    assert [piece for piece, _ in pieces] == ["a", ":", "čĊĊ", "ĠĠ", "Ċ", "1", "2"]


def test_each_splitting_is_known_by_its_cuts(tmp_path, keys):
    for name in SPLITTINGS:
        tokenizer = embed(tmp_path / name, keys | {"tokenizer.ggml.pre": name}).tokenizer()
        assert SPLITTINGS[splitting_name(tokenizer)].patterns == SPLITTINGS[name].patterns


@pytest.mark.real_model
def test_a_real_tokenizer_survives_the_trip(tmp_path):
    path = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    original = tokenizers.Tokenizer.from_file(str(path))
    keys = ggufs.vocabulary(path.parent) | {"tokenizer.ggml.pre": "smollm"}
    keys["tokenizer.ggml.merges"] = [
        " ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]
    ]
    tokenizer = embed(tmp_path / "v.gguf", keys).tokenizer()
    for text in [*texts(300), Path(__file__).read_text(), "<|im_start|>user\nHi<|im_end|>"]:
        assert tokenizer.encode(text, add_special_tokens=True) == original.encode(text).ids


def test_kinds_of_token_and_the_template(tmp_path, keys):
    extra, count = (
        ["<think>", "</assistant>", "<turn>", "[PAD]"],
        len(keys["tokenizer.ggml.tokens"]),
    )
    changes = {
        "tokenizer.ggml.tokens": keys["tokenizer.ggml.tokens"] + extra,
        "tokenizer.ggml.token_type": keys["tokenizer.ggml.token_type"] + [4, 3, 3, 5],
        "tokenizer.ggml.eot_token_id": count + 2,
        "tokenizer.ggml.padding_token_id": 2**32 - 1,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
    }
    source = embed(tmp_path / "v.gguf", keys | changes)
    tokenizer = source.tokenizer()
    assert tokenizer.encode("<think></assistant>", add_special_tokens=True) == [0, count, count + 1]
    assert tokenizer.encode("<think>", add_special_tokens=False) == [count]
    assert tokenizer.decode(range(count, count + 4), skip_special_tokens=True) == "<think>"
    assert source.generation_config().values["eos_token_id"] == [tiny.END, count + 1, count + 2]
    assert ChatTemplate.load(source.folder).render([{"content": "x"}]) == "<s>x</s>"
    mask = GrammarCompiler(tokenizer, [tiny.END]).compile(Grammar("regex", "7")).allowed()
    seven = tokenizer.token_id("7")
    assert mask[seven // 32] >> seven % 32 & 1


def test_a_template_that_only_includes_a_file(tmp_path, keys, caplog):
    changes = {"tokenizer.chat_template": "{% include 'chat_template.jinja' %}"}
    path = embed(tmp_path / "v.gguf", keys | changes).folder
    with pytest.raises(RequestError, match="--chat-template"):
        ChatTemplate.load(path).render([])
    assert "only names a file" in caplog.text


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model", "bert", "'bert' is not supported"),
        ("pre", "jais-2", "the pre-tokenizer 'jais-2' is not supported"),
        ("merges", ["t zzz"], "the merge 't zzz' does not fit"),
        ("token_type", [1], "an entry for each token"),
        ("tokens", None, "tokenizer.ggml.tokens is missing"),
    ],
)
def test_vocabularies_that_cannot_be_used(tmp_path, keys, key, value, message):
    with pytest.raises(CheckpointError, match=message):
        embed(tmp_path / "v.gguf", keys | {f"tokenizer.ggml.{key}": value}).tokenizer()


@pytest.mark.parametrize("kind", [1, 3, 4], ids=["normal", "control", "user defined"])
def test_an_end_of_turn_is_a_control_token_whatever_its_type(tmp_path, keys, kind):
    count = len(keys["tokenizer.ggml.tokens"])
    changes = {
        "tokenizer.ggml.tokens": keys["tokenizer.ggml.tokens"] + ["<|im_end|>", "</assistant>"],
        "tokenizer.ggml.token_type": keys["tokenizer.ggml.token_type"] + [kind] * 2,
    }
    source = embed(tmp_path / "v.gguf", keys | changes)
    assert source.generation_config().values["eos_token_id"] == [tiny.END, count, count + 1]
    assert source.tokenizer().encode("<|im_end|>", add_special_tokens=False) == [count]
    assert {count, count + 1} <= source.tokenizer().special_ids


def test_an_html_tag_among_the_words_ends_nothing(tmp_path, keys):
    kinds = [3, 1, *keys["tokenizer.ggml.token_type"][2:]]
    changes = {"tokenizer.ggml.token_type": kinds, "tokenizer.ggml.eos_token_id": 0}
    source = embed(tmp_path / "v.gguf", keys | changes)
    assert source.generation_config().values["eos_token_id"] == [0]


@pytest.mark.parametrize(
    ("default", "plain"), [("plain{{ messages | join }}", "plain"), (None, "0"), ("chatml", "0")]
)
def test_a_template_for_tools(tmp_path, keys, default, plain):
    changes = {
        "tokenizer.chat_template": default,
        "tokenizer.chat_template.tool_use": "{{ (tools or messages) | length }}",
    }
    template = ChatTemplate.load(embed(tmp_path / "v.gguf", keys | changes).folder)
    assert (template.render([]), template.render([], tools=[{}])) == (plain, "1")
