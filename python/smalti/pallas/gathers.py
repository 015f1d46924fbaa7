"""Lowers any gather as one `take_along_axis` on a minor axis, and any scatter as a loop over its indices.

A window is what XLA calls the slice that one index reads or writes.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr

from smalti.compat.extensions.registry import Use, corrects, evaluate, extends
from smalti.pallas.types import as_index, bits, widened

_UNCHECKED, _FILL = lax.GatherScatterMode.PROMISE_IN_BOUNDS, lax.GatherScatterMode.FILL_OR_DROP
_MODES = {"mode": (_UNCHECKED, _FILL, lax.GatherScatterMode.CLIP)}
_PROMISES = "unique_indices", "indices_are_sorted"


def _along(axis: int, rank: int) -> lax.GatherDimensionNumbers:
    """Returns the dimension numbers of a `take_along_axis`."""
    others = tuple(other for other in range(rank) if other != axis)
    return lax.GatherDimensionNumbers((), (axis,), (axis,), others, others)


def _is_native(use: Use) -> bool:
    """Returns whether a gather is a `take_along_axis` over rows or lanes, which Pallas is sure to accept."""
    x, indices = use.inputs
    rank = x.ndim
    return (
        rank >= 2
        and indices.ndim == rank + 1
        and indices.dtype == jnp.int32
        and x.dtype != jnp.bool_
        and use.params["mode"] in (_UNCHECKED, _FILL)
        and use.params["dimension_numbers"] in (_along(rank - 1, rank), _along(rank - 2, rank))
    )


def _take_along(x: Array, indices: Array, axis: int) -> Array:
    source = widened(x) if x.dtype == jnp.bool_ else x
    return lax.gather(source, indices[..., None], _along(axis, x.ndim), (1,) * x.ndim, mode=_UNCHECKED).astype(x.dtype)


def _misreads_indices(use: Use) -> str | None:
    x, indices = use.inputs
    size = max((x.shape[axis] for axis in use.params["dimension_numbers"].start_index_map), default=0)
    is_misread = jnp.issubdtype(indices.dtype, jnp.unsignedinteger) and size > 1 << (bits(indices.dtype) - 1)
    return "it reads unsigned indices as signed" if is_misread else None


@corrects(
    "gather",
    when=lambda use: use.params["mode"] == _FILL,
    reason="an index that is out of range wraps around, and does not give the fill value; if there is none, pass"
    " mode='promise_in_bounds'",
    hints=(*_PROMISES, "mode", "slice_sizes"),
)
def _fill(
    taken: Array, x: Array, indices: Array, *, dimension_numbers: lax.GatherDimensionNumbers, fill_value: float
) -> Array:
    """Replaces the elements whose index is out of range. Pallas gathers only single elements, along one axis."""
    (axis,) = dimension_numbers.start_index_map
    inside = widened(indices.reshape(taken.shape)).astype(jnp.uint32) < jnp.uint32(x.shape[axis])
    return lax.select(inside, taken, lax.full_like(taken, fill_value))


@extends("gather", when=lambda use: not _is_native(use), wrong=_misreads_indices, only=_MODES, hints=_PROMISES)
def _gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: float,
) -> Array:
    """Flattens the indexed axes of `x` into one, takes along that axis, and restores the result's axes.

    For example, `x[i, j]` of a 4x8 array takes `8 * i + j` from its 32 elements.
    """
    numbers = dimension_numbers
    batched, indexed = list(numbers.operand_batching_dims), list(numbers.start_index_map)
    whole = [axis for axis in range(x.ndim) if axis not in (*batched, *indexed)]
    for axis in whole:
        x = lax.slice_in_dim(x, 0, slice_sizes[axis], axis=axis)

    # `position` counts through the indexed axes of x. Its axes are those of the indices, then those of a window.
    index_axes = list(numbers.start_indices_batching_dims)
    index_axes += [axis for axis in range(indices.ndim - 1) if axis not in index_axes]
    index_shape = [indices.shape[axis] for axis in index_axes]
    shape = (*index_shape, *(slice_sizes[axis] for axis in indexed))
    batch = math.prod(index_shape[: len(batched)])
    position = jnp.zeros((batch, math.prod(shape) // batch), jnp.int32)
    inside = jnp.ones((), bool)
    for component, axis in enumerate(indexed):
        start = as_index(indices[..., component]).transpose(index_axes)
        start = lax.broadcast_in_dim(start, shape, range(len(index_shape))).reshape(position.shape)
        clamped = jnp.clip(start, 0, x.shape[axis] - slice_sizes[axis])
        inside &= clamped == start
        if slice_sizes[axis] > 1:
            clamped += lax.broadcasted_iota(jnp.int32, shape, len(index_shape) + component).reshape(position.shape)
        position = position * x.shape[axis] + clamped

    # Gather whole rows if the minor axis is not indexed, and lanes if it is.
    takes_rows = x.ndim - 1 in whole
    width = math.prod(x.shape[axis] for axis in whole)
    if takes_rows:
        table, across = x.transpose(*batched, *indexed, *whole).reshape(batch, -1, width), 2
    else:
        table, across = x.transpose(*batched, *whole, *indexed).reshape(batch, width, -1), 1
    taken = _take_along(table, jnp.repeat(jnp.expand_dims(position, across), width, across), 3 - across)
    if mode == _FILL:
        taken = jnp.where(jnp.expand_dims(inside, across), taken, lax.full((), fill_value, x.dtype))
    taken = (taken if takes_rows else taken.swapaxes(1, 2)).reshape(*shape, *(x.shape[axis] for axis in whole))

    window = {axis: len(index_axes) + place for place, axis in enumerate([*indexed, *whole])}
    offsets = iter(window[axis] for axis in sorted(window) if axis not in numbers.collapsed_slice_dims)
    lookups = iter(np.argsort(index_axes).tolist())
    rank = len(index_axes) + len(numbers.offset_dims)
    order = [next(offsets if axis in numbers.offset_dims else lookups) for axis in range(rank)]
    collapsed = [window[axis] for axis in numbers.collapsed_slice_dims]
    return taken.transpose(*collapsed, *order).reshape([taken.shape[axis] for axis in order])


@extends("scatter", *(f"scatter-{name}" for name in ("add", "sub", "mul", "min", "max")), only=_MODES, hints=_PROMISES)
def _scatter(
    x: Array,
    indices: Array,
    update: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Jaxpr | None,
) -> Array:
    """Writes one window for each index. `update_jaxpr`, if given, combines an old element with a new one."""
    if not update.size:
        return x
    combine = None if update_jaxpr is None else functools.partial(_elementwise, update_jaxpr)
    numbers = dimension_numbers
    across = [axis for axis in range(update.ndim) if axis not in numbers.update_window_dims]
    shape, count = indices.shape[:-1], math.prod(indices.shape[:-1])
    columns = [as_index(indices[..., component]) for component in range(indices.shape[-1])]
    columns += [lax.broadcasted_iota(jnp.int32, shape, axis) for axis in numbers.scatter_indices_batching_dims]
    axes = *numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims
    unit_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    update_axes = iter(numbers.update_window_dims)
    window = [1 if axis in unit_axes else update.shape[next(update_axes)] for axis in range(x.ndim)]
    if not shape:
        return _write_window(combine, x, dict(zip(axes, columns, strict=True)), update.reshape(window), mode)
    columns = [column.reshape(count) for column in columns]
    windows = update.transpose(*across, *numbers.update_window_dims).reshape(count, *window)

    def write(number: Array, x: Array) -> Array:
        *starts, part = (lax.dynamic_index_in_dim(each, number, keepdims=False) for each in (*columns, windows))
        return _write_window(combine, x, dict(zip(axes, starts, strict=True)), part, mode)

    return lax.fori_loop(0, count, write, x)


def _elementwise(jaxpr: Jaxpr, old: Array, new: Array) -> Array:
    """Applies a function of two scalars to arrays."""
    if old.shape:
        return jax.vmap(functools.partial(_elementwise, jaxpr))(old, new)
    return evaluate(jaxpr, old, new)[0]


def _write_window(
    combine: Callable[[Array, Array], Array] | None,
    x: Array,
    given: dict[int, Array],
    update: Array,
    mode: lax.GatherScatterMode,
) -> Array:
    """Writes `update` into `x` at the starts that are `given` by axis. Out of range, it is clipped or dropped."""
    starts = [jnp.int32(0)] * x.ndim
    inside = jnp.ones((), bool)
    for axis, start in given.items():
        starts[axis] = jnp.clip(start, 0, x.shape[axis] - update.shape[axis])
        inside &= starts[axis] == start
    if combine is not None:
        update = combine(lax.dynamic_slice(x, starts, update.shape), update)
    updated = lax.dynamic_update_slice(x, update, starts)
    return updated if mode == lax.GatherScatterMode.CLIP else jnp.where(inside, updated, x)
