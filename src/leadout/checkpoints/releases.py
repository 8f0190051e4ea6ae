"""poolside's releases of Laguna-S in NVFP4 and INT4, and the drafters of Laguna-S."""

from typing import NamedTuple

TARGET = "poolside/Laguna-S-2.1-NVFP4"
INT4_TARGET = "poolside/Laguna-S-2.1-INT4"
BF16_DRAFTER = "poolside/Laguna-S-2.1-DFlash"
NVFP4_DRAFTER = f"{BF16_DRAFTER}-NVFP4"
INT4_DRAFTER = f"{BF16_DRAFTER}-INT4"
# The BF16 model's drafter, by the layers and the width of a Laguna 2.1.
DRAFTERS_BY_SIZE = {(48, 3072): BF16_DRAFTER, (40, 2048): "poolside/Laguna-XS-2.1-DFlash"}
# Laguna-XS.2 has the same size as Laguna-XS-2.1, but was trained on half these positions.
TRAINED_POSITIONS = 8192
# Each drafter has one file of weights, of this size.
DRAFTER_FILE_BYTES = 2_229_962_896


class DrafterRelease(NamedTuple):
    name: str
    commit: str
    # The first 8 digits of the SHA-256 of its weights.
    digest: str
    # `None` where it is not known.
    rope_theta: float | None


class TargetRelease(NamedTuple):
    name: str
    commit: str
    rotated: bool
    positions: int
    drafter: DrafterRelease


_ROTATED, _JULY, _AUGUST, _INT4_ROTATED, _INT4_JULY, _ = DRAFTERS = (
    DrafterRelease(NVFP4_DRAFTER, "723794750422b3efbf3a7b3af76dffb4ba035943", "af206f7d", 1e4),
    DrafterRelease(NVFP4_DRAFTER, "4cdcc6e9b29105e8ff5790885cadccbeb4f33f54", "9616083d", 5e5),
    DrafterRelease(NVFP4_DRAFTER, "b3b5921a900b9e0a1e27e50bdaeb480692a6d19b", "9616083d", 5e5),
    DrafterRelease(INT4_DRAFTER, "5e07c246915c86dc6920fead03d019989224f2ba", "0850e39b", 5e5),
    DrafterRelease(INT4_DRAFTER, "f6b32f4fb7ef2fb2ad481bb4c05433a2bf8b0ed1", "c9665e30", None),
    DrafterRelease(BF16_DRAFTER, "b0486d1586daa0d56435c508108171fc1c8daff9", "f24f0878", 5e5),
)
# Of each repository, the oldest first.
TARGETS = (
    TargetRelease(TARGET, "b482b5d57fda6e4e562a652869bde24ba2a57c92", True, 2**18, _ROTATED),
    TargetRelease(TARGET, "07614121b31898586430f189d27a25a0be310843", False, 2**18, _JULY),
    TargetRelease(TARGET, "f8fdfcdc4e7b0c474a0102430a8cae0a3a358669", False, 2**20, _AUGUST),
    TargetRelease(TARGET, "826aacdf6d8b2699d4e367def6f17c83b06044c2", False, 2**20, _AUGUST),
    TargetRelease(
        INT4_TARGET, "4bbfc285f2f8b3b6b526274c133b7b17aae6c8cb", True, 2**18, _INT4_ROTATED
    ),
    TargetRelease(
        INT4_TARGET, "67dbeda456e68139f281c40831f9d12049d8fc11", False, 2**18, _INT4_JULY
    ),
)
# Of the drafters that GGUF files of Laguna-S are used with.
USUAL_ROPE_THETA = _AUGUST.rope_theta
