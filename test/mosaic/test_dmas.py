"""Which DMAs the analysis takes to be in flight at a store."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.framework import Pipeline
from smalti.mosaic import Graph, Trait, ops_with
from smalti.mosaic.analysis import Dmas
from smalti.mosaic.kernel import kernel_of
from workloads import meshes

X = jax.ShapeDtypeStruct((8, 128), jnp.float32)


def in_turn(*actions):
    for action in actions:
        action()


# `own` copies into the buffer that is stored to, and `sent` out of it. `other` and `shared` copy into another buffer,
# the latter on the semaphore of `own`.
KERNELS = {
    "before the start": (0, lambda store, own, **_: in_turn(store, own.start, own.wait)),
    "after the wait": (0, lambda store, own, **_: in_turn(own.start, own.wait, store)),
    "before the wait": (1, lambda store, own, **_: in_turn(own.start, store, own.wait)),
    "a DMA that reads": (1, lambda store, sent, **_: in_turn(sent.start, store, sent.wait)),
    "another buffer": (0, lambda store, other, **_: in_turn(other.start, store, other.wait)),
    "another semaphore": (
        0,
        lambda store, own, other, **_: in_turn(own.start, other.start, own.wait, store, other.wait),
    ),
    "a shared semaphore": (
        1,
        lambda store, own, shared, **_: in_turn(own.start, shared.start, own.wait, store, shared.wait),
    ),
    "two starts and one wait": (2, lambda store, own, **_: in_turn(own.start, own.start, own.wait, store)),
    "within an iteration": (0, lambda store, own, **_: pl.loop(0, 4)(lambda _: in_turn(store, own.start, own.wait))),
    "across iterations": (2, lambda store, own, **_: pl.loop(0, 4)(lambda _: in_turn(store, own.wait, own.start))),
    "a wait in a branch": (
        2,
        lambda store, own, **_: in_turn(own.start, lambda: pl.when(pl.program_id(0) > 0)(own.wait), store),
    ),
    "a remote DMA": (3, lambda store, remote, **_: in_turn(store, remote.start, remote.wait)),
}


def graph_of(body, passes):
    def kernel(x, out, buffer, second, first_done, second_done):
        body(
            store=lambda: jax.ref.set(buffer, ..., jnp.zeros_like(buffer)),
            load=lambda: jax.ref.set(second, ..., buffer[...]),
            own=pltpu.make_async_copy(x.at[0:8], buffer.at[0:8], first_done),
            sent=pltpu.make_async_copy(buffer, out, first_done),
            other=pltpu.make_async_copy(x, second, second_done),
            shared=pltpu.make_async_copy(x, second, first_done),
            remote=pltpu.make_async_remote_copy(x, buffer, first_done, second_done, {"x": 0}),
        )

    hbm, scratch = pl.BlockSpec(memory_space=pl.ANY), [pltpu.VMEM(X.shape, X.dtype)] * 2 + [pltpu.SemaphoreType.DMA] * 2
    fn = pl.pallas_call(kernel, X, grid=2, in_specs=[hbm], out_specs=hbm, scratch_shapes=scratch)
    module = smalti.lower(meshes.mapped(fn, meshes.abstract(x=2)), X).kernels[0].module
    Pipeline.parse(passes).run(module)
    return module, Graph(kernel_of(module.operation))


@pytest.mark.parametrize("name", KERNELS)
def test_dmas_in_flight(name):
    """An unmatched wait counts as a DMA."""
    count, body = KERNELS[name]
    _module, graph = graph_of(body, "canonicalize,cse")
    (store,) = (op for op in graph.ops if op.name in ops_with(Trait.STORE))
    assert len(Dmas.of(graph).in_flight(store, store.ref)) == count
    assert Dmas.of(graph).is_busy(store, store.ref) == (count > 0)


def test_dmas_are_paired_in_order_without_cse():
    def body(own, load, **_):
        in_turn(own.start, load, own.start, own.wait, own.wait)

    _module, graph = graph_of(body, "")
    starts, waits = (
        [op for op in graph.ops if op.name in ops_with(trait)] for trait in (Trait.DMA_START, Trait.DMA_WAIT)
    )
    dmas = Dmas.of(graph)
    assert [dmas.waits[start] for start in starts] == waits
    assert [dmas.is_unobserved(start) for start in starts] == [False, True]
