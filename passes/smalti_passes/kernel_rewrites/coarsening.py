"""Coarsens a kernel's grid: several steps become one, with blocks that are as many times larger.

Along each axis the body's ops are widened if they can be. Otherwise the old body runs in a loop, on views of the larger
blocks, and its index along the axis becomes `factor * outer + inner`. Each iteration of that loop may do several
independent steps, with their ops interleaved.
"""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.framework import Builder
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable, Rewrite, listed
from smalti_passes.kernel_rewrites.editing import add_loop, clone, entry, i32, redirect, resized, sliced, terminator
from smalti_passes.kernel_rewrites.growth import Growth, grow, growths_for
from smalti_passes.kernel_rewrites.independence import carried_scratch, check_grid_can_change, is_independent
from smalti_passes.kernel_rewrites.widening import widen

_ALLOCATIONS = ops_with(Trait.ALLOCATION)


def coarsen(original: CalledKernel, factors: Sequence[int], widens: bool = True, interleaves: int = 1) -> Rewrite:
    """Makes one step of `factors[axis]` steps along each axis.

    Without `widens`, it only adds loops. One of those does up to `interleaves` steps at a time, if any can.
    """
    if len(factors) != len(original.grid):
        raise NotApplicable(original.function, f"its grid has {len(original.grid)} axes, not {len(factors)}")
    check_grid_can_change(original)
    wanted = {axis: factor for axis, factor in enumerate(factors) if factor > 1}
    if not wanted:
        raise NotApplicable(original.function, "every factor is 1")
    called, looped = original, dict(wanted)
    for axis, factor in wanted.items() if widens else ():
        with contextlib.suppress(NotApplicable):  # The loop needs no more than this does, and reports what both lack.
            called = widen(called, axis, factor)
            del looped[axis]
    together = _steps_together(called, looped, interleaves)
    if looped:
        called = _add_loops(called.copy(), looped, together)
    means = dict.fromkeys(wanted, "widened") | dict.fromkeys(looped, "in a loop")
    means |= {axis: f"in a loop, {count} at a time" for axis, count in together.items()}
    ways = (f"{factor} along axis {axis} ({means[axis]})" for axis, factor in wanted.items())
    change = f"coarsened the grid from {_tuple(original.grid)} to {_tuple(called.grid)}, by {listed([*ways])}"
    recipe = _recipe(original, called, wanted, looped)
    for axis, count in together.items():
        recipe += (
            f"; write out {count} iterations of the loop for axis {axis}, inside the same pl.when where they agree"
        )
    return Rewrite(called, change, recipe, original.function.location)


def _steps_together(called: CalledKernel, factors: Mapping[int, int], most: int) -> dict[int, int]:
    """Returns at most one axis whose steps can be interleaved, with their number. Its index should decide little."""
    common = {axis: math.gcd(factor, called.grid[axis] or 0) for axis, factor in factors.items()}
    counts = {axis: max(one for one in range(1, most + 1) if common[axis] % one == 0) for axis in factors}
    for axis in sorted(factors, key=lambda axis: (len(called.graph.body.arguments[axis].uses), -counts[axis])):
        if counts[axis] > 1 and is_independent(called, axis):
            return {axis: counts[axis]}
    return {}


def _add_loops(called: CalledKernel, factors: Mapping[int, int], together: Mapping[int, int]) -> CalledKernel:
    """Puts the body in a nest of loops, one for each axis."""
    growths = growths_for(called, factors)
    copies = _scratch_copies(called, factors, together)
    grow(called, factors, growths)
    for buffer, axes in copies.items():
        buffer.ir.set_type(resized(buffer.ir.type, [*(factors[axis] for axis in axes), *buffer.type.shape]))
    *body, end = called.graph.body.ops
    b, firsts, counters = Builder(end.ir), {}, {}
    for axis, factor in factors.items():
        firsts[axis], size = b("muli", called.graph.body.arguments[axis].ir, factor), called.grid[axis] or 0
        stop = b("minsi", b("subi", size, firsts[axis]), factor) if size % factor else i32(b, factor)
        loop = add_loop(b, i32(b, 0), stop, i32(b, together.get(axis, 1)))
        b, counters[axis] = Builder(terminator(loop)), loop.arguments[0]

    def arguments(axes: Collection[int], counters: Mapping[int, ir.Value]) -> dict[Value, ir.Value]:
        """Returns what an inner step has in place of the kernel's arguments that change along these axes."""
        found = {called.graph.body.arguments[axis]: b("addi", firsts[axis], counters[axis]) for axis in axes}
        for ref in dict.fromkeys(growth.ref for growth in growths if growth.axis in axes):
            own = (growth for growth in growths if growth.ref is ref)
            starts = {one.dimension: _start(b, one, counters[one.axis], factors[one.axis]) for one in own}
            found[ref.argument] = sliced(b, ref.argument.ir, starts, ref.shape)
        for buffer, along in copies.items():
            if any(axis in axes for axis in along):
                found[buffer] = entry(b, buffer.ir, [counters[axis] for axis in along])
        return found

    first = arguments(factors, counters)
    others = [
        arguments([axis], counters | {axis: b("addi", counters[axis], more)})
        for axis, count in together.items()
        for more in range(1, count)
    ]
    for op in body:
        op.ir.move_before(b.before)
    for old, new in first.items():
        redirect(old, new)
    if others:
        _interleave(body, [{first[old]: new for old, new in step.items()} for step in others])
    return called.edited()


