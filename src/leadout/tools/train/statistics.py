"""Statistics of the recorded replies."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from leadout.tools.train.workspace import Workspace

_LEAST_WINDOW = 32
_SAMPLED_ROWS = 16384


@dataclass(frozen=True)
class ReplyStatistics:
    """What the replies say about the drafter that suits them."""

    # How often each token occurs.
    counts: Tensor
    # The context of the median anchor, as far as it was kept.
    usual_context: int
    # A sample of the replies' rows. The features are [rows, taps, hidden].
    tokens: Tensor
    features: Tensor

    @cached_property
    def tap_sizes(self) -> Tensor:
        """The usual magnitude of each tap."""
        norms: Tensor = torch.linalg.vector_norm(self.features, dim=-1).float()
        return norms.median(0).values.div(self.features.shape[-1] ** 0.5).clamp(min=1e-6)

    @property
    def window(self) -> int:
        """Most blocks must have a full window, or acceptance would fall once a context has one."""
        return max(1 << self.usual_context.bit_length() - 1, _LEAST_WINDOW)

    @property
    def mask_token(self) -> int:
        """The last of the rarest tokens, which most often has never occurred."""
        return len(self.counts) - 1 - int(self.counts.flip(0).argmin())


def reply_statistics(
    workspace: Workspace, held_out: int, vocab_size: int, taps: int
) -> ReplyStatistics:
    counts, contexts = torch.zeros(vocab_size, dtype=torch.int64), []
    tokens, features, room = [], [], _SAMPLED_ROWS
    for number in (number for number in workspace.reply_numbers() if number >= held_out):
        reply = workspace.read_reply(number)
        counts += reply.tokens.bincount(minlength=vocab_size)
        contexts.append(torch.tensor(reply.anchors))
        if sampled := reply.anchors[:room]:
            tokens.append(reply.tokens[sampled.start : sampled.stop])
            features.append(reply.features[sampled.start : sampled.stop])
            room -= len(sampled)
    sample = torch.cat(tokens), torch.unflatten(torch.cat(features), 1, (taps, -1))
    return ReplyStatistics(counts, int(torch.cat(contexts).median()), *sample)
