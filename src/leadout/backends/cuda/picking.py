"""Choosing tokens on the device: one upload, one launch and one download a call."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.cuda.device import Device
from leadout.backends.cuda.kernels import sampling
from leadout.backends.interface import Pick

# Each pick takes three rows of scratch memory.
_AT_ONCE = 64


def pick_tokens(
    device: Device, logits: Tensor, picks: Sequence[Pick], names: Tensor | None, confidence: bool
) -> list[tuple[int, float]]:
    assert logits.stride(1) == 1
    picked: list[tuple[int, float]] = []
    for start in range(0, len(picks), _AT_ONCE):
        batch, size = picks[start : start + _AT_ONCE], logits.shape[1]
        results = device.empty(len(batch), 2, dtype=torch.int32)
        device.launch(
            sampling.pick,
            (len(batch),),
            *(logits, logits.stride(0), size, names, device.upload(_request(batch))),
            *(device.empty(len(batch), 3, size), results, confidence),
            warps=sampling.WARPS,
            greedy=True,
        )
        words = results.cpu().numpy()
        picked += zip(words[:, 0].tolist(), words.view(np.float32)[:, 1].tolist(), strict=True)
    return picked


def _request(picks: Sequence[Pick]) -> NDArray[np.int32]:
    """Each pick's options, and then the edits and masks that they point to."""
    options = np.zeros((len(picks), sampling.FIELDS.value), np.int32)
    parts, end = [options.reshape(-1)], options.size
    for words, pick in zip(options, picks, strict=True):
        words[[0, 2, 10]] = pick.row, pick.top_k, -1
        words.view(np.float32)[[1, 3, 4]] = pick.temperature, pick.top_p, pick.min_p
        words.view(np.uint32)[5:7] = pick.noise_key & 0xFFFFFFFF, pick.noise_key >> 32
        if pick.edited is not None and pick.edits is not None:
            words[7:9] = end, len(pick.edited)
            parts += [pick.edited, np.ascontiguousarray(pick.edits).view(np.int32).reshape(-1)]
            end += 4 * len(pick.edited)
        if pick.allowed is not None:
            words[9:11] = end, len(pick.allowed)
            parts.append(pick.allowed)
            end += len(pick.allowed)
    return np.concatenate(parts, dtype=np.int32)
