"""How far one model's predictions are from another's, on a text."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from leadout.backends.interface import Backend
from leadout.backends.paging import CACHE_DTYPES
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.config.engine import CacheType, DensePrecision, Quantization
from leadout.errors import CheckpointError, OptionError
from leadout.models.describe import describe_model
from leadout.models.layout import ModelLayout
from leadout.models.precision import Conversion, matrices
from leadout.tools.convert.sweep import Display, Sweep
from leadout.tools.convert.text import DEFAULT_CONTEXT, Text

log = logging.getLogger(__name__)

_LOGIT_ROWS = 64
# Its exponential is still a finite number.
_MAX_LOSS = 700


@dataclass(frozen=True)
class Side:
    """A checkpoint, and what is done to it at load. By default that is nothing."""

    source: Checkpoint
    quantization: Quantization | None = None
    dense_precision: DensePrecision = "checkpoint"
    kv_cache_dtype: CacheType = "bfloat16"


@dataclass(frozen=True)
class Divergence:
    # Those that were predicted, which is all but each sequence's first.
    tokens: int
    # KL(A || B) at each of them, in nats.
    kl: float
    kl_p99: float
    top1_agreement: float
    perplexity_a: float
    perplexity_b: float


@torch.inference_mode()
def measure(
    a: Side, b: Side, text: Text, context: int | None, backend: Backend, display: Display
) -> Divergence:
    """Only each model's last residual stream is kept; logits would be 30 times larger."""
    layouts = describe_model(a.source), describe_model(b.source)
    sequences = _sequences(a.source, b.source, layouts, text, context)
    log.info("Running %d tokens on the %s", sum(map(len, sequences)), backend.description)
    predict_a = _run("A", a, layouts[0], sequences, backend, display)
    predict_b = _run("B", b, layouts[1], sequences, backend, display)
    # Each row's next token. A sequence's last row has none.
    following = torch.tensor([token for tokens in sequences for token in (*tokens[1:], -1)])
    table = torch.empty(len(following), 4, dtype=torch.float64)
    for start in range(0, len(table), _LOGIT_ROWS):
        rows = slice(start, start + _LOGIT_ROWS)
        p, q = predict_a(rows), predict_b(rows)
        right = torch.arange(len(p)), following[rows]
        columns = (p.exp() * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1), -p[right], -q[right]
        table[rows] = torch.stack(columns, 1)
    table = table[following >= 0]
    kl, agreement, *losses = table.mean(0).tolist()
    perplexities = (math.exp(min(loss, _MAX_LOSS)) for loss in losses)
    return Divergence(len(table), kl, float(table[:, 0].quantile(0.99)), agreement, *perplexities)


def _run(
    name: str,
    side: Side,
    layout: ModelLayout,
    sequences: Sequence[Sequence[int]],
    backend: Backend,
    display: Display,
) -> Callable[[slice], Tensor]:
    """Returns a function from a range of rows to their log-probabilities."""
    experts = (matrix for matrix, role in matrices(layout) if role == "experts")
    if side.quantization and all(matrix.is_quantized for matrix in experts):
        log.warning("--quantization-%s has no effect: the experts are quantised.", name.lower())
    conversion = Conversion.choose(layout, side.quantization, side.dense_precision)
    cache_dtype = CACHE_DTYPES[side.kv_cache_dtype]
    with display(f"Running {name}") as progress:
        sweep = Sweep(layout, sequences, backend, progress, conversion, cache_dtype)
        for layer in layout.layers:
            sweep.attend(layer)
            sweep.feed_forward(layer)
        hidden, head = sweep.hidden, sweep.head()

    def predict(rows: slice) -> Tensor:
        if not (logits := head(hidden[rows])).isfinite().all():
            raise CheckpointError(
                f"{side.source} gives logits that are not finite; see `leadout doctor`"
            )
        return logits.double().log_softmax(-1)

    return predict


def _sequences(
    a: Checkpoint, b: Checkpoint, layouts: Sequence[ModelLayout], text: Text, context: int | None
) -> list[list[int]]:
    positions = min(layout.max_positions for layout in layouts)
    if context is not None and not 2 <= context <= positions:
        raise OptionError(f"--max-model-len must be from 2 to {positions}, not {context}")
    ours, theirs = a.tokenizer(), b.tokenizer()
    sequences = text.sequences(ours, context or min(DEFAULT_CONTEXT, positions))
    if all(len(tokens) < 2 for tokens in sequences):
        raise OptionError("the text is a single token, which leaves nothing to predict")
    if layouts[0].vocab_size != layouts[1].vocab_size or any(
        ours.decode(tokens) != theirs.decode(tokens) for tokens in sequences
    ):
        raise CheckpointError(
            f"{a} and {b} have different vocabularies, so their predictions cannot be compared; "
            "leave out --text"
        )
    return sequences
