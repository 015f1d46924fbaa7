"""Breaks a program's cost down by source line and by named scope, and its peak memory by source line."""

import collections
import itertools
from collections.abc import Iterable, Mapping

from smalti.cost import Cost, LineCost, Live
from smalti_passes.cost_annotate.program.graph import HloValue
from smalti_passes.cost_annotate.program.memory import HbmUsage
from smalti_passes.cost_annotate.program.sources import OpSource, OpSources
from smalti_passes.cost_annotate.program.timing import Term, total_of

_RESULTS = "room for the results"


class CostBreakdown:
    """The cost of a program, summed by source line and `jax.named_scope`."""

    def __init__(self, terms: Iterable[Term], sources: OpSources) -> None:
        grouped = collections.defaultdict[OpSource, list[Term]](list)
        self._ops: dict[tuple[str, int], dict[str, None]] = {}
        for term in terms:
            node = term[0]
            source = sources(node)
            grouped[source].append(term)
            self._ops.setdefault(source[:2], {})[node.name] = None
        self._costs = {source: total_of(group) for source, group in grouped.items()}

    def total(self) -> Cost:
        return Cost.total((cost, 1) for cost in self._costs.values())

    def lines(self) -> tuple[LineCost, ...]:
        """Returns the cost of each source line, slowest first."""
        grouped = collections.defaultdict(list)
        for source, cost in self._costs.items():
            grouped[source[:2]].append((cost, 1))
        lines = (
            LineCost.of(Cost.total(group), file=file, line=line, ops=tuple(self._ops[file, line]))
            for (file, line), group in grouped.items()
        )
        return tuple(sorted(lines, key=lambda line: -line.seconds))

    def scopes(self) -> dict[str, Cost]:
        """Returns the cost of each named scope, which includes the scopes inside it."""
        grouped = collections.defaultdict(list)
        for source, cost in self._costs.items():
            for scope in itertools.accumulate(filter(None, source.scope.split("/")), "{}/{}".format):
                grouped[scope].append((cost, 1))
        return {scope: Cost.total(group) for scope, group in grouped.items()}


def live_at_peak(usage: HbmUsage, names: Mapping[HloValue, str], sources: OpSources) -> tuple[Live, ...]:
    """Returns what is in HBM at the peak, largest first. The leaves of one argument count together."""
    grouped = collections.defaultdict[tuple[str, str, int], list[HloValue]](list)
    for value in filter(lambda value: value.bytes, usage.live):
        if value.node:
            file, line, _ = sources(value.node)
            grouped["", file, line].append(value)
        else:
            grouped[argument_of(names.get(value, "carried")), "", 0].append(value)
    found = []
    for (name, file, line), values in grouped.items():
        largest = max(values, key=lambda value: value.bytes)
        if name:
            name = f"argument {name}"
        elif largest.node:
            name = largest.node.name
        kind = f"{largest.type.dtype}[{','.join(map(str, largest.type.shape))}]"
        size = sum(value.bytes for value in values)
        found.append(Live(name=name, file=file, line=line, largest=kind, arrays=len(values), bytes=size))
    if (rest := usage.peak - sum(live.bytes for live in found)) > 0:
        found.append(Live(name=_RESULTS, arrays=0, bytes=rest))
    return tuple(sorted(found, key=lambda live: -live.bytes))


def argument_of(leaf: str) -> str:
    """Returns the argument that a pytree leaf belongs to: `state` for `state.params['w']`."""
    return leaf.partition("[")[0].partition(".")[0] or leaf
