"""Tells whether a kernel has to be executed, or whether its tables already say all that it does."""

from collections.abc import Sequence

from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.call import Operand
from smalti_passes.cost_annotate.kernel.evaluator import Evaluator
from smalti_passes.cost_annotate.kernel.grid import Contents, Grid
from smalti_passes.cost_annotate.kernel.static_costs import StaticCosts


def needs_a_run(static: StaticCosts, operands: Sequence[Operand], contents: Contents, chip: Target) -> bool:
    """Returns whether the evaluator has to guess or runs out of fuel, even with the values of all operands."""
    assumptions = Assumptions()
    grid = Grid(static.kernel, static.graph, operands, contents, chip, "", assumptions)
    body = Evaluator(static.graph, grid.sizes, assumptions, grid.control)
    grid.tally(body)
    return assumptions.has_guesses or body.fuel < 0
