"""Gives any pass or plugin facts about a function's integers, loops, memory and DMAs.

Each analysis is kept on the graph, and the graph in the pipeline's cache, so passes share them:

    graph = self.analysis(Graph, function)
    Ranges.of(graph)[index]                    # Interval(least=0, most=56, multiple=8)
    Loops.of(graph).trip_count(loop)           # 8, or None
    Dmas.of(graph).in_flight(store, store.ref)
    any(may_alias(ref, load.ref) for ref in writes(op))
"""

from smalti.mosaic.analysis.divisibility import Prover, congruence, is_proven_multiple
from smalti.mosaic.analysis.dmas import Dmas
from smalti.mosaic.analysis.effects import is_plain_access, may_alias, may_overlap, reads, writes, written_buffers
from smalti.mosaic.analysis.equality import EqualValues
from smalti.mosaic.analysis.intervals import Interval
from smalti.mosaic.analysis.loops import UNKNOWN_TRIPS, Loops
from smalti.mosaic.analysis.ranges import Ranges
from smalti.mosaic.analysis.steps import FirstUse, StepValues, first_use

__all__ = [
    "UNKNOWN_TRIPS",
    "Dmas",
    "EqualValues",
    "FirstUse",
    "Interval",
    "Loops",
    "Prover",
    "Ranges",
    "StepValues",
    "congruence",
    "first_use",
    "is_plain_access",
    "is_proven_multiple",
    "may_alias",
    "may_overlap",
    "reads",
    "writes",
    "written_buffers",
]
