"""One definition gives a plugin's op its values, its checks, its layout and its cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smalti
from smalti.executor import KernelError
from smalti.framework import CompileError, Pipeline, PluginError, dialects, parse_module
from smalti.mosaic import ElementwiseOp, MovementOp, definitions, ops


def define_ops():
    class Flip(MovementOp):
        name = "defined.flip"

        def index_map(self, op, row, column):
            return op.result.shape[-2] - 1 - row, column

    class Transpose(MovementOp):
        name = "defined.transpose"

        def index_map(self, op, row, column):
            return column, row

    class Turn(MovementOp):
        name = "defined.turn"

        def index_map(self, op, row, column):
            return column, op.result.shape[-2] - 1 - row

    class Skew(MovementOp):
        name = "defined.skew"

        def index_map(self, op, row, column):
            return row, (column - row * op["stride"]) % op.result.shape[-1]

    class PadRows(MovementOp):
        name = "defined.pad_rows"

        def index_map(self, op, row, column):
            return min(row, op.operands[0].shape[-2] - 1), column

    class Diagonal(MovementOp):
        name = "defined.diagonal"

        def index_map(self, op, *index):
            return index[0], index[0]

    class Halve(MovementOp):
        name = "defined.halve"

        def index_map(self, op, row, column):
            return row / 2, column

    class Softplus(ElementwiseOp):
        name = "defined.softplus"
        cost = {"transcendental": 1, "vector": 3}  # noqa: RUF012

        def semantics(self, xp, op, x):
            return xp.logaddexp(x, 0)

    class Square(ElementwiseOp):
        name = "defined.square"

        def semantics(self, xp, op, x):
            return x * x


@pytest.fixture(scope="module", autouse=True)
def plugin():
    """Declares the ops for this file only, since other tests expect smalti's own."""
    before = set(ops.OPS)
    define_ops()
    yield
    for name in set(ops.OPS) - before:
        del ops.OPS[name], definitions.DEFINITIONS[name], dialects._declared[name]
        for names in (*ops._selections.values(), definitions.DEFINED_ELEMENTWISE):
            names.discard(name)


def kernel_text(name, source, result, element="f32"):
    a, b = ("x".join([*map(str, shape), element]) for shape in (source, result))
    return f"""func.func @kernel(%in: memref<{a}>, %out: memref<{b}>) {{
      %0 = arith.constant 0 : index
      %x = vector.load %in[{", ".join(["%0"] * len(source))}] : memref<{a}>, vector<{a}>
      %y = "defined.{name}"(%x) {{stride = 3}} : (vector<{a}>) -> vector<{b}>
      vector.store %y, %out[{", ".join(["%0"] * len(result))}] : memref<{b}>, vector<{b}>
      return
    }}"""


def function(name, x, result=None):
    result, element = result or x.shape, "f32" if x.dtype == np.float32 else "bf16"
    return smalti.as_tpu_kernel(kernel_text(name, x.shape, result, element), jax.ShapeDtypeStruct(result, x.dtype))


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


MOVEMENTS = {
    "flip": ("flip", numbers(12, 200), lambda x: x[::-1]),
    "flip of rank 3 in bf16": ("flip", numbers(2, 16, 128, dtype=jnp.bfloat16), lambda x: x[:, ::-1]),
    "transpose": ("transpose", numbers(16, 128), lambda x: x.T),
    "turn in bf16": ("turn", numbers(40, 130, dtype=jnp.bfloat16), np.rot90),
    "skew": ("skew", numbers(8, 256), lambda x: np.stack([np.roll(row, 3 * at) for at, row in enumerate(x)])),
    "pad_rows": ("pad_rows", numbers(5, 128), lambda x: np.pad(x, ((0, 6), (0, 0)), "edge")),
    "diagonal": ("diagonal", numbers(16, 128), np.diagonal),
}


@pytest.mark.parametrize("case", MOVEMENTS)
def test_a_movement_has_the_right_values(case):
    name, x, reference = MOVEMENTS[case]
    fn = function(name, x, reference(x).shape)
    lowered = smalti.interpret(fn, pipeline="mosaic-pipeline,check-lowered")
    legalized = smalti.interpret(fn, pipeline="legalize-mosaic,check-mosaic{strict=true}", lowered=False)
    np.testing.assert_array_equal(lowered(x), reference(x))
    np.testing.assert_array_equal(legalized(x), reference(x))
    np.testing.assert_array_equal(smalti.interpret(fn, checks=True)(x), reference(x))