def _interleave(ops: Sequence[Op], steps: Sequence[dict[ir.Value, ir.Value]]) -> None:
    """Adds a copy of each op for further steps, whose own values `steps` holds. What they all share is done once.

    That includes a branch or a loop that goes the same way in all of them, so that they overlap inside it.
    """

    def differs(op: Op) -> bool:
        return any(operand in steps[0] for operand in op.ir.operands)

    for op in ops:
        passes_nothing = not op.results and not any(scope.ops[-1].operands for scope in op.regions)
        if op.regions and passes_nothing and not differs(op):
            for scope in op.regions:
                _interleave(scope.ops, steps)
        elif op.name in _ALLOCATIONS or any(map(differs, op.walk())):
            for values in steps:
                clone([op], values, op.ir)


def _scratch_copies(
    called: CalledKernel, factors: Mapping[int, int], together: Collection[int]
) -> dict[Value, list[int]]:
    """Returns the scratch buffers that need a copy for each inner step along some axes, with those axes.

    A loop keeps the order of the steps only if no later axis is left in the grid.
    """
    copies: dict[Value, list[int]] = {}
    for axis in factors:
        if axis in together:
            buffers = [buffer for buffer in called.scratch if buffer in called.written]
        elif any(factors.get(later, 1) != called.grid[later] for later in range(axis + 1, len(called.grid))):
            buffers = carried_scratch(called, axis)
        else:
            buffers = []
        for buffer in buffers:
            copies.setdefault(buffer, []).append(axis)
    return copies


def _start(b: Builder, growth: Growth, counter: ir.Value, factor: int) -> ir.Value:
    """Returns where the old block of an inner step starts in the larger one."""
    part = counter if growth.parts == factor else b("divsi", counter, factor // growth.parts)
    if growth.descends:
        part = b("subi", growth.parts - 1, part)
    return b("muli", part, growth.ref.shape[growth.dimension])


def _recipe(old: CalledKernel, new: CalledKernel, factors: Mapping[int, int], looped: Mapping[int, int]) -> str:
    """Returns how to coarsen the kernel in its Pallas source."""
    shapes = [
        one.type.shape for one in new.function.regions[0].blocks[0].arguments if isinstance(one.type, ir.ShapedType)
    ]
    names = {ref.argument: f"the block of {ref.name}" for ref in old.refs}
    names |= {buffer: f"scratch {number}" for number, buffer in enumerate(old.scratch)}
    buffers = (one for one in old.graph.body.arguments if isinstance(one.ir.type, ir.ShapedType))
    pairs = zip(buffers, map(tuple, shapes), strict=True)
    settings = [f"{names[buffer]} to {shape}" for buffer, shape in pairs if shape != buffer.type.shape]
    steps = [f"set {listed([f'the grid to {_tuple(new.grid)}', *settings])}"]
    if looped:
        nest = " and ".join(f"pl.loop(0, {factor})" for factor in looped.values())
        steps.append(f"run the old body in {nest}, on its part of each, as ref.at[pl.ds(...)]")
    for axis, factor in factors.items():
        if old.graph.body.arguments[axis].uses:
            steps.append(f"use {factor} * pl.program_id({axis}) plus the part's number where the body used that index")
    return "; ".join(steps)


def _tuple(grid: Sequence[int | None]) -> str:
    return str(tuple(grid)).replace("None", "?")
