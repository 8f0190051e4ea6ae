"""Results of the speculation benchmark."""

from collections.abc import Iterator, Mapping, Sequence

from leadout.tools.bench.report.blocks import (
    Bar,
    BarPlot,
    Line,
    LinePlot,
    Section,
    Table,
    caveats,
    number,
    percent,
    prefixed,
    unlike,
)
from leadout.tools.bench.results import SpecResult, SpecRow

_HEADER = (
    "Prompt",
    "Depth",
    "Effective",
    "Stream",
    "Acceptance",
    "Waste",
    "Length",
    "Window",
    "Drafted",
)
_CAPTION = (
    "Effective and stream are tok/s. Length is the accepted length with the bonus token; take 1 "
    "off to compare with a table that leaves it out. Window is drafts a round."
)
_PLAIN_CAPTION = (
    "Plain is tok/s with speculation switched off, and the speed-up is effective over plain."
)
_DOUBT_CAPTION = (
    "Spread is how much one side's fastest request beat its slowest by. Ceiling is the speed-up "
    "that the accepted drafts would give if they cost nothing."
)
_SHARES_CAPTION = "Under a drafter's name is the share of the reply's tokens that came from it."

# Each row with the name of its run.
_Rows = Sequence[tuple[str, SpecRow]]


def section(runs: Mapping[str, SpecResult], colours: Mapping[str, int]) -> Section:
    many = len(runs) > 1
    kinds = list(dict.fromkeys(row.prompt for result in runs.values() for row in result.rows))
    rows = sorted(
        ((run, row) for run, result in runs.items() for row in result.rows),
        key=lambda entry: (kinds.index(entry[1].prompt), entry[1].depth),
    )
    table = Table(
        ("Run",) * many + _HEADER,
        [(run,) * many + _cells(row) for run, row in rows],
        text_columns=1 + many,
        caption=_CAPTION,
    )
    report = Section(
        "Speculation", [*_payoff_table(rows, many), table], [*_speed_plots(rows, colours, many)]
    )
    for run, result in runs.items():
        report.plots += _plots(result, kinds, f": {run}" * many)
        report.findings += prefixed(run, result.findings, len(runs))
        samples = ((f"{row.prompt} at depth {row.depth:,}", row) for row in result.rows)
        report.notes += prefixed(run, caveats(result, samples), len(runs))
    report.notes[:0] = unlike(runs.values(), ("max_tokens", "temperature", "prompts_version"))
    return report


def _payoff_table(rows: _Rows, many: bool) -> Iterator[Table]:
    """It has only the columns for which some server gave a figure."""
    compared = any(row.speed_up is not None for _, row in rows)
    doubted = any((row.spread, row.speed_up_ceiling) != (None, None) for _, row in rows)
    drafters = sorted({drafter for _, row in rows for drafter in row.drafter_shares or ()})
    if not (compared or drafters):
        return
    header = ["Run"] * many + ["Prompt", "Depth"] + ["Plain", "Effective", "Speed-up"] * compared
    header += ["Spread", "Ceiling"] * doubted
    lines = []
    for run, row in rows:
        cells = [run] * many + [row.prompt, number(row.depth)]
        if compared:
            rates = (row.plain_tokens_per_second, row.effective_tokens_per_second)
            cells += [*(number(rate, 1) for rate in rates), number(row.speed_up, 2)]
        cells += [percent(row.spread, 0), number(row.speed_up_ceiling, 2)] * doubted
        shares = row.drafter_shares
        cells += [percent(None if shares is None else shares.get(name, 0)) for name in drafters]
        lines.append(cells)
    captions = [_PLAIN_CAPTION] * compared + [_DOUBT_CAPTION] * doubted
    caption = " ".join(captions + [_SHARES_CAPTION] * bool(drafters))
    yield Table(header + drafters, lines, text_columns=1 + many, caption=caption)


def _speed_plots(rows: _Rows, colours: Mapping[str, int], many: bool) -> Iterator[BarPlot]:
    speed_ups, rates = [], []
    for run, row in rows:
        name = ", ".join([f"{row.prompt} at {row.depth:,}"] + [run] * many)
        rate = row.effective_tokens_per_second
        rates.append(Bar(name, colours[run], rate, number(rate, 1), row.effective_samples))
        if row.speed_up is not None:
            speed_ups.append(Bar(name, colours[run], row.speed_up, number(row.speed_up, 2)))
    if speed_ups:
        yield BarPlot("Speed-up over plain decoding", speed_ups)
    yield BarPlot("Effective tok/s", rates)


def _cells(row: SpecRow) -> tuple[str, ...]:
    return (
        row.prompt,
        number(row.depth),
        number(row.effective_tokens_per_second, 1),
        number(row.stream_tokens_per_second, 1),
        percent(row.acceptance),
        percent(row.waste),
        number(row.accepted_length_with_bonus, 2),
        number(row.window, 1),
        number(row.drafted),
    )


def _plots(result: SpecResult, kinds: list[str], suffix: str) -> Iterator[LinePlot]:
    by_depth, by_position = [], []
    for series, kind in enumerate(kinds):
        rows = sorted((r for r in result.rows if r.prompt == kind), key=lambda row: row.depth)
        if points := [(r.depth, r.acceptance) for r in rows if r.acceptance is not None]:
            by_depth.append(Line(kind, series, points))
        for row in [row for row in rows if row.accepted_per_position and row.rounds][:1]:
            counts = row.accepted_per_position or []
            # No later position is accepted once one is not, so a single zero ends the line.
            counts = counts[: sum(map(bool, counts)) + 1]
            shares = (min(count / (row.rounds or 1), 1) for count in counts)
            by_position.append(Line(f"{kind} at {row.depth:,}", series, list(enumerate(shares, 1))))
    if any(len(line.points) > 1 for line in by_depth):
        yield LinePlot(f"Acceptance by depth{suffix}", "tokens of context", by_depth, shares=True)
    if by_position:
        title = f"Rounds that accept each position{suffix}"
        yield LinePlot(title, "position in the draft", by_position, shares=True)
