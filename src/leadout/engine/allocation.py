"""What is allocated for a model on one device. Every rank works from the same values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch

from leadout.backends.interface import Backend, PagedCache
from leadout.backends.transfers import upload_into
from leadout.memory.page_cache import Sweeper, make_room
from leadout.models.binding import Binder
from leadout.models.layout import DrafterLayout, ModelLayout
from leadout.models.precision import Conversion, matrices


@dataclass(frozen=True, kw_only=True)
class Allocation:
    conversion: Conversion
    w4a4: bool
    fp8_cache: bool
    # By window.
    pages: Mapping[int | None, int]
    slots: int
    pages_per_slot: int
    max_round_rows: int
    # Whether to clear what has been read from the page cache.
    evict: bool
    # What a GPU that shares the host's memory must find free there. Elsewhere it is 0.
    unified_bytes: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"pages": list(self.pages.items())}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        conversion, pages = Conversion(**values.pop("conversion")), dict(values.pop("pages"))
        return cls(conversion=conversion, pages=pages, **values)

    def make_room(self, *layouts: ModelLayout | DrafterLayout | None) -> Callable[[int], None]:
        """The result keeps the room, if it is told the bytes of each module that is read."""
        if not self.unified_bytes:
            return Sweeper(())
        stored = (matrix for layout in layouts if layout for matrix, _ in matrices(layout))
        files = {matrix.values.path for matrix in stored}
        make_room(self.unified_bytes, files)
        return Sweeper(files if self.evict else ())

    def binder(self, backend: Backend) -> Binder:
        table_shape = self.slots, self.pages_per_slot
        caches = {
            window: PagedCache(
                page_table=torch.zeros(table_shape, dtype=torch.int32, device=backend.device),
                pages=pages,
                dtype=torch.float8_e4m3fn if self.fp8_cache else torch.bfloat16,
            )
            for window, pages in self.pages.items()
        }
        return Binder(
            backend=backend,
            caches=caches,
            conversion=self.conversion,
            w4a4=self.w4a4,
            evict=self.evict,
        )


def write_table(
    binder: Binder, window: int | None, slot: int, first: int, pages: Sequence[int]
) -> None:
    entries = binder.caches[window].page_table[slot, first : first + len(pages)]
    upload_into(entries, np.array(pages, np.int32))
