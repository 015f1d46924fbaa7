"""A report as HTML. The templates escape all that they are given."""

import functools
import math
from collections.abc import Sequence

import jinja2
import markupsafe

from smalti.cost import BOUNDS, Estimate, KernelCost, wording
from smalti.framework.locations import printable
from smalti.report import roofline
from smalti.report.listing import listing
from smalti.report.lowering import MAX_IR_LINES, Lowering, Value
from smalti.report.pictures import picture
from smalti.report.records import Report
from smalti.tuning.records import Ranking, describe

_KERNELS_IN_DETAIL = 12
_CANDIDATES = 15
_ROWS = 60
# The class of style.css for each bound of a span.
_COLOURS = {name: name for name in ("matrix", "vector", "transcendental", "stall")} | {
    "cross-lane": "lanes",
    "load/store": "loads",
    "HBM": "copy",
    "interconnect": "link",
    "host link": "link",
    "grid overhead": "other",
    "latency": "other",
    "scalar": "other",
    "inner": "other",
}

Kind = tuple[tuple[int, ...], str, str]


def render(report: Report, template: str) -> str:
    return _environment().get_template(template).render(report=report)


def render_cost(cost: Estimate | KernelCost) -> str:
    """What a notebook shows for an estimate or a kernel's cost."""
    if isinstance(cost, KernelCost):
        whole = {
            "name": cost.name,
            "target": cost.target,
            "peaks": cost.peaks,
            "unknowns": cost.unknowns,
            "notes": cost.notes,
        }
        cost = Estimate.of(cost, kernels=(cost,), **whole)
    return render(Report(cost.name.removeprefix("jit_"), (cost,)), "fragment.html")


def render_ranking(ranking: Ranking) -> str:
    measured = any(each.measured_seconds is not None for each in ranking)
    template = _environment().get_template("ranking.html")
    return template.render(ranking=ranking, measured=measured, describe=describe, CANDIDATES=_CANDIDATES)


def _kinds(values: Sequence[Value]) -> dict[Kind, list[Value]]:
    """Values of one shape, type and layout share a picture."""
    kinds: dict[Kind, list[Value]] = {}
    for value in values:
        kinds.setdefault(value.kind, []).append(value)
    return kinds


def _dearest_first(report: Report, estimate: Estimate) -> list[tuple[KernelCost, Lowering]]:
    pairs = zip(estimate.kernels, report.lowerings_for(estimate), strict=True)
    return sorted(pairs, key=lambda pair: (pair[0].fits, -pair[0].seconds * pair[0].calls))


def _as_text(value: object) -> object:
    """Shows control characters as escapes: they could reorder what is on the page, or not be valid UTF-8."""
    return printable(value) if isinstance(value, str) and not isinstance(value, markupsafe.Markup) else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("smalti.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = wording.duration, wording.size, wording.quantity, wording.percent, wording.ratio, wording.plural
    environment.filters.update({function.__name__: function for function in filters}, product=math.prod)
    environment.globals.update(
        wording=wording,
        plot=roofline,
        listing=listing,
        picture=picture,
        kinds=_kinds,
        dearest_first=_dearest_first,
        no_lowering=Lowering(),
        colours=_COLOURS,
        BOUNDS=BOUNDS,
        ROWS=_ROWS,
        KERNELS_IN_DETAIL=_KERNELS_IN_DETAIL,
        MAX_IR_LINES=MAX_IR_LINES,
    )
    return environment
