"""The loss, and the tokens a round that a drafter would commit."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from leadout.tools.train.student import NO_LABEL, Example, Student
from leadout.tools.train.workspace import RecordedReply

# The rest of the loss is against the target's whole distribution, which says more than one token.
_TOKEN_SHARE = 0.3
_ROWS_AT_ONCE = 1024


def loss_and_hits(
    student: Student, examples: Sequence[Example], depth: int
) -> tuple[Tensor, Tensor]:
    """The loss, and for each place the share of blocks that are right up to it."""
    logits, labels = student.logits(examples, depth).float(), student.labels(examples, depth)
    with torch.no_grad():
        # A token outside a reduced head matches no column.
        wanted = (labels[..., None] == student.tokens).float()
        if (soft_labels := student.soft_labels(examples, depth)) is not None:
            wanted.lerp_(soft_labels.float(), 1 - _TOKEN_SHARE)
        # A later token counts only if those before it are right, so it weighs less.
        places = torch.arange(depth, device=student.device)
        weights = torch.exp(-places / ((depth + 1) / 2)) * (labels != NO_LABEL)
        survivors = _right(student, logits, labels).sum(0)
        hits = survivors / (labels != NO_LABEL).sum(0).clamp(min=1)
    losses = -(logits.log_softmax(-1) * wanted).sum(-1)
    return (losses * weights).sum() / weights.sum(), hits


@torch.no_grad()
def tokens_per_round(student: Student, replies: Iterable[RecordedReply], depth: int) -> float:
    """As the engine would count them on these greedy replies, at this fixed depth."""
    tokens = rounds = 0
    for reply in replies:
        accepted: list[int] = []
        for anchors in torch.split(torch.tensor(reply.anchors), _ROWS_AT_ONCE // (depth + 1)):
            examples = [Example(reply, anchors)]
            logits, labels = student.logits(examples, depth), student.labels(examples, depth)
            accepted += _right(student, logits, labels).sum(1).tolist()
        anchor = 0
        while anchor < len(accepted):
            anchor, rounds = anchor + accepted[anchor] + 1, rounds + 1
        tokens += len(accepted)
    return tokens / rounds


def _right(student: Student, logits: Tensor, labels: Tensor) -> Tensor:
    """Whether each drafted token and all before it in its block are right."""
    return (student.tokens[logits.argmax(-1)] == labels).cumprod(1)
