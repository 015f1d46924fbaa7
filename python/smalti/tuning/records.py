"""The results of `smalti.tune`."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from smalti.cost import Estimate, lazy_names
from smalti.cost.highlights import bound_of, caveats, is_one_kernel, likely_range
from smalti.cost.records import NATIVE_LAYOUTS
from smalti.cost.wording import duration, size

Config = dict[str, Any]
_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A configuration that the function accepts, that fits, and whose cost is known.

    Attributes:
        measured_seconds: What the user's timing function returned, if it was called.
        units: The amount of work that it does, as counted by `tune`'s argument `per`.
    """

    config: Config
    estimate: Estimate = dataclasses.field(repr=False)
    measured_seconds: float | None = None
    units: float = 1

    @property
    def seconds(self) -> float:
        """The predicted time."""
        return self.estimate.seconds

    @property
    def seconds_range(self) -> tuple[float, float]:
        return self.estimate.seconds_range

    @property
    def refined(self) -> bool:
        """Whether the cost includes relayouts. It does unless a kernel could not be lowered."""
        return not any(NATIVE_LAYOUTS in note for note in self.estimate.notes)

    @property
    def score(self) -> float:
        """The predicted seconds per unit of work, by which candidates are ranked."""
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
    """A list of candidates, fastest first, with the dropped configurations in `rejected`.

    Candidates that were measured come first, sorted by their measured times.
    """

    def __init__(self, candidates: Iterable[Candidate] = (), rejected: Iterable[Rejection] = ()) -> None:
        super().__init__(candidates)
        self.rejected = list(rejected)

    @property
    def best(self) -> Candidate:
        """The first candidate. Raises ValueError if every configuration was dropped."""
        if not self:
            raise ValueError(f"no configuration is left\n{self}")
        return self[0]

    @property
    def caveats(self) -> list[str]:
        """What could change the times of the best candidate, beyond the model's usual error."""
        return caveats(self[0].estimate) if self else []

    def __str__(self) -> str:
        headings = ["predicted", "range", "measured", "bound by", "VMEM", "HBM", "configuration"]
        rows = [headings, *map(_row, self[:_SHOWN])]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        if len(self) > _SHOWN:
            lines.append(f"and {len(self) - _SHOWN} more")
        for kind, count in collections.Counter(rejection.kind for rejection in self.rejected).items():
            first = next(rejection for rejection in self.rejected if rejection.kind == kind)
            lines.append(f"{count} dropped ({kind}), such as {describe(first.config)}: {first.reason}")
        return "\n".join([*lines, *self.caveats])

    def _repr_html_(self) -> str:
        return lazy_names.resolve("render_ranking")(self)


def describe(config: Mapping[str, object]) -> str:
    """Formats a configuration as keyword arguments: "rows=8, cols=128"."""
    return ", ".join(f"{name}={value!r}" for name, value in config.items())


def _row(candidate: Candidate) -> list[str]:
    estimate = candidate.estimate
    return [
        _time(candidate.seconds),
        likely_range(estimate),
        _time(candidate.measured_seconds),
        bound_of(estimate, estimate),
        f"{candidate.vmem_bytes / 2**20:.1f} MiB" if estimate.kernels else "",
        "" if is_one_kernel(estimate) else size(candidate.peak_hbm_bytes),
        describe(candidate.config),
    ]


def _time(seconds: float | None) -> str:
    """Formats a time. Short ones are all in microseconds, so that close candidates can be compared."""
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.1f} µs" if seconds < 0.01 else duration(seconds)
