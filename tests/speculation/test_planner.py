"""The planner and its parts, without a model and on a simulated clock."""

import random
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.backends.interface import Picked
from leadout.speculation.cost import CostModel, Load, Mixture
from leadout.speculation.drafters.confidence import PRIORS, draft_from
from leadout.speculation.drafters.ngram import CopyDrafter
from leadout.speculation.health import Health
from leadout.speculation.planner import Planner
from support.engines import Text


@pytest.mark.parametrize("seed", range(4))
def test_a_long_plain_stretch_leaves_the_price_of_more_rows_alone(seed):
    noise, cost = random.Random(seed), CostModel()

    def observe(rows, context):
        seconds = (0.02 + 0.004 * rows**0.7) * noise.lognormvariate(0, 0.05)
        cost.observe(Load(1, rows, context, rows * context), seconds)

    for rows in (1, 2, 4, 8, 1):
        observe(rows, 1)
    for context in range(10, 20000):
        observe(1, context)
    plain, deep = (cost.seconds(Load(1, rows, 20000, rows * 20000)) for rows in (1, 8))
    assert deep / plain == pytest.approx(1.55, rel=0.2)


def test_passes_at_one_length_are_not_put_down_to_the_context():
    cost = CostModel()
    for _ in range(10):
        cost.observe(Load(1, 4, 30, 120), 0.01)
    assert cost.seconds(Load(1, 4, 300, 1200)) < 0.012


@pytest.mark.parametrize("stalled", range(8))
def test_one_stall_among_the_first_passes_leaves_no_mark(stalled):
    cost = CostModel()
    for turn, rows in enumerate((1, 2, 4, 8, 1, 1, 2, 4, 8)):
        cost.observe(Load(1, rows, 1, rows), (1 + 0.1 * rows) * (50 if turn == stalled else 1))
    assert cost.seconds(Load(1, 8, 1, 8)) / cost.seconds(Load(1, 1, 1, 1)) == pytest.approx(
        1.64, 0.1
    )


def test_rows_cost_what_their_misses_do():
    generator, cost = np.random.default_rng(0), CostModel(Mixture(layers=20, experts=256, top_k=8))

    def experts(rows):
        return 5120 * (1 - (31 / 32) ** rows**0.8)

    def misses(rows):
        return 30 * (experts(rows) / 160) ** 1.35

    for _ in range(3000):
        rows = int(generator.choice([1, 1, 1, 2, 4, 8]))
        missed = int(generator.poisson(misses(rows) * generator.uniform(0.5, 1.5)))
        cost.observe(Load(1, rows, 9, 9 * rows), 10 + rows + missed, round(experts(rows)), missed)
    found = cost.seconds(Load(1, 8, 9, 72)) / cost.seconds(Load(1, 1, 9, 9))
    assert found == pytest.approx((18 + misses(8)) / (11 + misses(1)), rel=0.12)


def taught(seconds_a_row, context=1):
    cost = CostModel()
    for rows in (1, 2, 4, 8):
        cost.observe(Load(1, rows, context, rows * context), 1 + seconds_a_row * rows)
    return cost


@given(
    texts=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=1, max_size=6),
    limit=st.integers(0, 20),
    spare_rows=st.integers(0, 30),
    seconds_a_row=st.sampled_from([0.0, 0.1, 1.0]),
)
def test_plans_keep_their_limits(texts, limit, spare_rows, seconds_a_row):
    planner = Planner(CopyDrafter(), None, 12, taught(seconds_a_row))
    drafts = planner.plan([Text(text) for text in texts], [limit] * len(texts), spare_rows)
    depths = [len(draft.tokens) for draft in drafts if draft]
    assert sum(depths) <= spare_rows
    assert all(1 <= depth <= min(limit, 12) for depth in depths)


def test_dearer_rows_mean_shallower_drafts():
    drafts = [
        Planner(CopyDrafter(), None, 31, taught(price)).plan([Text(list(range(9)) * 2)], [31], 31)[
            0
        ]
        for price in (0.001, 0.2, 100)
    ]
    assert len(drafts[0].tokens) > len(drafts[1].tokens) > 0
    assert drafts[2] is None


