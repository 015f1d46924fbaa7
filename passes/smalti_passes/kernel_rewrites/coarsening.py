"""Coarsens a kernel's grid: several steps become one, with blocks that are as many times larger.

Along each axis the body's ops are widened if they can be. Otherwise the old body runs in a loop, on views of the larger
blocks, and its index along the axis becomes `factor * outer + inner`.
"""

import contextlib
from collections.abc import Mapping, Sequence

from jaxlib.mlir import ir

from smalti.framework import Builder
from smalti.mosaic.graph import Value
from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable, Rewrite, listed
from smalti_passes.kernel_rewrites.editing import add_loop, entry, i32, redirect, resized, sliced, terminator
from smalti_passes.kernel_rewrites.growth import Growth, grow, growths_for
from smalti_passes.kernel_rewrites.independence import carried_scratch, check_grid_can_change
from smalti_passes.kernel_rewrites.widening import widen


def coarsen(original: CalledKernel, factors: Sequence[int], widens: bool = True) -> Rewrite:
    """Makes one step of `factors[axis]` steps along each axis. Without `widens`, it only adds loops."""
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
    if looped:
        called = _add_loops(called.copy(), looped)
    ways = (
        f"{factor} along axis {axis} ({'in a loop' if axis in looped else 'widened'})"
        for axis, factor in wanted.items()
    )
    change = f"coarsened the grid from {_tuple(original.grid)} to {_tuple(called.grid)}, by {listed([*ways])}"
    return Rewrite(called, change, _recipe(original, called, wanted, looped), original.function.location)


def _add_loops(called: CalledKernel, factors: Mapping[int, int]) -> CalledKernel:
    """Puts the body in a nest of loops, one for each axis."""
    growths = growths_for(called, factors)
    copies = _scratch_copies(called, factors)
    grow(called, factors, growths)
    *body, end = called.graph.body.ops
    b, counters = Builder(end.ir), {}
    for axis, factor in factors.items():
        index, size = called.graph.body.arguments[axis], called.grid[axis] or 0
        first = b("muli", index.ir, factor)
        stop = b("minsi", b("subi", size, first), factor) if size % factor else i32(b, factor)
        loop = add_loop(b, i32(b, 0), stop, i32(b, 1))
        b, counters[axis] = Builder(terminator(loop)), loop.arguments[0]
        redirect(index, b("addi", first, counters[axis]))
    for ref in dict.fromkeys(growth.ref for growth in growths):
        own = (growth for growth in growths if growth.ref is ref)
        starts = {one.dimension: _start(b, one, counters[one.axis], factors[one.axis]) for one in own}
        redirect(ref.argument, sliced(b, ref.argument.ir, starts, ref.shape))
    for buffer, axes in copies.items():
        buffer.ir.set_type(resized(buffer.ir.type, [*(factors[axis] for axis in axes), *buffer.type.shape]))
        redirect(buffer, entry(b, buffer.ir, [counters[axis] for axis in axes]))
    for op in body:
        op.ir.move_before(b.before)
    return called.edited()


def _scratch_copies(called: CalledKernel, factors: Mapping[int, int]) -> dict[Value, list[int]]:
    """Returns the scratch buffers that need a copy for each inner step along some axes, with those axes.

    A loop keeps the order of the steps only if no later axis is left in the grid.
    """
    copies: dict[Value, list[int]] = {}
    for axis in factors:
        if any(factors.get(later, 1) != called.grid[later] for later in range(axis + 1, len(called.grid))):
            for buffer in carried_scratch(called, axis):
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
