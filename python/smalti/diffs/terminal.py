"""Renders a diff for the terminal."""

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column
from rich.text import Text

from smalti.diffs import tables
from smalti.diffs.contents import DiffContents
from smalti.report.terminal import bullets, figure, section, table, text, with_rest

_STYLES = {"good": "green", "bad": "red", "": ""}


def render(diff: DiffContents, count: int) -> RenderableType:
    """Lays out a diff, with at most `count` rows in each table."""
    overview = table(Column(no_wrap=True), "old", "new", figure("change"))
    for label, cells in tables.overview(diff).items():
        overview.add_row(text(label, "dim"), *map(_styled, cells))
    summary = Group(_styled(tables.outcome(diff)), _styled(tables.values(diff)), "", overview)
    parts: list[RenderableType] = [text(tables.title(diff), "bold"), Padding(summary, (0, 0, 0, 2), expand=False)]
    for each in tables.tables(diff, count):
        *figures, noun = each.headings
        grid = table(*map(figure, figures), Column(noun, overflow="fold"))
        for row in each.rows:
            grid.add_row(*map(_styled, row))
        parts += section(f"{each.title} {each.name}".rstrip(), with_rest(grid, each.left_out, "more change"))
    for heading, items in tables.lists(diff).items():
        parts += section(heading, bullets(items))
    return Group(*parts)


def _styled(cell: tables.Cell) -> Text:
    return text(cell.text, _STYLES[cell.tone])
