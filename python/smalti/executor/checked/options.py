"""Holds the settings of one checked run."""

import dataclasses
from collections.abc import Collection

from smalti.executor.checked.races import MemoryAccess
from smalti.executor.checked.shadows import Source

RacingLoads = dict[tuple[int, int], list[tuple[MemoryAccess, MemoryAccess]]]
"""Pairs of a load and a write that races with it, by the load's core and its position among that core's accesses."""


@dataclasses.dataclass(frozen=True)
class CheckOptions:
    """What a checked run looks for.

    Attributes:
        waived: The kinds of fault to ignore.
        nans: Whether the first NaN is a fault.
        only: If set, the one source of undefined bits that is followed.
        racing: The loads that race in a kernel after its pipeline. One run fills this in, and the next reads it.
    """

    waived: Collection[str] = ()
    nans: bool = False
    only: Source | None = None
    racing: RacingLoads = dataclasses.field(default_factory=dict)
