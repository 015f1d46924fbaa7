"""Limits on a program's predicted time and memory, and on how much slower it may get."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from smalti.cost import Estimate
from smalti.cost.wording import duration, size

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9}
_BYTES = {
    "b": 1.0,
    **{f"{prefix}b": 1000.0**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)},
}
_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(\D*)")
_ROUNDING = 1 + 1e-9
"""Two sums of the same times may differ by this factor."""


class Failure(NamedTuple):
    """A reason to fail a CI job. Its `kind` is "rejected", "values", "time", "memory" or "regression"."""

    kind: str
    message: str


@dataclasses.dataclass(frozen=True, init=False)
class Budget:
    """Limits on an estimate. Each is a number, a text with a unit, or None: `Budget(time="100us", vmem=8 << 20)`.

    Attributes:
        time: The longest predicted time, in seconds.
        vmem: The most VMEM for any one kernel, in bytes.
        hbm: The most HBM in use at one time, in bytes.
        regression: How much the predicted time may grow over an older version's: 0.05, or "5%".
    """

    time: float | None
    vmem: float | None
    hbm: float | None
    regression: float | None

    def __init__(
        self,
        *,
        time: float | str | None = None,
        vmem: float | str | None = None,
        hbm: float | str | None = None,
        regression: float | str | None = None,
    ) -> None:
        vars(self).update(
            time=_limit(time, _SECONDS, "a time such as 100us or 1.5ms"),
            vmem=_limit(vmem, _BYTES, "a size such as 8MiB"),
            hbm=_limit(hbm, _BYTES, "a size such as 12GiB"),
            regression=_limit(regression, {"%": 0.01}, "a percentage such as 5%"),
        )

    def failures(self, new: Estimate, old: Estimate | None = None) -> list[Failure]:
        """Returns the limits that `new` breaks. That on regression applies only if there is an `old`."""
        found = []
        if self.time is not None and new.seconds > self.time:
            message = f"the predicted time, {duration(new.seconds)}, is over the budget of {duration(self.time)}"
            found.append(Failure("time", message))
        if self.vmem is not None and new.vmem_bytes > self.vmem:
            name = max(new.kernels, key=lambda kernel: kernel.vmem_bytes).name
            message = f"{name} needs {size(new.vmem_bytes)} of VMEM, over the budget of {size(self.vmem)}"
            found.append(Failure("memory", message))
        if self.hbm is not None and new.peak_hbm_bytes > self.hbm:
            message = f"the peak HBM, {size(new.peak_hbm_bytes)}, is over the budget of {size(self.hbm)}"
            found.append(Failure("memory", message))
        if self.regression is not None and old and new.seconds > old.seconds * (1 + self.regression) * _ROUNDING:
            growth = f"from {duration(old.seconds)} to {duration(new.seconds)}"
            message = f"the predicted time went {growth}, over the budget of +{100 * self.regression:g}%"
            found.append(Failure("regression", message))
        return [Failure(kind, f"on {new.target}, {message}") for kind, message in found]


def _limit(given: float | str | None, units: Mapping[str, float], example: str) -> float | None:
    """Reads a limit. A text needs its unit, since a limit in the wrong unit might never be reached."""
    if given is None:
        return None
    if isinstance(given, str):
        found = _QUANTITY.fullmatch(given.strip().lower())
        if found and found[2] in units:
            return float(found[1]) * units[found[2]]
    elif given >= 0:
        return float(given)
    raise ValueError(f"the budget {str(given)[:60]!r} is not {example}")
