"""Keeping routed experts in two tiers, which only some back ends can."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from leadout.backends.interface import Backend, Mlp


@dataclass(frozen=True, kw_only=True)
class ExpertSource:
    """What a copy of the routed experts on disk is made from, and the folder of such copies."""

    folder: Path
    checkpoint: Path
    # While this stays the same, so do the experts.
    identity: str
    # The expert of this number, as this back end converts it.
    read: Callable[[Backend, int], Mlp]


@dataclass(frozen=True, kw_only=True)
class Offload:
    """A model's routed experts, of which only some are to be in the device's memory."""

    experts: int
    total_bytes: int
    fast_bytes: int
    # For a slow tier on disk.
    source: ExpertSource | None = None


class ExpertUsage(NamedTuple):
    routed_rows: NDArray[np.int32]  # by expert
    # Experts that were read from the slow tier.
    misses: int
    missed_bytes: int


class ExpertTiers(Protocol):
    """Experts are numbered through all the layers. Where one lives changes no result."""

    @property
    def sizes(self) -> NDArray[np.int64]: ...

    @property
    def fast(self) -> NDArray[np.bool_]: ...

    @property
    def copies(self) -> bool:
        """Whether a swap moves bytes that would not be moved anyway."""

    def take_usage(self) -> ExpertUsage:
        """Since the last call, as of the last wait."""

    def swap(self, arriving: NDArray[np.intp], leaving: NDArray[np.intp]) -> None:
        """Pairs of one size change tiers, for the passes that are queued after this."""


@runtime_checkable
class Offloading(Protocol):
    """A back end whose description has a slow tier."""

    def offload(self, offload: Offload, mlps: Iterable[Mlp]) -> ExpertTiers:
        """Before any layer is bound; the result is ready once all are.

        The experts are read from `mlps` or from each layer's own, or not at all.
        """
