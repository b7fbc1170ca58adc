import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from host.reporting import figures
from host.reporting.chart import chart, round_levels, thin


def test_points_land_where_the_axes_say():
    drawn = chart("", "", {"loss": [(1, 0.25), (5, 1.0), (10, 0.5)]}, 10, figures.number)
    assert drawn.lines[0].path == [(10, 75), (50, 0), (100, 50)]
    assert drawn.lines[0].last == "0.5"
    assert (drawn.y_ticks[0], drawn.y_ticks[-1]) == ((100, "0"), (0, "1"))
    assert drawn.x_ticks == [(at, str(at // 10)) for at in range(0, 101, 20)]


def test_a_chart_with_nothing_finite_is_not_drawn():
    assert chart("", "", {"a": [], "b": [(1, math.nan), (2, math.inf)]}, 2, figures.number) is None


def test_counts_get_whole_ticks():
    drawn = chart("", "", {"used": [(1, 2)], "failed": [(1, 0)]}, 1, figures.number)
    assert [tick.text for tick in drawn.y_ticks] == ["0", "1", "2"]


@given(st.floats(-1e38, 0, width=64), st.floats(0, 1e38, width=64))
def test_a_few_levels_span_any_range(low, high):
    levels = round_levels(low, high, whole=False)
    slack = (levels[-1] - levels[0]) * 1e-9
    assert levels[0] - slack <= low <= high <= levels[-1] + slack
    assert 2 <= len(levels) <= 7


def test_thinning_keeps_the_ends_and_a_single_spike():
    points = [(version, 1.0) for version in range(1, 10_001)]
    points[4321], points[7777] = (4322, 9.0), (7778, 0.0)
    kept = thin(points)
    assert len(kept) < 1000
    assert {points[0], points[4321], points[7777], points[-1]} <= set(kept)
    assert kept == sorted(kept)


@pytest.mark.parametrize(
    ("spell", "value", "text"),
    [
        (figures.number, 0.012345, "0.0123"),
        (figures.number, 12345.6, "12,346"),
        (figures.number, 3e20, "3e+20"),
        (figures.size, 999, "999 B"),
        (figures.size, 1_250_000, "1.25 MB"),
        (figures.duration, 0.0314, "31.4 ms"),
        (figures.scores, {"loss": 0.5, "accuracy": 0.9583}, "accuracy 95.8%, loss 0.5"),
    ],
)
def test_figures_read_well(spell, value, text):
    assert spell(value) == text
