"""A tiny Laguna, trained in seconds to doubt for ever, and to answer once it is made to stop."""

import random

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers

from leadout.chat.prompt import HAND_OVER
from leadout.tools.bench.cases import CACHE_RACE
from support import tiny
from support.chat_models import END, TAGGED

FINDING = "The write is outside the lock."
DOUBTS = (
    " Wait, is that really the bug?",
    " Two threads could both miss.",
    " Let me look at it again.",
    " Perhaps something else is wrong.",
)
ANSWER = "The value is stored outside the lock, so move the write inside it."
_WINDOW = 16
_LENGTH = 96
_IGNORED = -100


def write_model(folder, steps=150):
    tokenizer = _tokenizer()
    torch.manual_seed(0)
    # Every layer has a short window, so that what it learns holds at any length.
    model = tiny.build_model(
        vocab_size=tokenizer.get_vocab_size(),
        eos_token_id=tokenizer.token_to_id(END),
        num_hidden_layers=2,
        layer_types=["sliding_attention"] * 2,
        num_attention_heads_per_layer=[4, 4],
        sliding_window=_WINDOW,
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    rng = random.Random(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # at this size, more only wait for each other
    for _ in range(steps):
        ids, labels = torch.tensor([_example(tokenizer, rng) for _ in range(8)]).unbind(-1)
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    torch.set_num_threads(threads)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TAGGED)
    return folder


def _tokenizer():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=381,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", END],
        show_progress=False,
    )
    tokenizer.train_from_iterator([FINDING, ANSWER, *DOUBTS] * 2 + [HAND_OVER], trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<assistant>"])
    return tokenizer


def _example(tokenizer, rng):
    """Tokens, each with its label. The model never learns to write the hand-over itself."""

    def given(text):
        return [(token, _IGNORED) for token in tokenizer.encode(text).ids]

    def learned(text):
        return [(token, token) for token in tokenizer.encode(text).ids]

    question = given(f"{CACHE_RACE.messages[0]['content'][-40:]}</user><assistant><think>")
    thought = learned(FINDING + "".join(rng.choices(DOUBTS, k=20)))
    if rng.random() < 0.5:
        return (question + thought)[:_LENGTH]
    ending = given(f"\n\n{HAND_OVER}</think>") + learned(ANSWER + END)
    return (thought[: rng.randint(_LENGTH, len(thought))] + ending)[-_LENGTH:]
