"""The kernel cost computes scalars as the executor does."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.framework import parse_module
from smalti.mosaic import Graph
from smalti_passes.cost_annotate.kernel.scalars import SHORTCUTS, executed, shortcut

EDGES = [0, 1, -1, 2, -7, 10, 46341, 2**31 - 1, -(2**31)]
BINARY = [f"{name} %a, %b : i32" for name in SHORTCUTS if name != "arith.index_cast"]
TESTS = [f"arith.cmpi {test}, %a, %b : i32" for test in ("eq", "ne", "slt", "sle", "sgt", "sge")]
OTHERS = ["arith.index_cast %a : i32 to index", "arith.extui %p : i1 to i32", "arith.xori %p, %q : i1"]


@pytest.mark.parametrize("text", [*BINARY, *TESTS, *OTHERS])
def test_a_shortcut_agrees_with_the_meaning(text):
    module = parse_module(f"func.func @f(%a: i32, %b: i32, %p: i1, %q: i1) {{ %r = {text} return }}")
    with module.context, module.operation.location:
        op = Graph(module.body.operations[0].operation).ops[0]
        quick, meaning = shortcut(op), executed(op)
    rows = list(itertools.product(*([False, True] if one.element == "i1" else EDGES for one in op.operands)))
    expected = [meaning(*row) for row in rows]
    assert [quick(*row) for row in rows] == expected
    assert quick(*np.array(rows).T).tolist() == expected


@pytest.mark.filterwarnings("error")
def test_a_loop_bounded_by_an_op_without_a_shortcut_is_counted():
    def kernel(n, x, o):
        o[...] = jax.lax.fori_loop(0, 32 - jax.lax.clz(n[0]), lambda _, value: jnp.tanh(value), x[...])

    x = jnp.ones((8, 128))
    call = pl.pallas_call(kernel, x, grid_spec=pltpu.PrefetchScalarGridSpec(1, grid=(1,)))
    assert smalti.estimate(call, np.array([64], np.int32), x).transcendentals == 7 * x.size
