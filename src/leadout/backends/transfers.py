"""Copies from the host that do not wait for a GPU's queue."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload_into(target: Tensor, values: NDArray[np.int32]) -> Tensor:
    """`values` may be changed at once: PyTorch keeps a pinned copy until the transfer has ended."""
    host = torch.from_numpy(values)
    return target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)
