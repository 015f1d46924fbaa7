"""Renders a report as HTML, from the templates beside this file. They escape all text that they are given."""

import functools
import math
from collections.abc import Sequence

import jinja2
import markupsafe

from smalti.cost import BOUNDS, Estimate, KernelCost, highlights, wording
from smalti.framework.locations import printable
from smalti.report import roofline
from smalti.report.contents import Contents
from smalti.report.listing import listing
from smalti.report.lowering import MAX_IR_LINES, LoweringTrace, VectorValue
from smalti.report.pictures import picture

_KERNELS_IN_DETAIL = 12
_ROWS = 60
# The class of style.css for each bound of a span.
_COLOURS = {name: name for name in ("matrix", "vector", "transcendental", "stall")} | {
    "cross-lane": "lanes",
    "load/store": "loads",
    "HBM": "copy",
    "interconnect": "link",
    "host link": "link",
    "grid overhead": "other",
    "launch": "other",
    "latency": "other",
    "scalar": "other",
    "inner": "other",
}

Kind = tuple[tuple[int, ...], str, str]


def render(template: str, **values: object) -> str:
    """Fills in a template."""
    return _environment().get_template(template).render(**values)


def render_cost(cost: Estimate | KernelCost) -> str:
    """Returns the HTML that a notebook shows for an estimate or a kernel's cost."""
    if isinstance(cost, KernelCost):
        cost = Estimate.of_kernel(cost)
    return render("fragment.html", report=Contents(highlights.title(cost), (cost,)))


def _kinds(values: Sequence[VectorValue]) -> dict[Kind, list[VectorValue]]:
    """Groups values by shape, element type and layout. Each group shares one picture."""
    kinds: dict[Kind, list[VectorValue]] = {}
    for value in values:
        kinds.setdefault(value.kind, []).append(value)
    return kinds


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
        highlights=highlights,
        no_lowering=LoweringTrace(),
        colours=_COLOURS,
        BOUNDS=BOUNDS,
        ROWS=_ROWS,
        KERNELS_IN_DETAIL=_KERNELS_IN_DETAIL,
        MAX_IR_LINES=MAX_IR_LINES,
    )
    return environment
