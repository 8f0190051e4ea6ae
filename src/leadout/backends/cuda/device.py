"""One GPU, or Triton's interpreter in its place."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from triton import OutOfResources

from leadout.backends.cuda.kernels.numbers import INTERPRETED
from leadout.backends.cuda.requirements import gpu_fault
from leadout.errors import OptionError

log = logging.getLogger(__name__)

_MOST_FEWER_STAGES = 4


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # that one program may use
    # Up to this many rows, programs share the sums of a row, and a round can replay as a graph.
    few_rows: int = 128
    # Hopper's and the data centre's Blackwells have them, and other cards `mma.sync`.
    has_asynchronous_products: bool = False

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability[0]}{self.capability[1]})"


def power_of_two(count: int) -> int:
    """The least that is not smaller."""
    return 1 << (count - 1).bit_length()


class Device:
    """Temporaries come from PyTorch's caching allocator, and inside a graph from the graph's own
    pool, so no graph can hold the address of a buffer that has moved."""

    def __init__(self, place: torch.device, card: Card) -> None:
        self.place = place
        self.card = card
        self.is_gpu = place.type == "cuda"
        # Routing counts on the device, and each wait brings the count back.
        self.expert_counter = torch.zeros(1, dtype=torch.int64, device=place)
        self.experts_read = self._waits = 0
        # The same for the rows of each expert, if they are asked for.
        self._row_counter: Tensor | None = None
        self.routed_rows = np.empty(0, np.int32)
        # Rows from this one on are padding. A graph puts a tensor of its own here as it is made.
        self.live_rows = torch.full((1,), 2**31 - 1, dtype=torch.int32, device=place)
        self._has_lacked_shared_memory = False

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *args: object,
        warps: int = 4,
        stages: int = 1,
        greedy: bool = False,
    ) -> Any:
        """Returns the compiled kernel.

        `greedy` allows it every register. Otherwise the assembler may spill to fit more programs.
        """
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        if greedy:
            options["maxnreg"] = min(2048 // warps, 255)
        return self.start(kernel, grid, args, options)

    def within_shared_memory(self, launch: Callable[[int], Any]) -> Any:
        """`launch` takes how many of its stages to leave out, which changes no result.

        Another card or compiler may need more shared memory than was planned for.
        """
        for fewer_stages in range(_MOST_FEWER_STAGES):
            try:
                return launch(fewer_stages)
            except OutOfResources as error:
                if not self._has_lacked_shared_memory:
                    log.warning(
                        "A kernel needs %d bytes of shared memory under Triton %s, and the %s has "
                        "%d. It gives the same results more slowly; please report it.",
                        *(error.required, triton.__version__, self.card, error.limit),
                    )
                self._has_lacked_shared_memory = True
        return launch(_MOST_FEWER_STAGES)

    def start(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], options: dict[str, Any]
    ) -> Any:
        self.select()
        return kernel[grid](*args, **options)

    def select(self) -> None:
        """Triton uses the thread's current GPU, and the engine's thread did not load the model."""
        if self.is_gpu and torch.cuda.current_device() != self.place.index:
            torch.cuda.set_device(self.place)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def floats(self, vector: Tensor) -> Tensor:
        return vector.detach().to(self.place, torch.float32, copy=True).contiguous()

    def download(self, words: Tensor) -> Callable[[], NDArray[np.int32]]:
        """Queues the copy. The function waits for it, unless something else has waited since."""
        host, waits = words.to("cpu", non_blocking=True), self._waits

        def fetch() -> NDArray[np.int32]:
            if self._waits == waits:
                self.wait()
            return host.numpy()

        return fetch

    def count_routed_rows(self, experts: int) -> Tensor:
        self._row_counter = torch.zeros(experts, dtype=torch.int32, device=self.place)
        return self._row_counter

    def wait(self) -> None:
        counted, rows = self.expert_counter.to("cpu", non_blocking=True), self._row_counter
        if rows is not None:
            rows = rows.to("cpu", non_blocking=True, copy=True)
        if self.is_gpu:
            torch.cuda.current_stream(self.place).synchronize()
        self.experts_read = int(counted)
        if rows is not None:
            self.routed_rows = rows.numpy()
        self._waits += 1

    def set_aside(self, size: int) -> None:
        """Leaves the allocator one free block, from which it cuts all later temporaries.

        It joins neighbours again as they are freed. Blocks that it got one by one cannot be joined,
        so rounds of changing sizes would make it hold several times what any of them needs.
        """
        self.release()
        self.empty(size, dtype=torch.uint8)

    def release(self) -> None:
        if self.is_gpu:
            torch.cuda.empty_cache()


def read_card(gpu: int) -> Card:
    found = torch.cuda.get_device_properties(gpu)
    return Card(
        found.name,
        (found.major, found.minor),
        found.multi_processor_count,
        found.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        has_asynchronous_products=found.major in (9, 10, 11),
    )


def open_device(gpu: int) -> Device:
    if INTERPRETED:
        return Device(torch.device("cpu"), Card("Triton's interpreter", (12, 0), 8, 101376, 32))
    if reason := gpu_fault(gpu):
        raise OptionError(f"{reason}; or use --backend cpu")
    torch.cuda.set_device(gpu)
    return Device(torch.device("cuda", gpu), read_card(gpu))
