"""`smalti.roofline` beside JAX's: where they agree, and each difference that docs/cost-model.md lists."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import roofline as theirs
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import smalti
from smalti.cost import RooflineResult
from workloads import costs
from workloads.costs import LAYER, W, X, shape

pytestmark = pytest.mark.filterwarnings("error::smalti.cost.CostWarning")
FIELDS = "flops", "unfused_flops", "hbm_bytes", "unfused_hbm_bytes", "peak_hbm_bytes", "ici_bytes", "ici_latency"
N = 64 * 256
ROWS = jax.ShapeDtypeStruct((10, 1), jnp.int32)


def bf16(*dims):
    return jax.ShapeDtypeStruct(dims, jnp.bfloat16)


def mesh_of(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def figures(result):
    """Axes that carry nothing are left out."""
    found = {field: getattr(result, field) for field in FIELDS}
    return found | {field: {axis: n for axis, n in found[field].items() if n} for field in FIELDS[-2:]}


def differences(fn, args, *specs, **options):
    """{field: (ours, JAX's)}"""
    (shapes, ours), (their_shapes, other) = (
        roofline(fn, *specs, **options)(*args) for roofline in (smalti.roofline, theirs.roofline)
    )
    assert jax.tree.all(jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), shapes, their_shapes))
    return {key: (value, figures(other)[key]) for key, value in figures(ours).items() if value != figures(other)[key]}


def take(x, rows):
    return lax.gather(x, rows, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 256), mode="promise_in_bounds")


def add_rows(x, rows, updates):
    return lax.scatter_add(x, rows, updates, lax.ScatterDimensionNumbers((1,), (0,), (0,)))


UNARY = """abs acos asin atan cbrt ceil cos cosh exp expm1 floor is_finite log log1p neg round rsqrt sign sin sinh sqrt
square tan digamma erf erf_inv erfc lgamma bessel_i1e logistic bessel_i0e"""
BINARY = "add", "sub", "mul", "div", "rem", "gt", "le", "eq", "min", "max"
AGREEING = {name: (getattr(lax, name), (X,)) for name in UNARY.split()}
AGREEING |= {name: (getattr(lax, name), (X, X)) for name in BINARY}
AGREEING |= {
    "chain": (lambda x, y: jnp.sin(x) * y + jnp.cos(y), (X, X)),
    "scalar": (lambda x: x * 2, (X,)),
    "row": (lax.add, (X, shape(1, 256))),
    "power": (lambda x: x**2, (X,)),
    "sum": (lambda x: x.sum(0), (X,)),
    "total": (jnp.sum, (X,)),
    "dot": (jnp.dot, (X, W)),
    "batched dot": (lambda a, b: jnp.einsum("bik,bkj->bij", a, b), (bf16(3, 8, 16), bf16(3, 16, 32))),
    "two layers": (lambda x, v, w: jnp.sin(x @ v) @ w, (X, shape(256, 1024), shape(1024, 256))),
    "jitted": (lambda x, w: jax.jit(jnp.dot)(x, w), (X, W)),
    "gather": (take, (W, ROWS)),
    "scatter": (add_rows, (W, ROWS, shape(10, 256))),
    "unused": (lambda x, w: (x @ w, -x)[1], (X, W)),
    "broadcast": (lambda x, b: x + b, (X, shape(256))),
    "relu": (jax.nn.relu, (X,)),
    "int": (lambda x: ~x ^ x & x, (ROWS,)),
}


@pytest.mark.parametrize("name", AGREEING)
def test_agrees_on_one_device(name):
    assert differences(*AGREEING[name]) == {}


@pytest.mark.parametrize(("lhs", "rhs"), [(True, False), (False, True), (True, True)])
def test_agrees_on_pinned_operands(lhs, rhs):
    assert differences(jnp.dot, (X, W), pin_lhs_in_vmem=lhs, pin_rhs_in_vmem=rhs) == {}


def shift(by):
    def permute(x, axes):
        size = math.prod(map(lax.axis_size, axes))
        return lax.ppermute(x, axes, [(i, (i + by) % size) for i in range(size)])

    return permute


COLLECTIVES = {
    "all_gather": lambda x, axes: lax.all_gather(x, axes, tiled=True),
    "psum_scatter": lambda x, axes: lax.psum_scatter(x, axes, tiled=True),
    "psum": lambda x, axes: lax.psum(x, axes),
    "all_to_all": lambda x, axes: lax.all_to_all(x, axes, 0, 1, tiled=True),
    "neighbour": shift(1),
    "far": shift(3),
}


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize(
    ("sizes", "axes"),
    [((8, 4, 2), "x"), ((8, 4, 2), "z"), ((2, 3, 5), "yz"), ((4, 8, 16), "xz"), ((8, 4, 2), "xyz"), ((1, 4, 2), "x")],
)
def test_agrees_on_collectives(name, sizes, axes):
    mesh, spec = mesh_of(**dict(zip("xyz", sizes, strict=True))), P(tuple("xyz"))
    whole = bf16(math.prod(sizes) ** 2, 384)
    assert differences(lambda x: COLLECTIVES[name](x, tuple(axes)), (whole,), mesh, spec, spec) == {}


