"""Claiming a checkpoint's tensors by name, from the headers alone."""

import math
from collections.abc import Mapping

import torch

from leadout.checkpoints.gguf.matrices import GgufTensor
from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError, UnsupportedTypeError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Claims:
    """Hands out tensors by name, checks their shapes, and knows which nobody asked for."""

    def __init__(self, origin: str, tensors: Mapping[str, StoredTensor]) -> None:
        self.origin = origin
        self.tensors = tensors
        self._unclaimed = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def tensor(
        self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> StoredTensor:
        """An empty `shape` takes one number in any shape."""
        stored = self.claim(name, dtypes)
        if stored.shape != shape and (shape or math.prod(stored.shape) != 1):
            raise self.misshapen(stored, stored.shape, shape)
        return stored

    def optional(self, name: str, *shape: int) -> StoredTensor | None:
        return self.tensor(name, *shape) if name in self else None

    def discard(self, *names: str) -> None:
        """Claim tensors that may exist and are not needed."""
        self._unclaimed.difference_update(names)

    def discard_under(self, *prefixes: str) -> int:
        """Whole modules. Returns how many tensors they have."""
        names = [name for name in self.tensors if name.startswith(prefixes)]
        self.discard(*names)
        return len(names)

    def finish(self) -> None:
        """Refuse leftovers: running without them would give a different model, silently."""
        if self._unclaimed:
            names = {self.tensors[name].name for name in self._unclaimed}
            raise CheckpointError(
                f"{self.origin} holds {len(names)} tensor(s) that its architecture has "
                f"no use for here, such as {min(names)}; this variant is not supported"
            )

    def claim(self, name: str, dtypes: tuple[torch.dtype, ...] = FLOATS) -> StoredTensor:
        """In any shape."""
        if name not in self.tensors:
            raise CheckpointError(
                f"{self.origin} lacks the tensor {name}; it is incomplete, "
                "or its config belongs to other weights"
            )
        stored = self.tensors[name]
        if stored.dtype not in dtypes:
            found = str(stored.dtype).removeprefix("torch.")
            if isinstance(stored, GgufTensor) and stored.kind:
                found = stored.kind.upper()
            raise self.unsupported(stored, f"is stored as {found}")
        self._unclaimed.discard(name)
        return stored

    def misshapen(
        self, stored: StoredTensor, found: tuple[int, ...], shape: tuple[int, ...]
    ) -> CheckpointError:
        return CheckpointError(
            f"{stored.name} in {self.origin} has shape {list(found)}, "
            f"but its config implies {list(shape)}"
        )

    def unsupported(self, stored: StoredTensor, how: str) -> UnsupportedTypeError:
        return UnsupportedTypeError(
            f"{stored.name} in {self.origin} {how}, which is not supported; "
            f"{UnsupportedTypeError.REMEDY}"
        )
