"""Results of the replay of agents' conversations."""

from collections.abc import Iterable, Mapping, Sequence

from leadout.tools.bench import agent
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
from leadout.tools.bench.results import AgentResult, AgentRow, TurnSample

# A figure's member, its heading and its decimals.
_FIGURES = (
    ("total_seconds", "Total s", 1),
    ("median_turn_ms", "Turn ms", 0),
    ("median_first_token_ms", "First token ms", 0),
    ("prefill_tokens_per_second", "Prefill tok/s", 0),
    ("decode_tokens_per_second", "Decode tok/s", 1),
    ("tokens_per_step", "Tokens a step", 2),
)
# Runs whose tokens differ by more than this did not do the same work.
_LIKE_LENGTHS = 1.02


def section(runs: Mapping[str, AgentResult], colours: Mapping[str, int]) -> Section:
    """One run by its conversations, or several by the turns that all of them have."""
    report, timed = Section("Agent"), _alike(runs)
    totals = {run: agent.row(samples) for run, samples in timed.items()}
    if len(runs) == 1:
        whole, *each = agent.rows(*timed.values())
        rows = [*each, whole] if len(each) > 1 else each
        report.tables = [_table("Conversation", ((r.conversation or "All", r) for r in rows))]
    else:
        report.tables = [_table("Run", totals.items())]
        report.notes = _differences(runs, timed, totals)
    for figure, heading, decimals in _FIGURES:
        values = {run: getattr(row, figure) for run, row in totals.items()}
        bars = [Bar(run, colours[run], v, number(v, decimals)) for run, v in values.items()]
        better = "higher" if "tokens_per" in figure else "lower"
        report.plots.append(BarPlot(f"{heading}, {better} is better", bars))
    if lines := [_by_turn(run, colours[run], own) for run, own in timed.items() if own]:
        report.plots.append(LinePlot("Seconds of a turn, as a median", "turn", lines))
    for run, result in runs.items():
        samples = ((f"{s.conversation}, turn {s.turn}", s) for s in result.samples)
        notes = [*caveats(result, samples), *_untraced(result, totals[run])]
        report.notes += prefixed(run, notes, len(runs))
        report.findings += prefixed(run, _findings(result), len(runs))
    return report


def _alike(runs: Mapping[str, AgentResult]) -> dict[str, list[TurnSample]]:
    """If the runs have no turn in common, each keeps all of its own."""
    own = {
        run: {(s.conversation_digest, s.turn): s for s in result.samples if not s.error}
        for run, result in runs.items()
    }
    shared = set.intersection(*map(set, own.values()))
    return {
        run: [sample for key, sample in samples.items() if key in shared or not shared]
        for run, samples in own.items()
    }


def _table(heading: str, rows: Iterable[tuple[str, AgentRow]]) -> Table:
    cells = [
        (
            name,
            *map(number, (row.turns, row.traced_turns, row.completion_tokens)),
            percent(row.cached_share),
            *(number(getattr(row, figure), decimals) for figure, _, decimals in _FIGURES),
        )
        for name, row in rows
    ]
    header = (heading, "Turns", "Traced", "Out", "Cached", *(title for _, title, _ in _FIGURES))
    return Table(header, cells, caption="Turn and First token are medians.")


def _by_turn(run: str, series: int, samples: Sequence[TurnSample]) -> Line:
    numbers = sorted({sample.turn for sample in samples})
    rows = (agent.row([sample for sample in samples if sample.turn == n]) for n in numbers)
    seconds = ((row.median_turn_ms or 0) / 1000 for row in rows)
    return Line(run, series, list(zip(numbers, seconds, strict=True)))


def _differences(
    runs: Mapping[str, AgentResult],
    timed: Mapping[str, Sequence[TurnSample]],
    totals: Mapping[str, AgentRow],
) -> list[str]:
    notes = unlike(runs.values(), ("concurrency", "temperature"))
    if len({frozenset(s.conversation_digest for s in own) for own in timed.values()}) > 1:
        return [*notes, "The runs have no turn in common: they are not like for like."]
    if any(len(timed[run]) < len(result.samples) for run, result in runs.items()):
        notes.append("The figures are of the turns that every run completed.")
    for name in ("prompt_tokens", "completion_tokens"):
        known = [value for row in totals.values() if (value := getattr(row, name))]
        if known and max(known) > _LIKE_LENGTHS * min(known):
            notes.append(
                f"The runs' {name.replace('_', ' ')} range from {min(known):,} to {max(known):,}. "
                "With one model, --as-text gives every server the same tokens."
            )
    return notes


def _untraced(result: AgentResult, total: AgentRow) -> list[str]:
    if total.traced_turns == total.turns:
        return []
    notes = [
        f"In {total.turns - total.traced_turns} of {total.turns} turns the server did not follow "
        "the recorded reply, and wrote text of its own. Speculation's gain is then not comparable."
    ]
    if total.catch_up_seconds:
        shares = result.options.get("concurrency") != 1
        notes.append(
            f"It then read the recorded replies in requests that took {total.catch_up_seconds:.1f} "
            f"s and are not counted{', but slowed the other conversations' * shares}."
        )
    return notes


def _findings(result: AgentResult) -> list[str]:
    findings = []
    if result.sent_as_text:
        findings.append(f"The {' and the '.join(result.sent_as_text)} went as plain text.")
    if result.wall_seconds and result.options.get("concurrency") != 1:
        findings.append(f"All the conversations together took {result.wall_seconds:,.1f} s.")
    return findings