def sharded_layer(x, w):
    y = jnp.sin(x @ lax.all_gather(w, "data", tiled=True))
    return lax.psum_scatter(y, "data", scatter_dimension=1, tiled=True)


LAYER_SPECS = mesh_of(data=8, model=4), (P("data"), P("data", "model")), P(None, ("model", "data"))


def test_agrees_on_both_passes():
    args = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((512, 256), (256, 1024))]
    ours, other = (
        both(sharded_layer, *LAYER_SPECS)(*args) for both in (smalti.roofline_and_grad, theirs.roofline_and_grad)
    )
    assert ours[0] == other[0]
    assert figures(ours[1]) == figures(other[1])
    transposed = 2 * 256 * 256 * 2  # JAX takes the weight gradient's transpose to be free.
    assert figures(ours[2]) == figures(other[2]) | {"unfused_hbm_bytes": other[2].unfused_hbm_bytes + transposed}
    assert ours[1].per_device and ours[1].notes[0] == "the figures are for one of 32 devices"


def test_bare_shapes_will_do_on_an_explicit_mesh():
    mesh = AbstractMesh((8, 4), ("data", "model"), (AxisType.Explicit,) * 2)
    args = bf16(512, 256), bf16(256, 1024)
    explicit, auto = (
        smalti.roofline_and_grad(sharded_layer, m, *LAYER_SPECS[1:])(*args) for m in (mesh, LAYER_SPECS[0])
    )
    assert explicit[1:] == auto[1:]


def test_vjp_without_a_mesh_costs_both_passes():
    assert differences(lambda x, w: jnp.sin(x @ w), (bf16(64, 256), bf16(256, 256)), vjp=True).keys() <= {
        "unfused_hbm_bytes"
    }
    assert smalti.roofline(costs.layer, vjp=True)(X, W)[1].flops == 3 * LAYER


@pytest.mark.parametrize(
    ("fn", "args", "field", "expected"),
    [
        (costs.stack, (X, shape(24, 256, 256)), "flops", 24 * LAYER),
        (lambda x, w: lax.cond(x[0, 0] > 0, jnp.dot, lambda x, w: x, x, w), (X, W), "flops", LAYER),
        (costs.convolution, (shape(1, 4, 4, 2), shape(3, 3, 2, 5)), "flops", 2 * 4 * 9 * 2 * 5),
        (lambda x: x.max(), (X,), "unfused_flops", N - 1),
        (jnp.tanh, (X,), "unfused_flops", N),
        (lambda x: x.cumsum(0), (X,), "unfused_flops", N - 256),
        (lambda x: x.T, (X,), "unfused_hbm_bytes", 8 * N),
        (lambda x: lax.select(x > 0, x, x), (X,), "unfused_hbm_bytes", (5 * N + 4) + 13 * N),
        (lambda x: x + jnp.ones_like(x), (X,), "unfused_hbm_bytes", 8 * N + 4),
        (lambda x, w, y: jax.jit(lambda: (x.T @ x).sum())() + y, (X, W, W), "peak_hbm_bytes", 8 * 256**2),
    ],
)
def test_differences_on_one_device(fn, args, field, expected):
    assert differences(fn, args)[field][0] == expected


def test_a_convolution_has_jaxs_unfused_figures():
    assert differences(costs.convolution, (shape(2, 9, 9, 4), shape(3, 3, 4, 8))).keys() == {"flops", "hbm_bytes"}


@pytest.mark.parametrize(
    ("sizes", "fn", "expected"),
    [
        ({"x": 4, "y": 2}, lambda x: lax.pmax(x, "x"), {"x": 2 * 3 * 1024 // 4}),
        ({"x": 1, "y": 8}, lambda x: lax.all_gather(x, ("x", "y"), tiled=True), {"y": 7 * 1024}),
        ({"x": 4, "y": 2}, lambda x: shift(2)(x, ("x", "y")), {"x": 1024}),
    ],
)
def test_differences_in_collectives(sizes, fn, expected):
    spec = P(("x", "y"))
    assert differences(fn, (shape(8, 256),), mesh_of(**sizes), spec, spec)["ici_bytes"][0] == expected


def test_a_mesh_of_any_size():
    result = smalti.roofline(lambda x: lax.psum(x, "x"), mesh_of(x=4096, y=16), P("x"), P())(shape(4096, 4096))[1]
    assert (result.ici_bytes, result.ici_latency) == ({"x": 2 * 4095 * 4}, {"x": 2 * 4096})


def test_results_add_and_scale_as_jaxs_do():
    def combined(kind):
        a = kind(flops=3, unfused_flops=5, hbm_bytes=7, peak_hbm_bytes=9, ici_bytes={"x": 2}, ici_latency={"x": 1})
        b = kind(flops=10, unfused_hbm_bytes=4, peak_hbm_bytes=6, ici_bytes={"x": 1, "y": 5})
        return figures(kind.zeros() + 2 * a + b * 1.5)

    assert combined(RooflineResult) == combined(theirs.RooflineResult)


def test_print_jaxpr(capsys):
    smalti.roofline(jnp.dot, print_jaxpr=True)(X, W)
    assert "dot_general" in capsys.readouterr().out
