"""A drafter with trainable weights, beside the frozen embedding and head of its target."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor, nn

from leadout.backends.batch import Batch
from leadout.backends.paging import PagedCache
from leadout.checkpoints.stored import StoredMatrix, read_vector
from leadout.checkpoints.tensors import StoredTensor
from leadout.models.binding import Binder
from leadout.models.decoder import Decoder
from leadout.models.dflash import DFlash
from leadout.models.features import Features, Feed
from leadout.models.layout import DFlashLayout, ModelLayout
from leadout.quant.matrices import FloatMatrix, Matrix
from leadout.tools.train.backend import TrainingBackend
from leadout.tools.train.codebooks import TrainedCodebook
from leadout.tools.train.workspace import RecordedReply

# The label of a place past a reply's end.
NO_LABEL = -1
# A logit that never wins. An infinite one would make the loss NaN.
_RULED_OUT = -1e4


class Example(NamedTuple):
    reply: RecordedReply
    # Indices in the reply's tokens, rising.
    anchors: Tensor


class Selection(NamedTuple):
    """Each row's candidates, and their scores after the token that really came before."""

    columns: Tensor
    scores: Tensor


class Drafts(NamedTuple):
    """The blocks of all the examples' anchors, as the server would draft them."""

    logits: Tensor  # [anchors, depth, columns]
    # The token of each column: those of the head, and then the examples' other ones.
    tokens: Tensor
    # [anchors, 1, other tokens]: those that a request has yet to hold, and so cannot draft.
    unseen: Tensor
    # [anchors, depth]: the tokens that followed.
    labels: Tensor
    selection: Selection | None


def flat_indices(rows: Tensor, columns: Tensor) -> Tensor:
    """For `take` and `put_`. On a CPU, a scatter of BF16 first copies all of `rows`, slowly."""
    starts = torch.arange(0, rows.numel(), rows.shape[-1], device=rows.device)
    return starts.view(*rows.shape[:-1], 1) + columns


@dataclass(frozen=True, kw_only=True)
class _TrainingBinder(Binder):
    frozen: Mapping[StoredMatrix, Tensor]
    # A fused matrix has several parts.
    parameters: dict[StoredTensor, nn.Parameter] = field(default_factory=dict)

    def _fetch(self, stored: Sequence[StoredMatrix]) -> Iterator[Matrix]:
        return (
            FloatMatrix(self.frozen[each] if each in self.frozen else self._vector(each.values))
            for each in stored
        )

    def _vector(self, stored: StoredTensor) -> Tensor:
        if stored not in self.parameters:
            self.parameters[stored] = nn.Parameter(read_vector(stored).to(self.backend.device))
        return self.parameters[stored]


