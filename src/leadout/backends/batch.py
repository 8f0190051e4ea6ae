"""The inputs of a forward pass, its batch and its page tables, in tensors allocated once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leadout.backends.transfers import upload_into


class Segment(NamedTuple):
    """Consecutive tokens of one sequence."""

    slot: int
    first_position: int
    tokens: Sequence[int]
    # How many tokens need logits. They are the last ones before the filler.
    outputs: int
    # Tokens at the end that are only there to be attended to.
    filler: int = 0


class Batch(NamedTuple):
    """All int32."""

    tokens: Tensor
    spans: Tensor  # [sequences, 4], as `Span`
    output_rows: Tensor


class BatchBuffer:
    def __init__(self, max_rows: int, device: torch.device) -> None:
        self._host = np.zeros(6 * max_rows + 8, np.int32)
        self._device = None if device.type == "cpu" else torch.from_numpy(self._host).to(device)
        self._place = device

    def rows(self, rows: Sequence[int]) -> Tensor:
        """More output rows, or rows of a table. The current batch stays valid."""
        target = torch.empty(len(rows), dtype=torch.int32, device=self._place)
        return upload_into(target, np.array(rows, np.int32))

    def fill(self, segments: Sequence[Segment]) -> Batch:
        """The batch is valid until the next call."""
        rows = sum(len(segment.tokens) for segment in segments)
        outputs = sum(segment.outputs for segment in segments)
        # One short copy takes all to a GPU. Each part starts at a multiple of 16 bytes, because
        # Triton compiles a kernel again for another alignment.
        first_token = 4 * len(segments)
        first_output = first_token + -(-rows // 4) * 4
        used = self._host[: first_output + outputs]
        parts = (
            slice(first_token, first_token + rows),
            slice(first_token),
            slice(first_output, None),
        )
        tokens, spans, output_rows = (used[part] for part in parts)
        row = output = 0
        for span, segment in zip(spans.reshape(-1, 4), segments, strict=True):
            end = row + len(segment.tokens)
            tokens[row:end] = segment.tokens
            span[:] = row, end - row, segment.first_position, segment.slot
            last = end - segment.filler
            output_rows[output : output + segment.outputs] = range(last - segment.outputs, last)
            row, output = end, output + segment.outputs
        if self._device is None:
            return Batch(*map(torch.from_numpy, (tokens, spans.reshape(-1, 4), output_rows)))
        copy = upload_into(self._device[: len(used)], used)
        return Batch(copy[parts[0]], copy[parts[1]].view(-1, 4), copy[parts[2]])
