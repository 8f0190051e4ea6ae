"""A turn tokenises only what is new in it, and gets the ids that the whole text has."""

import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from leadout.chat.conversation import Conversation, Message
from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.chat.token_cache import TokenCache
from leadout.checkpoints import tokenizer as module
from leadout.checkpoints.gguf.vocabulary import SPLITTINGS
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.sampling.params import SamplingParams
from support.chat_models import END, PLAIN, TAGGED

PIECE = 400
REAL = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CONTROLS = [END, "<assistant>", "<think>", "</think>"]
BITS = ["the", "It", "'s", " ", " ", "\n", "\n\n", "\t", "1234", "e\u0301", "\ufb01", "日本", "."]
BITS += ["kettle", "a-", "_", "   ", "=" * 9]
RUNS = [" " * 300, "\n" * 300, "a" * 700]
SPELLINGS = [*CONTROLS, "<user>", "</user>", "</assi", "<|end_of_text|>", "<|im_end|>"]
TEMPLATES = {
    "tagged": TAGGED,
    "without control tokens": PLAIN,
    "rewriting earlier turns": (
        "{% for m in messages %}<assistant> {{ m.role }}\n"
        "{% if loop.revindex < 4 %}<think>{{ m.reasoning }}</think>{% endif %}"
        "{{ m.content if loop.last else m.content | trim }} </assistant>\n{% endfor %}"
    ),
}
# A normaliser, a pre-tokenizer and the flags of the control tokens.
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
MARKS = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
KINDS = {
    "laguna": (None, SPLITTINGS["laguna"].pre_tokenizer(), {}),
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), {}),
    "lstrip": (None, BYTES, {"lstrip": True}),
    "rstrip": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), {"rstrip": True}),
    "normalized": (
        normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()]),
        BYTES,
        {"normalized": True},
    ),
    "sentencepiece": (MARKS, None, {}),
    "first word": (
        None,
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        {"lstrip": True, "rstrip": True},
    ),
    "unigram": (normalizers.NFKC(), pre_tokenizers.Metaspace(), {}),
}


def vocabulary(kind):
    normalizer, pre_tokenizer, flags = KINDS[kind]
    inner = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    inner.normalizer, inner.pre_tokenizer = normalizer, pre_tokenizer
    unigrams = partial(trainers.UnigramTrainer, unk_token="?")
    trainer = unigrams if kind == "unigram" else trainers.BpeTrainer
    chance, alphabet = random.Random(0), pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(
        ["".join(chance.choices(BITS, k=30)) for _ in range(40)],
        trainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False),
    )
    inner.add_tokens([AddedToken(each, **{"normalized": False} | flags) for each in CONTROLS])
    inner.add_tokens(["kettle"])
    return Tokenizer(inner)


def turns(chance, bits, count):
    """Conversations that mostly grow, and now and then are edited or cut short."""

    def text():
        pieces = chance.choices(bits, k=chance.choice([0, 5, 60, 200]))
        if chance.random() < 0.3:
            pieces.insert(chance.choice([0, len(pieces) // 2, len(pieces)]), chance.choice(RUNS))
        return "".join(pieces)

    messages = [Message("system", text()), Message("user", text())]
    for _ in range(count):
        messages += [Message("assistant", text(), text()), Message("user", text())]
        place = chance.randrange(len(messages))
        if (luck := chance.random()) < 0.15:
            messages[place] = replace(messages[place], content=text())
        elif luck < 0.3:  # of the same length, so that the later pieces stay where they are
            messages[place] = replace(messages[place], content=messages[place].content.swapcase())
        elif luck < 0.35:
            del messages[2 + place // 2 * 2 :]
        yield Conversation(messages=list(messages))


def check(template, words, monkeypatch, seed):
    chat, chance = ChatFormat(template, words, {}), random.Random(seed)
    judge = transformers.PreTrainedTokenizerFast(tokenizer_object=words.inner)
    for bits in (BITS, BITS * 9 + SPELLINGS):
        for conversation in turns(chance, bits, 10):
            monkeypatch.setattr(module, "_PIECE_CHARACTERS", PIECE)
            request = chat.prompt(conversation, SamplingParams(), salt=b"").request
            assert request == chat.prompt(conversation, SamplingParams()).request
            if bits is BITS:
                text = template.render([each.for_template() for each in conversation.messages])
                assert request.prompt == judge.encode(text, add_special_tokens=False)
            else:  # the library would take the spellings for control tokens
                monkeypatch.setattr(module, "_PIECE_CHARACTERS", 10**9)
                assert request.prompt == chat.encode(chat.render(conversation))


@pytest.mark.parametrize("source", TEMPLATES)
@pytest.mark.parametrize("kind", KINDS)
def test_reuse_changes_no_id(monkeypatch, kind, source):
    check(ChatTemplate(TEMPLATES[source]), vocabulary(kind), monkeypatch, kind + source)


@pytest.mark.real_model
@pytest.mark.parametrize("name", REAL)
def test_nor_with_a_real_tokenizer_and_template(monkeypatch, name):
    folder = Path(snapshot_download(name, allow_patterns=["tokenizer*.json"]))
    check(ChatTemplate.load(folder), Tokenizer.load(folder), monkeypatch, name)


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_tokenises_little_more_than_what_is_new(tokenised, kind):
    chat, lines = ChatFormat(ChatTemplate(TAGGED), vocabulary(kind), {}), Path(json.__file__)
    text = lines.read_text()[:3000]
    messages = [Message(role, f"{n}{text}") for n in range(60) for role in ("user", "assistant")]
    for count in (117, 119):
        tokenised.clear()
        chat.prompt(Conversation(messages=messages[:count]), SamplingParams(), salt=b"")
    assert 2 * len(text) < sum(tokenised) < 12 * len(text)


@pytest.mark.parametrize("tokens", [0, 5000])
def test_the_cache_stays_within_its_size(tokens):
    size, cache = 2**19, TokenCache(2**19)
    words = vocabulary("laguna")
    tracemalloc.start()
    for number in range(100 if tokens else 5000):
        cache.within(b"%64d" % number)(lambda text: [words.size] * tokens)(str(number))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size / 2 < held <= size


def test_threads_that_evict_each_others_pieces_get_their_own_ids(monkeypatch):
    monkeypatch.setattr(module, "_PIECE_CHARACTERS", PIECE)
    words, reuse = vocabulary("laguna"), TokenCache(2**15).within(b"")
    texts = ["".join(random.Random(n % 5).choices(BITS, k=1000 + 9 * n)) for n in range(100)]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda t: words.encode(t, add_special_tokens=False, reuse=reuse), texts)
    assert list(found) == [words.inner.encode(text).ids for text in texts]
