"""Line charts as inline SVG, which needs no script and stays sharp."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

from ds_finetune.watching.history import Curve

HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 250, 62, 16, 22, 26
MOST_POINTS = 300
NUM_COLOURS = 8  # in report.css


@dataclass(frozen=True)
class Series:
    run: int
    name: str
    points: Curve
    style: Literal["line", "faint", "dots", "dashed"] = "line"


@dataclass(frozen=True)
class Mark:
    run: int
    step: int
    letter: str
    text: str


@dataclass(frozen=True)
class _Axis:
    ticks: list[float]
    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def chart(
    series: Sequence[Series], marks: Sequence[Mark], label: Callable[[float], str], *, width: int, from_zero: bool
) -> str:
    series = [Series(each.run, each.name, thinned(each.points), each.style) for each in series if each.points]
    if not series:
        return '<p class="note">Nothing is recorded yet.</p>'
    values = [value for each in series for _, value in each.points]
    last_step = max(1, *(each.points[-1][0] for each in series))
    steps = [step for step in ticks(0, last_step, width // 110) if step <= last_step and step.is_integer()]
    x = _Axis(steps, 0, last_step, LEFT, width - RIGHT)
    levels = ticks(0 if from_zero else min(values), max(values), 5)
    y = _Axis(levels, levels[0], levels[-1], HEIGHT - BOTTOM, TOP)
    parts = [*_grid(x, y, label), *(_mark(mark, x, y) for mark in marks if mark.step <= last_step)]
    parts += [part for each in series for part in _line(each, x, y, label)]
    return f'<svg viewBox="0 0 {width} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def thinned(points: Curve) -> Curve:
    """Means of neighbours, so that a long run's page stays small."""
    size = math.ceil(len(points) / MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], statistics.fmean(value for _, value in group)) for group in groups]


def ticks(low: float, high: float, most_gaps: int) -> list[float]:
    """Round values that enclose the range."""
    span = high - low if high - low > 1e-6 * abs(high) else abs(high) / 10 or 1
    power = 10.0 ** math.floor(math.log10(span / most_gaps))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power * most_gaps >= span)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(first + 1, math.ceil(high / gap - 1e-9)) + 1)]


def colour_class(run: int) -> str:
    return f"run{run % NUM_COLOURS}"


def _grid(x: _Axis, y: _Axis, label: Callable[[float], str]) -> Iterator[str]:
    for value in y.ticks:
        yield f'<path class="grid" d="M{x.start} {y.place(value)}H{x.end}"/>'
        yield f'<text x="{x.start - 8}" y="{y.place(value) + 4}" text-anchor="end">{label(value)}</text>'
    for step in x.ticks:
        yield f'<text x="{x.place(step)}" y="{HEIGHT - 7}" text-anchor="middle">{step:,.0f}</text>'


def _mark(mark: Mark, x: _Axis, y: _Axis) -> str:
    # Two rows of letters, since a rate is often adjusted at a resume.
    left, top = x.place(mark.step), y.end - (4 if mark.letter == "R" else 13)
    return (
        f'<g class="mark {colour_class(mark.run)}"><title>{escape(mark.text)}</title>'
        f'<path d="M{left} {y.start}V{y.end}"/><text x="{left}" y="{top}" text-anchor="middle">{mark.letter}</text></g>'
    )


def _line(series: Series, x: _Axis, y: _Axis, label: Callable[[float], str]) -> Iterator[str]:
    places = " ".join(f"{x.place(step)},{y.place(value)}" for step, value in series.points)
    yield f'<g class="{series.style} {colour_class(series.run)}"><title>{escape(series.name)}</title>'
    yield f'<polyline points="{places}"/>'
    if len(series.points) == 1 or (series.style == "dots" and len(series.points) <= 60):
        for step, value in series.points:
            tip = f"{escape(series.name)}: {label(value)} at step {step:,}"
            yield f'<circle cx="{x.place(step)}" cy="{y.place(value)}" r="3"><title>{tip}</title></circle>'
    yield "</g>"
