"""Charts, read back from their SVG."""

import math
import re

import pytest

from evrm.core.resources import GIB, MIB
from evrm.views.plot import Axis, Chart, Series, amount_axis

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def svg_of(values, y, style="line"):
    series = Series("a", range(len(values)), values, "#123456", style)
    return Chart("title", [series], Axis(ticks=[-1]), y).svg()


def labels(svg):
    return re.findall(r">([^<>]+)</text>", svg)


def heights(svg, colour):
    """For each unbroken stretch of the lines in that colour, the heights of its points."""
    paths = re.findall(rf'<path d="M ([^"]*)" clip-path[^>]*stroke: {colour}', svg)
    stretches = [stretch for path in paths for stretch in path.split("M")]
    return [[float(y) for y in re.findall(r"[\d.]+", stretch)[1::2]] for stretch in stretches]


def test_points_are_where_the_axis_says_and_gaps_stay_open():
    svg = svg_of([1, 10, math.nan, 100, 5], Axis(log=True, low=1, high=100))
    grid = {
        label: line[0] for label, line in zip(labels(svg), heights(svg, "#8a8f98"), strict=True)
    }
    assert heights(svg, "#123456") == [
        pytest.approx([grid["1"], grid["10"]], abs=0.1),
        pytest.approx([grid["100"], grid["5"]], abs=0.1),
    ]


@pytest.mark.parametrize(
    ("resource", "high", "expected"),
    [
        ("cpu", 0.0022, "0 0.0005 0.001 0.0015 0.002 cores"),
        ("memory", 700 * MIB, "0 200MiB 400MiB 600MiB"),
        ("memory", 3.3 * GIB, "0 1GiB 2GiB 3GiB"),
        ("net_in", 13e6, "0 50Mbit 100Mbit"),
    ],
)
def test_ticks_are_round_in_the_unit_shown(resource, high, expected):
    assert labels(svg_of([0, high / 2], amount_axis(resource, high))) == expected.split()


def test_a_chart_keeps_nothing_of_the_one_before():
    first = svg_of([1, 2], Axis())
    svg_of([900, 5, 70], Axis(), "area")
    assert svg_of([1, 2], Axis()) == first


def test_only_a_point_with_no_neighbour_gets_a_dot():
    assert svg_of([1, 2, math.nan, 3, math.inf], Axis()).count("<use ") == 1


@pytest.mark.parametrize("values", [[], [math.nan], [0, 0], [5]])
@pytest.mark.parametrize("y", [Axis(), Axis(log=True, low=None)])
def test_next_to_no_figures_still_make_a_chart(values, y):
    assert labels(svg_of(values, y, "points"))
