"""The inputs of one forward pass, in tensors that are allocated once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Segment(NamedTuple):
    """Consecutive tokens of one sequence."""

    slot: int
    first_position: int
    tokens: Sequence[int]
    # How many of the last tokens need logits.
    outputs: int


class Batch(NamedTuple):
    """All int32."""

    tokens: Tensor
    spans: Tensor  # [sequences, 4], as `Span`
    output_rows: Tensor


class BatchBuffer:
    def __init__(self, max_rows: int, device: torch.device) -> None:
        self._host = np.zeros((6, max_rows), np.int32)
        self._device = None if device.type == "cpu" else torch.from_numpy(self._host).to(device)

    def fill(self, segments: Sequence[Segment]) -> Batch:
        """The batch is valid until the next call."""
        tokens, output_rows, spans = self._host[0], self._host[1], self._host[2:].reshape(-1, 4)
        rows = outputs = 0
        for index, segment in enumerate(segments):
            end = rows + len(segment.tokens)
            tokens[rows:end] = segment.tokens
            spans[index] = rows, end - rows, segment.first_position, segment.slot
            output_rows[outputs : outputs + segment.outputs] = range(end - segment.outputs, end)
            rows, outputs = end, outputs + segment.outputs
        if self._device is None:
            views = tokens[:rows], spans[: len(segments)], output_rows[:outputs]
            return Batch(*map(torch.from_numpy, views))
        device = self._device.copy_(torch.from_numpy(self._host))
        return Batch(device[0, :rows], device[2:].view(-1, 4)[: len(segments)], device[1, :outputs])
