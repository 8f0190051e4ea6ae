"""Putting the emulated card in the place of PyTorch's CUDA and of Triton's launcher."""

import struct
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from itertools import compress
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import triton

from leadout.backends.cuda.device import Device
from support.emulator.kernel import Kernel
from support.emulator.ordering import Lane, Lanes
from support.emulator.stream import CudaMisuseError, Event, Graph, Stream
from support.emulator.tensors import DEVICE, DeviceTensors, Memory, on_device
from support.gpu_cards import compiling_for


class EmulatedGpu:
    def __init__(self, machine, card, memory_bytes=2**35):
        self.card, self.stream, self.memory = card, Stream(), Memory(memory_bytes)
        self.lanes, self._machine = Lanes(self.stream), machine
        # By the hash of what Triton compiled.
        self.kernels = {}
        self._edit = lambda name, ptx: ptx
        # The launches that were given an address in pinned memory.
        self.reaching_the_host = []

    @contextmanager
    def installed(self):
        """In this thread, and in those that start meanwhile."""
        mode, run = partial(DeviceTensors, self.lanes, self.memory), threading.Thread.run

        def run_in_mode(thread):
            with mode():
                run(thread)

        with pytest.MonkeyPatch.context() as patch, compiling_for(self.card), mode():
            for name, value in self._cuda_functions().items():
                patch.setattr(torch.cuda, name, value)
            patch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
            patch.setattr(torch, "Generator", _HostGenerator)
            patch.setattr(threading.Thread, "run", run_in_mode)
            patch.setattr(Device, "start", lambda device, *launch: self._start(*launch))
            yield self

    @contextmanager
    def miscompiling(self, edit):
        """Kernels run as `edit(name, ptx)` gives them."""
        sound, self.kernels, self._edit = (self.kernels, self._edit), {}, edit
        try:
            yield
        finally:
            self.kernels, self._edit = sound

    def _cuda_functions(self):
        stream, lanes, memory, card = self.stream, self.lanes, self.memory, self.card
        allocator = memory.allocator
        properties = SimpleNamespace(
            name=f"emulated {card.name}",
            major=card.capability[0],
            minor=card.capability[1],
            multi_processor_count=card.multiprocessors,
            shared_memory_per_block_optin=card.shared_bytes,
            is_integrated=card.name == "GB10",
        )
        return {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: DEVICE.index,
            "set_device": lambda device: None,
            "get_device_properties": lambda device: properties,
            "mem_get_info": lambda device: (memory.capacity - memory.used, memory.capacity),
            "memory_reserved": lambda: allocator.reserved,
            "max_memory_reserved": lambda: allocator.peak,
            "reset_peak_memory_stats": lambda: setattr(allocator, "peak", allocator.reserved),
            "is_initialized": lambda: True,
            "empty_cache": allocator.empty_cache,
            "synchronize": lambda device=None: lanes.default.synchronize(),
            "current_stream": lambda device=None: lanes.current,
            "Stream": _as_class(lambda device, priority=0: Lane(lanes)),
            "stream": lanes.using,
            "Event": _as_class(partial(Event, lanes)),
            "CUDAGraph": _as_class(partial(Graph, stream)),
            "graph_pool_handle": lambda: None,
            "graph": stream.capture,
        }

    def _start(self, function, grid, args, options):
        with torch._C.DisableTorchFunction():
            compiled = function.warmup(*args, grid=grid, **options)
            parameters = parameters_of(compiled, args)
            tensors = [each.value for each in parameters if isinstance(each.value, torch.Tensor)]
            if not all(map(on_device, tensors)):
                raise CudaMisuseError(f"{compiled.name} is given a tensor of the host")
            arguments = [each.bits for each in parameters]
            # A graph holds addresses, and keeps nothing alive.
            storages = [weakref.ref(each.untyped_storage()) for each in tensors]
            tables = [
                (weakref.ref(each.untyped_storage()), each.storage_offset(), each.numel())
                for each in tensors
                if each.dtype == torch.int64 and each.numel() > 1
            ]
        kernel = self._load(compiled)

        def run():
            alive = [each() for each in storages]
            if None in alive:
                raise CudaMisuseError(f"a graph gives {compiled.name} a tensor that has been freed")
            self.stream.launches.append((compiled.name, grid))
            with torch._C.DisableTorchFunction():
                alive += self.memory.pointed_at([_table(*each) for each in tables])
            if any(each.place == "pinned" for each in alive):
                self.reaching_the_host.append(compiled.name)
            reached = {(each.data_ptr(), each.nbytes()): each for each in alive}
            # Neither programs nor warps may rely on an order.
            backwards = len(self.stream.launches) % 3 == 0
            uses = kernel.run(grid, arguments, list(reached), backwards=backwards)
            self.lanes.access(compiled.name, *(compress(reached.values(), each) for each in uses))

        self.stream.enqueue(run)
        return compiled

    def _load(self, compiled):
        if compiled.hash not in self.kernels:
            if self.stream.capturing:
                raise CudaMisuseError(f"{compiled.name} is loaded while a graph is being captured")
            if (shared := compiled.metadata.shared) > self.card.shared_bytes:
                raise triton.OutOfResources(shared, self.card.shared_bytes, "shared memory")
            self.kernels[compiled.hash] = Kernel(
                self._machine,
                compiled.name,
                self._edit(compiled.name, compiled.asm["ptx"]),
                warps=compiled.metadata.num_warps,
                shared_bytes=shared,
            )
        return self.kernels[compiled.hash]


class _HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls, "cpu")


def _as_class(make):
    """Libraries that are imported meanwhile use these names in their annotations."""
    return type("StandIn", (), {"__new__": lambda cls, *args, **named: make(*args, **named)})


def _table(storage, offset, count):
    return torch.empty(0, dtype=torch.int64).set_(storage(), offset, (count,))


class Parameter(NamedTuple):
    value: object
    kind: str  # Triton's type

    @property
    def nbytes(self):
        return 8 if self.kind[0] == "*" else -(-int(self.kind.lstrip("fipu")) // 8)

    @property
    def bits(self):
        if isinstance(self.value, torch.Tensor):
            return self.value.data_ptr()
        if self.kind == "fp32":
            return int.from_bytes(struct.pack("<f", self.value), "little")
        return int(self.value) % 2**64


def parameters_of(compiled, args):
    """A kernel's arguments, flattened and without the constants."""

    def flatten(values, kinds):
        for value, kind in zip(values, kinds, strict=True):
            if isinstance(kind, tuple):
                yield from flatten(value, kind)
            elif kind != "constexpr":
                yield Parameter(value, kind)

    return list(flatten(args, tuple(compiled.src.signature.values())))
