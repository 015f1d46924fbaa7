"""What a kernel does follows from the scalar side of its grid: branches, loops, index maps and DMAs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.cost import CostWarning
from smalti_passes.cost_annotate.kernel import evaluator

TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)
ELEMENTS, BYTES = 8 * 128, 8 * 128 * 4


def cost_of(body, grid, *tables, scratch=(), **options):
    """`body(work, *table refs, *scratch refs)` calls `work()` for one tile of transcendentals."""

    def kernel(*refs):
        out = refs[len(tables)]

        def work():
            out[...] = jnp.tanh(out[...])

        body(work, *refs[: len(tables)], *refs[len(tables) + 1 :])

    spec = pltpu.PrefetchScalarGridSpec(len(tables), grid=grid, scratch_shapes=scratch)
    return smalti.estimate(pl.pallas_call(kernel, TILE, grid_spec=spec), *tables, **options).kernels[0]


def runs(*args, **options):
    return cost_of(*args, **options).transcendentals / ELEMENTS


def repeat(count, work):
    lax.fori_loop(0, count, lambda *_: work(), None)


CONDITIONS = {
    "triangle": lambda i, j: j <= i,
    "signed division": lambda i, j: (i - 7) // (j + 1) % 3 == 1,
    "bits": lambda i, j: ((i << 2) ^ j) & 5 > 1,
    "overflow": lambda i, j: (i + 1) * 0x30000000 + j < 0,
    "logic": lambda i, j: (i == 0) | ~(j < 3) & (jnp.minimum(i, j) != 4),
    "select": lambda i, j: jnp.where(i > j, i - j, 2 * j) > 4,
    "floats": lambda i, j: i.astype(jnp.float32) * 0.5 > j.astype(jnp.float32),
}


@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_only_the_steps_that_take_a_branch_pay_for_it(condition):
    taken = int(condition(*jnp.meshgrid(jnp.arange(9), jnp.arange(7), indexing="ij")).sum())
    assert 0 < taken < 63
    assert runs(lambda work: pl.when(condition(pl.program_id(0), pl.program_id(1)))(work), (9, 7)) == taken


def test_a_loop_may_depend_on_the_step_and_a_branch_on_the_loop():
    def body(work):
        lax.fori_loop(1, pl.program_id(0), lambda k, _: pl.when(k % 2 == 0)(work), None)

    assert runs(body, (12,)) == sum(k % 2 == 0 for i in range(12) for k in range(1, i))


def test_a_while_loop_is_stepped_through():
    def body(work):
        lax.while_loop(lambda n: n > 0, lambda n: (work(), n // 2)[1], pl.program_id(0))

    assert runs(body, (20,)) == sum(i.bit_length() for i in range(20))


def test_state_in_smem_is_followed_from_step_to_step():
    def body(work, count):
        count[0] = jnp.where(pl.program_id(0) == 0, 0, count[0] + pl.program_id(0))
        pl.when(count[0] % 3 == 0)(work)

    assert runs(body, (10,), scratch=[pltpu.SMEM((1,), jnp.int32)]) == sum(np.cumsum(range(10)) % 3 == 0)


def test_a_table_gives_trip_counts():
    table = np.array([3, 0, 5, -2], np.int32)
    assert runs(lambda work, table: repeat(table[pl.program_id(0)], work), (4,), table) == 8


def test_an_unknown_trip_count_is_listed_and_can_be_given():
    arguments = lambda work, table: repeat(table[0], work), (4,), jax.ShapeDtypeStruct((1,), jnp.int32)
    with pytest.warns(CostWarning, match="unknown trip count"):
        (unknown,) = cost_of(*arguments).unknowns
    assert unknown.file == __file__
    assert runs(*arguments, trips={unknown.key: 6}) == 24


def test_a_branch_on_data_counts_as_its_slower_side():
    def body(work, data):
        lax.cond(data[...].sum() > 0, work, lambda: repeat(3, work))

    cost = cost_of(body, (2,), scratch=[pltpu.VMEM((8, 128), jnp.float32)])
    assert cost.transcendentals == 6 * ELEMENTS
    assert any("slower side" in note for note in cost.notes)


def test_a_million_steps_and_a_billion_iterations_are_counted_exactly():
    assert runs(lambda work: pl.when(pl.program_id(1) <= pl.program_id(0))(work), (1000, 1000)) == 500500
    assert runs(lambda work: repeat(10**9, work), (3,)) == 3 * 10**9


def test_a_grid_too_large_to_visit_is_sampled_and_says_so():
    cost = cost_of(lambda work: pl.when(pl.program_id(1) <= pl.program_id(0))(work), (1 << 15, 1 << 15))
    assert cost.transcendentals / ELEMENTS == pytest.approx(1 << 29, rel=0.02)
    assert any("sampled" in note for note in cost.notes)


def copy(x, out):
    out[...] = x[...]


@settings(max_examples=12)
@given(st.lists(st.integers(0, 2), min_size=6, max_size=6))
def test_a_block_is_fetched_only_when_its_index_changes(indices):
    specs = [pl.BlockSpec((8, 128), lambda i, table: (table[i], 0))], pl.BlockSpec((8, 128), lambda i, _: (i // 3, 0))
    rows = jax.ShapeDtypeStruct((24, 128), jnp.float32)
    call = pl.pallas_call(lambda _, *refs: copy(*refs), rows, grid_spec=pltpu.PrefetchScalarGridSpec(1, (6,), *specs))
    cost = smalti.estimate(call, np.array(indices, np.int32), rows).kernels[0]
    assert cost.bytes_accessed == (1 + np.count_nonzero(np.diff(indices)) + 2) * BYTES


def test_a_ragged_last_block_moves_only_what_is_in_the_array():
    x, spec = jax.ShapeDtypeStruct((20, 128), jnp.float32), pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(copy, x, grid=(3,), in_specs=[spec], out_specs=spec)
    assert smalti.estimate(call, x).bytes_accessed == 2 * 20 * 128 * 4


@pytest.mark.parametrize("steps", [0, 5])
def test_a_dynamic_grid_takes_its_size_from_the_argument(steps):
    def kernel(out):
        out[...] = jnp.tanh(out[...])

    cost = smalti.estimate(lambda steps: pl.pallas_call(kernel, TILE, grid=(steps,))(), np.int32(steps)).kernels[0]
    assert (cost.grid, cost.transcendentals) == ((steps,), steps * ELEMENTS)


def test_manual_dmas_count_by_their_sizes():
    def kernel(sizes, x, out, buffer, semaphore):
        rows = pl.ds(0, sizes[pl.program_id(0)])
        dma = pltpu.make_async_copy(x.at[rows], buffer.at[rows], semaphore)
        dma.start()
        dma.wait()
        out[...] = buffer[:8]

    scratch = [pltpu.VMEM((64, 128), jnp.float32), pltpu.SemaphoreType.DMA]
    spec = pltpu.PrefetchScalarGridSpec(1, (3,), [pl.BlockSpec(memory_space=pl.ANY)], scratch_shapes=scratch)
    arguments = np.array([8, 64, 16], np.int32), jax.ShapeDtypeStruct((4096, 128), jnp.float32)
    cost = smalti.estimate(pl.pallas_call(kernel, TILE, grid_spec=spec), *arguments).kernels[0]
    assert cost.bytes_accessed == (1 + 8 + 2 + 1) * BYTES


@pytest.mark.parametrize(
    ("rows", "index", "fetches"),
    [
        (8, lambda i, table: table[i], 1),
        (64, lambda i, table: jnp.clip(table[i], 3, 3), 1),
        (64, lambda i, table: table[0], 1),
        (64, lambda i, table: table[i // 4], 4),
        (64, lambda i, table: table[i], 16),
    ],
)
def test_a_block_with_an_unknown_index_is_fetched_only_when_that_can_change(rows, index, fetches):
    def kernel(table, x, out):
        out[...] = x[...]

    spec = pltpu.PrefetchScalarGridSpec(1, (16,), [pl.BlockSpec((8, 128), lambda *args: (index(*args), 0))])
    args = jax.ShapeDtypeStruct((16,), jnp.int32), jax.ShapeDtypeStruct((rows, 128), jnp.float32)
    (cost,) = smalti.estimate(pl.pallas_call(kernel, TILE, grid_spec=spec), *args).kernels
    assert cost.bytes_accessed == (fetches + 1) * BYTES


def test_an_unknown_loop_around_a_branch_on_state_is_listed():
    def body(work, trips, slot):
        slot[0] = 1
        repeat(trips[0], lambda: lax.fori_loop(0, 4, lambda j, _: pl.when(slot[0] == j)(work), None))

    with pytest.warns(CostWarning, match="unknown trip count"):
        assert runs(body, (1,), jax.ShapeDtypeStruct((1,), jnp.int32), scratch=[pltpu.SMEM((1,), jnp.int32)]) == 1


@pytest.mark.parametrize("in_grid", [True, False])
def test_steps_with_state_are_sampled_to_the_end_of_a_long_table(in_grid, monkeypatch):
    def body(work, table, slot):
        def step(index):
            slot[0] = table[index]
            repeat(slot[0], work)

        step(pl.program_id(0)) if in_grid else pl.loop(0, 4096)(step)

    monkeypatch.setattr(evaluator, "FUEL", 5000)
    table = np.arange(4096, dtype=np.int32)
    found = runs(body, (4096,) if in_grid else (), table, scratch=[pltpu.SMEM((1,), jnp.int32)])
    assert found == pytest.approx(table.sum(), rel=0.01)
