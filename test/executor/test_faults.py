"""Each fault of the checked mode, in a kernel that has it if `bug` is true and is right otherwise.

The line that the error must name ends with `# fault`.
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import smalti
from smalti.executor import KernelError

X = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)
HBM, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
DMA, ROWS = pltpu.SemaphoreType.DMA, pl.BlockSpec((8, 128), lambda i: (i, 0))
FAULTS = {}


def fault(kind, buffer, point, expected, **options):
    def register(twin):
        FAULTS[twin.__name__] = twin, kind, buffer, point, expected, options
        return twin

    return register


def call(kernel, shape=X.shape, **options):
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(shape, jnp.float32), **options)


@fault("out-of-bounds", "input 0", (1,), X[4:12])
def load_past_the_end(bug):
    def kernel(x, o):
        o[...] = x[pl.ds(pl.program_id(0) * (9 if bug else 4), 8)]  # fault

    return call(kernel, (8, 128), grid=2)(X)


@fault("out-of-bounds", "output 0", (), X)
def store_before_the_start(bug):
    def kernel(x, start, o):
        o[pl.ds(start[0], 16)] = x[...]  # fault

    return call(kernel, in_specs=[pl.BlockSpec(), SMEM])(X, np.array([-bug], np.int32))


@fault("out-of-bounds", "input 0", (), X[:8])
def load_outside_a_slice_but_inside_its_buffer(bug):
    def kernel(x, start, o):
        o[...] = x.at[:8][pl.ds(start[0], 8)]  # fault

    return call(kernel, (8, 128), in_specs=[pl.BlockSpec(), SMEM])(X, np.array([bug], np.int32))


@fault("out-of-bounds", "input 0", (1,), X)
def dma_past_the_end(bug):
    def kernel(x, o):
        pltpu.sync_copy(x.at[pl.ds(pl.program_id(0) * (16 if bug else 8), 8)], o)  # fault

    return call(kernel, grid=2, in_specs=[HBM], out_specs=ROWS)(X)


@fault("out-of-bounds", "input 0", (1,), X)
def block_one_of_one(bug):
    def kernel(x, o):
        o[...] = x[...]

    spec = pl.BlockSpec((8, 128), lambda i: (i, i if bug else 0))  # fault
    return call(kernel, grid=2, in_specs=[spec], out_specs=ROWS)(X)


@fault("uninitialised", "scratch 0", (0,), X)
def accumulator_that_is_not_cleared(bug):
    def kernel(x, o, total):
        if not bug:
            total[...] = jnp.zeros_like(total)
        total[...] += x[...]  # fault
        o[...] = total[...]

    return call(kernel, grid=2, in_specs=[ROWS], out_specs=ROWS, scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)])(X)


@fault("uninitialised", "output 0", (1,), X[:8] + X[8:])
def output_that_is_not_cleared(bug):
    def kernel(x, o):
        @pl.when(pl.program_id(0) == 2 * bug)
        def _():
            o[...] = jnp.zeros_like(o)

        o[...] += x[...]  # fault

    return call(kernel, (8, 128), grid=2, in_specs=[ROWS])(X)


@fault("uninitialised", "scratch 0", (), X)
def branch_on_an_uninitialised_flag(bug):
    def kernel(x, o, flag):
        if not bug:
            flag[0] = 1
        is_set = flag[0] != 0  # fault
        o[...] = lax.cond(is_set, lambda: x[...], lambda: -x[...])

    return call(kernel, scratch_shapes=[pltpu.SMEM((1,), jnp.int32)])(X)


@fault("uninitialised", "scratch 0", (0,), X[:5] + 1)
def uninitialised_beside_harmless_padding(bug):
    def kernel(x, o, step):
        step[: 3 if bug else 8] = jnp.ones((3 if bug else 8, 128))
        y = x[...]
        o[...] = y + step[...]  # fault

    scratch = [pltpu.VMEM((8, 128), jnp.float32)]
    return call(kernel, (5, 128), grid=1, in_specs=[ROWS], out_specs=ROWS, scratch_shapes=scratch)(X[:5])


@fault("padding", "input 0", (1,), np.maximum(X[:8].max(0), X[8:13].max(0))[None])
def maximum_over_padding(bug):
    """Comparisons hide a NaN, so looking for poison in the output would miss this."""

    def kernel(x, o):
        y = x[...]  # fault
        if not bug:
            y = jnp.where(lax.broadcasted_iota(jnp.int32, y.shape, 0) + 8 * pl.program_id(0) < 13, y, 0)
        o[...] = jnp.where(y > 0, y, 0).max(0, keepdims=True)

    return call(kernel, (1, 128), grid=2, in_specs=[ROWS])(X[:13])


@fault("padding", "input 0", (0,), X[:8, :100] @ np.ones((100, 128)), numerics="exact")
def matmul_over_padding(bug):
    """Zeros on the other side do not help, as zero times a NaN is a NaN."""

    def kernel(x, o):
        y = x[...]  # fault
        y = y if bug else jnp.where(lax.broadcasted_iota(jnp.int32, y.shape, 1) < 100, y, 0)
        o[...] = y @ (lax.broadcasted_iota(jnp.int32, (128, 128), 0) < 100).astype(jnp.float32)

    return call(kernel, (8, 128), grid=1, in_specs=[ROWS])(X[:8, :100])


@fault("unwritten", "output 0", (), X)
def block_that_no_step_visits(bug):
    def kernel(x, o):
        o[...] = x[...]

    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))  # fault
    return call(kernel, grid=1 if bug else 2, in_specs=[ROWS], out_specs=spec)(X)


@fault("unwritten", "output 0", (1,), X)
def block_that_a_step_skips(bug):
    def kernel(x, o):
        @pl.when(pl.program_id(0) < 2 - bug)
        def _():
            o[...] = x[...]  # fault

    return call(kernel, grid=2, in_specs=[ROWS], out_specs=ROWS)(X)


@fault("unwritten", "output 0", (), X)
def half_of_an_output_in_hbm(bug):
    def kernel(x, o):
        pltpu.sync_copy(x.at[: 8 if bug else 16], o.at[: 8 if bug else 16])  # fault

    return call(kernel, out_specs=HBM)(X)


@fault("revisit", "output 0", (1, 0), 2 * X)
def accumulating_over_the_outer_axis(bug):
    summed, rows = (0, 1) if bug else (1, 0)

    def kernel(x, o):
        @pl.when(pl.program_id(summed) == 0)
        def _():
            o[...] = jnp.zeros_like(o)

        o[...] += x[...]  # fault

    spec = pl.BlockSpec((8, 128), lambda *point: (point[rows], 0))
    return call(kernel, grid=(2, 2), in_specs=[spec], out_specs=spec)(X)


@fault("parallel-write", "output 0", (1,), X[8:])
def one_block_from_a_parallel_axis(bug):
    def kernel(x, o):
        o[...] = x[...]  # fault

    params = pltpu.CompilerParams(dimension_semantics=["parallel" if bug else "arbitrary"])
    return call(kernel, (8, 128), grid=2, in_specs=[ROWS], compiler_params=params)(X)


@fault("dma-in-flight", "scratch 0", (), X)
def load_before_the_wait(bug):
    def kernel(x, o, rows, semaphore):
        copy = pltpu.async_copy(x, rows, semaphore)
        if not bug:
            copy.wait()
        o[...] = rows[...]  # fault
        if bug:
            copy.wait()

    return call(kernel, in_specs=[HBM], scratch_shapes=[pltpu.VMEM(X.shape, X.dtype), DMA])(X)


@fault("dma-in-flight", "scratch 0", (), X)
def store_to_a_source_in_flight(bug):
    def kernel(x, o, slots, semaphores):
        slots[0] = x[:8]
        first = pltpu.async_copy(slots.at[0], o.at[:8], semaphores.at[0])
        slots[1 - bug] = x[8:]  # fault
        pltpu.async_copy(slots.at[1 - bug], o.at[8:], semaphores.at[1]).wait()
        first.wait()

    return call(kernel, out_specs=HBM, scratch_shapes=[pltpu.VMEM((2, 8, 128), X.dtype), DMA((2,))])(X)


@fault("deadlock", "scratch 0", (), X)
def wait_for_a_dma_that_never_started(bug):
    def kernel(x, o, semaphore):
        copy = pltpu.make_async_copy(x, o, semaphore)
        if not bug:
            copy.start()
        copy.wait()  # fault

    return call(kernel, in_specs=[HBM], scratch_shapes=[DMA])(X)


@fault("semaphore-not-zero", "scratch 0", (), X)
def signal_that_nothing_waits_for(bug):
    def kernel(x, o, semaphore):
        pl.semaphore_signal(semaphore, 2)  # fault
        pl.semaphore_wait(semaphore, 2 - bug)
        o[...] = x[...]

    return call(kernel, scratch_shapes=[pltpu.SemaphoreType.REGULAR])(X)


@fault("false-multiple", None, (1,), X[4:12])
def false_promise(bug):
    def kernel(x, o):
        start = pl.multiple_of(pl.program_id(0) * 4, 8 if bug else 4)  # fault
        o[...] = x[pl.ds(start, 8)]

    return call(kernel, (8, 128), grid=2)(X)


@fault("nan", None, (0,), np.sqrt(X), nans=True)
def first_nan(bug):
    def kernel(x, o):
        y = jnp.sqrt(x[...] - bug)  # fault
        o[...] = y * 1

    return call(kernel, grid=2, in_specs=[ROWS], out_specs=ROWS)(X)


def on_a_ring(kernel, *scratch, **options):
    """Each of four devices has four rows of X."""

    def ring_kernel(x, o, *rest):
        me = lax.axis_index("chip")
        kernel(x, o, *rest, left={"chip": (me + 3) % 4}, right={"chip": (me + 1) % 4})

    mesh = jax.sharding.Mesh(jax.devices()[:4], ("chip",))
    on_one = call(ring_kernel, (4, 128), scratch_shapes=[DMA, DMA, *scratch], **options)
    return jax.shard_map(on_one, mesh=mesh, in_specs=P("chip"), out_specs=P("chip"), check_vma=False)(X)


@fault("race", "output 0", (), np.roll(X, 4, 0))
def sending_before_the_neighbour_is_ready(bug):
    def kernel(x, o, sent, received, ready, left, right):
        o[...] = jnp.zeros_like(o)  # or here
        if not bug:
            pl.semaphore_signal(ready, device_id=left)
            pl.semaphore_wait(ready)
        pltpu.async_remote_copy(x, o, sent, received, device_id=right).wait()  # fault

    return on_a_ring(kernel, pltpu.SemaphoreType.REGULAR)


@fault("race", "scratch 2", (), np.roll(X, 4, 0))
def reading_before_the_data_arrives(bug):
    def kernel(x, o, sent, received, inbox, left, right):
        copy = pltpu.async_remote_copy(x, inbox, sent, received, device_id=right)  # or here
        copy.wait_send()
        if not bug:
            copy.wait_recv()
        o[...] = inbox[...]  # fault
        if bug:
            copy.wait_recv()

    return on_a_ring(kernel, pltpu.VMEM((4, 128), jnp.float32))


@fault("deadlock", "scratch 2", (), X)
def every_device_waits_first(bug):
    def kernel(x, o, sent, received, ready, left, right):
        if not bug:
            pl.semaphore_signal(ready, device_id=left)
        pl.semaphore_wait(ready)  # fault
        if bug:
            pl.semaphore_signal(ready, device_id=left)
        o[...] = x[...]

    return on_a_ring(kernel, pltpu.SemaphoreType.REGULAR)


@fault("early-write", "output 0", (), np.roll(X, 4, 0))
def write_to_a_device_that_may_not_have_begun(bug):
    def kernel(x, o, sent, received, left, right):
        barrier = pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, device_id=right if bug else left)
        pl.semaphore_wait(barrier)
        copy = pltpu.make_async_remote_copy(x, o, sent, received, right)
        copy.start()  # fault
        copy.wait()

    return on_a_ring(kernel, compiler_params=pltpu.CompilerParams(collective_id=0))


@fault("parallel-carry", "scratch 0", (1,), np.concatenate([X[:8], X[:8] + X[8:]]))
def scratch_carried_along_a_parallel_axis(bug):
    def kernel(x, o, total):
        pl.when(pl.program_id(0) == 0)(lambda: jax.ref.set(total, ..., jnp.zeros_like(total)))
        o[...] = total[...] = total[...] + x[...]  # fault

    options = {"compiler_params": pltpu.CompilerParams(dimension_semantics=["parallel" if bug else "arbitrary"])}
    scratch = [pltpu.VMEM((8, 128), X.dtype)]
    return call(kernel, grid=2, in_specs=[ROWS], out_specs=ROWS, scratch_shapes=scratch, **options)(X)


@fault("dma-in-flight", "input 0", (1,), X)
def window_refilled_under_a_dma(bug):
    def kernel(x, o, done):
        copy = pltpu.make_async_copy(x, o.at[pl.ds(8 * pl.program_id(0), 8)], done)
        copy.start()  # fault
        for _ in range(1 + bug):
            pl.when(pl.program_id(0) >= bug)(copy.wait)

    return call(kernel, grid=2, in_specs=[ROWS], out_specs=HBM, scratch_shapes=[DMA])(X)


@fault("stale-block", "input 0", (1,), np.roll(X, 8, 0))
def aliased_block_read_while_it_is_written_back(bug):
    def kernel(x, o):
        o[...] = x[...]  # fault

    other = pl.BlockSpec((8, 128), lambda i: (1 - i, 0))
    return call(kernel, grid=2, in_specs=[other], out_specs=ROWS, input_output_aliases={0: 0} if bug else {})(X)


@fault("gather-out-of-range", None, (), np.roll(X, -1, 1))
def gather_one_lane_too_far(bug):
    def kernel(x, o):
        lanes = lax.broadcasted_iota(jnp.int32, x.shape, 1) + 1
        o[...] = jnp.take_along_axis(x[...], lanes if bug else lanes & 127, 1, mode="promise_in_bounds")  # fault

    return call(kernel)(X)


@fault("division-by-zero", None, (), np.where(X, 1, 0))
def integer_division_by_zero(bug):
    def kernel(x, o):
        n = x[...].astype(jnp.int32)
        quotient = lax.div(n, n)  # fault
        o[...] = (quotient if bug else jnp.where(n != 0, quotient, 0)).astype(o.dtype)

    return call(kernel)(X)


@fault("out-of-bounds", "input 0", (), np.full(X.shape, 3))
def value_from_past_a_table_is_used(bug):
    def kernel(table, o):
        o[...] = jnp.full(o.shape, table[table[0] + bug], o.dtype)  # fault

    return call(kernel, in_specs=[SMEM])(np.array([1, 3], np.int32))


def lines(twin, *marks):
    source, first = inspect.getsourcelines(twin)
    return {first + offset for offset, line in enumerate(source) if line.rstrip().endswith(marks)}


def run(name, bug, lowered=False):
    twin, *_, options = FAULTS[name]
    return smalti.interpret(functools.partial(twin, bug), checks=True, lowered=lowered, **options)()


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught_at_its_line(name):
    twin, kind, buffer, point, *_ = FAULTS[name]
    with pytest.raises(KernelError) as caught:
        run(name, True)
    error = caught.value
    assert (error.kind, error.buffer, error.grid_point) == (kind, buffer, point)
    assert error.diagnostic.source.file == __file__
    # Which side of a race comes second depends on the order in which the devices run.
    named = [error.diagnostic, *error.diagnostic.notes] if kind == "race" else [error.diagnostic]
    assert {diagnostic.source.line for diagnostic in named} == lines(twin, "# fault", "# or here")


@pytest.mark.parametrize("name", FAULTS)
def test_the_twin_passes(name):
    np.testing.assert_allclose(run(name, False), FAULTS[name][4], rtol=1e-6)


@pytest.mark.parametrize(
    "name", [name for name, (_, kind, *_) in FAULTS.items() if kind in ("unwritten", "stale-block")]
)
def test_a_fault_can_be_waived(name):
    twin, kind, *_, expected, _ = FAULTS[name]
    assert smalti.interpret(functools.partial(twin, True), checks=True, waive=kind)().shape == expected.shape
    with pytest.raises(KernelError):
        smalti.interpret(functools.partial(twin, True), checks=True, waive="race")()


def test_integer_zeros_settle_a_product_with_padding():
    def kernel(x, o):
        chosen = (lax.broadcasted_iota(jnp.int32, (8, 32), 1) < 13).astype(jnp.int8)
        o[...] = jnp.dot(chosen, x[...], preferred_element_type=jnp.int32).astype(o.dtype)

    fn = call(kernel, (8, 128), grid=1, in_specs=[pl.BlockSpec((32, 128), lambda i: (0, 0))])
    assert (smalti.interpret(fn, checks=True)(np.ones((13, 128), np.int8)) == 13).all()


def test_scratch_may_be_carried_along_an_outer_axis_for_each_step_of_a_parallel_one():
    def kernel(x, o, totals):
        i, j = pl.program_id(0), pl.program_id(1)
        pl.when(i == 0)(lambda: jax.ref.set(totals, j, jnp.zeros((8, 128))))
        o[...] = totals[j] = totals[j] + x[...]

    spec, semantics = pl.BlockSpec((8, 128), lambda i, j: (2 * i + j, 0)), ["arbitrary", "parallel"]
    options = {"scratch_shapes": [pltpu.VMEM((2, 8, 128), X.dtype)], "out_specs": spec}
    fn = call(kernel, (32, 128), grid=(2, 2), compiler_params=pltpu.CompilerParams(semantics), **options)
    np.testing.assert_array_equal(smalti.interpret(fn, checks=True)(X[:8])[16:24], 2 * X[:8])
