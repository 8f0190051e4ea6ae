"""poolside's releases of Laguna-S in NVFP4, and the drafters of Laguna-S."""

from typing import NamedTuple

TARGET = "poolside/Laguna-S-2.1-NVFP4"
BF16_DRAFTER = "poolside/Laguna-S-2.1-DFlash"
NVFP4_DRAFTER = f"{BF16_DRAFTER}-NVFP4"
INT4_DRAFTER = f"{BF16_DRAFTER}-INT4"
# Each drafter has one file of weights, of this size.
DRAFTER_FILE_BYTES = 2_229_962_896


class DrafterRelease(NamedTuple):
    name: str
    commit: str
    # The first 8 digits of the SHA-256 of its weights.
    digest: str
    rope_theta: float


class TargetRelease(NamedTuple):
    commit: str
    rotated: bool
    positions: int
    drafter: DrafterRelease


_ROTATED, _JULY, _AUGUST, *_ = DRAFTERS = (
    DrafterRelease(NVFP4_DRAFTER, "723794750422b3efbf3a7b3af76dffb4ba035943", "af206f7d", 1e4),
    DrafterRelease(NVFP4_DRAFTER, "4cdcc6e9b29105e8ff5790885cadccbeb4f33f54", "9616083d", 5e5),
    DrafterRelease(NVFP4_DRAFTER, "b3b5921a900b9e0a1e27e50bdaeb480692a6d19b", "9616083d", 5e5),
    DrafterRelease(BF16_DRAFTER, "b0486d1586daa0d56435c508108171fc1c8daff9", "f24f0878", 5e5),
    DrafterRelease(INT4_DRAFTER, "5e07c246915c86dc6920fead03d019989224f2ba", "0850e39b", 5e5),
)
# Oldest first.
TARGETS = (
    TargetRelease("b482b5d57fda6e4e562a652869bde24ba2a57c92", True, 262_144, _ROTATED),
    TargetRelease("07614121b31898586430f189d27a25a0be310843", False, 262_144, _JULY),
    TargetRelease("f8fdfcdc4e7b0c474a0102430a8cae0a3a358669", False, 1_048_576, _AUGUST),
    TargetRelease("826aacdf6d8b2699d4e367def6f17c83b06044c2", False, 1_048_576, _AUGUST),
)
