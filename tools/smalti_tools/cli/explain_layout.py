"""`smalti explain-layout`: draws where a vector's elements lie in its vregs."""

import argparse
import re
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column

from smalti.cost.wording import percent, plural
from smalti.layout import VectorLayout
from smalti.report.pictures import LaneRun, Vreg, picture
from smalti.report.terminal import show, table, text
from smalti_tools.cli import flags
from smalti_tools.cli.shapes import Shape, bit_width, parse_array
from smalti_tools.console import UsageError

_WIDTH = 48
_LAYOUT = re.compile(r"\b\d+ ?, ?\{[^{}]{1,20}\} ?, ?\([^()]{1,20}\)(?: ?, ?-\d)*")
_VECTOR = re.compile(r"vector<(?:\d+x)*[a-wyz]\w*>")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("layout", metavar="LAYOUT", help="such as '32,{0,0},(8,128)', or a whole error message that contains layouts")
    add("shape", nargs="*", metavar="SHAPE", help="such as 'f32[16,200]', 16x200 or 'vector<16x200xf32>'")
    flags.add_target(parser)


def main(arguments: argparse.Namespace) -> None:
    spellings = list(dict.fromkeys(_LAYOUT.findall(arguments.layout))) or [arguments.layout]
    given = " ".join(arguments.shape) or next(iter(_VECTOR.findall(arguments.layout)), "")
    shape = parse_array(given) if given else None
    if shape is not None and not isinstance(shape, Shape):
        raise UsageError("a layout is drawn for a shape, which takes no values")
    try:
        layouts = [VectorLayout.parse(spelling, arguments.target.sublanes) for spelling in spellings]
        parts = [part for layout in layouts for part in ("", *_explain(layout, shape))]
    except ValueError as error:
        raise UsageError(str(error)) from None
    show(*parts[1:])


def _explain(layout: VectorLayout, shape: Shape | None) -> Iterator[RenderableType]:
    """Yields the description and the drawings of one layout."""
    if shape is None:  # Use the largest shape that fits in one vreg.
        sizes = zip((-2, -1), layout.span, layout.offsets, strict=True)
        shape = Shape(tuple(span - (offset or 0) for axis, span, offset in sizes if axis not in layout.implicit), None)
    drawn = picture(str(layout), shape.sizes, layout.sublanes)
    yield text(layout, "bold") + text(
        f" for {shape}: {plural(drawn.vreg_count, 'vreg')}, {percent(drawn.fullness)} full"
    )
    yield from map(text, drawn.sentences)
    if shape.dtype is not None and shape.dtype.kind != "b" and bit_width(shape.dtype) != layout.bitwidth:
        yield text(f"This layout does not match {shape}, whose elements have {bit_width(shape.dtype)} bits.", "red")
    if len(drawn.vregs) > 1:
        grid = table(*(Column(overflow="fold") for _ in drawn.map[0]), title=False)
        for row in drawn.map:
            grid.add_row(*(text(cell.holds if cell else "...") for cell in row))
        yield from ("", text("What each vreg holds", "bold"), grid)
    for vreg in drawn.vregs:
        yield from _draw(vreg, layout)


def _draw(vreg: Vreg, layout: VectorLayout) -> Iterator[RenderableType]:
    """Draws one vreg, with a line of text for each strip."""
    down = "sublanes" if layout.packing == 1 else "sublane.subelement"
    yield from ("", text(vreg.name, "bold") + text(f": {down} down, lanes across, dots for padding"))
    margin = max(len(strip.name) for strip in vreg.strips)
    yield text(f"{'':{margin}}  0{layout.lanes - 1:>{_WIDTH - 1}}", "dim")
    for strip in vreg.strips:
        (run,) = [run for run in strip.runs if run.holds] or [LaneRun(0, 0, "")]
        start = min(-(-run.start * _WIDTH // layout.lanes), _WIDTH - 1)
        width = max((run.start + run.lanes) * _WIDTH // layout.lanes - start, 1) if run.holds else 0
        inside = len(run.holds) + 2 <= width
        block = text((f" {run.holds} " if inside else "").center(width, "="), "cyan")
        line = text(f"{strip.name:>{margin}} |") + text("." * start, "dim") + block
        line += text("." * (_WIDTH - start - width), "dim") + text("|" if inside else f"| {run.holds}".rstrip())
        yield line