def test_a_long_copy_stops_where_more_rows_gain_almost_nothing():
    planner = Planner(CopyDrafter(), None, 31, taught(0.4))
    [draft] = planner.plan([text := Text(list(range(100)) * 2)], [31], 31)
    chances = [CopyDrafter.priors[each] for each in CopyDrafter().propose([text], 31)[0].evidence]
    rates = list(np.cumprod([1, *chances]).cumsum() / (1 + 0.4 * np.arange(1, 33)))
    assert rates[len(draft.tokens)] >= 0.985 * max(rates)
    assert len(draft.tokens) < 0.8 * rates.index(max(rates))


def test_plain_decoding_is_still_measured_when_drafts_always_hold():
    planner, text, plain = Planner(CopyDrafter(), None, 7, taught(0.1)), Text([1] * 80), 0
    for _ in range(400):
        [draft] = planner.plan([text], [7], 7)
        plain += draft is None
        text.tokens += (committed := [1] * (8 if draft else 1))
        planner.settle(text, committed)
    assert plain == 3


def test_a_drafter_that_pays_on_the_whole_is_not_paused_by_a_few_unsure_drafts():
    chance, text, sure, now, drafts = random.Random(0), Text([0]), False, 0.0, 0

    def propose(streams, depth):
        nonlocal now, drafts
        now, drafts = now + 0.2, drafts + 1
        return [
            draft_from(
                "dflash", [Picked(len(text.tokens) + i, 0.99 if sure else 0.05) for i in (0, 1)]
            )
        ]

    model = SimpleNamespace(source="dflash", priors=PRIORS, is_chain=False, propose=propose)
    planner = Planner(None, model, 7, taught(0.1), clock=lambda: now)
    for turn in range(600):
        sure, at = turn < 30 or chance.random() < 0.25, len(text.tokens)
        planner.plan([text], [7], 7)
        text.tokens += (committed := [at, at + 1, at + 2] if sure else [0])
        planner.settle(text, committed)
    assert drafts > 570


def test_a_drafter_that_lost_to_a_copy_is_back_when_the_copy_ends():
    now = 0.0

    def propose(streams, depth):
        nonlocal now
        now += 0.3
        return [draft_from("dflash", [Picked(token, 0.99) for token in as_drafted()[:2]])]

    model = SimpleNamespace(source="dflash", priors=PRIORS, is_chain=False, propose=propose)
    planner = Planner(CopyDrafter(), model, 7, taught(0.1), clock=lambda: now)
    text, sources = Text([0]), []

    def play(rounds, commit):
        for _ in range(rounds):
            [draft] = planner.plan([text], [7], 7)
            sources.append(draft and draft.source)
            text.tokens += (committed := commit())
            planner.settle(text, committed)

    def as_drafted():
        return [100 + len(text.tokens) + i for i in range(3)]

    play(30, as_drafted)
    text.tokens += [1] * 80
    play(5, lambda: [1] * 8)
    text.tokens += as_drafted()
    play(1, as_drafted)
    assert sources[-7:] == ["dflash", *["ngram"] * 5, "dflash"]


def play(planner, texts, replies):
    """Each round's drafts, while the texts go on as `replies` say."""
    rounds = []
    while all(replies):
        rounds.append(drafts := planner.plan(texts, [31] * len(texts), 128))
        for text, reply, draft in zip(texts, replies, drafts, strict=True):
            committed = text.commit(draft.tokens if draft else (), reply)
            del reply[: len(committed)]
            planner.settle(text, committed)
    return rounds


@pytest.mark.parametrize(("scope", "other"), [(b"a", b"b"), (None, None), (b"", None)])
def test_plans_do_not_depend_on_another_scopes_text(scope, other):
    def plans(before, its_scope):
        planner = Planner(CopyDrafter(), None, 31, taught(0.2))
        play(planner, [Text([0], its_scope)], [before])
        planner._rounds = planner._rounds_since_plain = 0
        return play(planner, [Text([0], scope)], [random.Random(1).choices(range(9), k=100)])

    cycle, noise = [*range(9)] * 60, random.Random(0).choices(range(3), k=540)
    assert plans(cycle[:], other) == plans(noise[:], other)
    if scope is not None:
        assert plans(cycle[:], scope) != plans(noise[:], scope)


def test_a_copy_goes_on_from_a_models_block():
    block = [Picked(token, 0.99) for token in range(10, 18)]
    model = SimpleNamespace(
        source="dflash",
        priors=PRIORS,
        is_chain=False,
        propose=lambda *_: [draft_from("dflash", block)],
    )
    planner = Planner(CopyDrafter(), model, 20, taught(0.01), clock=lambda: 0.0)
    for limit in (20, 11, 8):
        [draft] = planner.plan([Text([*range(10, 50), 99])], [limit], 31)
        assert draft.tokens == list(range(10, 10 + limit))


