"""Finds how often each loop, and so each block, runs."""

from smalti.mosaic.analysis.ranges import Ranges
from smalti.mosaic.graph import Graph, Op, Scope

UNKNOWN_TRIPS = 16
"""What a loop with an unknown trip count is taken to run, wherever a choice needs some number.

An estimate never uses this guess: it counts such a loop once, and lists it as an unknown.
"""

_UNBOUNDED = 1 << 30


class Loops:
    """Finds the trip counts of a function's loops. In a kernel with a grid of 4:

                                           trip_count   max_trips   expected_trips
    pl.loop(0, 10, step=4)                      3           3             3
    pl.loop(0, pl.program_id(0))              None          3             3
    pl.loop(0, length_ref[0]), a `while`      None        None      UNKNOWN_TRIPS
    """

    def __init__(self, graph: Graph) -> None:
        self._ranges = Ranges.of(graph)
        self._weights: dict[Scope, float] = {}

    @classmethod
    def of(cls, graph: Graph) -> "Loops":
        """Returns the analysis that all passes share for this graph."""
        return graph.cached(cls)

    def trip_count(self, loop: Op) -> int | None:
        """Returns how many iterations the loop has, if that is known and always the same."""
        if loop.name != "scf.for" or any(self._ranges[bound].constant is None for bound in loop.operands[:3]):
            return None
        return self._most_iterations(loop)

    def max_trips(self, loop: Op) -> int | None:
        """Returns the most iterations that the loop can have, or None if nothing but its counter's type limits them."""
        if loop.name != "scf.for":
            return None
        start, stop = (self._ranges[bound] for bound in loop.operands[:2])
        return self._most_iterations(loop) if stop.most - start.least < _UNBOUNDED else self.trip_count(loop)

    def expected_trips(self, loop: Op) -> int:
        """Returns the trip count, or else `UNKNOWN_TRIPS`, unless the loop is sure to be shorter."""
        if (trips := self.trip_count(loop)) is not None:
            return trips
        most = self.max_trips(loop)
        return UNKNOWN_TRIPS if most is None else min(most, UNKNOWN_TRIPS)

    def weight(self, scope: Scope) -> float:
        """Returns a rough guess at how often a block runs in each grid step, for comparing costs. It is at least 1.

        Each side of a branch counts in full, and a loop whose bounds are not constants counts `UNKNOWN_TRIPS` times.
        """
        if scope not in self._weights:
            owner = scope.owner
            outer = 1.0 if owner is None else self.weight(owner.scope)
            self._weights[scope] = outer * _loop_weight(owner) if owner and scope.is_loop else outer
        return self._weights[scope]

    def _most_iterations(self, loop: Op) -> int | None:
        start, stop, step = (self._ranges[bound] for bound in loop.operands[:3])
        if step.least <= 0 or loop.has("unsignedCmp"):
            return None
        return len(range(start.least, stop.most, step.least))


def _loop_weight(loop: Op) -> float:
    if loop.name == "scf.for":
        start, stop, step = (bound.constant for bound in loop.operands[:3])
        if start is not None and stop is not None and step:
            return max((stop - start) / step, 1)
    return UNKNOWN_TRIPS