class Student:
    def __init__(
        self,
        layout: DFlashLayout,
        target: ModelLayout,
        tap_sizes: Tensor,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`tap_sizes` holds the usual magnitude of each tap. Products are computed in `dtype`."""
        self.layout, self.device, self._dtype = layout, device, dtype
        self._target = target
        # The target's token for each column of the head.
        tokens = torch.arange(layout.head.shape[0] if layout.head else target.vocab_size)
        if layout.token_offsets:
            tokens += layout.token_offsets.read()
        self._is_likely = torch.zeros(target.vocab_size, dtype=torch.bool).index_fill_(
            0, tokens, True
        )
        self._tokens = tokens.to(device)
        self._embedding = target.embedding.read().dequantize().to(device)
        self._whole_head = target.head.read().dequantize().to(device, dtype)
        self._head = self._whole_head[self._tokens] if layout.head else self._whole_head
        self._final_norm = target.final_norm.read().weight.to(device)

        # A drafter's own copies of these would be those of the model it was trained for.
        pairs = [(target.head, self._head), (layout.head, self._head)]
        pairs += [(target.embedding, self._embedding), (layout.embedding, self._embedding)]
        nowhere = PagedCache(page_table=torch.empty(0), pages=0, dtype=torch.float32)
        binder = _TrainingBinder(
            backend=TrainingBackend(device),
            caches={layer.mixer.cache_group: nowhere for layer in layout.layers},
            frozen={stored: values for stored, values in pairs if stored},
        )
        ends = Decoder(replace(target, layers=()), binder)
        binder.parameters.clear()  # the target's final norm, which the drafter does not use
        self._features = Features(layout, binder, 0)
        self._model = DFlash(layout, binder, ends, self._features, Feed)
        self._stored = binder.parameters
        self._codebooks: list[TrainedCodebook] = []
        if selector := layout.selector:
            pair = (selector.predecessors, self._embedding), (selector.successors, self._whole_head)
            self._codebooks = list(starmap(TrainedCodebook, pair))
        self.parameters = [*self._stored.values()]
        self.parameters += [each for book in self._codebooks for each in book.parameters]

        # Late taps can be hundreds of times the early ones. Where no norm evens them out, they are
        # divided by their size while training, and the fusing matrix takes that over at the end.
        sizes = torch.ones_like(tap_sizes) if any(layout.tap_norms) else tap_sizes
        self._column_sizes = sizes.repeat_interleave(target.hidden_size).to(device)
        self._fuse = self._stored[layout.fuse.values]
        self._fuse.data *= self._column_sizes

    @property
    def causal(self) -> bool:
        return self._model.causal

    def precision(self) -> torch.autocast:
        """Drafts and soft labels are computed within it."""
        return torch.autocast(self.device.type, torch.bfloat16, self._dtype == torch.bfloat16)

    def drafts(self, examples: Sequence[Example], depth: int) -> Drafts:
        rows, (others, unseen) = self._final_rows(examples, depth), self._other_tokens(examples)
        logits = self._model.logits(rows)
        if len(others):
            own = nn.functional.linear(rows * self.layout.logit_scale, self._whole_head[others])
            logits = torch.cat([logits, own.masked_fill(unseen, _RULED_OUT)], -1)
        tokens, blocks = torch.cat([self._tokens, others]), self._blocks(examples, depth)
        selection = None
        if self.layout.selector and self._model.gates:
            predecessors, successors = self._codebooks
            columns = logits.detach().topk(self.layout.selector.candidates, sorted=False).indices
            highest = logits.take(flat_indices(logits, columns))
            gated = predecessors(blocks[:, :-1].clamp(min=0)) * self._model.gates(rows)
            links = (successors(tokens[columns]) * gated[:, :, None]).sum(-1)
            selection = Selection(columns, highest + links)
        return Drafts(logits, tokens, unseen, blocks[:, 1:].contiguous(), selection)

    def _other_tokens(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Those that the server would add to a reduced head, and `Drafts.unseen` for them."""
        held = [reply.tokens[: int(anchors[-1]) + 1] for reply, anchors in examples]
        others = torch.unique(torch.cat([tokens[~self._is_likely[tokens]] for tokens in held]))
        unseen = [
            (tokens[:, None] == others).cumsum(0)[anchors] == 0
            for tokens, (_, anchors) in zip(held, examples, strict=True)
        ]
        return others.to(self.device), torch.cat(unseen)[:, None].to(self.device)

    def _final_rows(self, examples: Sequence[Example], depth: int) -> Tensor:
        self._write_context(examples)
        blocks = [
            (slot, reply.first_position + anchor, int(reply.tokens[anchor]))
            for slot, (reply, anchors) in enumerate(examples)
            for anchor in anchors.tolist()
        ]
        size = depth + 1
        tokens = torch.full((len(blocks), size), self.layout.mask_token)
        tokens[:, 0] = torch.tensor([token for *_, token in blocks])
        spans = [(i * size, size, position, slot) for i, (slot, position, _) in enumerate(blocks)]
        outputs = torch.arange(tokens.numel()).view(-1, size)[:, 1:].flatten()
        batch = Batch(
            tokens.flatten().to(self.device), torch.tensor(spans), outputs.to(self.device)
        )
        rows: Tensor = self._model.final_rows(batch)
        return rows.view(len(blocks), depth, -1)

    def _blocks(self, examples: Sequence[Example], depth: int) -> Tensor:
        """Each anchor, and the tokens that followed it."""
        ahead = torch.arange(depth + 1)
        padded = (
            nn.functional.pad(each.reply.tokens, (0, depth), value=NO_LABEL) for each in examples
        )
        parts = [
            tokens[each.anchors[:, None] + ahead]
            for tokens, each in zip(padded, examples, strict=True)
        ]
        return torch.cat(parts).to(self.device)

    def soft_labels(self, examples: Sequence[Example], depth: int, tokens: Tensor) -> Tensor | None:
        """The target's own probabilities of `Drafts.tokens`, if its last layer is tapped."""
        target, taps = self._target, list(self.layout.taps)
        if (last := len(target.layers) - 1) not in taps:
            return None
        hidden: list[Tensor] = []
        places = []
        for reply, anchors in examples:
            wanted = (anchors[:, None] + torch.arange(depth)).clamp(max=len(reply.features) - 1)
            rows, own = torch.unique(wanted, return_inverse=True)
            places.append(own + sum(map(len, hidden)))
            hidden.append(reply.features[rows].chunk(len(taps), 1)[taps.index(last)])
        normed = nn.functional.rms_norm(
            torch.cat(hidden).to(self.device).float(),
            self._final_norm.shape,
            self._final_norm * target.logit_scale,
            target.final_norm.epsilon,
        )
        heads = self._head, self._whole_head[tokens[len(self._head) :]]
        logits = torch.cat([nn.functional.linear(normed, head) for head in heads], 1)
        return logits.softmax(-1)[torch.cat(places)]

    def tensors(self) -> dict[str, Tensor]:
        """Those that differ from the checkpoint's that it started from, by name."""
        parts: dict[str, list[Tensor]] = {}
        for stored in sorted(self._stored, key=lambda stored: stored.offset):
            values = self._stored[stored]
            exact = values / self._column_sizes if values is self._fuse else values
            parts.setdefault(stored.name, []).append(exact.detach().bfloat16().cpu())
        parts |= {book.name: [book.tensor()] for book in self._codebooks}
        return {name: torch.cat(each) for name, each in parts.items()} | self.frozen_tensors()

    def frozen_tensors(self) -> dict[str, Tensor]:
        """The target's head and embedding, where the drafter has copies of its own."""
        copies = ((self.layout.head, self._head), (self.layout.embedding, self._embedding))
        return {stored.values.name: values.bfloat16() for stored, values in copies if stored}

    def _write_context(self, examples: Sequence[Example]) -> None:
        windows = [layer.attention.settings.window for layer in self.layout.layers]
        reach = max(window or 2**31 for window in windows)
        parts: list[Tensor] = []
        spans = []
        for slot, (reply, anchors) in enumerate(examples):
            first, end = max(int(anchors[0]) - reach, 0), int(anchors[-1])
            spans.append((sum(map(len, parts)), end - first, reply.first_position + first, slot))
            parts.append(reply.features[first:end])
        features = torch.cat(parts).to(self.device) / self._column_sizes
        table, taps = torch.tensor(spans), self._features.taps
        for tap, columns in zip(taps, features.chunk(len(taps), 1), strict=True):
            tap.block(columns, table)
        self._model.context.follow(Batch(features, table, table[:0]))
