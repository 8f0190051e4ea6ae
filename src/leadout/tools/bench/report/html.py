"""Reports as one page, which runs no script and loads nothing."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from leadout.tools.bench.report.blocks import BarPlot, LinePlot, Section
from leadout.tools.bench.text import printable

# How a page of ours begins, so that it can be told from a file that must not be replaced.
OPENING = (
    '<!doctype html>\n<html lang="en">\n<meta name="generator" content="leadout bench compare">'
)

_MAX_X_TICKS = 8


class _Axis(NamedTuple):
    low: float
    high: float
    ticks: list[tuple[float, str]]

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def render(sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize,
    )
    source = resources.files("leadout.tools.bench.report").joinpath("page.html").read_text("utf-8")
    page = environment.from_string(source).render(
        sections=sections, value_axis=_value_axis, x_axis=_x_axis
    )
    return f"{OPENING}\n{page}\n"


def _finalize(value: object) -> object:
    if isinstance(value, float):
        return round(value, 2)
    # A macro's output is markup, whose values have been through here already.
    return printable(value) if type(value) is str else value


def _value_axis(plot: BarPlot | LinePlot) -> _Axis:
    """From zero, in steps of 1, 2 or 5 times a power of ten."""
    if plot.shares:
        return _Axis(0, 1, [(n / 4, f"{n / 4:.0%}") for n in range(5)])
    if isinstance(plot, BarPlot):
        values = [value for bar in plot.bars for value in (bar.value or 0, *bar.samples)]
    else:
        values = [value for line in plot.lines for _, value in line.points]
    top = max([*values, 0.01])
    power = 10 ** math.floor(math.log10(top / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if 4 * power * factor >= top)
    ticks = [n * step for n in range(math.ceil(top / step) + 1)]
    return _Axis(0, ticks[-1], [(tick, _short(tick)) for tick in ticks])


def _x_axis(plot: LinePlot) -> _Axis:
    """Ticks stand at the measured places, as far as their labels have room."""
    places = sorted({x for line in plot.lines for x, _ in line.points})
    low, high = (places[0], places[-1]) if len(places) > 1 else (places[0] - 1, places[0] + 1)
    ticks = places[:1]
    for place in places[1:]:
        if (place - ticks[-1]) * _MAX_X_TICKS >= high - low:
            ticks.append(place)
    return _Axis(low, high, [(tick, f"{tick:,}") for tick in ticks])


def _short(value: float) -> str:
    return f"{value / 1000:,g}k" if value >= 10_000 else f"{value:,g}"
