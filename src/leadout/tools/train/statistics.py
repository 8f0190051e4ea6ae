"""Statistics of the recorded replies."""

from dataclasses import dataclass

import torch
from torch import Tensor

from leadout.tools.train.workspace import Workspace

MOST_WINDOW = 512

_LEAST_WINDOW = 32
_SAMPLED_REPLIES = 8


@dataclass(frozen=True)
class ReplyStatistics:
    """What the replies say about the drafter that suits them."""

    # How often each token occurs.
    counts: Tensor
    # The context of the median anchor, as far as it was kept.
    usual_context: int
    # The usual magnitude of each tap.
    tap_sizes: Tensor

    @property
    def window(self) -> int:
        """Most blocks must have a full window, or acceptance would fall once a context has one."""
        return min(max(1 << self.usual_context.bit_length() - 1, _LEAST_WINDOW), MOST_WINDOW)

    @property
    def mask_token(self) -> int:
        """The last of the rarest tokens, which most often has never occurred."""
        return len(self.counts) - 1 - int(self.counts.flip(0).argmin())


def reply_statistics(
    workspace: Workspace, held_out: int, vocab_size: int, taps: int
) -> ReplyStatistics:
    counts, contexts, sizes = torch.zeros(vocab_size, dtype=torch.int64), [], []
    for number in (number for number in workspace.reply_numbers() if number >= held_out):
        reply = workspace.read_reply(number)
        counts += reply.tokens.bincount(minlength=vocab_size)
        contexts.append(torch.tensor(reply.anchors))
        if len(contexts) <= _SAMPLED_REPLIES:
            rows = reply.features[reply.start :].float()
            sizes.append(rows.view(len(rows), taps, -1).square().mean(-1).sqrt())
    tap_sizes = torch.cat(sizes).median(0).values.clamp(min=1e-6)
    return ReplyStatistics(counts, int(torch.cat(contexts).median()), tap_sizes)
