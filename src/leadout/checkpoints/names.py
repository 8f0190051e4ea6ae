"""The names under which the families look for tensors, whichever tool saved them."""

import re
from collections.abc import Mapping

from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError

# Models that also take images wrap their text model: MLX outside `model.`, and others inside.
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
# mlx-lm wraps Laguna's router in a module, so that it can be quantised.
_ROUTER = ".mlp.gate.proj."


def under_plain_names(tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
    """Each tensor still has the file's own name, for messages."""
    if not any("language_model." in name or _ROUTER in name for name in tensors):
        return tensors
    plain: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        known = plain.setdefault(_WRAPPER.sub("", name).replace(_ROUTER, ".mlp.gate."), tensor)
        if known is not tensor:
            raise CheckpointError(f"{known.name} and {name} in {tensor.path} are the same weight")
    return plain
