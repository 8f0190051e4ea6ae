"""Choosing tokens on the device: one upload, one launch and one download for any number of rows.

Log-probabilities take a second launch, and come back in the same download.

A round so waits for the card only here and for its draft. A request that fails, each 128 tokens
of a scored prompt and each traced token with log-probabilities add a wait.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadout.backends.cuda.device import Device
from leadout.backends.cuda.kernels import sampling
from leadout.backends.interface import NO_TOKEN, Pick, Picked, Ranking
from leadout.backends.logprobs import LazyPicks
from leadout.backends.scores import Logprobs
from leadout.backends.transfers import upload_into


def pick_tokens(
    device: Device, logits: Tensor, picks: Sequence[Pick], names: Tensor | None, confidence: bool
) -> Sequence[Picked]:
    if not picks:
        return []
    counts = [
        -1 if pick.logprobs is None else min(pick.logprobs, logits.shape[1]) for pick in picks
    ]
    fetch = device.download(_launch(device, logits, picks, counts, names, confidence))
    return LazyPicks(len(picks), lambda index: _unpack(fetch()[index], counts[index]))


def draw_tokens(
    device: Device, logits: Tensor, picks: Sequence[Pick]
) -> tuple[Sequence[Picked], Tensor]:
    results = _launch(device, logits, picks, [-1] * len(picks), None, True)
    fetch, tokens = device.download(results), results[:, 0].clamp(min=0).contiguous()
    return LazyPicks(len(picks), lambda index: _unpack(fetch()[index], -1)), tokens


def rank_rows(device: Device, logits: Tensor, count: int) -> Callable[[], Ranking]:
    """A forced pick costs nothing, and is ranked like any other."""
    picks = [Pick(row, forced=0) for row in range(len(logits))]
    fetch = device.download(_launch(device, logits, picks, [count] * len(picks), None, False))

    def read() -> Ranking:
        words, top = fetch(), sampling.TOP.value
        floats = words.view(np.float32)
        return Ranking(
            words[:, top::2], floats[:, top + 1 :: 2], floats[:, 2] + np.log(floats[:, 3])
        )

    return read


def _launch(
    device: Device,
    logits: Tensor,
    picks: Sequence[Pick],
    counts: Sequence[int],
    names: Tensor | None,
    confidence: bool,
) -> Tensor:
    assert logits.stride(1) == 1
    size = logits.shape[1]
    words = _request(picks, counts)
    request = upload_into(device.empty(len(words), dtype=torch.int32), words)
    results = device.empty(len(picks), sampling.TOP.value + 2 * max(*counts, 0), dtype=torch.int32)
    common = logits, logits.stride(0), size, request, results, results.stride(0)
    launch = functools.partial(device.launch, warps=sampling.WARPS, greedy=True)
    launch(
        sampling.pick, (len(picks),), *common, names, device.empty(len(picks), 3, size), confidence
    )
    if max(counts) >= 0:
        launch(sampling.rank, (len(picks),), *common)
    return results


def _unpack(row: NDArray[np.int32], count: int) -> Picked:
    integers, floats = row.tolist(), row.view(np.float32).tolist()
    token, (confidence, peak, mass, chosen), rank = integers[0], floats[1:5], integers[5]
    if count < 0 or token == NO_TOKEN:
        return Picked(token, confidence)
    total = peak + math.log(mass)
    places = range(sampling.TOP.value, sampling.TOP.value + 2 * count, 2)
    top = [(integers[place], floats[place + 1] - total) for place in places]
    return Picked(token, confidence, Logprobs(chosen - total, rank, top))


def _request(picks: Sequence[Pick], counts: Sequence[int]) -> NDArray[np.int32]:
    """Each pick's options, and then the edits and masks that they point to."""
    options = np.zeros((len(picks), sampling.FIELDS.value), np.int32)
    parts, end = [options.reshape(-1)], options.size
    for words, pick, count in zip(options, picks, counts, strict=True):
        forced = NO_TOKEN if pick.forced is None else pick.forced
        words[[0, 2, 10, 11, 12]] = pick.row, pick.top_k, -1, forced, count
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
