"""Keeps whole arrays in VMEM, so that a grid can be coarsened whatever its index maps are.

A block whose index comes from a table, or jumps about, cannot grow to hold the blocks of a few steps. It can grow to
the whole dimension. The body then evaluates the old index map itself, and works on a view:

    BlockSpec((8, 128), lambda i, table: (table[i], 0))   becomes   BlockSpec((4096, 128), lambda i, table: (0, 0))
    x[...]                                                          x.at[pl.ds(8 * table[pl.program_id(0)], 8)][...]
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxlib.mlir import ir

from smalti.framework import Builder
from smalti.framework.values import element_of, shape_of
from smalti_passes.kernel_rewrites.called import BlockedRef, CalledKernel, NotApplicable, Rewrite, listed
from smalti_passes.kernel_rewrites.editing import (
    add_branch,
    add_scratch,
    clone,
    i32,
    redirect,
    resized,
    set_block_shape,
    sliced,
)
from smalti_passes.kernel_rewrites.growth import check_block, growth_of
from smalti_passes.kernel_rewrites.independence import check_copies_can_move, is_safe_alias

_Extents = dict[BlockedRef, dict[int, int]]
"""For some blocks, the new size of each dimension that becomes whole."""


def keep_resident(original: CalledKernel, room: float = math.inf) -> Rewrite | None:
    """Makes blocks whole where they keep steps from being merged, with at most `room` more bytes.

    Returns None if no block is in the way.
    """
    check_copies_can_move(original)
    if all(size == 1 for size in original.grid) or not (extents := _choose(original, room)):
        return None
    called = original.copy()
    _rewrite(called, {called.refs[ref.number]: sizes for ref, sizes in extents.items()})
    names = listed([ref.name for ref in original.refs if ref in extents])
    shapes = listed([f"{ref.name} a block of {_shape(ref, extents[ref])}" for ref in original.refs if ref in extents])
    recipe = f"give {shapes}, with an index of 0 where it grew, and slice the ref in the body by the old index"
    if any(ref.is_output for ref in extents):
        recipe += '; make every axis "arbitrary"'
    if any(map(original.alias_of, extents)):
        recipe += "; in the first step, copy each aliased input to its output"
    return Rewrite(called.edited(), f"kept {names} resident", recipe, original.function.location)


def _choose(called: CalledKernel, room: float) -> _Extents:
    """Frees the axes one by one, from the innermost. It skips each that cannot be freed, unless that is all of them."""

    def with_whole(extents: _Extents, refs: Sequence[BlockedRef], axis: int | None) -> _Extents:
        extents = dict(extents)
        for ref in refs:
            for one in (ref, other) if (other := called.alias_of(ref)) else (ref,):
                extents[one] = extents.get(one, {}) | _whole(called, one, axis)
        growths = (
            ref.block_bytes * (math.prod(_shape(ref, extents[ref])) / math.prod(ref.shape) - 1) for ref in extents
        )
        if 2 * sum(growths) > room:
            raise NotApplicable(called.function, f"{refs[0].name} would not fit in VMEM")
        return extents

    aliased = [ref for ref in called.refs if not ref.is_output and not is_safe_alias(called, ref)]
    extents, obstacles = with_whole({}, aliased, None) if aliased else {}, []
    for axis, size in reversed(list(enumerate(called.grid))):
        if size and (refs := [ref for ref in called.refs if not _can_grow(called, ref, axis, size)]):
            try:
                extents = with_whole(extents, refs, axis)
            except NotApplicable as obstacle:
                obstacles.append(obstacle)
    if obstacles and not extents:
        raise obstacles[0]
    return extents


def _can_grow(called: CalledKernel, ref: BlockedRef, axis: int, factor: int) -> bool:
    try:
        growth_of(called, ref, axis, factor)
    except NotApplicable:
        return False
    return True


def _whole(called: CalledKernel, ref: BlockedRef, axis: int | None) -> dict[int, int]:
    """Returns the sizes at which a block no longer moves along an axis, or raises NotApplicable.

    An output stops moving altogether. Otherwise the grid could come back to it, to write another part.
    """
    other = called.alias_of(ref)
    if ref.array is None or len(ref.array) != len(ref.shape) or not ref.is_copied or not ref.indices:
        raise NotApplicable(called.function, f"{ref.name} is not a block of an array whose shape is known")
    is_plain = ref.argument.type.space == "vmem" and not ref.spec.padding
    if other and (not is_plain or other.shape != ref.shape):
        raise NotApplicable(called.function, f"{ref.name} and its alias {other.name} have unlike blocks")
    if ref.is_output and called.is_split:
        raise NotApplicable(called.function, f"each core would write all of {ref.name} back")
    if sum(one.index_map is ref.index_map for one in called.refs) > 1:
        raise NotApplicable(called.function, f"{ref.name} shares the function of its index map")
    sizes = {}
    for at, (index, size, whole) in enumerate(zip(ref.indices, ref.shape, ref.array, strict=True)):
        axes = ref.steps.axes(index)
        if other or axis in axes or (axes and (ref.is_output or ref.spec.padding)):
            sizes[at] = math.ceil((whole or 0) / size) * size
            if ref.spec.padding:
                table, sizes[at] = ref.steps[index], whole or 0
                if np.any(ref.spec.padding) or table is None or table.min() < 0 or table.max() + size > sizes[at]:
                    raise NotApplicable(ref.steps.function, f"the elements of {ref.name} may lie outside its array")
            check_block(called, ref, at, sizes[at])
    return sizes


def _shape(ref: BlockedRef, sizes: Mapping[int, int]) -> tuple[int, ...]:
    return tuple(sizes.get(at, size) for at, size in enumerate(ref.shape))


def _rewrite(called: CalledKernel, extents: _Extents) -> None:
    b = Builder(called.graph.body.ops[0].ir)
    indices = {ref: _indices(b, called, ref, sizes) for ref, sizes in extents.items()}
    for ref, sizes in extents.items():
        set_block_shape(called, ref, _shape(ref, sizes))
        assert ref.index_map
        end = ref.index_map.body.ops[-1].ir
        for at in sizes:
            end.operands[at] = i32(Builder(end), 0)
    for ref in extents:
        if not ref.is_output and (output := called.alias_of(ref)):
            redirect(ref.argument, _staged(b, called, ref, output, indices))
        else:
            redirect(ref.argument, _view(b, ref, indices[ref]))
    if any(ref.is_output for ref in extents) and "parallel" in called.kernel.semantics:
        arbitrary = ir.Attribute.parse("#tpu.dimension_semantics<arbitrary>")
        called.function.attributes["dimension_semantics"] = ir.ArrayAttr.get([arbitrary] * len(called.grid))


def _indices(b: Builder, called: CalledKernel, ref: BlockedRef, sizes: Mapping[int, int]) -> dict[int, ir.Value]:
    """Copies an index map into the body, and returns its index in each dimension that grew."""
    assert ref.index_map
    pairs = zip(ref.index_map.body.arguments, called.graph.body.arguments, strict=False)
    values = {own.ir: argument.ir for own, argument in pairs}
    clone(ref.index_map.body.ops[:-1], values, b.before)
    return {at: values[ref.indices[at].ir] for at in sizes}


def _view(b: Builder, ref: BlockedRef, indices: Mapping[int, ir.Value]) -> ir.Value:
    """Returns one of the old blocks, as a view of the new."""
    starts = {at: index if ref.spec.padding else b("muli", index, ref.shape[at]) for at, index in indices.items()}
    return sliced(b, ref.argument.ir, starts, ref.shape)


def _staged(
    b: Builder,
    called: CalledKernel,
    source: BlockedRef,
    output: BlockedRef,
    indices: Mapping[BlockedRef, Mapping[int, ir.Value]],
) -> ir.Value:
    """Makes the body do the pipeline's copies for an aliased pair, and returns the scratch that has the input's block.

    The input's buffer stands for the array in HBM. It gets each output block that the grid leaves, and each new input
    block is copied from it. The output's buffer starts as a copy of it, for the blocks that no step writes.
    """
    block = add_scratch(called, resized(source.argument.ir.type, source.shape))
    is_first = functools.reduce(
        functools.partial(b, "andi"),
        (b.compare("eq", index.ir, 0) for index in called.graph.body.arguments[: len(called.grid)]),
    )
    _copy(add_branch(b, is_first), source.argument.ir, output.argument.ir)
    left, has_left = _previous(b, called, indices[output], is_first)
    is_new = b("ori", is_first, _previous(b, called, indices[source], is_first)[1])
    if source.spec.is_synchronous:
        write_back, fetch = add_branch(b, has_left), add_branch(b, is_new)
    else:  # With two buffers, a block is fetched before the step before it has ended.
        fetch, write_back = add_branch(b, is_new), add_branch(b, has_left)
    _copy(write_back, _view(write_back, output, left), _view(write_back, source, left))
    _copy(fetch, _view(fetch, source, indices[source]), block)
    return block


def _previous(
    b: Builder, called: CalledKernel, indices: Mapping[int, ir.Value], is_first: ir.Value
) -> tuple[dict[int, ir.Value], ir.Value]:
    """Returns the index that a block had in the step before, and whether it has moved since."""
    saved = add_scratch(called, ir.Type.parse(f"memref<{len(indices)}xi32, #tpu.memory_space<smem>>"))
    previous, changes = {}, []
    for at, index in indices.items():
        position = b.constant(ir.IndexType.get(), at)
        add_branch(b, is_first).create("memref.store", [], [index, saved, position], {})
        previous[at] = b.op("memref.load", index.type, saved, position)
        b.create("memref.store", [], [index, saved, position], {})
        changes.append(b.compare("ne", previous[at], index))
    return previous, functools.reduce(functools.partial(b, "ori"), changes)


def _copy(b: Builder, source: ir.Value, target: ir.Value) -> None:
    zeros = [b.constant(ir.IndexType.get(), 0)] * len(shape_of(source))
    data = b.op("vector.load", ir.VectorType.get(shape_of(source), element_of(source)), source, *zeros)
    b.create("vector.store", [], [data, target, *zeros], {})
