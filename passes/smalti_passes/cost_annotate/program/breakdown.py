"""Breaks a program's cost down by line, call site, scope, phase and collective, and its peak memory by line."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from smalti.cost import PHASES, Collective, Cost, LineCost, Live
from smalti.cost.wording import array_type
from smalti_passes.cost_annotate.call_sites import call_sites
from smalti_passes.cost_annotate.program.graph import HloNode, HloValue
from smalti_passes.cost_annotate.program.memory import HbmUsage
from smalti_passes.cost_annotate.program.sources import OpOrigin, OpSources
from smalti_passes.cost_annotate.program.timing import Term, total_of

ShapeOf: TypeAlias = Callable[[HloValue], tuple[int, ...]]
"""Returns the shape of an array on one device."""
_LINKS = "interconnect"
_RESULTS = "room for the results"


class CostBreakdown:
    """The cost of a program, summed in each of the ways that an `Estimate` gives it."""

    def __init__(self, terms: Iterable[Term], sources: OpSources) -> None:
        grouped = collections.defaultdict[OpOrigin, list[Term]](list)
        self._transfers = collections.defaultdict[HloNode, list[Term]](list)
        self._sources = sources
        self._ops: dict[tuple[str, int], dict[str, None]] = {}
        for term in terms:
            node = term[0]
            origin = sources.origin(node)
            grouped[origin].append(term)
            self._ops.setdefault(origin.source[:2], {})[node.name] = None
            if node.counts.transfer:
                self._transfers[node].append(term)
        self._costs = {origin: total_of(group) for origin, group in grouped.items()}

    def total(self) -> Cost:
        return Cost.total((cost, 1) for cost in self._costs.values())

    def lines(self) -> tuple[LineCost, ...]:
        """Returns the cost of each source line, slowest first."""
        grouped = collections.defaultdict(list)
        for origin, cost in self._costs.items():
            grouped[origin.source[:2]].append((cost, 1))
        lines = (
            LineCost.of(Cost.total(group), file=file, line=line, ops=tuple(self._ops[file, line]))
            for (file, line), group in grouped.items()
        )
        return tuple(sorted(lines, key=lambda line: -line.seconds))

    def call_sites(self) -> tuple[LineCost, ...]:
        """Returns the cost of each line that calls a shared function, slowest first."""
        return call_sites((origin.stack, cost, 1) for origin, cost in self._costs.items())

    def scopes(self) -> dict[str, Cost]:
        """Returns the cost of each named scope, which includes the scopes inside it."""
        grouped = collections.defaultdict(list)
        for origin, cost in self._costs.items():
            for scope in itertools.accumulate(filter(None, origin.source.scope.split("/")), "{}/{}".format):
                grouped[scope].append((cost, 1))
        return {scope: Cost.total(group) for scope, group in grouped.items()}

    def phases(self) -> dict[str, Cost]:
        """Returns the cost of each of `PHASES`. A program with no gradient is all one forward pass."""
        has_gradient = any(origin.phase != "other" for origin in self._costs)
        grouped: dict[str, list[tuple[Cost, int]]] = {phase: [] for phase in PHASES}
        for origin, cost in self._costs.items():
            grouped[origin.phase if has_gradient else "forward"].append((cost, 1))
        return {phase: Cost.total(group) for phase, group in grouped.items()}

    def collectives(self, shape_of: ShapeOf) -> tuple[Collective, ...]:
        """Returns the collectives, the most exposed first. Those that differ only in their place in time are one."""
        grouped = collections.defaultdict[Collective, list[Term]](list)
        for node, terms in self._transfers.items():
            if node.counts.transfer.kind and node.counts.transfer.axes:
                grouped[self._collective(node, shape_of)] += terms
        found = []
        for collective, terms in grouped.items():
            runs = [term for term in terms if _LINKS in term[1].unit_seconds]
            alone, count = total_of(runs), sum(times for *_, times in runs)
            seconds = alone.seconds + alone.unit_seconds.get(_LINKS, 0.0)
            exposed = total_of(terms).seconds
            found.append(dataclasses.replace(collective, count=count, seconds=seconds, exposed_seconds=exposed))
        return tuple(sorted(found, key=lambda each: (-each.exposed_seconds, -each.seconds)))

    def _collective(self, node: HloNode, shape_of: ShapeOf) -> Collective:
        """Describes a collective, without its count and its times."""
        file, line, _ = self._sources(node)
        array = max((*node.operands, *node.results), key=lambda value: value.bytes)
        return Collective(
            kind=node.name.rpartition(".")[2].removesuffix("-start").replace("-", "_"),
            shape=shape_of(array),
            dtype=array.type.dtype,
            axes=node.counts.transfer.axes,
            file=file,
            line=line,
            bytes=node.counts.transfer.size,
        )


def live_at_peak(
    usage: HbmUsage, names: Mapping[HloValue, str], sources: OpSources, shape_of: ShapeOf
) -> tuple[Live, ...]:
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
        kind = array_type(largest.type.dtype, shape_of(largest))
        size = sum(value.bytes for value in values)
        found.append(Live(name=name, file=file, line=line, largest=kind, arrays=len(values), bytes=size))
    if (rest := usage.peak - sum(live.bytes for live in found)) > 0:
        found.append(Live(name=_RESULTS, arrays=0, bytes=rest))
    return tuple(sorted(found, key=lambda live: -live.bytes))


def argument_of(leaf: str) -> str:
    """Returns the argument that a pytree leaf belongs to: `state` for `state.params['w']`."""
    return leaf.partition("[")[0].partition(".")[0] or leaf
