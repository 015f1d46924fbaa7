"""A program's cost by line and by scope, and its memory by line."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from smalti.cost import Cost, LineCost, Live
from smalti_passes.cost_annotate.program.graph import Value
from smalti_passes.cost_annotate.program.memory import Usage
from smalti_passes.cost_annotate.program.places import Place, Places
from smalti_passes.cost_annotate.program.timing import Term

_RESULTS = "room for the results"


class Breakdown:
    def __init__(self, terms: Iterable[Term], places: Places) -> None:
        grouped, self._ops = collections.defaultdict[Place, list[Any]](list), dict[tuple[str, int], dict[str, None]]()
        for node, cost, times in terms:
            grouped[place := places(node)].append((cost, times))
            self._ops.setdefault(place[:2], {})[node.name] = None
        self._costs = {place: Cost.total(group) for place, group in grouped.items()}

    def total(self) -> Cost:
        return Cost.total((cost, 1) for cost in self._costs.values())

    def lines(self) -> tuple[LineCost, ...]:
        grouped = collections.defaultdict(list)
        for place, cost in self._costs.items():
            grouped[place[:2]].append((cost, 1))
        lines = (
            LineCost.of(Cost.total(group), file=file, line=line, ops=tuple(self._ops[file, line]))
            for (file, line), group in grouped.items()
        )
        return tuple(sorted(lines, key=lambda line: -line.seconds))

    def scopes(self) -> dict[str, Cost]:
        """A scope has the cost of those inside it too."""
        grouped = collections.defaultdict(list)
        for place, cost in self._costs.items():
            for scope in itertools.accumulate(filter(None, place.scope.split("/")), "{}/{}".format):
                grouped[scope].append((cost, 1))
        return {scope: Cost.total(group) for scope, group in grouped.items()}


def live_at_peak(usage: Usage, names: Mapping[Value, str], places: Places) -> tuple[Live, ...]:
    """Largest first. The leaves of one argument go together."""
    grouped = collections.defaultdict[tuple[str, str, int], list[Value]](list)
    for value in filter(lambda value: value.bytes, usage.live):
        key = ("", *places(value.node)[:2]) if value.node else (argument_of(names.get(value, "carried")), "", 0)
        grouped[key].append(value)
    found = []
    for (name, file, line), values in grouped.items():
        largest = max(values, key=lambda value: value.bytes)
        name = f"argument {name}" if name else largest.node.name if largest.node else ""
        kind = f"{largest.type.dtype}[{','.join(map(str, largest.type.shape))}]"
        size = sum(value.bytes for value in values)
        found.append(Live(name=name, file=file, line=line, largest=kind, arrays=len(values), bytes=size))
    if (rest := usage.peak - sum(live.bytes for live in found)) > 0:
        found.append(Live(name=_RESULTS, arrays=0, bytes=rest))
    return tuple(sorted(found, key=lambda live: -live.bytes))


def argument_of(leaf: str) -> str:
    """JAX names a leaf by its path, as in `state.params['w']`."""
    return leaf.partition("[")[0].partition(".")[0] or leaf
