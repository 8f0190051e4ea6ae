"""An MTP head composed from transformers' layers, and tiny models that have one."""

import copy

import torch
from torch import nn

from support import language, tiny

FAMILY = "qwen3_5_moe_text"


class Head(nn.Module):
    """Its parameters have the names of a checkpoint's, as vLLM's `qwen3_5_mtp.py` reads them."""

    def __init__(self, target):
        super().__init__()
        config, width = copy.deepcopy(target.config), target.config.hidden_size
        config.layer_types = ["full_attention"]
        self.layers = nn.ModuleList([type(target.model.layers[0])(config, 0)])
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(target.model.norm)(width) for _ in range(3)
        )
        self.target = [target]  # not among its modules
        tiny.randomize(self, seed=1)

    def forward(self, rows, next_tokens):
        model, count = self.target[0].model, rows.shape[1]
        embedded = self.pre_fc_norm_embedding(model.embed_tokens(next_tokens))
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(rows)], -1))
        angles = model.rotary_emb(joined, torch.arange(count).expand(3, len(rows), -1))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](joined, angles, mask))

    @torch.no_grad()
    def chain(self, tokens, depth):
        """The logits of each greedy draft token after `tokens`."""
        [target], tokens, logits = self.target, torch.tensor([tokens]), []
        rows, following = target.model(tokens[:, :-1]).last_hidden_state, tokens[:, 1:]
        for _ in range(depth):
            last = self(rows, following)[:, -1:]
            logits.append(target.lm_head(last))
            rows = torch.cat([rows, last], 1)
            following = torch.cat([following, logits[-1].argmax(-1)], 1)
        return torch.cat(logits, 1)[0]

    def save(self, folder):
        """With its target."""
        own = {f"mtp.{name}": tensor for name, tensor in self.state_dict().items()}
        tiny.edit_tensors(language.save(self.target[0], folder), lambda found: found.update(own))
        tiny.edit_config(folder, mtp_num_hidden_layers=1)
        return folder


def random_head(family=FAMILY, **overrides):
    return Head(tiny.build_model(family, **overrides))


def trained_head():
    """Its target has learnt `language`. It stops early, so that a fair share of its drafts fail."""
    target = tiny.build_model(FAMILY)
    language.teach(target.train(), lambda tokens: target(tokens, labels=tokens).loss, 80, 150)
    head = Head(target.eval().requires_grad_(False))

    def loss(tokens):
        rows = head(target.model(tokens[:, :-2]).last_hidden_state, tokens[:, 1:-1])
        return nn.functional.cross_entropy(target.lm_head(rows).mT, tokens[:, 2:])

    language.teach(head.train(), loss, 16, 150)
    return head.eval()
