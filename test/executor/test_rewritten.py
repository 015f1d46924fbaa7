"""`checks=True` finds the faults that a pipeline adds, and no others. The line at fault ends with `# fault`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P
from jaxlib.mlir import ir

import smalti
from smalti.executor import KernelError
from smalti.framework import Builder, CompileError, Pass, Pipeline, parse_module, walk
from smalti.framework.values import attributes_of, shape_of

X = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)
HBM, DMA = pl.BlockSpec(memory_space=pl.ANY), pltpu.SemaphoreType.DMA
SCRATCH = pltpu.VMEM((16, 128), jnp.float32)
ROWS = 3
"""The test passes change the accesses that have so many rows."""


def narrow_accesses(module, name):
    for op in walk(module):
        if op.name == name and shape_of(op.result if op.results else op.operands[0])[0] == ROWS:
            yield Builder(op), op


def load_rows(b, rows, memref, *indices):
    return b.op("vector.load", ir.VectorType.get([rows, 128], ir.F32Type.get()), memref, *indices)


class WidenStores(Pass):
    """Stores 16 rows, and keeps the extra ones by writing them back or by a mask."""

    name = "test-widen-stores"
    masks: bool = False

    def run(self, module):
        for b, op in narrow_accesses(module, "tpu.vector_store"):
            value, *place = op.operands
            old = load_rows(b, 16, *place)
            wide = b.op("tpu.concatenate", old.type, value, b.slice(old, 0, ROWS, 16), dimension="0 : i32")
            masks = [b.compare("slt", b.iota([16, 128], 0), ROWS)] if self.masks else []
            segments = {"operandSegmentSizes": f"array<i32: 1, 1, 2, {len(masks)}>"}
            b.create(op.name, [], [wide, *place, *masks], attributes_of(op) | segments)
            op.erase()


class WidenLoads(Pass):
    """Loads 16 rows, and uses those from `first` on."""

    name = "test-widen-loads"
    first: int = 0

    def run(self, module):
        for b, op in narrow_accesses(module, "vector.load"):
            op.result.replace_all_uses_with(b.slice(load_rows(b, 16, *op.operands), 0, self.first, self.first + ROWS))


def beside_a_dma():
    def kernel(hbm, x, out, buffer, arrived):
        buffer[...] = jnp.zeros_like(buffer)
        copy = pltpu.make_async_copy(hbm, buffer.at[8:], arrived)
        copy.start()
        buffer[:ROWS] = x[:8][:ROWS]  # fault of a store
        seen = buffer[:ROWS]  # fault of a load
        copy.wait()
        out[...] = buffer[8:] + seen.sum(0)

    return pl.pallas_call(kernel, X, in_specs=[HBM, pl.BlockSpec()], scratch_shapes=[SCRATCH, DMA])(X, X)


def beside_another_devices_dma():
    def kernel(x, out, buffer, sent, received):
        other = 1 - lax.axis_index("x")
        copy = pltpu.make_async_remote_copy(x, buffer.at[8:], sent, received, (other,))
        buffer[:ROWS] = x[:8][:ROWS]  # fault of a store
        seen = buffer[:ROWS]  # fault of a load
        copy.start()
        copy.wait()
        out[...] = buffer[8:] + seen.sum(0)

    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    call = pl.pallas_call(kernel, X, scratch_shapes=[SCRATCH, DMA, DMA])
    return jax.shard_map(call, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)(X)


def line_of(fn, mark):
    lines, first = inspect.getsourcelines(fn)
    return first + next(number for number, line in enumerate(lines) if line.rstrip().endswith(mark))


RACES = pytest.mark.parametrize(("fn", "kind"), [(beside_a_dma, "dma-in-flight"), (beside_another_devices_dma, "race")])
THEN = pytest.mark.parametrize(("then", "lowered"), [("", False), ("", True), ("mosaic-pipeline", True)])


@RACES
@THEN
@pytest.mark.parametrize(("rewrite", "mark"), [(WidenStores(), "a store"), (WidenLoads(first=8), "a load")])
def test_a_race_that_a_pass_adds_is_found(fn, kind, then, lowered, rewrite, mark):
    with pytest.raises(KernelError, match="as written is free of this fault, which the pipeline added") as caught:
        smalti.interpret(fn, lowered=lowered, checks=True, pipeline=Pipeline.parse(rewrite, then))()
    assert (caught.value.kind, caught.value.buffer) == (kind, "scratch 0")
    assert f"test_rewritten.py:{line_of(fn, mark)}:" in str(caught.value)


@RACES
@THEN
@pytest.mark.parametrize("rewrite", [WidenStores(masks=True), WidenLoads()])
def test_what_is_masked_or_discarded_is_no_race(fn, kind, then, lowered, rewrite):
    got = smalti.interpret(fn, lowered=lowered, checks=True, pipeline=Pipeline.parse(rewrite, then))()
    np.testing.assert_array_equal(got, X + X[:ROWS].sum(0))


@pytest.mark.parametrize(
    "options", [{"compiled": True}, {"compiled": False}, {"checks": True, "waive": "dma-in-flight"}]
)
def test_a_store_under_a_dma_outlasts_it(options):
    assert np.isnan(smalti.interpret(beside_a_dma, pipeline=WidenStores(), **options)()).all()


@pytest.mark.parametrize("is_unchecked", [False, True])
def test_a_store_that_a_pass_takes_out_of_bounds_is_found(is_unchecked):
    def kernel(x, out):
        out[...] = x[...]
        out[:ROWS] = -x[...][:ROWS]

    call = pl.pallas_call(kernel, X, compiler_params=pltpu.CompilerParams(disable_bounds_checks=is_unchecked))
    if is_unchecked:
        got = smalti.interpret(call, checks=True, pipeline=WidenStores(masks=True))(X)
        np.testing.assert_array_equal(got, np.concatenate([-X[:ROWS], X[ROWS:]]))
    with pytest.raises(KernelError, match=r"the pipeline added: .* out of bounds in output 0"):
        smalti.interpret(call, lowered=is_unchecked, checks=True, pipeline=WidenStores())(X)
    if not is_unchecked:
        with pytest.raises(CompileError, match="out of bounds"):
            smalti.interpret(call, pipeline=WidenStores())(X)


def test_a_masked_load_reads_only_what_its_mask_enables():
    def kernel(hbm, count, out, buffer, arrived):
        buffer[:8] = jnp.ones_like(out)
        copy = pltpu.make_async_copy(hbm, buffer.at[8:], arrived)
        copy.start()
        mask = lax.broadcasted_iota(jnp.int32, buffer.shape, 0) < count[0]
        seen = jnp.where(mask, buffer[...], 0)
        copy.wait()
        out[...] = seen[:8] + seen[8:]

    specs = [HBM, pl.BlockSpec(memory_space=pltpu.SMEM)]
    run = smalti.interpret(pl.pallas_call(kernel, X, in_specs=specs, scratch_shapes=[SCRATCH, DMA]), checks=True)
    assert (run(X, np.array([8], np.int32)) == 1).all()
    with pytest.raises(KernelError, match=r"error: \S+ reads scratch 0 while a DMA"):
        run(X, np.array([9], np.int32))


def test_upstreams_masked_store_runs(mode):
    module = parse_module("""
        !m = memref<8x128xbf16>
        !v = vector<8x128xbf16>
        func.func @main(%out: !m) attributes {dimension_semantics = []} {
          %0 = arith.constant 0 : index
          %zeros = arith.constant dense<0.0> : !v
          %ones = arith.constant dense<1.0> : !v
          %three = arith.constant dense<3> : vector<8x128xi32>
          %row = "tpu.iota"() <{dimensions = array<i32: 0>}> : () -> vector<8x128xi32>
          %mask = arith.cmpi slt, %row, %three : vector<8x128xi32>
          vector.store %zeros, %out[%0, %0] : !m, !v
          vector.maskedstore %out[%0, %0], %mask, %ones : !m, vector<8x128xi1>, !v
          return
        }""")
    kernel = smalti.as_tpu_kernel(module, jax.ShapeDtypeStruct(X.shape, jnp.bfloat16))
    assert smalti.interpret(kernel, **mode | {"lowered": False})()[:, 0].tolist() == [1] * 3 + [0] * 5


def test_another_devices_dma_lands_after_a_store_that_it_races_with():
    def kernel(x, out, sent, received):
        out[...] = jnp.zeros_like(out)
        pltpu.async_remote_copy(x, out, sent, received, (1 - lax.axis_index("x"),)).wait()

    mesh, call = jax.sharding.Mesh(jax.devices()[:2], "x"), pl.pallas_call(kernel, X, scratch_shapes=[DMA, DMA])
    swap = jax.shard_map(call, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    np.testing.assert_array_equal(smalti.interpret(swap)(np.concatenate([X, -X])), np.concatenate([-X, X]))
