"""An upper estimate of what a round needs besides weights and cache."""

from leadout.models.layout import DrafterLayout, LayerLayout, ModelLayout

# The interpreter, PyTorch, the tokenizer and the server.
_PROCESS_BYTES = 400 * 2**20
_FLOAT_BYTES = 4


def workspace_bytes(
    layout: ModelLayout, drafter: DrafterLayout | None, rows: int, logit_rows: int
) -> int:
    hidden = layout.hidden_size
    # The residual stream and its norms. A tap is copied, staged and encoded.
    streams = 4 + (3 * len(drafter.taps) if drafter else 0)
    row = streams * hidden + max(_layer_values(layer, hidden) for layer in layout.layers)
    return _PROCESS_BYTES + _FLOAT_BYTES * (rows * row + logit_rows * layout.vocab_size)


def _layer_values(layer: LayerLayout, hidden: int) -> int:
    """A row's temporaries in the larger half of a layer, at FP32."""
    attention = hidden + 4 * layer.attention.query.shape[0] + 2 * layer.attention.key.shape[0]
    mlps = [layer.shared] if layer.shared else []
    if layer.experts:
        mlps += layer.experts.mlps[: layer.experts.routing.top_k]
    return max(attention, hidden + sum(hidden + mlp.gate.shape[0] for mlp in mlps))
