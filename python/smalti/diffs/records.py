"""`Diff`: the result of `smalti.diff`, with a method for each output format."""

import io

from rich.console import Console, RenderableType

from smalti.cost.timelines import Json
from smalti.diffs import markdown, schema, tables, terminal
from smalti.diffs.changes import in_source_order
from smalti.diffs.contents import DiffContents
from smalti.report import page
from smalti.report.listing import coloured
from smalti.report.terminal import show

_LINES = 8
_WIDTH = 160


class Diff(DiffContents):
    """Two versions of a program, and what changed between them. A notebook shows it as the HTML page."""

    def show(self, lines: int = _LINES) -> None:
        """Prints the diff, with at most `lines` rows in each table."""
        show(terminal.render(self, lines))

    def to_json(self) -> Json:
        """Returns the figures, in the versioned schema of docs/diff.md."""
        return schema.as_json(self)

    def to_markdown(self, lines: int = _LINES) -> str:
        """Returns a comment for a pull request, with at most `lines` rows in each table."""
        return markdown.render(self, lines)

    def to_html(self) -> str:
        """Returns a complete HTML page with both versions side by side, which loads nothing and runs no script."""
        return self._render("diff_page.html")

    def __str__(self) -> str:
        output = io.StringIO()
        Console(file=output, width=_WIDTH, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in output.getvalue().splitlines())

    def __repr__(self) -> str:
        return f"<Diff of {tables.title(self)}. {tables.outcome(self).text} {self.values}>"

    def __rich__(self) -> RenderableType:
        return terminal.render(self, _LINES)

    def _repr_html_(self) -> str:
        return self._render("diff.html")

    def _render(self, template: str) -> str:
        return page.render(template, diff=self, tables=tables, in_source_order=in_source_order, coloured=coloured)
