"""A Pallas softmax, lowered to vregs, run on the CPU from that IR, and costed. It needs no TPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import smalti


def softmax_kernel(x_ref, out_ref):
    x = x_ref[...]
    peak = jnp.max(x, axis=1, keepdims=True)
    weights = jnp.exp(x - peak)
    total = jnp.sum(weights, axis=1, keepdims=True)
    out_ref[...] = weights / total


def softmax(x, rows=8):
    """The softmax of each row of `x`, in blocks of `rows` rows."""
    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        softmax_kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(x.shape[0], rows),),
        in_specs=[block],
        out_specs=block,
        name="softmax",
    )(x)


def main():
    from smalti.framework import Pipeline
    from smalti.report import report

    x = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)

    (kernel,) = smalti.lower(softmax, x, target="v5e").kernels
    Pipeline.parse("mosaic-pipeline{target=v5e},check-lowered{target=v5e}").run(kernel.module)
    vreg_ops = [line.strip() for line in str(kernel.module).splitlines() if "vector<8x128xf32>" in line]
    some = [line for line in vreg_ops if "all_reduce" in line or "math.exp" in line]
    print(f"1. Lowered '{kernel.name}' to {len(vreg_ops)} ops on vregs, such as:", *some, sep="\n     ")

    result = smalti.interpret(softmax, target="v5e")(x)
    np.testing.assert_allclose(result, jax.nn.softmax(x), rtol=1e-5)
    error = np.abs(result - jax.nn.softmax(x)).max()
    print(f"\n2. Ran that IR on the CPU. It is within {error:.1e} of jax.nn.softmax.")

    print("\n3. Its cost on f32[4096,1024]:\n")
    report(softmax, jax.ShapeDtypeStruct((4096, 1024), jnp.float32), target="v5e").show()


if __name__ == "__main__":
    main()
