"""`Report`: the result of `smalti.report.report`, with a method for each output format."""

from rich.console import RenderableType

from smalti.cost.timelines import Json, as_trace
from smalti.report import page, schema, terminal
from smalti.report.contents import Contents

_LINES = 8


class Report(Contents):
    """One program's estimates, one for each target. A notebook shows it as the HTML page."""

    def show(self, lines: int = _LINES) -> None:
        """Prints the report, with at most `lines` rows in each table."""
        terminal.show(terminal.render(self, lines))

    def to_json(self) -> Json:
        """Returns the figures, in the versioned schema of docs/report-json.md."""
        return schema.as_json(self)

    def to_trace(self) -> Json:
        """Returns the timelines as JSON that Perfetto opens."""
        return as_trace(titled for estimate in self.estimates for titled in estimate.titled_timelines())

    def to_html(self) -> str:
        """Returns a complete HTML page, which loads nothing and runs no script."""
        return page.render("page.html", report=self)

    def __rich__(self) -> RenderableType:
        return terminal.render(self, _LINES)

    def _repr_html_(self) -> str:
        return page.render("fragment.html", report=self)
