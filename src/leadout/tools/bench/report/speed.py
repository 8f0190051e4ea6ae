"""Results of the speed benchmark, beside the leaderboard's records."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from leadout.tools.bench.figures import median
from leadout.tools.bench.listing import SpeedTest
from leadout.tools.bench.report.blocks import (
    UNKNOWN,
    Bar,
    BarPlot,
    Line,
    LinePlot,
    Section,
    Table,
    caveats,
    number,
    prefixed,
    unlike,
)
from leadout.tools.bench.results import SpeedResult, SpeedSample, Spread

# A figure's member, its heading and its decimals.
_FIGURES = (
    ("decode_tokens_per_second", "Decode tok/s", 1),
    ("first_token_ms", "First token ms", 0),
    ("prefill_tokens_per_second", "Prefill tok/s", 1),
    ("total_tokens_per_second", "Total tok/s", 1),
)
_HEADINGS = tuple(heading for _, heading, _ in _FIGURES)
# Lengths that differ by more than this make rates incomparable.
_LIKE_LENGTHS = 1.1


class Medians(NamedTuple):
    """What our results and the leaderboard's records have in common."""

    run: str
    concurrency: int | None
    prompt_tokens: float | None
    completion_tokens: float | None
    decode_tokens_per_second: float | None
    first_token_ms: float | None
    prefill_tokens_per_second: float | None
    total_tokens_per_second: float | None


def section(runs: Mapping[str, SpeedResult], colours: Mapping[str, int]) -> Section:
    """One run in full."""
    (result,) = runs.values()
    samples = Table(
        ("Prompt", "At once", "In", "Out", *_HEADINGS),
        [
            (
                s.prompt,
                *map(number, (s.concurrency, s.prompt_tokens, s.completion_tokens)),
                *_rates(s),
            )
            for s in result.samples
        ],
    )
    spreads = Table(
        ("Figure", "At once", "Median", "Mean", "Min", "Max", "Samples"),
        [
            (heading, number(row.concurrency), *_spread(getattr(row, figure), row.requests))
            for row in result.rows
            for figure, heading, _ in _FIGURES
        ],
    )
    report = Section("Speed", [samples, spreads, *_sweep(runs)], notes=_caveats(result))
    if result.lowest_available_bytes is not None:
        gib = result.lowest_available_bytes / 2**30
        report.findings.append(f"Available memory was {gib:.1f} GiB at its lowest.")
    if result.submission_file:
        report.findings.append(f"The submission is in {result.submission_file}. It was not sent.")
    if result.submission_needs:
        report.notes.append(
            f"The submission still needs {', '.join(result.submission_needs)}, which the server "
            "does not tell. Edit the file, or next time give --submission.NAME VALUE."
        )
    return report


def comparison(runs: Mapping[str, SpeedResult | SpeedTest], colours: Mapping[str, int]) -> Section:
    ours = {run: result for run, result in runs.items() if isinstance(result, SpeedResult)}
    rows = [row for run, result in runs.items() for row in medians(run, result)]
    table = Table(
        ("Run", "At once", "In", "Out", *_HEADINGS, "Decode range"),
        [(row.run, *map(number, row[1:4]), *_rates(row), _range(row, ours)) for row in rows],
        caption="Each figure is the median of its own samples, for one request.",
    )
    report = Section("Speed", [table, *_sweep(ours)])
    # Each run's lowest concurrency, which is the figure that a leaderboard would list.
    headline = [medians(run, result)[0] for run, result in runs.items() if medians(run, result)]
    for figure, heading, decimals in _FIGURES:
        bars = [
            Bar(
                row.run + f", {row.concurrency} at once" * ((row.concurrency or 1) > 1),
                colours[row.run],
                getattr(row, figure),
                number(getattr(row, figure), decimals),
                _values(row, ours, figure),
            )
            for row in headline
        ]
        better = "lower" if figure == "first_token_ms" else "higher"
        report.plots.append(BarPlot(f"{heading}, {better} is better", bars))
    if lines := list(_throughput_lines(ours, colours)):
        report.plots.append(LinePlot("Tok/s of all requests together", "requests at once", lines))
    for name in ("prompt_tokens", "completion_tokens", "concurrency"):
        known = [value for row in headline if (value := getattr(row, name))]
        if known and max(known) > _LIKE_LENGTHS * min(known):
            report.notes.append(
                f"The runs' {name.replace('_', ' ')} range from {min(known):,.0f} to "
                f"{max(known):,.0f}: they are not like for like."
            )
    report.notes += unlike(ours.values(), ("temperature", "prompts_version"))
    if ours and len(ours) < len(runs):
        report.notes.append(
            "A leaderboard record may come from other prompts, and under speculation the decode "
            "rate depends on the text."
        )
    for run, result in ours.items():
        report.notes += prefixed(run, _caveats(result), len(runs))
    return report


