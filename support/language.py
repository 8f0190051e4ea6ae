"""A tiny Laguna that has learnt a language in which each letter follows from the last two."""

import random

import torch

from support import tiny

LETTERS = range(20, 28)
# By the last letter, and then by the one before.
_FOLLOWERS = {last: random.Random(last).sample(LETTERS, len(LETTERS)) for last in LETTERS}


def sentence(seed, length):
    letters = random.Random(seed).choices(LETTERS, k=2)
    while len(letters) < length:
        letters.append(_FOLLOWERS[letters[-1]][letters[-2] - LETTERS[0]])
    return letters


def speaker():
    # With window layers first, it speaks as well at lengths that it has hardly seen.
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    model = tiny.build_model(layer_types=kinds, num_attention_heads_per_layer=[6, 6, 4]).train()
    teach(model, lambda tokens: model(tokens, labels=tokens).loss, 150, 700)
    return model.eval()


def teach(module, loss, steps, longest):
    optimizer = torch.optim.AdamW(module.parameters(), 6e-3, betas=(0.9, 0.95))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, (steps - step) / (0.4 * steps))
        count, length = (1, longest) if step % 10 == 9 else (12, 48)
        loss(torch.tensor([sentence(step * 100 + i, length) for i in range(count)])).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def save(model, folder):
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


@torch.no_grad()
def rotate(model):
    """The same function, with the residual stream turned. Norm weights go into their readers."""
    turn = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0))).Q

    def read_through(norm, *modules):
        for name, weight in (pair for module in modules for pair in module.named_parameters()):
            if "o_proj" in name or "down_proj" in name:
                weight.copy_(turn.T @ weight)
            elif weight.ndim > 1:
                weight.copy_(weight * norm.weight @ turn)
        norm.weight.fill_(1)

    embedding = model.model.embed_tokens.weight
    embedding.copy_(embedding @ turn)
    for layer in model.model.layers:
        read_through(layer.input_layernorm, layer.self_attn)
        read_through(layer.post_attention_layernorm, layer.mlp)
    read_through(model.model.norm, model.lm_head)
    return model
