"""The names under which the families look for tensors, whichever tool saved them."""

import re
from collections.abc import Mapping

from leadout.checkpoints.tensors import StoredTensor
from leadout.errors import CheckpointError

# Models that also take images wrap their text model: MLX outside `model.`, and others inside.
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
# mlx-lm wraps Laguna's router in a module, so that it can be quantised.
_ROUTER = ".mlp.gate.proj."
# transformers stacks the experts in bare parameters, and MLX in a module of this name.
_STACK = re.compile(r"\.experts\.(gate_up_proj|down_proj)$")


def under_plain_names(tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
    """Each tensor still has the file's own name, for messages."""
    if not any("language_model." in n or _ROUTER in n or n.endswith("_proj") for n in tensors):
        return tensors
    plain: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        own = _WRAPPER.sub("", name).replace(_ROUTER, ".mlp.gate.")
        known = plain.setdefault(_STACK.sub(r".switch_mlp.\1.weight", own), tensor)
        if known is not tensor:
            raise CheckpointError(f"{known.name} and {name} in {tensor.path} are the same weight")
    return plain
