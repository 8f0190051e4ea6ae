"""Choosing a token: a pure function of the logits, the options and the noise key.

Each token draws exponential noise from a hash of the key and its id, and the largest
probability / noise wins. That samples the distribution exactly (it is the Gumbel-max trick), and a
drafter that uses the same key tends to choose the same token.
"""

import torch
from torch import Tensor

from leadout.backends.interface import NO_TOKEN, Pick

_WORD = 0xFFFFFFFF


def pick_token(logits: Tensor, pick: Pick, tokens: Tensor) -> tuple[int, float]:
    logits = _edit(logits.clone(), pick)
    if logits.isnan().any() or not logits.max().isfinite():
        return NO_TOKEN, 0.0
    weights = ((logits - logits.max()).double() / (pick.temperature or 1)).exp()
    if pick.temperature == 0:
        return int(tokens[logits.argmax()]), float(1 / weights.sum())

    # Tokens that tie with one that is kept are kept too.
    weights[weights < pick.min_p] = 0
    if 0 < pick.top_k < len(weights):
        weights[weights < weights.topk(pick.top_k).values[-1]] = 0
    total = weights.sum()
    if pick.top_p < 1:
        ordered = weights.sort(descending=True).values
        kept = int((ordered.cumsum(0) - ordered < pick.top_p * total).sum())
        weights[weights < ordered[kept - 1]] = 0
    winner = (weights / _noise(tokens, pick.noise_key)).argmax()
    return int(tokens[winner]), float(weights[winner] / total)


def rank_tokens(logits: Tensor, row: int, count: int) -> tuple[float, list[int]]:
    order = logits[row].sort(descending=True, stable=True).indices
    return float(logits[row].double().logsumexp(0)), order[:count].tolist()


def _edit(logits: Tensor, pick: Pick) -> Tensor:
    if pick.edited is not None:
        edited = torch.tensor(pick.edited, device=logits.device)
        bias, penalty, shift = torch.tensor(pick.edits, device=logits.device).unbind(1)
        biased = logits[edited] + bias
        logits[edited] = torch.where(biased > 0, biased / penalty, biased * penalty) + shift
    if pick.allowed is not None:
        words = torch.tensor(pick.allowed, device=logits.device)
        bits = (words[:, None] >> torch.arange(32, device=logits.device) & 1).flatten()
        logits[torch.nn.functional.pad(bits, (0, len(logits) - len(bits))) == 0] = -torch.inf
    return logits


def _mix(words: Tensor) -> Tensor:
    """Chris Wellons's lowbias32 integer hash (public domain)."""
    words = (words ^ words >> 16) * 0x7FEB352D & _WORD
    words = (words ^ words >> 15) * 0x846CA68B & _WORD
    return words ^ words >> 16


def _noise(tokens: Tensor, key: int) -> Tensor:
    hashed = _mix(_mix(tokens.long() ^ key & _WORD) + (key >> 32) & _WORD)
    return -torch.log1p(-((hashed >> 1).double() + 0.5) / 2**31)
