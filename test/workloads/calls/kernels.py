"""A plan as a Pallas call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.calls.plans import LIMIT


def _divide(a, b):
    """JAX's `//` and `%` take ten ops each, for signs that never occur here."""
    return divmod(a, b) if isinstance(a, int) else (lax.div(a, b), lax.rem(a, b))


def _step_of(plan, point):
    return functools.reduce(lambda step, pair: step * pair[1] + pair[0], zip(point, plan.grid, strict=True), 0)


def _point_of(plan, step):
    point = []
    for size in reversed(plan.grid):
        step, index = _divide(step, max(size, 1))
        point.insert(0, index)
    return point


def _kernel(plan, tables, inputs, source, _, outputs, target, scratch):
    point = [pl.program_id(axis) for axis in range(len(plan.grid))]
    step, rows = _step_of(plan, point), plan.block[0]
    row, column = (lax.broadcasted_iota(jnp.int32, plan.block, axis) for axis in (0, 1))
    _, place = _divide(step, max(plan.run_length, 1))

    def number(formula, otherwise=0, at=None):
        where = (point, step) if at is None else (_point_of(plan, at), at)
        return formula.at(*where, tables, _divide) if formula else otherwise

    def rows_of(copy, ref, at=None):
        return ref.at[pl.ds(number(copy.start, at=at) * rows, number(copy.rows, rows, at))]

    value = step + column + 5 * row
    for k, (window, ref) in enumerate(zip(plan.inputs, inputs, strict=True)):
        block = ref[...].astype(jnp.int32)
        for formula, index, size, each in zip(
            window.index[1:], (row, column), window.data.shape[1:], plan.block, strict=True
        ):
            block = jnp.where(number(formula) * each + index < size, block, 0) if size % each else block
        value += (k + 1) * block
    if copy := plan.gather:

        def fetch(at):
            landing = scratch["landing"].at[at & 1, pl.ds(0, number(copy.rows, rows, at))]
            return pltpu.make_async_copy(rows_of(copy, source, at), landing, scratch["arrived"].at[at & 1])

        pl.when((place == 0) | (not copy.early))(lambda: fetch(step).start())
        if copy.early and plan.grid:
            pl.when(place + 1 < plan.run_length)(lambda: fetch(step + 1).start())
        fetch(step).wait()
        value += jnp.where(row < number(copy.rows, rows), scratch["landing"][step & 1], 0)
    if plan.has_scratch:
        total, visits = scratch["total"], scratch["visits"]

        @pl.when(place == 0)
        def _():
            total[...], visits[0] = jnp.zeros_like(total), 0

        total[...] = (total[...] + value) & LIMIT - 1
        visits[0] += 1
        value += total[...] + visits[0]
    if plan.trips:
        value = lax.fori_loop(0, number(plan.trips), lambda trip, value: value * 3 + trip, value)
    value &= LIMIT - 1
    for k, (window, ref) in enumerate(zip(plan.outputs, outputs, strict=True)):

        @pl.when(tables[window.first, step] != 0)
        def _(ref=ref, k=k):
            ref[...] = jnp.full_like(ref, k)

        @pl.when(number(window.when) == 0)
        def _(ref=ref):
            ref[...] = (ref[...].astype(jnp.int32) * 3 + value & LIMIT - 1).astype(ref.dtype)

    if copy := plan.scatter:
        scratch["leaving"][...] = value
        pltpu.sync_copy(scratch["leaving"].at[pl.ds(0, number(copy.rows, rows))], rows_of(copy, target))


def function_of(plan):
    """A function that returns a list of arrays, and its arguments."""

    def spec(window):
        def index_map(*given):
            *point, tables = given
            step = _step_of(plan, point)
            return tuple(formula.at(point, step, tables, _divide) for formula in window.index)

        return pl.BlockSpec((None, *plan.block), index_map)

    def copied(copy):
        """None stands for an operand that is absent."""
        return (copy.data.astype(np.int32), pl.BlockSpec(memory_space=pl.ANY)) if copy else (None, None)

    (source, source_spec), (target, target_spec) = copied(plan.gather), copied(plan.scatter)
    words = functools.partial(pltpu.VMEM, dtype=jnp.int32)
    scratch = {"total": words(plan.block), "visits": pltpu.SMEM((1,), jnp.int32)} if plan.has_scratch else {}
    scratch |= {"landing": words((2, *plan.block)), "arrived": pltpu.SemaphoreType.DMA((2,))} if plan.gather else {}
    scratch |= {"leaving": words(plan.block)} if plan.scatter else {}
    aliases = {1 + output.alias: k for k, output in enumerate(plan.outputs) if output.alias is not None}
    aliases |= {1 + len(plan.inputs) + bool(plan.gather): len(plan.outputs)} if plan.scatter else {}
    semantics = ["parallel" if plan.parallel and axis == 0 else "arbitrary" for axis in range(len(plan.grid))]

    def fn(sizes, *operands):
        grid_spec = pltpu.PrefetchScalarGridSpec(
            1,
            tuple(sizes[axis] if plan.dynamic[axis] else size for axis, size in enumerate(plan.grid)),
            [list(map(spec, plan.inputs)), source_spec, target_spec],
            [list(map(spec, plan.outputs)), target_spec],
            [scratch],
        )
        shapes = [jax.ShapeDtypeStruct(window.data.shape, window.dtype) for window in plan.outputs]
        call = pl.pallas_call(
            functools.partial(_kernel, plan),
            [shapes, target],
            grid_spec=grid_spec,
            input_output_aliases=aliases,
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        )
        return jax.tree.leaves(call(*operands))

    inputs = [window.data.astype(jnp.dtype(window.dtype)) for window in plan.inputs]
    return fn, (np.array([*plan.grid, 0], np.int32), plan.table_array(), inputs, source, target)
