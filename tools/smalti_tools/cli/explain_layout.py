"""`smalti explain-layout`."""

import argparse
import re

from rich.console import Console
from rich.table import Column

from smalti.layout import VectorLayout
from smalti.report.pictures import Run, Vreg, picture
from smalti.report.terminal import table, text
from smalti.report.wording import percent, plural
from smalti_tools.cli.shapes import Shape, parse_array
from smalti_tools.console import UsageError

_WIDTH = 64
_LAYOUT = re.compile(r"\b\d+ ?, ?\{[^{}]{1,20}\} ?, ?\([^()]{1,20}\)(?: ?, ?-\d)*")
_VECTOR = re.compile(r"vector<(?:\d+x)*[a-wyz]\w*>")


def main(arguments: argparse.Namespace) -> None:
    spellings = list(dict.fromkeys(_LAYOUT.findall(arguments.layout))) or [arguments.layout]
    given = " ".join(arguments.shape) or next(iter(_VECTOR.findall(arguments.layout)), "")
    shape = parse_array(given) if given else None
    if shape is not None and not isinstance(shape, Shape):
        raise UsageError("a layout is drawn for a shape, which takes no values")
    console = Console()
    for position, spelling in enumerate(spellings):
        try:
            layout = VectorLayout.parse(spelling)
            subject = shape or Shape(_one_vreg(layout), None)
            drawn = picture(spelling, subject.sizes)
        except ValueError as error:
            raise UsageError(str(error)) from None
        summary = f" for {subject}: {plural(drawn.vreg_count, 'vreg')}, {percent(drawn.fullness)} full"
        console.print(
            *[""] * (position > 0), text(layout, "bold") + text(summary), *map(text, drawn.sentences), sep="\n"
        )
        if len(drawn.vregs) > 1:
            grid = table(*(Column(overflow="fold") for _ in drawn.map[0]), title=False)
            for row in drawn.map:
                grid.add_row(*(text(cell.holds if cell else "...") for cell in row))
            console.print("", text("What each vreg holds", "bold"), grid, sep="\n")
        for vreg in drawn.vregs:
            _draw(console, vreg, layout)


def _one_vreg(layout: VectorLayout) -> tuple[int, ...]:
    """The largest shape that needs no second vreg."""
    sizes = zip((-2, -1), layout.span, layout.offsets, strict=True)
    return tuple(span - (offset or 0) for axis, span, offset in sizes if axis not in layout.implicit)


def _draw(console: Console, vreg: Vreg, layout: VectorLayout) -> None:
    down = "sublanes" if layout.packing == 1 else "sublane.subelement"
    console.print("", text(vreg.name, "bold") + text(f": {down} down, lanes across, dots for padding"), sep="\n")
    margin = max(len(strip.name) for strip in vreg.strips)
    console.print(text(f"{'':{margin}}  {0}{layout.lanes - 1:>{_WIDTH - 1}}", "dim"), soft_wrap=True)
    for strip in vreg.strips:
        (run,) = [run for run in strip.runs if run.holds] or [Run(0, 0, "")]
        start = min(-(-run.start * _WIDTH // layout.lanes), _WIDTH - 1)
        width = max((run.start + run.lanes) * _WIDTH // layout.lanes - start, 1) if run.holds else 0
        inside = len(run.holds) + 2 <= width
        block = text((f" {run.holds} " if inside else "").center(width, "="), "cyan")
        line = text(f"{strip.name:>{margin}} |") + text("." * start, "dim") + block
        line += text("." * (_WIDTH - start - width), "dim") + text("|" if inside else f"| {run.holds}".rstrip())
        console.print(line, soft_wrap=True)
