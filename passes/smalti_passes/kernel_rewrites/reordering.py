"""Changes the order of a grid's axes, so that a large operand's block changes less often."""

from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable, Rewrite
from smalti_passes.kernel_rewrites.editing import redirect, set_grid
from smalti_passes.kernel_rewrites.independence import carried_scratch, check_grid_can_change


def reorder(original: CalledKernel, order: Sequence[int]) -> Rewrite:
    """Makes the old axis `order[n]` the grid's axis n. All axes up to the last that moves must be independent.

    Any of those may then be parallel, so `dimension_semantics` stays as it is, with its parallel axes first.
    """
    grid, order = original.grid, tuple(order)
    if sorted(order) != list(range(len(grid))):
        raise NotApplicable(original.function, f"{order} is not an order of the grid's {len(grid)} axes")
    moved = [new for new, old in enumerate(order) if new != old]
    if not moved:
        raise NotApplicable(original.function, "the axes are in that order already")
    check_grid_can_change(original)
    for axis in range(moved[-1] + 1):
        if grid[axis] is None:
            raise NotApplicable(original.function, f"the size of axis {axis} is an operand of the call")
        if grid[axis] != 1:
            carried_scratch(original, axis)

    called = original.copy()
    for graph in (called.graph, *called.index_maps):
        for new in moved:
            redirect(graph.body.arguments[order[new]], graph.body.arguments[new].ir)
        for op in graph.ops:
            if op.name == "tpu.iteration_bound":
                op.ir.attributes["dim"] = ir.Attribute.parse(f"{order.index(op.integer('dim'))} : i32")
    set_grid(called, [grid[old] for old in order])
    recipe = f"list the axes in the order {order} in the grid and in each index map's parameters"
    if any(original.graph.body.arguments[axis].uses for axis in moved):
        recipe += ", and renumber pl.program_id to match"
    return Rewrite(called.edited(), f"reordered the grid's axes to {order}", recipe, original.function.location)
