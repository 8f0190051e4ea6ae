"""Each round, which drafts to make and how much of them to verify.

The aim is the most committed tokens a second over the batch. A drafted token is worth its chance
of surviving, and costs the time of one more row. Copies are cheap to make. The model drafter is
not, so it runs only where its recent drafts would have paid for it, and now and then as a probe.

Costs are the machine's. What is learnt of drafts depends on texts, so it stays within their scope.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from leadout.speculation.acceptance import Acceptance, Calibration
from leadout.speculation.cost import CostModel, Load
from leadout.speculation.drafters.interface import Draft, Drafter, Stream
from leadout.speculation.drafters.ngram import CopyDrafter
from leadout.speculation.health import Health
from leadout.speculation.stats import Source

# After this many speculative rounds in a row, one is plain, to keep its cost known.
_PLAIN_EVERY = 128
# Drafts must promise this much more than plain decoding. The best of many uncertain estimates
# tends to be too high, and near break-even there is nothing to win.
_MARGIN = 1.05
# Copies stop at the fewest rows that promise this share of the best rate. The rate is nearly flat
# around its peak, the last rows' chances and costs are the least known, and the copy goes on in
# the next round. The rest of a model's block would be lost, so that goes to the peak.
_ENOUGH = 0.99
# The share of the time that goes to probing a paused drafter.
_PROBE_SHARE = 0.005
# Weighing up a paused drafter takes a hundredth of a small model's round. Only a new draft or a
# new request can change the answer quickly, so without those it stands for this many rounds.
_REST_ROUNDS = 16
_RECENT_DRAFTS = 8
_RECENCY = 0.8
# A few unsure drafts in a row are no sign that the next will be, and a pause lasts far longer than
# they do. So the model drafter also runs while the mean of about this many would pay.
_USUAL_DRAFTS = 32
# The model drafter looks this much further than its recent drafts were worth verifying.
_LOOK_BEYOND = 3
# A copy is sought to go on from a model's block that is this likely to hold to its end.
_WORTH_CONTINUING = 0.25
# Seeking a copy takes nearly a hundredth of a small model's round. For each so many rounds in which
# no draft held, a request seeks half as often, down to a limit. Requests seek in the same rounds,
# since most of the cost is that of cold caches.
_BARREN_ROUNDS, _MOST_HALVINGS = 24, 3
# A copy is made up to where its chance falls below this.
LEAST_COPY_CHANCE = 0.08
# A rejected row delays the whole batch, and an accepted one helps just its own request. So unless
# every request is so many tokens ahead, all but the last one get only rows that are this sure.
_SAFE_LEAD, _SURE_ROW = 1.0, 0.75
_LEAD_MEMORY = 64
_MOST_SCOPES = 256


@dataclass
class _Scope:
    # Sampling lowers every chance, so greedy requests are calibrated apart.
    calibrations: dict[tuple[bool, Source], Calibration] = field(default_factory=dict)
    # The evidence of the model drafter's latest drafts, newest first.
    recent: deque[Sequence[int]] = field(default_factory=lambda: deque(maxlen=_RECENT_DRAFTS))
    # The tokens that such a draft gains beyond the price of its rows.
    usual_surplus: float = 0.0


@dataclass
class _Request:
    scope: _Scope
    acceptance: dict[Source, Acceptance]
    # As its scope's, and then of its own drafts.
    recent: deque[Sequence[int]]
    # This round's drafts, each after the tokens that it would follow.
    proposed: list[tuple[Sequence[int], Draft]] = field(default_factory=list)
    barren_rounds: int = 0
    # The tokens that it is ahead of a batch without drafts. Older rounds count less.
    lead: float = 0.0

    def seeks_copy(self, round_number: int) -> bool:
        return not round_number % (1 << min(self.barren_rounds // _BARREN_ROUNDS, _MOST_HALVINGS))


@dataclass
class _Offer:
    """The best draft that a stream has this round."""

    stream: Stream
    request: _Request
    limit: int
    draft: Draft | None = None
    survival: Sequence[float] = ()


class Planner:
    def __init__(
        self,
        copier: CopyDrafter | None,
        model: Drafter | None,
        max_depth: int,
        cost: CostModel,
        clock: Callable[[], float] = time.perf_counter,
        health: Health | None = None,
    ) -> None:
        self._copier = copier
        self._model = model
        self._max_depth = max_depth
        self._cost = cost
        self._clock = clock
        self._draft_cost = CostModel()
        self._health = health or Health()
        self._scopes = LRUCache[bytes, _Scope](_MOST_SCOPES)
        self._requests = weakref.WeakKeyDictionary[Stream, _Request]()
        # The planned round's time, in plain rounds.
        self._slowdown = 1.0
        # Each draft spends it, and each round earns a little back.
        self._probe_seconds = 0.0
        self._probes = 0
        self._rest_rounds = 0
        self._rounds = self._rounds_since_plain = 0

    @property
    def warning(self) -> str | None:
        return self._health.warning

    def plan(
        self, streams: Sequence[Stream], limits: Sequence[int], spare_rows: int
    ) -> list[Draft | None]:
        offers = [
            _Offer(stream, self._request(stream), min(limit, self._max_depth))
            for stream, limit in zip(streams, limits, strict=True)
        ]
        if self._rounds_since_plain >= _PLAIN_EVERY:
            spare_rows = 0
        self._rounds += 1
        seeking = [each for each in offers if self._model or each.request.seeks_copy(self._rounds)]
        if not seeking:
            self._rounds_since_plain, self._slowdown = 0, 1.0
            return [None] * len(offers)
        keys = sum(len(stream.tokens) for stream in streams)
        plain = Load(len(streams), len(streams), keys, keys)
        if self._copier:
            copies = self._copier.propose([offer.stream for offer in seeking], self._max_depth)
            for offer, draft in zip(seeking, copies, strict=True):
                offer.draft, offer.survival = draft, self._register(offer, draft)
        depths, rate = self._allot(offers, plain, spare_rows, 0.0, _ENOUGH)
        if self._model and spare_rows:
            prices = _Prices(self._cost, plain, rate)
            if seconds := self._run_model(self._model, offers, prices, copying=any(depths)):
                depths, _ = self._allot(offers, plain, spare_rows, seconds, 1.0)
        self._rounds_since_plain = self._rounds_since_plain + 1 if any(depths) else 0
        return [
            offer.draft.first(depth) if offer.draft and depth else None
            for offer, depth in zip(offers, depths, strict=True)
        ]

    def settle(self, stream: Stream, committed: Sequence[int]) -> None:
        request = self._requests[stream]
        request.barren_rounds = 0 if len(committed) > 1 else request.barren_rounds + 1
        request.lead += len(committed) - self._slowdown - request.lead / _LEAD_MEMORY
        for before, draft in request.proposed:
            if list(committed[: len(before)]) != list(before):
                continue
            if draft.first_guess is not None:
                self._health.record(len(stream.tokens), draft.first_guess == committed[0])
            for token, evidence, actual in zip(
                draft.tokens, draft.evidence, committed[len(before) :], strict=False
            ):
                request.acceptance[draft.source].record(evidence, token == actual)
                if token != actual:
                    break

    def observe(self, load: Load, seconds: float, experts: int, misses: int = 0) -> None:
        self._probe_seconds += _PROBE_SHARE * self._cost.observe(load, seconds, experts, misses)

    def _request(self, stream: Stream) -> _Request:
        if (request := self._requests.get(stream)) is None:
            scope = _Scope()
            if stream.scope is not None:
                scope = self._scopes.setdefault(stream.scope, scope)
            own = {
                each.source: Acceptance(
                    scope.calibrations.setdefault(
                        (stream.sampler.greedy, each.source), Calibration(each.priors)
                    )
                )
                for each in (self._copier, self._model)
                if each
            }
            request = self._requests[stream] = _Request(scope, own, scope.recent.copy())
            self._rest_rounds = 0
        request.proposed.clear()
        return request

    def _register(self, offer: _Offer, draft: Draft, before: Sequence[int] = ()) -> list[float]:
        """Keep a draft for scoring, and return the survival of as much as may be verified."""
        offer.request.proposed.append((before, draft))
        evidence = draft.evidence[: offer.limit - len(before)]
        return offer.request.acceptance[draft.source].survival(evidence)

    def _continued(self, offer: _Offer, block: Draft) -> tuple[Draft, list[float]]:
        """A model's block with the copy that would follow it, and their survival."""
        survival, length = self._register(offer, block), len(block.tokens)
        is_whole = 0 < len(survival) == length < offer.limit
        if not (self._copier and is_whole and survival[-1] >= _WORTH_CONTINUING):
            return block, survival
        copy = self._copier.propose_after(offer.stream, block.tokens, offer.limit - length)
        further = [survival[-1] * each for each in self._register(offer, copy, block.tokens)]
        whole = Draft(
            block.source, [*block.tokens, *copy.tokens], [*block.evidence, *copy.evidence]
        )
        return whole, survival + further

    def _allot(
        self, offers: Sequence[_Offer], plain: Load, spare_rows: int, overhead: float, enough: float
    ) -> tuple[list[int], float]:
        """The depths to verify, and their tokens a second. Likelier rows go in first."""
        last = min((offer.request for offer in offers), key=lambda request: request.lead)
        rows = sorted(
            (
                (chance, index)
                for index, offer in enumerate(offers)
                for chance in offer.survival
                if chance >= _SURE_ROW or offer.request is last or last.lead >= _SAFE_LEAD
            ),
            reverse=True,
        )[:spare_rows]
        load, tokens = plain, float(plain.sequences)
        rates = [tokens / (self._cost.seconds(load) + overhead)]
        for chance, index in rows:
            load, tokens = load.deeper(1, len(offers[index].stream.tokens)), tokens + chance
            rates.append(tokens / (self._cost.seconds(load) + overhead))
        least = max(rates[0] * _MARGIN, max(rates) * enough)
        count = next((count for count, rate in enumerate(rates) if rate >= least), 0)
        depths = [0] * len(offers)
        for _, index in rows[:count]:
            depths[index] += 1
        tokens = plain.sequences + sum(chance for chance, _ in rows[:count])
        self._slowdown = tokens / plain.sequences * rates[0] / rates[count]
        return depths, rates[count]

    def _run_model(
        self, model: Drafter, offers: Sequence[_Offer], prices: "_Prices", *, copying: bool
    ) -> float:
        """Draft for the streams where that should pay. Returns the seconds that it took."""
        able = [offer for offer in offers if offer.limit]
        if not able:
            return 0.0
        chosen: list[_Offer] = []
        if self._rest_rounds:
            self._rest_rounds -= 1
        else:
            chosen, depth = self._worth_drafting(model, able, prices)
            # A drafter that has only lost to a copy is needed as soon as that ends.
            self._rest_rounds = 0 if copying else _REST_ROUNDS
        if not chosen:
            self._probes += 1
            chosen, depth = [able[self._probes % len(able)]], min(_LOOK_BEYOND, self._max_depth)
            if model.is_chain:  # only unlike depths show what a pass costs
                depth = 1 + self._probes % depth
            unjudged = self._health.needs_drafts(len(chosen[0].stream.tokens))
            if self._probe_seconds < 0 and not unjudged:
                return 0.0

        started = self._clock()
        drafts = model.propose([offer.stream for offer in chosen], depth)
        if model.is_chain:  # which may have ended early
            depth = max(1, *(len(draft.tokens) for draft in drafts))
        seconds = self._draft_cost.observe(self._draft_load(chosen, depth), self._clock() - started)
        self._probe_seconds, self._rest_rounds = -seconds * self._draft_cost.is_settled, 0
        for offer, block in zip(chosen, drafts, strict=True):
            offer.request.recent.appendleft(block.evidence)
            offer.request.scope.recent.appendleft(block.evidence)
            draft, survival = self._continued(offer, block)
            surplus, scope = prices.surplus(survival)[0], offer.request.scope
            scope.usual_surplus += (surplus - scope.usual_surplus) / _USUAL_DRAFTS
            if surplus > prices.surplus(offer.survival)[0] or not offer.survival:
                offer.draft, offer.survival = draft, survival
        return seconds

    def _worth_drafting(
        self, model: Drafter, offers: Sequence[_Offer], prices: "_Prices"
    ) -> tuple[list[_Offer], int]:
        """The streams whose gain over their copy covers the drafter's time, and a block depth."""
        gains, useful, further, source = [], 0, False, model.source
        for offer in offers:
            if not offer.request.recent:
                return list(offers), 1 if model.is_chain else self._max_depth
            acceptance, copied = offer.request.acceptance[source], prices.surplus(offer.survival)[0]
            past = [prices.surplus(acceptance.survival(each)) for each in offer.request.recent]
            margins = [max(surplus - copied, 0) for surplus, _ in past]
            usual = offer.request.scope.usual_surplus - copied
            # One good probe is enough to try again at once.
            if (gain := max(margins[0], _recent_mean(margins), usual)) > 0:
                gains.append((gain, offer))
                useful = max(useful, *(depth for _, depth in past))
        depth = min(useful + max(_LOOK_BEYOND, useful // 2), self._max_depth)
        if model.is_chain and gains:
            depth, further = self._chain_depth(source, [offer for _, offer in gains], prices)
        gains.sort(key=lambda pair: -pair[0])
        best: list[_Offer] = []
        best_net = total = 0.0
        for count, (gain, _) in enumerate(gains, 1):
            total, chosen = total + gain, [offer for _, offer in gains[:count]]
            net = total - prices.rate * self._draft_cost.seconds(self._draft_load(chosen, depth))
            if net > best_net:
                best, best_net = chosen, net
        return best, min(depth + further, self._max_depth)

    def _chain_depth(
        self, source: Source, offers: Sequence[_Offer], prices: "_Prices"
    ) -> tuple[int, bool]:
        """The depth at which recent drafts would have gained most for the time, with their passes.

        It comes with whether none of them went deeper, so that one more is worth a try.
        """
        curves = [
            [offer.request.acceptance[source].survival(each) for each in offer.request.recent]
            for offer in offers
        ]
        deepest = max(1, *(len(each) for offer in offers for each in offer.request.recent))
        passes = [
            prices.rate * self._draft_cost.seconds(self._draft_load(offers, depth)) / len(offers)
            for depth in range(deepest + 1)
        ]

        def gain_for_time(depth: int) -> float:
            gain, spent = 0.0, prices.rate * prices.plain_seconds
            for own, offer in zip(curves, offers, strict=True):
                price = _recent_mean(passes[min(depth, len(each))] for each in offer.request.recent)
                gain += _recent_mean(prices.surplus(curve[:depth])[0] for curve in own) - price
                spent += price
            return gain / spent

        best = max(range(1, deepest + 1), key=gain_for_time)
        return best, best == deepest

    def _draft_load(self, offers: Sequence[_Offer], depth: int) -> Load:
        """A block has a row for the token that it follows, and a chain has none."""
        rows = depth if self._model and self._model.is_chain else depth + 1
        keys = sum(len(offer.stream.tokens) for offer in offers)
        return Load(len(offers), len(offers) * rows, keys, keys * rows)


class _Prices:
    """What rows cost in tokens: those that the batch would commit in their time at `rate`."""

    def __init__(self, cost: CostModel, plain: Load, rate: float) -> None:
        self.rate = rate
        self._cost = cost
        self._plain = plain
        self.plain_seconds = cost.seconds(plain)
        self._by_depth = [0.0]

    def surplus(self, survival: Sequence[float]) -> tuple[float, int]:
        """The most that a draft gains beyond its price, and the depth at which it does."""
        plain = self._plain
        for depth in range(len(self._by_depth), len(survival) + 1):
            seconds = self._cost.seconds(
                plain.deeper(depth, plain.sequence_keys // plain.sequences)
            )
            self._by_depth.append(self.rate * (seconds - self.plain_seconds))
        best, tokens = (0.0, 0), 0.0
        for depth, chance in enumerate(survival, 1):
            tokens += chance
            best = max(best, (tokens - self._by_depth[depth], depth))
        return best


def _recent_mean(newest_first: Iterable[float]) -> float:
    total = weights = 0.0
    for age, value in enumerate(newest_first):
        total, weights = total + value * _RECENCY**age, weights + _RECENCY**age
    return total / weights
