"""The last part of a run: how much faster the model decodes with its new drafter."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.engine.blocking import updates
from leadout.engine.interface import Engine, GuardSettings, Request
from leadout.loader.binding import Progress
from leadout.loader.load import load_engine
from leadout.sampling.params import SamplingParams

_MOST_TOKENS = 128


def speed_up(
    options: EngineOptions,
    drafter: Path,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    seconds: float,
    progress: Progress | None,
) -> float | None:
    """Of greedy replies, one at a time, as they would be served. `None` if all end at once.

    Each prompt is answered with drafts and without, until `seconds` have passed.
    """
    served = replace(options, speculative=SpeculativeConfig(model=str(drafter)))
    params = SamplingParams(temperature=0, max_tokens=min(max_tokens, _MOST_TOKENS))
    taken = {False: 0.0, True: 0.0}
    with closing(load_engine(served, progress)) as engine:
        until = time.monotonic() + seconds
        for index, prompt in enumerate(prompts):
            # The plain reply leaves nothing to draft from. The order alternates, for a machine
            # whose speed drifts.
            for speculate in (True, False) if index % 2 else (False, True):
                request = Request(
                    prompt=list(prompt),
                    params=params,
                    speculate=speculate,
                    reuse_cached_prefix=False,
                    guard=GuardSettings(mode="off"),
                )
                taken[speculate] += _decode_seconds(engine, request)
            if taken[True] and time.monotonic() >= until:
                break
    return taken[False] / taken[True] if taken[True] else None


def _decode_seconds(engine: Engine, request: Request) -> float:
    *_, last = updates(engine, request)
    assert last.finish
    return last.finish.decode_seconds if last.finish.completion_tokens > 1 else 0.0
