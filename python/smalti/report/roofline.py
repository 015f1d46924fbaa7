"""Computes the geometry of a roofline plot, on logarithmic axes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smalti.cost import Cost, Estimate, highlights, wording

WIDTH, HEIGHT = 440, 300
LEFT, RIGHT, TOP, BOTTOM = 58, 424, 12, 256
_MAX_TICKS = 7


class Point(NamedTuple):
    """A program or a kernel, in pixels."""

    x: float
    y: float
    title: str
    is_program: bool


class Series(NamedTuple):
    """The roof of one target, and the points under it."""

    target: str
    roof: str
    """The points of an SVG polyline."""
    points: list[Point]


@dataclasses.dataclass(frozen=True)
class Axis:
    """A logarithmic axis from 10^low at the pixel `start` to 10^high at the pixel `end`."""

    low: int
    high: int
    start: float
    end: float

    def at(self, value: float) -> float:
        """Returns the pixel position of a value."""
        return round(self.start + (math.log10(value) - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self.low, self.high + 1, math.ceil((self.high - self.low + 1) / _MAX_TICKS))
        return [(self.at(10**power), wording.quantity(10**power).replace(" ", "")) for power in powers]


class Roofline(NamedTuple):
    """The axes of a plot, and a series for each target."""

    x: Axis
    y: Axis
    series: list[Series]


def roofline(estimates: Sequence[Estimate]) -> Roofline:
    """Lays out a roof for each target, and a point for the program and each kernel with flops and HBM traffic."""
    peaks = [estimate.limits for estimate in estimates]
    ridges = [peak.flops_per_second / peak.bytes_per_second for peak in peaks]
    costs = [list(_plotted(estimate)) for estimate in estimates]
    everything = [cost for some in costs for _, cost in some]
    x = _axis([1, *ridges, *(2 * ridge for ridge in ridges), *map(_intensity, everything)], LEFT, RIGHT)
    roofs = [rate for peak in peaks for rate in (peak.bytes_per_second * 10**x.low, peak.flops_per_second)]
    y = _axis([*roofs, *map(_rate, everything)], BOTTOM, TOP)
    series = []
    for estimate, peak, ridge, some in zip(estimates, peaks, ridges, costs, strict=True):
        corners = (10**x.low, ridge, 10**x.high)
        roof = " ".join(f"{x.at(at)},{y.at(min(at, ridge) * peak.bytes_per_second)}" for at in corners)
        points = [
            Point(x.at(_intensity(cost)), y.at(_rate(cost)), _title(name, estimate, cost), cost is estimate)
            for name, cost in some
        ]
        series.append(Series(estimate.target, roof, points))
    return Roofline(x, y, series)


def _plotted(estimate: Estimate) -> Iterator[tuple[str, Cost]]:
    kernels = [] if highlights.is_one_kernel(estimate) else [(kernel.name, kernel) for kernel in estimate.kernels]
    for name, cost in [*kernels, ("The whole program", estimate)]:
        if cost.flops and cost.bytes_accessed and cost.seconds:
            yield name, cost


def _axis(values: Sequence[float], start: float, end: float) -> Axis:
    return Axis(math.floor(math.log10(min(values)) - 0.01), math.ceil(math.log10(max(values)) + 0.01), start, end)


def _intensity(cost: Cost) -> float:
    return cost.flops / cost.bytes_accessed


def _rate(cost: Cost) -> float:
    return cost.flops / cost.seconds


def _title(name: str, estimate: Estimate, cost: Cost) -> str:
    rate = wording.quantity(_rate(cost), "FLOP/s")
    return f"{name} on {estimate.target}: {rate} at {wording.quantity(_intensity(cost))} flops per byte"
