"""The loss, and the tokens a round that a drafter would commit."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from leadout.tools.train.student import NO_LABEL, Drafts, Example, Student, flat_indices
from leadout.tools.train.workspace import RecordedReply

# The rest of the loss is against the target's whole distribution, which says more than one token.
_TOKEN_SHARE = 0.3
_ROWS_AT_ONCE = 1024


def loss_and_hits(
    student: Student, examples: Sequence[Example], depth: int
) -> tuple[Tensor, Tensor]:
    """The loss, and for each place the share of blocks that are right up to it."""
    drafts = student.drafts(examples, depth)
    with torch.no_grad():
        is_known = drafts.labels != NO_LABEL
        hits = _right(drafts).sum(0) / is_known.sum(0).clamp(min=1)
        wanted = _wanted(drafts, student.soft_labels(examples, depth, drafts.tokens))
        # A later token counts only if those before it are right, so it weighs less.
        places = torch.arange(depth, device=student.device)
        weights = torch.exp(-places / ((depth + 1) / 2)) * is_known
    losses = _cross_entropy(drafts.logits, wanted)
    if drafts.selection:
        columns, scores = drafts.selection
        losses = losses + _cross_entropy(scores, wanted.gather(-1, columns))
    return (losses * weights).sum() / weights.sum(), hits


@torch.no_grad()
def tokens_per_round(student: Student, replies: Iterable[RecordedReply], depth: int) -> float:
    """As the engine would count them on these greedy replies, at this fixed depth."""
    tokens = rounds = 0
    for reply in replies:
        accepted: list[int] = []
        for anchors in torch.split(torch.tensor(reply.anchors), _ROWS_AT_ONCE // (depth + 1)):
            accepted += _right(student.drafts([Example(reply, anchors)], depth)).sum(1).tolist()
        anchor = 0
        while anchor < len(accepted):
            anchor, rounds = anchor + accepted[anchor] + 1, rounds + 1
        tokens += len(accepted)
    return tokens / rounds


def _wanted(drafts: Drafts, soft_labels: Tensor | None) -> Tensor:
    """What each column should get. A token that cannot be drafted gets nothing."""
    shares = drafts.tokens.new_ones(())
    if soft_labels is None:
        wanted = torch.zeros_like(drafts.logits)
    else:
        wanted, shares = soft_labels.mul_(1 - _TOKEN_SHARE), shares * _TOKEN_SHARE
    by_token = drafts.tokens.argsort()
    columns = by_token[torch.searchsorted(drafts.tokens[by_token], drafts.labels) % len(by_token)]
    shares = shares * (drafts.tokens[columns] == drafts.labels)
    wanted.put_(flat_indices(wanted, columns[..., None]), shares.to(wanted.dtype), accumulate=True)
    wanted[..., len(drafts.tokens) - drafts.unseen.shape[-1] :].masked_fill_(drafts.unseen, 0)
    return wanted


def _cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    """In the type of the logits: widening them would take a tenth of a step."""
    return -(logits.log_softmax(-1) * wanted).sum(-1).float()


def _right(drafts: Drafts) -> Tensor:
    """Whether each drafted token and all before it in its block are right."""
    if drafts.selection:
        columns, scores = drafts.selection
        chosen = columns.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
    else:
        chosen = drafts.logits.argmax(-1)
    return (drafts.tokens[chosen] == drafts.labels).cumprod(1)
