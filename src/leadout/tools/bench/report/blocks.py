"""What a report is made of. Every string is plain text, which each renderer escapes its way."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from leadout.tools.bench.results import Result, Sample

UNKNOWN = "\N{EN DASH}"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The first columns are names. The rest are figures, set flush right.
    text_columns: int = 1
    caption: str = ""


@dataclass(frozen=True)
class Bar:
    name: str
    # Chooses the colour: one run has the same in every plot.
    series: int
    value: float | None
    label: str
    samples: Sequence[float] = ()
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class BarPlot:
    title: str
    bars: Sequence[Bar]
    # Shares from 0 to 1, shown as percentages.
    shares: bool = False


@dataclass(frozen=True)
class Line:
    name: str
    series: int
    points: Sequence[tuple[int, float]]


@dataclass(frozen=True)
class LinePlot:
    title: str
    x_label: str
    lines: Sequence[Line]
    shares: bool = False


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    plots: list[BarPlot | LinePlot] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def number(value: float | None, decimals: int = 0) -> str:
    return UNKNOWN if value is None else f"{value:,.{decimals}f}"


def percent(share: float | None, decimals: int = 1) -> str:
    return UNKNOWN if share is None else f"{share:.{decimals}%}"


def caveats(result: Result, samples: Iterable[tuple[str, Sample]]) -> list[str]:
    """Why a run's figures are missing or doubtful. Samples with the same reason share a line."""
    lines = list(result.notes)
    if not result.complete:
        lines.insert(0, f"The run is not complete: {result.stopped_because or 'it did not end'}.")
    names_by_note: dict[str, list[str]] = {}
    for name, sample in samples:
        for note in [f"Failed: {sample.error}"] if sample.error else sample.notes:
            names_by_note.setdefault(note, []).append(name)
    for note, names in names_by_note.items():
        where = "; ".join(names) if len(names) <= 3 else f"{len(names)} requests"
        lines.append(f"{note.rstrip('.')} ({where}).")
    return lines


def prefixed(name: str, lines: Iterable[str], runs: int) -> list[str]:
    return [f"{name}: {line}" if runs > 1 else line for line in lines]


def unlike(results: Collection[Result], options: Iterable[str]) -> list[str]:
    """A warning, if the runs were not asked for the same thing."""
    asked = [{**result.options, "extra_body": result.extra_body} for result in results]
    names = [n for n in (*options, "extra_body") if any(a.get(n) != asked[0].get(n) for a in asked)]
    return [f"These runs differ in {', '.join(names)}: they are not like for like."] * bool(names)
