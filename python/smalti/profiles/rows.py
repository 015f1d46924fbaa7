"""Sums measured and predicted times by op, kernel and scope."""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from smalti.cost import Cost, Estimate, KernelCost
from smalti.cost.scopes import scope_of
from smalti.profiles.records import ProfiledOp


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparedTime:
    """The measured and the predicted time of an op, a kernel, a scope or a program, over the whole profile.

    Attributes:
        predicted: None if nothing in it has a prediction.
        unpredicted: The part of `measured` that has no prediction, which `gap` and `ratio` leave out.
        calls: How often it ran. For a scope, how often its ops did.
        bound: The resource that is predicted to limit it.
    """

    name: str
    measured: float
    predicted: float | None
    unpredicted: float = 0.0
    calls: int = 1
    bound: str | None = None
    module: str = ""
    source: str = ""

    @property
    def gap(self) -> float | None:
        """The measured seconds less the predicted."""
        return None if self.predicted is None else self.measured - self.unpredicted - self.predicted

    @property
    def ratio(self) -> float | None:
        """The predicted time over the measured."""
        covered = self.measured - self.unpredicted
        return None if self.predicted is None or covered <= 0 else self.predicted / covered


def summed(name: str, ops: Sequence[ProfiledOp], costs: Mapping[ProfiledOp, Cost]) -> ComparedTime:
    """Returns the row for some ops, given the cost of one call of those that have a prediction."""
    terms = [(costs[op], op.calls) for op in ops if op in costs]
    total = Cost.total(terms)
    return ComparedTime(
        name=name,
        measured=sum(op.device_seconds for op in ops),
        predicted=total.seconds if terms else None,
        unpredicted=sum(op.device_seconds for op in ops if op not in costs),
        calls=sum(op.calls for op in ops),
        bound=total.bound,
        module=_shared(op.module for op in ops),
        source=_shared(op.source for op in ops),
    )


def with_cost(row: ComparedTime, cost: Cost, runs: int) -> ComparedTime:
    """Returns a row with a prediction for the whole of it."""
    return dataclasses.replace(row, predicted=cost.seconds * runs, unpredicted=0.0, bound=cost.bound)


def by_gap(rows: Iterable[ComparedTime]) -> tuple[ComparedTime, ...]:
    """Puts the largest gaps first, and then the rows without a prediction, slowest first."""
    return tuple(sorted(rows, key=lambda row: (row.gap is None, -abs(row.measured if row.gap is None else row.gap))))


def by_scope(ops: Iterable[ProfiledOp]) -> dict[str, list[ProfiledOp]]:
    """Groups ops by `jax.named_scope`. A scope includes those inside it."""
    groups = collections.defaultdict(list)
    for op in ops:
        names = filter(None, scope_of([op.scope]).split("/"))
        for scope in itertools.accumulate(names, "{}/{}".format):
            groups[scope].append(op)
    return groups


def by_kernel(ops: Iterable[ProfiledOp], program: Estimate | None) -> dict[str, list[ProfiledOp]]:
    """Groups the calls of kernels, under the program's name for each kernel if it has one.

    XLA names a call after its kernel if that was given a name. Other calls are matched by their source line, or by
    being the only ones left.
    """
    kernels = program.kernels if program else ()
    by_name = {_as_in_hlo(kernel.name): kernel.name for kernel in kernels}
    by_line = {_line(f"{kernel.file}:{kernel.line}"): kernel.name for kernel in kernels}
    groups = collections.defaultdict(list)
    for op in ops:
        if op.is_kernel:
            last_scope = _as_in_hlo(scope_of([op.scope]).rpartition("/")[2])
            name = by_name.get(op.stem) or by_name.get(last_scope) or by_line.get(_line(op.source))
            groups[name or op.stem].append(op)
        elif not op.hlo and op.stem in by_name:
            groups[by_name[op.stem]].append(op)
    unknown, unused = groups.keys() - by_name.values(), set(by_name.values()) - groups.keys()
    if len(unknown) == len(unused) == 1:
        groups[unused.pop()] = groups.pop(unknown.pop())
    return groups


def mean_call(kernels: Sequence[KernelCost]) -> Cost:
    """Returns the mean time of one call of kernels that share a name."""
    calls = [max(kernel.calls, 1) for kernel in kernels]
    total = Cost.total(zip(kernels, calls, strict=True))
    busy = {unit: seconds / sum(calls) for unit, seconds in total.unit_seconds.items()}
    return Cost(seconds=total.seconds / sum(calls), unit_seconds=busy)


def _as_in_hlo(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _line(source: str) -> str:
    """Drops the folder, since the profile was recorded on another machine."""
    return os.path.basename(source)


def _shared(values: Iterable[str]) -> str:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else ""
