"""What the rows of the speculation benchmark mean."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from leadout.tools.bench.figures import wilson
from leadout.tools.bench.results import SpecRow

# A shorter window is suggested if it keeps this much of a round's tokens with so few of its drafts.
_YIELD_KEPT = 0.9
_WINDOW_KEPT = 2 / 3
# A longer one, if the last position is accepted in this share of the rounds.
_LAST_ACCEPTED = 0.5
_MIN_ROUNDS = 8
_MIN_TOKENS = 32
_BROKEN_ACCEPTANCE = 0.03
_HIGH_WASTE = 0.75
# A smaller difference in speed is not called a gain or a loss.
_CLEAR_DIFFERENCE = 0.05


class _Pooled(NamedTuple):
    rounds: int
    drafted: int
    accepted_at: list[int]


def findings(rows: Sequence[SpecRow], engine: str | None) -> list[str]:
    return [*_verdicts(rows), *_acceptance(rows, engine)]


def _verdicts(rows: Sequence[SpecRow]) -> Iterator[str]:
    compared = [row for row in rows if row.speed_up is not None]
    for kind in dict.fromkeys(row.prompt for row in compared):
        by_verdict: dict[str, list[SpecRow]] = {}
        for row in (row for row in compared if row.prompt == kind):
            by_verdict.setdefault(_verdict(row), []).append(row)
        for verdict, group in by_verdict.items():
            yield f"{kind}: {verdict}. The speed-up is {', '.join(map(_figures, group))}."


def _figures(row: SpecRow) -> str:
    doubts = [] if row.spread is None else [f"spread {row.spread:.0%}"]
    if _is_beyond_its_counts(row):
        doubts.append(f"the counts allow {row.speed_up_ceiling:.2f}")
    return f"{row.speed_up:.2f} at depth {row.depth:,}" + f" ({'; '.join(doubts)})" * bool(doubts)


def _verdict(row: SpecRow) -> str:
    """A side wins by more than the spread, and only if its slowest beat the other's fastest."""
    assert row.speed_up is not None
    if _is_beyond_its_counts(row):
        return "no verdict, since too few drafts were accepted to explain the timings"
    if row.spread is None:
        return "no verdict, since one pair of requests does not show how much the timings vary"
    drafting, plain = row.effective_samples, row.plain_samples
    gain = min(row.speed_up, row.speed_up_ceiling or row.speed_up)
    if gain > _margin(row) and min(drafting) > max(plain):
        return "speculation pays"
    if row.speed_up < 1 / _margin(row) and max(drafting) < min(plain):
        return "speculation is slower than plain decoding"
    return "speculation makes no clear difference"


def _margin(row: SpecRow) -> float:
    """The ratio of two speeds that noise may account for."""
    return 1 + max(row.spread or 0, _CLEAR_DIFFERENCE)


def _is_beyond_its_counts(row: SpecRow) -> bool:
    ceiling = row.speed_up_ceiling
    return ceiling is not None and (row.speed_up or 0) > ceiling * _margin(row)


def _acceptance(rows: Sequence[SpecRow], engine: str | None) -> list[str]:
    sound = [row for row in rows if row.is_sound]
    drafted, accepted = sum(r.drafted or 0 for r in sound), sum(r.accepted or 0 for r in sound)
    if not drafted:
        return []
    only_copies = all(set(row.by_drafter or ()) == {"ngram"} for row in sound if row.drafted)
    if wilson(accepted, drafted)[1] < _BROKEN_ACCEPTANCE and not only_copies:
        return [
            f"Only {accepted / drafted:.1%} of all drafts were accepted. The drafter is too weak, "
            "was trained for other weights, or is loaded wrongly; `leadout doctor` checks a pair."
        ]
    by_kind = {
        kind: sorted((row for row in sound if row.prompt == kind), key=lambda row: row.depth)
        for kind in dict.fromkeys(row.prompt for row in sound)
    }
    lines = [line for kind, group in by_kind.items() for line in _collapse(kind, group)]
    if lines:
        lines.append(
            "A collapse with depth usually means that the drafter runs without its sliding window "
            "or RoPE settings; `leadout doctor` checks them."
        )
    elif any(sum((r.drafted or 0) >= _MIN_TOKENS for r in g) > 1 for g in by_kind.values()):
        lines.append("Acceptance shows no collapse with depth.")
    # The rows of a collapse would ask for a short window everywhere.
    for kind, group in by_kind.items():
        lines += _window(kind, [row for row in group if not _fell(group[0], row)], engine)
    return lines


