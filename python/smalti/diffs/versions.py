"""`Version`: one side of a diff, with its estimate, its verdict and the text of its source lines."""

import dataclasses
import functools
import importlib.metadata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from smalti.cost import CostWarning, Estimate
from smalti.cost.highlights import title, written
from smalti.diffs.values import Passes
from smalti.frontend.check import check
from smalti.frontend.estimate import estimate, pipeline_for
from smalti.mosaic.pipelines import has_legalizing
from smalti.mosaic.verdicts import Finding, Verdict
from smalti.targets import System, Target

_LONGEST_CODE = 400


@functools.cache
def this_release() -> str:
    return importlib.metadata.version("smalti")


def note_on_releases(old: str, new: str) -> str | None:
    """Says so if two versions were costed by different releases, since the cost model changes between them."""
    if old == new:
        return None
    old, new = (f"smalti {release}" if release else "an earlier smalti" for release in (old, new))
    return f"{old} costed the old version and {new} the new, so part of the change may be the cost model's"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Version:
    """One version of a program, on one target.

    Attributes:
        estimate: None if Pallas rejects a kernel, so that there is no IR to cost.
        verdict: None if it comes from a report that recorded none.
        is_legalized: Whether its passes include `legalize-mosaic`, which fixes some of the verdict's errors.
        fits: Whether it fits in HBM, and its kernels in VMEM and SMEM.
        code: The text of each line that has a cost, by file and line, as far as it is known.
        release: The release of smalti that costed it, or "" for one that did not record that.
    """

    name: str
    target: str
    estimate: Estimate | None
    verdict: Verdict | None
    is_legalized: bool = False
    fits: bool = False
    code: Mapping[tuple[str, int], str] = dataclasses.field(default_factory=dict, repr=False)
    release: str = dataclasses.field(default_factory=this_release)

    @classmethod
    def of(cls, cost: Estimate, verdict: Verdict, is_legalized: bool = False) -> Self:
        """Returns the version with this estimate, and reads its source lines now."""
        lines = [*cost.lines, *(line for kernel in cost.kernels for line in kernel.lines)]
        code = {(line.file, line.line): text for line in lines if (text := written(line)[:_LONGEST_CODE])}
        return cls(
            name=title(cost),
            target=cost.target,
            estimate=cost,
            verdict=verdict,
            is_legalized=is_legalized,
            fits=cost.fits,
            code=code,
        )

    @property
    def errors(self) -> list[Finding]:
        """The reasons why a TPU's compiler is certain to reject it."""
        return self.verdict.remaining_errors(self.is_legalized) if self.verdict else []

    def without_code_of(self, other: "Version") -> Self:
        """Forgets the text of the files that `other` has too, since they may have been edited in between."""
        files = {file for file, _ in other.code}
        return dataclasses.replace(self, code={key: text for key, text in self.code.items() if key[0] not in files})


def cost_version(
    program: Any,
    args: Sequence[object],
    system: System,
    /,
    *,
    pipeline: Passes = None,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, object] | None = None,
    run: bool = False,
    skew: float = 1,
    **kwargs: Any,
) -> Version:
    """Costs and checks a function or a module. The keywords are those of `smalti.estimate`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CostWarning)  # The diff says the same.
            cost = estimate(
                program, *args, target=system, pipeline=pipeline, trips=trips, costs=costs, run=run, skew=skew, **kwargs
            )
    except Exception:
        if not isinstance(system.chip, Target) or not callable(program):
            raise
        verdict = check(program, *args, target=system.chip, **kwargs)
        if not verdict.remaining_errors(is_legalized=True):
            raise
        return Version(
            name=getattr(program, "__name__", "function"), target=system.name, estimate=None, verdict=verdict
        )
    if not cost.kernels or not isinstance(system.chip, Target):
        return Version.of(cost, Verdict(cost.target))
    verdict = check(program, *args, target=system.chip, **kwargs)
    return Version.of(cost, verdict, has_legalizing(pipeline_for(system, pipeline)))
