"""Sums the costs of a compiled program by XLA's instructions, which are the ops that a profile lists."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from smalti.cost import InstructionCost
from smalti_passes.cost_annotate.program.compiled import CompiledGraph
from smalti_passes.cost_annotate.program.graph import HloBlock
from smalti_passes.cost_annotate.program.sources import OpSources
from smalti_passes.cost_annotate.program.timing import Tally, Term, total_of


def instruction_costs(
    graph: CompiledGraph, terms: Iterable[Term], tally: Tally, sources: OpSources
) -> dict[str, InstructionCost]:
    """Returns the mean cost of one run of each instruction that has a cost."""
    runs = collections.Counter[str]()
    for block, times in tally.items():
        if isinstance(block, HloBlock):
            runs.update(dict.fromkeys(map(graph.name_of, block.nodes), times))
    grouped = collections.defaultdict[str, list[Term]](list)
    for term in terms:
        grouped[graph.name_of(term[0])].append(term)
    found = {}
    for name, own in grouped.items():
        if name and runs[name]:
            where = sources(max(own, key=lambda term: term[1].seconds)[0])
            figures = {key: _divided(figure, runs[name]) for key, figure in vars(total_of(own)).items()}
            found[name] = InstructionCost(**figures, runs=runs[name], **where._asdict())
    return found


def _divided(figure: float | Mapping[str, float], runs: int) -> Any:
    if isinstance(figure, Mapping):
        return {name: _divided(part, runs) for name, part in figure.items()}
    return figure // runs if isinstance(figure, int) else figure / runs
