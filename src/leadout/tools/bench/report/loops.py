"""Results of the loop benchmark."""

from collections.abc import Mapping

from leadout.tools.bench.report.blocks import (
    UNKNOWN,
    Bar,
    BarPlot,
    Section,
    Table,
    caveats,
    number,
    prefixed,
    unlike,
)
from leadout.tools.bench.results import LoopRow, LoopsResult, Proportion

_VERDICTS = {True: "PASS", False: "FAIL", None: "undecided"}


def section(runs: Mapping[str, LoopsResult], colours: Mapping[str, int]) -> Section:
    many_cases = len({row.case for result in runs.values() for row in result.rows}) > 1
    rows = [
        (", ".join([run] * (len(runs) > 1) + [row.case] * many_cases + [row.setting]), run, row)
        for run, result in runs.items()
        for row in result.rows
    ]
    verdicts = Table(
        ("Setting", "Verdict", "Answered", "Right", "Out of budget"),
        [
            (
                name,
                _VERDICTS[row.passed],
                *map(_counted, (row.answered, row.correct, row.exhausted)),
            )
            for name, _, row in rows
        ],
        text_columns=2,
        caption="In brackets: 95% intervals. A pass needs 95% right answers, and no reply out of "
        "budget.",
    )
    lengths = Table(
        ("Setting", "Answer first found", "Reasoning", "Tokens", "Guard stepped in"),
        [
            (
                name,
                number(row.median_first_found_at),
                number(row.median_reasoning_characters),
                number(row.median_completion_tokens),
                number(row.guard_interventions),
            )
            for name, _, row in rows
        ],
        caption="Medians. The first two are in characters, from the start of the reasoning.",
    )
    plots = [
        BarPlot(
            f"{title}, with 95% intervals",
            [_bar(name, colours[run], getattr(row, figure)) for name, run, row in rows],
            shares=True,
        )
        for title, figure in (("Answered", "answered"), ("Out of budget", "exhausted"))
    ]
    report = Section("Loops", [verdicts, lengths], [*plots])
    report.findings = [f"{name}: {_faults(row)}." for name, _, row in rows if row.faults]
    for run, result in runs.items():
        samples = ((f"{s.case}, {s.setting}, seed {s.seed}", s) for s in result.samples)
        report.notes += prefixed(run, caveats(result, samples), len(runs))
    report.notes[:0] = unlike(runs.values(), ("max_tokens",))
    return report


def _counted(proportion: Proportion | None) -> str:
    if proportion is None or not proportion.of:
        return UNKNOWN
    counts = f"{proportion.count}/{proportion.of}"
    if proportion.interval is None:
        return counts
    low, high = proportion.interval
    return f"{counts} ({100 * low:.0f}\N{EN DASH}{high:.0%})"


def _bar(name: str, series: int, proportion: Proportion) -> Bar:
    if not proportion.of:
        return Bar(name, series, None, UNKNOWN)
    share = min(proportion.count / proportion.of, 1)
    label = f"{proportion.count}/{proportion.of}"
    return Bar(name, series, share, label, interval=proportion.interval)


def _faults(row: LoopRow) -> str:
    return ", ".join(f"{fault.replace('_', ' ')} ({count})" for fault, count in row.faults.items())
