"""Lays out a comparison for the terminal."""

from collections.abc import Mapping, Sequence

from rich.console import RenderableType
from rich.table import Column

from smalti.cost.wording import duration, unit_name
from smalti.profiles.rows import ComparedTime
from smalti.report.terminal import figure, section, table, text, with_rest

_NAME_WIDTH = 60


def headlines(total: ComparedTime, median_error: float | None) -> RenderableType:
    """Tabulates the total time, and how far off the predictions are."""
    grid = table("", "", title=False)
    grid.add_row(text("Measured", "dim"), text(duration(total.measured)))
    grid.add_row(text("Predicted", "dim"), text(_prediction(total)))
    if median_error is not None:
        grid.add_row(text("Median error", "dim"), text(f"{median_error:.1%}"))
    return grid


def gaps(tables: Mapping[str, Sequence[ComparedTime]], lines: int) -> list[RenderableType]:
    """Returns a section with the first rows of each table, whose key is the noun for a row."""
    parts = []
    for noun, rows in tables.items():
        body = _table(noun, rows[:lines]) if rows[:lines] else None
        parts += section(f"Largest gaps by {noun}", with_rest(body, len(rows) - lines, f"more {noun}"))
    return parts


def _prediction(total: ComparedTime) -> str:
    if total.predicted is None or total.ratio is None:
        return "nothing"
    covered = (
        f"the {duration(total.measured - total.unpredicted)} that have a prediction" if total.unpredicted else "that"
    )
    return f"{duration(total.predicted)}, which is {total.ratio:.2f} of {covered}"


def _table(heading: str, rows: Sequence[ComparedTime]) -> RenderableType:
    figures = ["measured", "predicted", "gap", "ratio", "calls"]
    grid = table(*map(figure, figures), Column("predicted bound", no_wrap=True), Column(heading, overflow="fold"))
    has_several_modules = len({row.module for row in rows} - {""}) > 1
    for row in rows:
        if row.predicted is None or row.gap is None:
            predicted = ["-", "-", "-"]
        else:
            gap = ("-" if row.gap < 0 else "+") + duration(abs(row.gap))
            predicted = [duration(row.predicted), gap, "-" if row.ratio is None else f"{row.ratio:.2f}"]
        name = row.name if len(row.name) <= _NAME_WIDTH else f"{row.name[: _NAME_WIDTH - 3]}..."
        if row.module and has_several_modules:
            name += f" in {row.module.partition('(')[0]}"
        if row.source:
            name += f"  {row.source.rpartition('/')[2]}"
        if row.unpredicted and row.predicted is not None:
            name += f"  ({duration(row.unpredicted)} has no prediction)"
        bound = unit_name(row.bound) if row.bound else ""
        grid.add_row(*map(text, (duration(row.measured), *predicted, f"{row.calls:,}", bound, name)))
    return grid
