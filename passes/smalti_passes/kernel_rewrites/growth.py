"""Finds how each block must grow to serve several steps along an axis of the grid, and changes the grid to match."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.framework import Builder
from smalti.mosaic.analysis import Dmas
from smalti_passes.kernel_rewrites.called import ACCESSES, BlockedRef, CalledKernel, NotApplicable, users_of
from smalti_passes.kernel_rewrites.editing import i32, scaled, set_block_shape, set_grid
from smalti_passes.kernel_rewrites.independence import is_independent


class Growth(NamedTuple):
    """Says that one dimension of a block grows to hold `parts` of the old blocks.

    Consecutive steps along `axis` take the parts in turn, `factor // parts` steps for each. An index map `i // 2` gives
    2 parts for a factor of 4. With `descends` they start at the last part.
    """

    ref: BlockedRef
    axis: int
    dimension: int
    parts: int
    descends: bool


def growths_for(called: CalledKernel, factors: Mapping[int, int]) -> list[Growth]:
    """Returns how the blocks grow if `factors[axis]` steps become one. Raises NotApplicable if they cannot."""
    growths = [growth for axis, factor in factors.items() for growth in growths_along(called, axis, factor)]
    if len({(growth.ref, growth.dimension) for growth in growths}) < len(growths):
        raise NotApplicable(called.function, "two of the axes move a block along the same dimension")
    return growths


def growths_along(called: CalledKernel, axis: int, factor: int) -> list[Growth]:
    """Returns how the blocks grow if `factor` steps along one axis become one, or raises NotApplicable."""
    size = called.grid[axis]
    if size is None or factor > size:
        raise NotApplicable(called.function, f"axis {axis} is not known to have {factor} steps")
    if axis == 0 and called.is_split and size % (called.chip.cores * factor) and not is_independent(called, axis):
        raise NotApplicable(called.function, f"a factor of {factor} would move steps of axis 0 to another core")
    return [growth for ref in called.refs if (growth := growth_of(called, ref, axis, factor))]


def growth_of(called: CalledKernel, ref: BlockedRef, axis: int, factor: int) -> Growth | None:
    """Returns how one block grows, or None if it stays as it is. Raises NotApplicable if it cannot serve the steps."""
    moving = [at for at, index in enumerate(ref.indices) if axis in ref.steps.axes(index)]
    found = [growth for at in moving if (growth := _growth(ref, axis, at, factor)).parts > 1]
    if len(found) > 1:
        raise NotApplicable(ref.steps.function, f"{ref.name} moves in two dimensions along axis {axis}")
    for growth in found:
        check_block(called, ref, growth.dimension, ref.shape[growth.dimension] * growth.parts)
    return next(iter(found), None)


def grow(called: CalledKernel, factors: Mapping[int, int], growths: Sequence[Growth]) -> None:
    """Divides the grid by the factors, and enlarges the blocks. The caller must make the body fit."""
    grid = list(called.grid)
    for axis, factor in factors.items():
        grid[axis] = math.ceil((grid[axis] or 0) / factor)
    set_grid(called, grid)
    for growth in growths:
        set_block_shape(called, growth.ref, scaled(growth.ref.argument.ir.type.shape, growth.dimension, growth.parts))
    for graph in (called.graph, *called.index_maps):
        for op in graph.ops:
            if op.name == "tpu.iteration_bound" and op.integer("dim") in factors:
                op.result.ir.replace_all_uses_with(i32(Builder(op.ir), called.grid[op.integer("dim")] or 0))
    for graph in called.index_maps:
        own = {growth.dimension: growth for growth in growths if growth.ref.index_map is graph}
        end = graph.body.ops[-1]
        # A map that returns an index as it is stays as it is.
        kept = {at for at, growth in own.items() if end.operands[at] is graph.body.arguments[growth.axis]}
        for axis, factor in factors.items():
            index = graph.body.arguments[axis]
            if uses := [(user, at) for user, at in index.uses if user is not end or at not in kept]:
                first = Builder(graph.body.ops[0].ir)("muli", index.ir, factor)
                for user, at in uses:
                    user.ir.operands[at] = first
        for at in sorted(own.keys() - kept):
            end.ir.operands[at] = Builder(end.ir)("divsi", end.ir.operands[at], own[at].parts)


def _growth(ref: BlockedRef, axis: int, dimension: int, factor: int) -> Growth:
    """Checks, for every step of the grid, that each group of `factor` steps takes the parts of one larger block."""
    table = ref.steps[ref.indices[dimension]]
    if table is None or ref.spec.padding is not None:
        why = "counts elements" if table is not None else "is not known before the kernel runs"
        raise NotApplicable(ref.steps.function, f"the index of {ref.name} along axis {axis} {why}")
    table = np.moveaxis(table, axis, -1)
    start, stop = table[(0,) * (table.ndim - 1)][[0, factor - 1]].tolist()
    parts, descends = abs(stop - start) + 1, stop < start
    steps = np.arange(table.shape[-1])
    part = steps % factor * parts // factor
    expected = table[..., steps - steps % factor] // parts * parts + (parts - 1 - part if descends else part)
    if factor % parts or table.min() < 0 or not np.array_equal(table, expected):
        reason = f"{factor} steps along axis {axis} do not take adjacent, aligned blocks of {ref.name}"
        raise NotApplicable(ref.steps.function, reason)
    if parts > 1 and len(steps) % factor:
        limit = ref.array[dimension] if ref.array else None
        if descends or limit is None or (table[..., -1].min() + 1) * ref.shape[dimension] < limit:
            reason = f"{factor} does not divide axis {axis}, and its last block may not be the last of {ref.name}"
            raise NotApplicable(ref.steps.function, reason)
    return Growth(ref, axis, dimension, parts, descends)


def check_block(called: CalledKernel, ref: BlockedRef, dimension: int, size: int) -> None:
    """Raises NotApplicable unless Pallas would accept a block of this size, and each use of it ends with its step."""
    chip, from_end = called.chip, len(ref.shape) - dimension
    for op in users_of(ref.argument):
        if op.name not in ACCESSES and op not in Dmas.of(called.graph).waits and op not in Dmas.of(called.graph).starts:
            raise NotApplicable(op.ir, f"'{op.name}' uses the block of {ref.name}")
    if len(ref.shape) == 1:
        is_legal = size % (chip.sublanes * chip.lanes) == 0 or (
            size.bit_count() == 1 and size * ref.argument.bits >= 32 * chip.lanes
        )
    else:
        is_legal = size % {1: chip.lanes, 2: chip.sublanes}.get(from_end, 1) == 0
    if not is_legal and not (ref.array and ref.array[dimension] == size):
        raise NotApplicable(called.function, f"a block of {ref.name} cannot have a size of {size} there")
