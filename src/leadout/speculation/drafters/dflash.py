"""Drafting a block of tokens in one pass of a DFlash or DFlash2 model."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from leadout.backends.batch import Batch, BatchBuffer, Segment
from leadout.backends.interface import Backend, Picked, Ranking, Span
from leadout.models.dflash import DFlash
from leadout.speculation.drafters.cheap_head import CANDIDATES, CheapHead
from leadout.speculation.drafters.confidence import PRIORS, draft_from
from leadout.speculation.drafters.interface import Draft, Stream, Text
from leadout.speculation.drafters.selector import Links, Selector, walk
from leadout.speculation.stats import Source

# Waits for a pass, and gives the tokens that each of its streams chose.
_Paths = Callable[[], Iterable[Sequence[Picked]]]


class DFlashDrafter:
    """The streams must hold pages for a whole block from their last token on."""

    source: Source = "dflash"
    priors = PRIORS
    is_chain = False

    def __init__(
        self,
        model: DFlash,
        backend: Backend,
        max_rows: int,
        min_confidence: float,
        selector: Selector | None,
        cheap_head: CheapHead | None,
    ) -> None:
        self._model = model
        self._selector, self._cheap_head = selector, cheap_head
        self._tokens = None if model.tokens is None else model.tokens.cpu().numpy()
        self._backend = backend
        self._max_rows = max(max_rows, model.block_size)
        self._buffer = BatchBuffer(self._max_rows, backend.device)
        self._min_confidence = min_confidence

    def follow(self, batch: Batch) -> None:
        self._model.context.follow(batch)

    def settle(self, held: Sequence[tuple[Text, Span]]) -> None:
        self._model.context.settle([span for _, span in held])

    def warm_up(self, segment: Segment) -> None:
        rows = self._model.final_rows(self._buffer.fill([segment]))
        self._model.logits(rows)
        if self._model.gates:
            self._model.gates(rows)

    def propose(self, streams: Sequence[Stream], depth: int) -> list[Draft]:
        most = self._model.block_size - 1
        depth = min(depth, most)
        masks = depth if self._model.causal else most
        at_once = self._max_rows // (masks + 1)
        by_head: dict[bool, list[Stream]] = {False: [], True: []}
        for stream in streams:
            by_head[bool(self._cheap_head and not self._cheap_head.serves(stream))].append(stream)
        # Every pass is queued before any result is read, so that a GPU is waited for once.
        passes = [
            self._run_pass(alike[start : start + at_once], masks, depth, whole=whole)
            for whole, alike in by_head.items()
            for start in range(0, len(alike), at_once)
        ]
        paths = (path for read in passes for path in read())
        found = dict(zip(by_head[False] + by_head[True], paths, strict=True))
        return [draft_from("dflash", found[stream], self._min_confidence) for stream in streams]

    def _run_pass(
        self, streams: Sequence[Stream], masks: int, depth: int, *, whole: bool
    ) -> _Paths:
        block = [self._model.mask_token] * masks
        segments = [
            Segment(s.slot, len(s.tokens) - 1, [s.tokens[-1], *block], depth, masks - depth)
            for s in streams
        ]
        rows = self._model.final_rows(self._buffer.fill(segments))
        picks = [
            stream.sampler.draft_pick(index * depth + ahead, ahead)
            for index, stream in enumerate(streams)
            for ahead in range(depth)
        ]
        blocks = [slice(start, start + depth) for start in range(0, len(picks), depth)]
        logits, selector = self._model.logits(rows, whole=whole), self._selector
        cheap_head = None if whole else self._cheap_head
        if not (selector or cheap_head):
            names = None if whole else self._model.tokens
            picked = self._backend.pick(logits, picks, tokens=names, confidence=True)
            return lambda: [picked[own] for own in blocks]

        count = selector.candidates if selector else min(CANDIDATES, logits.shape[1])
        read_ranking = self._backend.rank(logits, count)
        read_gates = self._backend.fetch(self._model.gates(rows)) if self._model.gates else None
        extend = cheap_head.extend(streams, rows) if cheap_head else list

        def read() -> Iterator[Sequence[Picked]]:
            columns, highest, totals = read_ranking()
            tokens = columns if whole or self._tokens is None else self._tokens[columns]
            rankings = extend([Ranking(tokens[own], highest[own], totals[own]) for own in blocks])
            for stream, ranking, own in zip(streams, rankings, blocks, strict=True):
                links = Links(selector, read_gates()[own]) if selector and read_gates else None
                yield walk(ranking, stream.tokens[-1], picks[own], links)

        return read
