"""Ops that a plugin adds get the right values, and the right undefined bits under `checks=True`."""

import jax
import numpy as np
import pytest

import smalti
from smalti.executor import EFFECTS, MEANINGS, KernelError
from smalti.executor.checked.dependence import undefined_results
from smalti.executor.checked.propagation import SHADOW_RULES
from smalti.executor.program import ArrayType, DecodedOp
from smalti.mosaic import OPS, ElementwiseOp, MovementOp, Trait, declare_op

X = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)

# The first 8 of the scratch buffer's 16 rows are written. 8 rows of the op's result go to the output.
HALF_WRITTEN = """func.func @kernel(%in: memref<8x128xf32>, %out: memref<8x128xf32>) {
  %0 = arith.constant 0 : index
  %s = memref.alloca() : memref<16x128xf32>
  %x = vector.load %in[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  vector.store %x, %s[%0, %0] : memref<16x128xf32>, vector<8x128xf32>
  %w = vector.load %s[%0, %0] : memref<16x128xf32>, vector<16x128xf32>
  %y = "NAME"(%w) : (vector<16x128xf32>) -> vector<16x128xf32>
  %z = "vector.extract_strided_slice"(%y) <{offsets = [ROW, 0], sizes = [8, 128], strides = [1, 1]}>
    : (vector<16x128xf32>) -> vector<8x128xf32>
  vector.store %z, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
  return
}"""


class Flip(MovementOp):
    name = "new.flip"

    def index_map(self, op, row, column):
        return op.result.shape[0] - 1 - row, column


class Halve(ElementwiseOp):
    name = "new.halve"

    def semantics(self, xp, op, x):
        return x / 2


declare_op("new.bare_flip", operands=1)
MEANINGS.register("new.bare_flip")(lambda xp, op, x: x[::-1])
declare_op("new.copy", operands=2)
EFFECTS.register("new.copy")(lambda machine, op, source, target: machine.write(op, target, machine.read(op, source)))


def run(text, **options):
    return smalti.interpret(smalti.as_tpu_kernel(text, jax.ShapeDtypeStruct(X.shape, X.dtype)), **options)(X)


def half_written(name, row):
    return HALF_WRITTEN.replace("NAME", name).replace("ROW", str(row))


CASES = [("new.flip", 8, X[::-1]), ("new.bare_flip", 8, X[::-1]), ("new.halve", 0, X / 2)]


@pytest.mark.parametrize(("name", "row", "expected"), CASES)
def test_only_undefined_rows_are_flagged(name, row, expected):
    np.testing.assert_array_equal(run(half_written(name, row), lowered=False, checks=True), expected)
    with pytest.raises(KernelError, match=r"\[uninitialised\]"):
        run(half_written(name, 8 - row), lowered=False, checks=True)


@pytest.mark.parametrize(("name", "row", "expected"), CASES[::2])
def test_a_definition_runs_in_every_mode(name, row, expected, mode):
    np.testing.assert_array_equal(run(half_written(name, row), **mode), expected)


def test_an_effect_moves_undefined_bits():
    text = """!m = memref<8x128xf32>
      func.func @kernel(%in: !m, %out: !m) {
        %s = memref.alloca() : !m
        "new.copy"(SOURCE, %out) : (!m, !m) -> ()
        return
      }"""
    np.testing.assert_array_equal(run(text.replace("SOURCE", "%in"), lowered=False, checks=True), X)
    with pytest.raises(KernelError, match="uninitialised part of a scoped"):
        run(text.replace("SOURCE", "%s"), lowered=False, checks=True)


def undefined_after(semantics):
    """Row 1 of the 4 is undefined. Returns the rows of the result that are."""
    type_, x = ArrayType(np.dtype(np.float32), (4, 2)), np.zeros((4, 2), np.float32)
    op = DecodedOp("new.op", [0], [1], [type_], [type_], {}, [], None, lambda xp, op, x: semantics(xp, x))
    flags = np.arange(8).reshape(4, 2) // 2 == 1
    return np.flatnonzero(undefined_results(op, [x], [flags])[0].any(1)).tolist()


@pytest.mark.parametrize(
    ("semantics", "rows"),
    [
        (lambda xp, x: xp.flip(x, 0), [2]),
        (lambda xp, x: xp.roll(x, 2, 0), [3]),
        (lambda xp, x: xp.take(x, np.array([1, 1, 0, 3]), 0), [0, 1]),
        (lambda xp, x: xp.concatenate([xp.zeros((1, 2), np.float32), x[:3]]), [2]),
        (lambda xp, x: xp.pad(x, ((2, 0), (0, 0)))[:4], [3]),
        (lambda xp, x: xp.put_at(xp.zeros((4, 2), np.float32), 0, x[1]), [0]),
        (lambda xp, x: xp.from_bits(xp.to_bits(x)[::-1], np.dtype(np.float32)), [2]),
        (lambda xp, x: xp.where(xp.iota((4, 2), 0) < 2, x[::-1], x[0]), []),
        (lambda xp, x: x.T.reshape(4, 2).astype(np.float32), [0, 2]),
        (lambda xp, x: xp.exp(xp.flip(x, 0)) * 2, [2]),
        (lambda xp, x: xp.cumsum(x, 0), [1, 2, 3]),
        (lambda xp, x: x - xp.max(x, 1, keepdims=True), [1]),
        (lambda xp, x: xp.where(x[::-1] == 42, 0, x), [1, 2]),
        (lambda xp, x: xp.sort(x, 0), [0, 1, 2, 3]),
        (lambda xp, x: xp.take_along_axis(x, xp.argsort(x, 0), 0), [0, 1, 2, 3]),
    ],
)
def test_dependence_follows_the_semantics(semantics, rows):
    assert undefined_after(semantics) == rows


def test_every_built_in_op_on_values_has_a_rule_for_undefined_bits():
    built_in = [name for name in MEANINGS if name.partition(".")[0] in ("arith", "math", "vector", "tpu")]
    takes_values = [name for name in built_in if not OPS[name].traits & {Trait.VIEW, Trait.QUERY, Trait.GENERATOR}]
    assert takes_values and [name for name in takes_values if name not in SHADOW_RULES] == []
