"""What a report holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rich.console import RenderableType

from smalti.cost import Estimate, wording
from smalti.mosaic.verdicts import Verdict
from smalti.report.lowering import Lowering


@dataclasses.dataclass(frozen=True)
class Report:
    """One program's estimates, one for each target. A notebook shows it as the page."""

    name: str
    estimates: tuple[Estimate, ...]
    lowerings: Mapping[str, tuple[Lowering, ...]] = dataclasses.field(default_factory=dict, repr=False)
    """By target, one for each of the estimate's kernels."""
    verdicts: Mapping[str, Verdict] = dataclasses.field(default_factory=dict, repr=False)
    """What `smalti.check` says, for each target on which there are kernels."""

    def headlines(self, estimate: Estimate) -> dict[str, wording.Finding]:
        """What the report opens with, by label."""
        verdict = self.verdicts.get(estimate.target)
        compiles = {"TPU's compiler": wording.Finding(verdict.summary, bool(verdict.errors))} if verdict else {}
        return wording.verdict(estimate) | compiles

    def findings(self, target: str) -> list[str]:
        verdict = self.verdicts.get(target, Verdict(target))
        return [
            f"{wording.place(one.file, one.line)}: {one.severity}: {one.reason}; {one.remedy}"
            for one in (*verdict.errors, *verdict.risks)
        ]

    def lowerings_for(self, estimate: Estimate) -> list[Lowering]:
        return list(self.lowerings.get(estimate.target) or [Lowering()] * len(estimate.kernels))

    def show(self, lines: int = 8) -> None:
        """Prints the verdict, and that many of the dearest source lines."""
        from smalti.report.terminal import render, show

        show(render(self, lines))

    def to_json(self) -> dict[str, Any]:
        """The figures, in the versioned schema of docs/report-json.md."""
        from smalti.report.schema import as_json

        return as_json(self)

    def to_trace(self) -> dict[str, Any]:
        """The timelines, as JSON that Perfetto opens."""
        from smalti.cost.trace import as_trace

        return as_trace(self.estimates)

    def to_html(self) -> str:
        """A whole page, which loads nothing and runs no script."""
        from smalti.report.page import render

        return render(self, "page.html")

    def __rich__(self) -> RenderableType:
        from smalti.report.terminal import render

        return render(self, 8)

    def _repr_html_(self) -> str:
        from smalti.report.page import render

        return render(self, "fragment.html")
