"""A plan as a Pallas call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from workloads.calls.stores.reference import as_array

_STEPS = 2


def _all_indices(plan):
    return [*(index for view in plan.views if view.kind == "slice" for index in view.argument), *plan.indices]


def _indexer(indices, starts):
    """`starts` gives the run-time start of each index in turn."""
    found = []
    for index in indices:
        read = next(starts)
        start = index.start if index.multiple is None else read()
        start = pl.multiple_of(start, index.multiple) if (index.multiple or 1) > 1 else start
        found.append(start if index.squeezed else pl.ds(start, index.size, index.stride))
    return tuple(found)


def _store(plan, buffer, table, value, mask):
    ref, starts = buffer, (lambda at=at: table[at] for at in range(table.shape[0]))
    for kind, argument in plan.views:
        if kind == "slice":
            ref = ref.at[_indexer(argument, starts)]
        else:
            ref = ref.reshape(*argument) if kind == "reshape" else ref.bitcast(jnp.dtype(argument))
    if mask is None:
        ref[_indexer(plan.indices, starts)] = value[...]
    else:
        pltpu.store(ref.at[_indexer(plan.indices, starts)], value[...], mask=mask[...] != 0)


def _run(plan, inputs, outputs, semaphores, buffer):
    (table, initial, value, mask, sources), (final, targets) = inputs, outputs
    copies = []
    for number, (copy, source, target) in enumerate(zip(plan.copies, sources, targets, strict=True)):
        part = buffer.at[tuple(pl.ds(index.start, index.size) for index in copy.indices)]
        ends = (part, target) if copy.data is None else (source, part)
        copies.append(pltpu.make_async_copy(*ends, semaphores.at[number]))

    def start():
        buffer[...] = initial[...]
        for copy in copies:
            copy.start()

    def finish():
        store = functools.partial(_store, plan, buffer, table, value, mask)
        waits = [copy.wait for copy in copies]
        for action in (*waits, store) if plan.timing == "ended" else (store, *waits):
            action()
        if buffer is not final:
            final[...] = buffer[...]

    def step(number):
        """In the text of the kernel, the store comes before the DMAs start."""
        pl.when(number == 1)(finish)
        pl.when(number == 0)(start)

    if plan.timing == "grid":
        step(pl.program_id(0))
    elif plan.timing == "loop":
        pl.loop(0, _STEPS)(step)
    else:
        start()
        finish()


def function_of(plan):
    """A function that returns a list of arrays, and its arguments."""
    buffer = pltpu.VMEM(plan.shape, jnp.dtype(plan.dtype))

    def kernel(*refs):
        *inputs, final, targets, semaphores, scratch = refs
        run = functools.partial(_run, plan, inputs, (final, targets), semaphores)
        if plan.home == "scoped":
            pl.run_scoped(run, buffer)
        else:
            run(scratch if plan.home == "scratch" else final)

    def specs(arrays, space):
        return jax.tree.map(lambda _: pl.BlockSpec(memory_space=space), arrays)

    table = np.array([index.start for index in _all_indices(plan)], np.int32)
    vectors = as_array(plan.initial, plan.dtype), as_array(plan.value, plan.stored_dtype)
    vectors += (None if plan.mask is None else plan.mask.astype(np.int32),)
    sources = [None if copy.data is None else as_array(copy.data, plan.dtype) for copy in plan.copies]
    shapes = [[index.size for index in copy.indices] if copy.data is None else None for copy in plan.copies]
    targets = [shape and jax.ShapeDtypeStruct(shape, buffer.dtype) for shape in shapes]
    call = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(plan.shape, buffer.dtype), targets],
        grid=(_STEPS,) if plan.timing == "grid" else (),
        in_specs=[specs(table, pltpu.SMEM), *specs(vectors, pltpu.VMEM), specs(sources, pl.ANY)],
        out_specs=[pl.BlockSpec(memory_space=pltpu.VMEM), specs(targets, pl.ANY)],
        scratch_shapes=[pltpu.SemaphoreType.DMA((2,)), buffer if plan.home == "scratch" else None],
    )
    return (lambda *operands: jax.tree.leaves(call(*operands))), (table, *vectors, sources)
