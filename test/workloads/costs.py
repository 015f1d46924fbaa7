"""JAX functions whose matmul FLOPs have a closed form. Each of `CASES` builds (fn, args, FLOPs)."""

import jax
import jax.numpy as jnp
from jax import lax

from workloads import kernels


def shape(*dims):
    return jax.ShapeDtypeStruct(dims, jnp.float32)


X, W = shape(64, 256), shape(256, 256)
LAYER = 2 * 64 * 256 * 256


def layer(x, w):
    return jnp.tanh(x @ w)


def stack(x, ws, layer=layer):
    return lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]


def convolution(x, k):
    return lax.conv_general_dilated(x, k, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def pallas_matmul():
    case = kernels.matmul(jnp.bfloat16, jnp.float32)
    return case.fn, case.args, 2 * 1024**3


def causal_flash():
    """Returns causal attention: 2 heads, each with 10 of its 16 blocks on or under the diagonal, 2 matmuls a block."""
    case = kernels.flash_attention(False)
    return case.fn, case.args, 2 * 10 * 2 * (2 * 128**3)


CASES = {
    "layer": lambda: (layer, (X, W), LAYER),
    "two_contracted_axes": lambda: (
        lambda a, b: jnp.einsum("abc,bcd->ad", a, b),
        (shape(8, 16, 32), shape(16, 32, 64)),
        2 * 8 * 512 * 64,
    ),
    "convolution": lambda: (convolution, (shape(2, 18, 18, 32), shape(3, 3, 32, 64)), 2 * 2 * 16 * 16 * 9 * 32 * 64),
    "scan": lambda: (stack, (X, shape(24, 256, 256)), 24 * LAYER),
    "fori_loop": lambda: (lambda x, w: lax.fori_loop(0, 10, lambda _, x: layer(x, w), x), (X, W), 10 * LAYER),
    "cond_takes_the_slower_branch": lambda: (
        lambda x, w: lax.cond(x[0, 0] > 0, layer, lambda x, w: x, x, w),
        (X, W),
        LAYER,
    ),
    "grad_of_scan": lambda: (
        jax.grad(lambda x, ws: stack(x, ws).sum(), (0, 1)),
        (X, shape(24, 256, 256)),
        3 * 24 * LAYER,
    ),
    "grad_of_remat_scan": lambda: (
        jax.grad(lambda x, ws: stack(x, ws, jax.checkpoint(layer)).sum(), (0, 1)),
        (X, shape(24, 256, 256)),
        4 * 24 * LAYER,
    ),
    "pallas_matmul": pallas_matmul,
    "causal_flash": causal_flash,
}