def test_a_batch_is_not_delayed_by_guesses_for_a_request_that_is_ahead():
    def depths(*prompts):
        planner = Planner(CopyDrafter(), None, 31, taught(0.05))
        drafts = planner.plan([Text(prompt) for prompt in prompts], [31] * len(prompts), 128)
        return [len(draft.tokens) if draft else 0 for draft in drafts]

    prose, guess, copy = [1, 2, 3], [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3], [*range(100)] * 2
    assert depths(guess)[0] > 0
    assert depths(prose, guess) == [0, 0]
    assert depths(prose, copy)[1] > 7


def test_barren_text_is_searched_less_and_a_copy_is_still_found(monkeypatch):
    copier, searches = CopyDrafter(), []
    propose = copier.propose
    monkeypatch.setattr(copier, "propose", lambda s, d: searches.extend(s) or propose(s, d))
    planner, text = Planner(copier, None, 31, taught(0.2)), Text([0])
    play(planner, [text], [list(range(1, 400))])
    assert len(searches) < 130
    assert len(play(planner, [text], [list(range(100, 200))])) < 20


def test_the_cost_model_learns_through_drift_and_disturbances():
    rng, cost = random.Random(0), CostModel(Mixture(layers=10, experts=64, top_k=4))

    def truth(rows, context):
        experts = 640 * (1 - (60 / 64) ** rows**0.7)
        return 5 + 0.3 * rows + 0.05 * experts + context * (1e-3 + 1e-4 * rows), round(experts)

    for step in range(3000):
        rows, context = rng.choice([1, 1, 1, 3, 6, 12]), 100 + step % 1000 * 5
        seconds, experts = truth(rows, context)
        pace = (1 + step // 300 % 2 * 0.3) * (10 if rng.random() < 0.01 else 1)
        cost.observe(Load(1, rows, context, rows * context), seconds * pace, experts)
    for rows, context in [(2, 200), (8, 200), (16, 4000)]:
        found = cost.seconds(Load(1, rows, context, rows * context)) / cost.seconds(
            Load(1, 1, context, context)
        )
        assert found == pytest.approx(truth(rows, context)[0] / truth(1, context)[0], rel=0.07)


def test_a_draft_ends_before_its_first_unsure_token():
    assert draft_from(
        "dflash", [Picked(5, 0.9), Picked(6, 0.4), Picked(7, 0.9)], min_confidence=0.5
    ).tokens == [5]


@pytest.mark.parametrize(
    ("rates", "cause"),
    [
        ({100: 0.01, 9000: 0.01}, "most likely it was trained for other weights"),
        ({100: 0.6, 9000: 0.01}, "most likely its sliding window or rotary settings"),
        ({9000: 0.01}, "If it fails on a short prompt too"),
        ({100: 0.4, 9000: 0.4}, None),
    ],
)
def test_one_warning_names_the_likely_cause(caplog, rates, cause):
    rng, health = random.Random(0), Health()
    for context, rate in rates.items():
        for _ in range(500):
            health.record(context, rng.random() < rate)
    assert [cause in message for message in caplog.messages] == [True] * bool(cause)


@pytest.mark.parametrize(
    ("pass_seconds", "depths"), [(0.002, range(7, 16)), (0.1, range(4, 7)), (0.45, range(1, 4))]
)
def test_a_chain_goes_as_deep_as_its_passes_repay(pass_seconds, depths):
    """A round takes a second, and each token is right three times in four."""
    now, asked, generator, text = 0.0, [], random.Random(0), Text([1])

    def propose(streams, depth):
        nonlocal now
        now += pass_seconds * depth
        asked.append(depth)
        return [draft_from("mtp", [Picked(7, 0.75)] * depth)]

    model = SimpleNamespace(source="mtp", priors=PRIORS, is_chain=True, propose=propose)
    planner = Planner(None, model, 15, taught(0.02, context=1000), clock=lambda: now)
    for _ in range(300):
        [draft] = planner.plan([text], [15], 31)
        coming = generator.choices([7, 8], [3, 1], k=16)
        planner.settle(text, text.commit(draft.tokens if draft else [], coming))
    assert len(asked) > 200 and statistics.median_low(asked[-100:]) in depths
