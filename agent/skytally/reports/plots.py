"""Lay out line plots, which the `render_plot` macro in `macros.html` draws as inline SVG.

An undefined value (None) leaves a gap in its line: it is never drawn as 0.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal

LineStyle = Literal["line", "dashed", "dots", "line dots"]
_PointsPx = list[tuple[float, float]]

_LEFT_MARGIN_PX, _RIGHT_MARGIN_PX, _TOP_MARGIN_PX, _BOTTOM_MARGIN_PX = 46, 14, 10, 42
_MAX_TICKS = 6
_DIGIT_WIDTH_PX = 7


@dataclass(frozen=True)
class PlotSeries:
    """One line or set of points, in data coordinates."""

    name: str
    """The legend entry; omitted if empty."""
    x: Sequence[float]
    y: Sequence[float | None]
    colour: int = 0
    """The palette index: 0 blue, 1 orange, 2 green, 3 purple, 4 red, 5 grey."""
    style: LineStyle = "line"
    low: Sequence[float | None] = ()
    high: Sequence[float | None] = ()
    """`low` and `high` bound a shaded band, such as a confidence interval."""


@dataclass(frozen=True)
class LinePlot:
    """A plot's data, and its transformation to SVG pixels."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[PlotSeries]
    x_range: tuple[float, float] = (0, 1)
    vertical_lines: Sequence[tuple[float, str]] = ()
    """The x value and label of each vertical line."""
    width_px: int = 360
    """The default fits three plots in a row."""
    height_px: int = 270
    y_range: tuple[float, float] = (0, 1)
    """Values outside this range are clamped to it."""

    @cached_property
    def axes_box_px(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the area inside the axes."""
        label_length = max(len(f"{tick:g}") for tick in compute_ticks(*self.y_range))
        left = _LEFT_MARGIN_PX + _DIGIT_WIDTH_PX * max(0, label_length - len("0.2"))
        return left, _TOP_MARGIN_PX, self.width_px - _RIGHT_MARGIN_PX, self.height_px - _BOTTOM_MARGIN_PX

    def scale_x(self, x: float) -> float:
        """Convert the data value `x` to pixels."""
        left, _, right, _ = self.axes_box_px
        return _scale_value(x, self.x_range, left, right)

    def scale_y(self, y: float) -> float:
        """Convert the data value `y` to pixels."""
        _, top, _, bottom = self.axes_box_px
        return _scale_value(y, self.y_range, bottom, top)

    def compute_x_ticks(self) -> list[tuple[float, str]]:
        """Return the pixel position and label of each tick on the x axis."""
        return [(self.scale_x(tick), f"{tick:g}") for tick in compute_ticks(*self.x_range)]

    def compute_y_ticks(self) -> list[tuple[float, str]]:
        """Return the pixel position and label of each tick on the y axis."""
        return [(self.scale_y(tick), f"{tick:g}") for tick in compute_ticks(*self.y_range)]

    def compute_vertical_lines(self) -> list[tuple[float, str]]:
        """Return the pixel position and label of each vertical line."""
        return [(self.scale_x(x), label) for x, label in self.vertical_lines]

    def compute_points(self, series: PlotSeries) -> _PointsPx:
        """Return the pixel position of each defined value of `series`."""
        return [point for segment in self._split_segments(series.x, series.y) for point in segment]

    def build_line_path(self, series: PlotSeries) -> str:
        """Return the SVG path data of the line of `series`."""
        return "".join(_format_path(segment) for segment in self._split_segments(series.x, series.y))

    def build_band_path(self, series: PlotSeries) -> str:
        """Return the SVG path data of the band of `series`, or "" if it has none."""
        if not len(series.low):
            return ""
        lower_edges = self._split_segments(series.x, series.low)
        upper_edges = self._split_segments(series.x, series.high)
        edges = zip(lower_edges, upper_edges, strict=True)
        return "".join(_format_path(lower + upper[::-1]) + "Z" for lower, upper in edges)

    def _split_segments(self, xs: Sequence[float], ys: Sequence[float | None]) -> Iterator[_PointsPx]:
        """Yield each run of defined values, in pixels."""
        for _, run in groupby(zip(xs, ys, strict=True), key=lambda point: point[1] is None):
            if points := [(self.scale_x(x), self.scale_y(y)) for x, y in run if y is not None]:
                yield points


def compute_ticks(low: float, high: float) -> list[float]:
    """Return the ticks in [`low`, `high`], at a step of 1, 2 or 5 times a power of ten."""
    if high <= low:
        return [low]
    power = 10 ** math.floor(math.log10((high - low) / _MAX_TICKS))
    step = next(
        power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) < _MAX_TICKS
    )
    first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    return [round(multiple * step, 10) for multiple in range(first, last + 1)]


def _scale_value(value: float, value_range: tuple[float, float], start_px: int, end_px: int) -> float:
    low, high = value_range
    fraction = (value - low) / (high - low) if high > low else 0.5
    return round(start_px + min(max(fraction, 0.0), 1.0) * (end_px - start_px), 1)


def _format_path(points: _PointsPx) -> str:
    # Consecutive duplicates are dropped. The first point is repeated, since SVG draws nothing for one point.
    distinct_points = [point for point, _ in groupby(points)]
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in [distinct_points[0], *distinct_points])
