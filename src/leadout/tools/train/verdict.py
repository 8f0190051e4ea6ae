"""What a run's figures say of its drafter."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from leadout.speculation.health import STRENGTHEN

# A round with a draft costs more than a plain one, and held-out prompts flatter a drafter.
_LEAST_TOKENS_A_ROUND = 1.25


def is_too_weak(tokens_per_round: float) -> bool:
    return tokens_per_round < _LEAST_TOKENS_A_ROUND


def verdict(folder: str, results: Mapping[str, Any]) -> Iterator[str]:
    """`results` are those of a provenance record, perhaps of a run that was complete already."""
    rate, before = results["tokens_per_round"], results["tokens_per_round_before"]
    yield (
        f"{folder}: {rate:.2f} tokens a round on held-out prompts"
        f"{f' ({before:.2f} before)' if before else ''}, with a block of {results['block_size']}"
    )
    if gain := results.get("speed_up"):
        yield (
            f"Speculation with it decodes {gain:.2f} times as fast as plain decoding on those "
            "prompts, on this machine."
        )
    if skipped := results.get("skipped_prompts"):
        yield f"Prompts that were too long, and were skipped: {skipped:,}"
    if results.get("kept_start"):
        yield (
            f"Training gave {results['tokens_per_round_trained']:.2f}, which is no better, so the "
            "folder holds the weights that it started from."
        )
    if before and rate < before:
        yield "It is worse than the drafter that it started from, so keep that one."
    elif is_too_weak(rate):
        yield (
            f"It is too weak to serve: under {_LEAST_TOKENS_A_ROUND} tokens a round, drafts "
            f"rarely repay their cost. To improve it, {STRENGTHEN}."
        )
    else:
        yield f"Serve it with --speculative-config {shlex.quote(json.dumps({'model': folder}))}"
