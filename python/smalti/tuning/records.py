"""What the tuner finds."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from smalti.cost import Estimate
from smalti.cost.records import NATIVE_LAYOUTS
from smalti.cost.wording import duration, is_one_kernel, size

Config = dict[str, Any]
_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A configuration that the function accepts, that fits, and whose cost is known.

    Attributes:
        measured_seconds: What the user's timing function returned, if it was called.
        units: How much work it does, as `per` counts it.
    """

    config: Config
    estimate: Estimate = dataclasses.field(repr=False)
    measured_seconds: float | None = None
    units: float = 1

    @property
    def seconds(self) -> float:
        """Predicted."""
        return self.estimate.seconds

    @property
    def refined(self) -> bool:
        """Whether its kernels' vector layouts were chosen. They are, unless one cannot be lowered."""
        return not any(NATIVE_LAYOUTS in note for note in self.estimate.notes)

    @property
    def score(self) -> float:
        """The predicted seconds for each unit, by which it is ranked."""
        return self.seconds / self.units

    @property
    def peak_hbm_bytes(self) -> int:
        return self.estimate.peak_hbm_bytes

    @property
    def bound(self) -> str | None:
        return self.estimate.bound

    @property
    def vmem_bytes(self) -> int:
        return self.estimate.vmem_bytes


@dataclasses.dataclass(frozen=True)
class Rejection:
    """A configuration that was dropped. `kind` is "kernel", "chip", "vmem", "hbm", "unknown" or "measure"."""

    config: Config
    kind: str
    reason: str
    error: Exception | None = dataclasses.field(default=None, repr=False, compare=False)


class Ranking(list[Candidate]):
    """The candidates, fastest first. Those that were measured lead, in the order of their measurements."""

    def __init__(self, candidates: Iterable[Candidate] = (), rejected: Iterable[Rejection] = ()) -> None:
        super().__init__(candidates)
        self.rejected = list(rejected)

    @property
    def best(self) -> Candidate:
        if not self:
            raise ValueError(f"no configuration is left\n{self}")
        return self[0]

    def __str__(self) -> str:
        rows = [["predicted", "measured", "bound", "VMEM", "HBM", "configuration"], *map(_row, self[:_SHOWN])]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        if len(self) > _SHOWN:
            lines.append(f"and {len(self) - _SHOWN} more")
        for kind, count in collections.Counter(rejection.kind for rejection in self.rejected).items():
            first = next(rejection for rejection in self.rejected if rejection.kind == kind)
            lines.append(f"{count} dropped ({kind}), such as {describe(first.config)}: {first.reason}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from smalti.report.page import render_ranking

        return render_ranking(self)


def describe(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in config.items())


def _row(candidate: Candidate) -> list[str]:
    times = (candidate.seconds, candidate.measured_seconds)
    return [
        *(
            "" if seconds is None else f"{seconds * 1e6:.1f} µs" if seconds < 0.01 else duration(seconds)
            for seconds in times
        ),
        candidate.bound or "",
        f"{candidate.vmem_bytes / 2**20:.1f} MiB" if candidate.estimate.kernels else "",
        "" if is_one_kernel(candidate.estimate) else size(candidate.peak_hbm_bytes),
        describe(candidate.config),
    ]
