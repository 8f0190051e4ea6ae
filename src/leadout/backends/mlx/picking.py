"""Choosing tokens in the round's own graph, all rows at once. It follows `reference.sampling`."""

import functools
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from torch import Tensor

from leadout.backends.interface import NO_TOKEN, Pick, Picked
from leadout.backends.logprobs import LazyPicks
from leadout.backends.mlx import ops
from leadout.backends.mlx.graph import Graph
from leadout.backends.scores import Logprobs


def pick_tokens(
    graph: Graph, logits: mx.array, picks: Sequence[Pick], names: Tensor | None, confidence: bool
) -> Sequence[Picked]:
    if not picks:
        return []
    size = logits.shape[1]
    raw = logits[mx.array([pick.row for pick in picks])]
    tokens = (
        mx.arange(size, dtype=mx.uint32) if names is None else mx.array(names.numpy(), mx.uint32)
    )
    edited = _masked(_edited(raw, picks), picks)
    peaks = edited.max(1, keepdims=True)
    columns, chances = _choose(edited, peaks, picks, tokens, confidence)
    is_sound = mx.isfinite(peaks.flatten()) & ~mx.isnan(edited).any(1)
    chosen = mx.where(is_sound, tokens[columns].astype(mx.int32), NO_TOKEN)
    outputs = [chosen, mx.where(is_sound, chances, 0)]

    scored = [index for index, pick in enumerate(picks) if pick.logprobs is not None]
    if scored:
        forced = mx.array([NO_TOKEN if pick.forced is None else pick.forced for pick in picks])
        own, count = mx.array(scored), max(pick.logprobs or 0 for pick in picks)
        outputs += _scores(
            raw[own], mx.maximum(mx.where(forced < 0, chosen, forced), 0)[own], count
        )
    graph.include(*outputs)

    @functools.cache
    def fetch() -> list[np.ndarray]:
        graph.evaluate()
        return [np.array(each) for each in outputs]

    def read(index: int) -> Picked:
        pick, (found, confidences, *scores) = picks[index], fetch()
        token, chance = int(found[index]), float(confidences[index])
        if pick.forced is not None:
            token, chance = pick.forced, 1.0
        if pick.logprobs is None or token == NO_TOKEN:
            return Picked(token, chance)
        value, rank, top, values = (each[scored.index(index)].tolist() for each in scores)
        likeliest = list(zip(top, values, strict=True))[: pick.logprobs]
        return Picked(token, chance, Logprobs(value, rank, likeliest))

    return LazyPicks(len(picks), read)


def _edited(logits: mx.array, picks: Sequence[Pick]) -> mx.array:
    own = [
        (index * logits.shape[1] + pick.edited, pick.edits)
        for index, pick in enumerate(picks)
        if pick.edited is not None and pick.edits is not None and len(pick.edited)
    ]
    if not own:
        return logits
    places, edits = (np.concatenate(parts) for parts in zip(*own, strict=True))
    at, (bias, penalty, shift) = mx.array(places), map(mx.array, edits.T)
    flat = logits.flatten()
    biased = flat[at] + bias
    flat[at] = mx.where(biased > 0, biased / penalty, biased * penalty) + shift
    return flat.reshape(logits.shape)


def _masked(logits: mx.array, picks: Sequence[Pick]) -> mx.array:
    if all(pick.allowed is None for pick in picks):
        return logits
    words = np.full((len(picks), -(-logits.shape[1] // 32)), -1, np.int32)
    for row, pick in zip(words, picks, strict=True):
        if pick.allowed is not None:
            row[: len(pick.allowed)], row[len(pick.allowed) :] = pick.allowed[: len(row)], 0
    bits = (mx.array(words)[:, :, None] >> mx.arange(32)) & 1
    return mx.where(bits.flatten(1)[:, : logits.shape[1]], logits, -mx.inf)


def _choose(
    logits: mx.array, peaks: mx.array, picks: Sequence[Pick], tokens: mx.array, confidence: bool
) -> tuple[mx.array, mx.array]:
    """Each row's column, and its probability if that is wanted."""
    likeliest, sampled = logits.argmax(1), [pick.temperature > 0 for pick in picks]
    if not (confidence or any(sampled)):
        return likeliest, mx.array(0.0)
    weights = mx.exp((logits - peaks) / _column([pick.temperature or 1.0 for pick in picks]))
    if not any(sampled):
        return likeliest, 1 / weights.sum(1)

    # A greedy row has no other options.
    picks = [pick if pick.temperature else Pick(pick.row) for pick in picks]
    weights = mx.where(weights < _column([pick.min_p for pick in picks]), 0, weights)
    size = logits.shape[1]
    top_ks = [min(pick.top_k or size, size) for pick in picks]
    if min(top_ks) < size or any(pick.top_p < 1 for pick in picks):
        # Tokens that tie with one that is kept are kept too.
        ordered = -mx.sort(-weights, 1)
        least = mx.take_along_axis(ordered, _column(top_ks) - 1, 1)
        ordered = mx.where(ordered < least, 0, ordered)
        totals = ordered.sum(1, keepdims=True)
        limits = _column([pick.top_p if pick.top_p < 1 else np.inf for pick in picks]) * totals
        within = mx.cumsum(ordered, 1, inclusive=False) < limits
        least = mx.maximum(least, mx.where(within, ordered, 1).min(1, keepdims=True))
        weights = mx.where(weights < least, 0, weights)
    else:
        totals = weights.sum(1, keepdims=True)
    keys = np.array([pick.noise_key for pick in picks], "<u8").view("<u4").reshape(-1, 2, 1)
    drawn = (weights / ops.noise(tokens, mx.array(keys[:, 0]), mx.array(keys[:, 1]))).argmax(1)
    columns = mx.where(mx.array(sampled), drawn, likeliest)
    return columns, (mx.take_along_axis(weights, columns[:, None], 1) / totals).flatten()


def _scores(logits: mx.array, tokens: mx.array, count: int) -> list[mx.array]:
    """Each token's log-probability and rank, and the likeliest tokens with theirs."""
    totals = mx.logsumexp(logits, 1, keepdims=True)
    own = mx.take_along_axis(logits, tokens[:, None], 1)
    top = mx.argsort(-logits, 1)[:, :count] if count else tokens[:, None]
    values = mx.take_along_axis(logits, top, 1) - totals
    return [(own - totals).flatten(), 1 + (logits > own).sum(1), top, values]


def _column(values: Sequence[float]) -> mx.array:
    return mx.array([[value] for value in values])
