"""Tensors on a GPU that is not there: host tensors whose storage is marked as the device's."""

import itertools
import math
import weakref

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from support.emulator.allocator import Allocator
from support.emulator.stream import CudaMisuseError, poison

DEVICE = torch.device("cuda", 0)

# The host needs a value, or the size of the result, before these return.
_WAITING = {
    *("item", "tolist", "__int__", "__float__", "__bool__", "__index__", "__repr__", "__format__"),
    *("equal", "allclose", "nonzero", "unique", "masked_select", "bincount"),
}
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "or"))}


def place_of(tensor):
    """`device`, `pinned` or `pageable`."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", "pageable")


def on_device(tensor):
    return place_of(tensor) == "device"


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


class Memory:
    def __init__(self, capacity):
        self.capacity, self.used, self.allocator = capacity, 0, Allocator()
        self.pinnable, self.pinned = math.inf, 0
        # The bytes of each upload, by the kind of memory that it came from.
        self.uploads = {"pinned": [], "pageable": []}
        # What a kernel can reach through an address that it loads.
        self._addressable = weakref.WeakSet()

    def pin(self, storage):
        if self.pinned + (size := storage.nbytes()) > self.pinnable:
            raise torch.AcceleratorError("CUDA error: out of memory")
        self.pinned += size
        weakref.finalize(storage, self._unpin, size)
        storage.place = "pinned"
        self._addressable.add(storage)

    def pointed_at(self, tables):
        """The storages that any of these int64 tensors has an address in."""
        if not tables:
            return []
        numbers = np.sort(np.concatenate([table.flatten().numpy() for table in tables]))
        storages = list(self._addressable)
        starts = np.array([each.data_ptr() for each in storages])
        ends = starts + [each.nbytes() for each in storages]
        holds = np.searchsorted(numbers, starts) < np.searchsorted(numbers, ends)
        return list(itertools.compress(storages, holds))

    def claim(self, storage, in_graph):
        """A graph has a pool of its own, which is not modelled."""
        if self.used + (size := storage.nbytes()) > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.place = "device"
        self._addressable.add(storage)
        self.used += size
        if not in_graph:
            weakref.finalize(storage, self.allocator.give_back, self.allocator.take(size))
        weakref.finalize(storage, self._free, size)

    def _unpin(self, size):
        self.pinned -= size

    def _free(self, size):
        self.used -= size


class DeviceTensors(TorchFunctionMode):
    """It holds in the thread that enters it."""

    def __init__(self, lanes, memory):
        super().__init__()
        self._lanes, self._stream, self._memory = lanes, lanes.queue, memory

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._property(function, args[0])
        if name == "is_pinned":
            return place_of(args[0]) == "pinned"
        if name == "pin_memory":
            return self._pinned(args[0])
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "copy_":
            return self._copy(*args, **kwargs)
        if kwargs.get("device") is not None or kwargs.get("pin_memory"):
            return self._create(name, function, args, kwargs)
        if any(map(on_device, tensors_in(args, kwargs))):
            return self._operate(name, function, args, kwargs)
        return function(*args, **kwargs)

    def _property(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if on_device(tensor) and name in ("device", "is_cuda", "is_cpu"):
            return DEVICE if name == "device" else name == "is_cuda"
        return getter(tensor)

    def _pinned(self, tensor):
        if on_device(tensor):
            raise CudaMisuseError("only a tensor of the host can be pinned")
        if place_of(tensor) != "pinned":
            tensor = tensor.clone()
            self._memory.pin(tensor.untyped_storage())
        return tensor

    def _allocated(self, tensor):
        self._memory.claim(tensor.untyped_storage(), in_graph=bool(self._stream.capturing))
        # Its memory may have been another tensor's, which earlier work on this stream still uses.
        self._note("an allocation", (), tensor)
        if graph := self._stream.capturing:
            graph.temporaries.append(tensor.untyped_storage())
        return tensor

    def _note(self, name, read, written):
        storages = ([each.untyped_storage() for each in tensors_in(x)] for x in (read, written))
        self._lanes.access(name, *storages)

    def _create(self, name, function, args, kwargs):
        pinned = kwargs.pop("pin_memory", False)
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            tensor = function(*args, **kwargs)
            return self._pinned(tensor) if pinned else tensor
        kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor"):
            return self._move("cuda", function(*args, **kwargs))
        return self._compute(name, function, args, kwargs)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(
            *(args if name == "to" else [name]), **kwargs
        )
        to_device = on_device(tensor) if device is None else device.type == "cuda"
        if to_device == on_device(tensor):
            run = self._compute if to_device else lambda _, call, args, named: call(*args, **named)
            return run(name, Tensor.to, (tensor, dtype or tensor.dtype), {"copy": copy})
        target = torch.empty_like(tensor, dtype=dtype)
        if to_device or non_blocking:
            target = self._allocated(target) if to_device else self._pinned(target)
        return self._copy(target, tensor, non_blocking)

    def _copy(self, target, source, non_blocking=False):
        stream = self._stream
        if not on_device(target) and not on_device(source):
            return target.copy_(source)
        self._note("a copy", source, target)
        if on_device(target) and on_device(source):
            stream.enqueue(lambda: target.copy_(source))
            return target
        sent = source.detach().clone(memory_format=torch.contiguous_format)
        if on_device(target):
            host = source
            self._memory.uploads[place_of(source)].append(source.nbytes)
            stream.enqueue(lambda: target.copy_(source), lambda: _require_unchanged(source, sent))
        else:
            host = target
            stream.enqueue(lambda: target.fill_(_poison_of(target)), lambda: target.copy_(sent))
        # Anything else goes through a buffer of the driver's, in step with the host.
        direct = place_of(host) == "pinned" and host.is_contiguous()
        if not (non_blocking and direct and source.dtype == target.dtype):
            stream.synchronize()
        return target

    def _operate(self, name, function, args, kwargs):
        if name in ("numpy", "__array__"):
            raise CudaMisuseError("a tensor on the device has no NumPy view")
        from_host = any(each.ndim and not on_device(each) for each in tensors_in(args, kwargs))
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if not on_device(args[0]) and any(map(on_device, tensors_in(index))):
                raise CudaMisuseError("a tensor of the host is indexed by one on the device")
            masked = any(each.dtype == torch.bool for each in tensors_in(index))
            listed = any(isinstance(each, list) for each in index)
            if from_host or masked or listed or not on_device(args[0]):
                self._stream.synchronize()
        elif from_host:
            raise CudaMisuseError(f"{name} is given tensors of the host and of the device")
        elif name in _WAITING or (name == "where" and len(args) == 1):
            self._stream.synchronize()
        if name in _IN_PLACE or (name.endswith("_") and name[0] != "_") or "out" in kwargs:
            self._note(name, (args, kwargs), kwargs.get("out", args[0]))
            self._stream.enqueue(lambda: function(*args, **kwargs))
            return kwargs.get("out", args[0])
        return self._compute(name, function, args, kwargs)

    def _compute(self, name, function, args, kwargs):
        """Results that are not views are new memory on the device."""
        result = function(*args, **kwargs)
        new = [each for each in tensors_in(result) if not on_device(each)]
        for tensor in new:
            if not on_device(tensor):  # several may share a storage
                self._allocated(tensor)
        if new and "empty" not in name:
            self._note(name, (args, kwargs), ())
        if "empty" in name:
            poison(result.untyped_storage())
        elif new and self._stream.capturing:
            self._stream.enqueue(lambda: result.copy_(function(*args, **kwargs)))
        elif new:
            self._stream.enqueue(lambda: None)
        return result


def _poison_of(tensor):
    return torch.nan if tensor.is_floating_point() else tensor.dtype.is_signed * -1


def _require_unchanged(source, sent):
    now = source.detach().clone(memory_format=torch.contiguous_format)
    if now.numel() and not torch.equal(*(each.view(-1).view(torch.uint8) for each in (now, sent))):
        raise CudaMisuseError("the host changed a buffer while it was being uploaded")