def _collapse(kind: str, rows: Sequence[SpecRow]) -> Iterator[str]:
    for row in rows[1:]:
        if fall := _fell(rows[0], row):
            yield f"{kind}: {fall}."
            return


def _fell(shallow: SpecRow, deep: SpecRow) -> str | None:
    """A server that stops drafting keeps its acceptance up, so the reply's share counts too."""
    for figure, whole in (
        ("acceptance", "drafted"),
        ("the drafts' share of the reply", "completion_tokens"),
    ):
        counts = [(row.accepted or 0, getattr(row, whole) or 0) for row in (shallow, deep)]
        if any(of < _MIN_TOKENS or count > of for count, of in counts):
            continue
        before, after = (count / of for count, of in counts)
        if after < before / 2 and wilson(*counts[1])[1] < wilson(*counts[0])[0]:
            return (
                f"{figure} collapses from {before:.1%} at depth {shallow.depth:,} to {after:.1%} "
                f"at depth {deep.depth:,}"
            )
    return None


def _window(kind: str, rows: Sequence[SpecRow], engine: str | None) -> Iterator[str]:
    """No cost model is assumed: it says how much quicker a shorter round must be to pay."""
    pooled = _pool([row for row in rows if row.accepted_per_position])
    if pooled.rounds < _MIN_ROUNDS:
        drafted, accepted = sum(r.drafted or 0 for r in rows), sum(r.accepted or 0 for r in rows)
        if not pooled.rounds and drafted >= _MIN_TOKENS and 1 - accepted / drafted > _HIGH_WASTE:
            yield (
                f"{kind}: {1 - accepted / drafted:.0%} of the drafts are wasted, so try a shorter "
                "window. The server gives no counts by position to say how short."
            )
        return
    window, mean_window = len(pooled.accepted_at), pooled.drafted / pooled.rounds
    # Tokens a round, by window: the target's own, and each position's chance to be accepted.
    yields = [
        total / pooled.rounds
        for total in itertools.accumulate([pooled.rounds, *pooled.accepted_at])
    ]
    enough = next(k for k in range(window + 1) if yields[k] >= _YIELD_KEPT * yields[-1])
    last = pooled.accepted_at[-1] / pooled.rounds
    if last >= _LAST_ACCEPTED:
        yield (
            f"{kind}: all {window} drafts are accepted in {last:.0%} of the rounds, so a longer "
            "window may be faster, if the drafter has one."
        )
    elif engine == "leadout" and mean_window < window - 1:
        # Leadout times its rounds, so it knows what these counts cannot tell.
        yield (
            f"{kind}: the server varied its window. A round drafts {mean_window:.3g} tokens of "
            f"at most {window}, and yields {yields[-1]:.2f}."
        )
    elif enough <= _WINDOW_KEPT * mean_window:
        saving = 1 - yields[enough] / yields[-1]
        change = f"a window of {enough}" if enough else "no speculation"
        yield (
            f"{kind}: try {change}. It would yield {yields[enough]:.2f} tokens a round, against "
            f"{yields[-1]:.2f} from {mean_window:.3g} drafts, and is faster if it shortens a round "
            f"by more than {saving:.0%}."
        )
    else:
        yield (
            f"{kind}: the window fits. A round drafts {mean_window:.3g} tokens and yields "
            f"{yields[-1]:.2f}."
        )


def _pool(rows: Sequence[SpecRow]) -> _Pooled:
    lists = (row.accepted_per_position or [] for row in rows)
    return _Pooled(
        sum(row.rounds or 0 for row in rows),
        sum(row.drafted or 0 for row in rows),
        [sum(counts) for counts in itertools.zip_longest(*lists, fillvalue=0)],
    )
