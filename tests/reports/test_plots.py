import pytest

from skytally.reports.plots import LinePlot, PlotSeries, compute_ticks


@pytest.mark.parametrize(
    ("value_range", "expected"),
    [
        ((0, 1), [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ((7, 130), [50, 100]),
        ((3, 3), [3]),
        ((-1, 1), [-1, -0.5, 0, 0.5, 1]),
    ],
)
def test_ticks_are_multiples_of_round_step(value_range, expected):
    assert compute_ticks(*value_range) == expected


def test_undefined_value_leaves_gap_instead_of_zero():
    series = PlotSeries("recall", [0, 0.25, 0.5, 1], [1, 1, None, 0.5])
    plot = LinePlot("", "", "", [series])
    assert plot.build_line_path(series).count("M") == 2
    assert [y for _, y in plot.compute_points(series)] == [
        plot.scale_y(1),
        plot.scale_y(1),
        plot.scale_y(0.5),
    ]
