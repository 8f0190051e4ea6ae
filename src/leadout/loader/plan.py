"""A start as plain data: what is loaded, in which form, and the memory that it takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from leadout.backends.description import SlowTier
from leadout.backends.memory import RoundShape
from leadout.cache.sizing import CacheDemand, CachePlan
from leadout.config.engine import CacheType, EngineOptions
from leadout.loader.machine import Machine
from leadout.loader.resolve import DrafterFiles, ModelFiles
from leadout.loader.weights import Weights
from leadout.models.precision import Conversion

# Drafted rows in one round, over all requests. Each needs a row of logits.
MAX_DRAFT_ROWS = 128


@dataclass(frozen=True)
class FitStep:
    """A change of one option that saves memory, and the flag that asks for the same."""

    name: str
    description: str
    flag: str


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Of routed experts that are not all in the device's memory."""

    tier: SlowTier
    experts: int
    expert_bytes: int
    fast_bytes: int
    # What the slow tier takes, which may be more than the experts that are not fast.
    slow_bytes: int
    # Of the experts that a row chooses, in each layer that has some.
    row_bytes: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes are one device's: with several ranks the first, which also holds the drafter."""

    files: ModelFiles
    machine: Machine
    # The options before the steps, and after them. Where nothing fits, all steps were taken.
    given: EngineOptions
    options: EngineOptions
    steps: Sequence[FitStep] = ()

    drafter: DrafterFiles | None
    conversion: Conversion
    drafter_conversion: Conversion
    kv_cache_dtype: CacheType
    max_model_len: int
    max_draft_tokens: int
    prefill_rows: int
    weights: Sequence[Weights]
    placement: Placement | None

    # All but the cache, and what that leaves of the usable memory, which may be less than nothing.
    fixed_parts: Mapping[str, int]
    room_bytes: int
    round_shape: RoundShape
    demand: CacheDemand
    # The most that the cache may take; 0 where the rest, or the size asked for, is too much.
    cache_budget: int
    # The least that would do, if the plan does not fit.
    cache: CachePlan
    fits: bool
    longest_context: int
    # What one request of full length needs, and the total with all of the cache in use.
    parts: Mapping[str, int]
    peak_bytes: int