def medians(run: str, result: SpeedResult | SpeedTest) -> list[Medians]:
    if isinstance(result, SpeedTest):
        sizes = (result.batch_size, result.prompt_tokens, result.output_tokens)
        rates = (result.tok_s_out, result.ttft_ms, result.tok_s_prefill, result.tok_s_total)
        return [Medians(run, *sizes, *rates)]
    rows = []
    for concurrency in sorted({sample.concurrency for sample in result.samples}):
        samples = [sample for sample in result.samples if sample.concurrency == concurrency]
        figures = (median(getattr(s, name) for s in samples) for name in Medians._fields[2:])
        rows.append(Medians(run, concurrency, *figures))
    return rows


def _rates(source: SpeedSample | Medians) -> list[str]:
    return [number(getattr(source, figure), decimals) for figure, _, decimals in _FIGURES]


def _spread(spread: Spread | None, requests: int) -> list[str]:
    if spread is None:
        return [UNKNOWN] * 4 + [f"0/{requests}"]
    figures = (spread.median, spread.mean, spread.min, spread.max)
    return [*(number(figure, 2) for figure in figures), f"{spread.samples}/{requests}"]


def _values(row: Medians, ours: Mapping[str, SpeedResult], figure: str) -> list[float]:
    samples: Sequence[SpeedSample] = ours[row.run].samples if row.run in ours else ()
    values = (getattr(s, figure) for s in samples if s.concurrency == row.concurrency)
    return [value for value in values if value is not None]


def _range(row: Medians, ours: Mapping[str, SpeedResult]) -> str:
    rates = _values(row, ours, "decode_tokens_per_second")
    return f"{min(rates):,.1f}\N{EN DASH}{max(rates):,.1f}" if rates else UNKNOWN


def _sweep(runs: Mapping[str, SpeedResult]) -> list[Table]:
    swept = {
        run: result for run, result in runs.items() if any(r.concurrency > 1 for r in result.rows)
    }
    rows = [
        (run, number(row.concurrency), number(row.throughput_tokens_per_second, 1))
        for run, result in swept.items()
        for row in result.rows
    ]
    caption = "All generated tokens over the whole time, prefill included."
    header, first = ("Run", "At once", "Throughput tok/s"), int(len(runs) == 1)
    table = Table(header[first:], [row[first:] for row in rows], 1 - first, caption)
    return [table] if rows else []


def _throughput_lines(
    runs: Mapping[str, SpeedResult], colours: Mapping[str, int]
) -> Iterator[Line]:
    for run, result in runs.items():
        rates = ((row.concurrency, row.throughput_tokens_per_second) for row in result.rows)
        points = [(concurrency, rate) for concurrency, rate in rates if rate is not None]
        if len(points) > 1:
            yield Line(run, colours[run], points)


def _caveats(result: SpeedResult) -> list[str]:
    return caveats(result, ((f"{s.prompt}, {s.concurrency} at once", s) for s in result.samples))
