"""The noise of a pick, on the host. `backends.reference.sampling` is the specification."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def noise(tokens: NDArray[np.int32], keys: Sequence[int]) -> NDArray[np.float64]:
    """`tokens` has a row for each key. The largest probability / noise wins a pick."""
    low, high = np.array(keys, "<u8").view("<u4").reshape(-1, 2).T[:, :, None]
    hashed = _mix(_mix(tokens.astype(np.uint32) ^ low) + high)
    return -np.log1p(((hashed >> 1).astype(np.float64) + 0.5) / -(2.0**31))


def _mix(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    words = (words ^ words >> 16) * np.uint32(0x7FEB352D)
    words = (words ^ words >> 15) * np.uint32(0x846CA68B)
    words ^= words >> 16
    return words