def test_an_elementwise_op_has_the_right_values():
    x = numbers(16, 128, dtype=jnp.bfloat16)
    expected = np.logaddexp(x.astype(np.float32), 0).astype(x.dtype)
    np.testing.assert_array_equal(smalti.interpret(function("softplus", x))(x), expected)


@pytest.mark.parametrize(("name", "written_row"), [("flip", 8), ("softplus", 0)])
def test_checks_follow_undefined_elements(name, written_row):
    text = f"""func.func @kernel(%in: memref<8x128xf32>, %out: memref<8x128xf32>) {{
      %0 = arith.constant 0 : index
      %scratch = memref.alloca() : memref<16x128xf32>
      %x = vector.load %in[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
      vector.store %x, %scratch[%0, %0] : memref<16x128xf32>, vector<8x128xf32>
      %half_written = vector.load %scratch[%0, %0] : memref<16x128xf32>, vector<16x128xf32>
      %y = "defined.{name}"(%half_written) : (vector<16x128xf32>) -> vector<16x128xf32>
      %z = "vector.extract_strided_slice"(%y) {{offsets = [ROW, 0], sizes = [8, 128], strides = [1, 1]}}
          : (vector<16x128xf32>) -> vector<8x128xf32>
      vector.store %z, %out[%0, %0] : memref<8x128xf32>, vector<8x128xf32>
      return
    }}"""

    def run(row):
        x = numbers(8, 128)
        fn = smalti.as_tpu_kernel(text.replace("ROW", str(row)), jax.ShapeDtypeStruct(x.shape, x.dtype))
        return smalti.interpret(fn, checks=True)(x)

    assert np.isfinite(run(written_row)).all()
    with pytest.raises(KernelError):
        run(8 - written_row)


def test_a_movement_costs_what_the_built_in_op_does():
    x, out = numbers(128, 256), jax.ShapeDtypeStruct((256, 128), np.float32)
    text = kernel_text("transpose", x.shape, out.shape)
    built_in = text.replace(
        '"defined.transpose"(%x) {stride = 3}', '"tpu.transpose"(%x) {permutation = array<i64: 1, 0>}'
    )
    ours, theirs = (smalti.estimate(smalti.as_tpu_kernel(each, out), x).kernels[0] for each in (text, built_in))
    assert ours.work["cross-lane"] > 0
    assert (ours.work, ours.flops, ours.unknowns) == (theirs.work, 0, ())


@pytest.mark.filterwarnings("ignore::smalti.cost.CostWarning")
def test_an_elementwise_op_costs_what_it_says():
    x = numbers(16, 128)
    priced, unpriced = (smalti.estimate(function(name, x), x).kernels[0] for name in ("softplus", "square"))
    assert (priced.work["transcendental"], priced.work["vector"], priced.transcendentals) == (2, 6, x.size)
    assert not priced.unknowns
    assert [unknown.key for unknown in unpriced.unknowns] == ["defined.square"]


@pytest.mark.parametrize(("name", "summary"), [("flip", "fixes"), ("softplus", "cannot fix")])
def test_check_knows_that_no_compiler_has_the_op(name, summary):
    x = numbers(16, 128)
    assert smalti.check(function(name, x), x).summary == f"1 risk, which legalize-mosaic {summary}"


@pytest.mark.parametrize(
    ("name", "source", "result", "message"),
    [
        ("transpose", (8, 128), (8, 128), r"takes element \(0, 8\) from \(8, 0\), which is outside"),
        ("flip", (128,), (128,), "takes 2 indices, but the result"),
        ("flip", (2, 8, 128), (8, 128), "gives 2 indices, but the operand"),
        ("halve", (8, 128), (8, 128), "must return integers"),
    ],
)
def test_a_bad_index_map_is_an_error_at_the_op(name, source, result, message):
    with pytest.raises(CompileError, match=message):
        Pipeline.parse("mosaic-pipeline").run(parse_module(kernel_text(name, source, result)))


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (MovementOp, {"name": "defined.bad"}, "must define index_map"),
        (MovementOp, {"index_map": lambda self, op, index: index}, "needs a name"),
        (MovementOp, {"name": "tpu.transpose", "index_map": lambda self, op, index: index}, "declared already"),
        (ElementwiseOp, {"name": "defined.bad", "semantics": lambda self, x: x}, "must define semantics"),
        (
            ElementwiseOp,
            {"name": "defined.bad", "semantics": lambda self, xp, op, x: x, "cost": {"alu": 1}},
            "the units are",
        ),
    ],
)
def test_a_definition_that_lacks_a_part_is_rejected(base, members, message):
    with pytest.raises(PluginError, match=message):
        type("Bad", (base,), members)
