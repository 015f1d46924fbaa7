"""Times `smalti.diff` on two small kernels, against costing and running both by hand, in CPU seconds."""

import functools
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import smalti

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from softmax import softmax

REPEATS = 7


def matmul(x, y, rows):
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] @ y_ref[...]

    block, whole = pl.BlockSpec((rows, 256), lambda i: (i, 0)), pl.BlockSpec(y.shape, lambda i: (0, 0))
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, out, grid=(len(x) // rows,), in_specs=[block, whole], out_specs=block)(x, y)


def gelu(x, rows):
    def kernel(x_ref, out_ref):
        out_ref[...] = jax.nn.gelu(x_ref[...])

    block, out = pl.BlockSpec((rows, 256), lambda i: (i, 0)), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, out, grid=(len(x) // rows,), in_specs=[block], out_specs=block)(x)


def by_hand(old, new, *args):
    speedup = smalti.estimate(old, *args).seconds / smalti.estimate(new, *args).seconds
    return speedup, np.allclose(smalti.interpret(old)(*args), smalti.interpret(new)(*args), atol=1e-3)


def with_diff(old, new, *args):
    result = smalti.diff(old, new, *args)
    str(result)
    return result.speedup, result.values_match


def main():
    x = jnp.asarray(np.random.default_rng(0).standard_normal((256, 256), np.float32))
    print("| Kernel | By hand | diff | Ratio |\n|---|--:|--:|--:|")
    for kernel, args in (softmax, [x]), (matmul, [x, x]), (gelu, [x]):
        times = {by_hand: [], with_diff: []}
        for _ in range(REPEATS):
            answers = []
            for way, taken in times.items():
                versions = [functools.partial(kernel, rows=rows) for rows in (8, 64)]  # New to JAX's caches.
                start = time.process_time()
                answers.append(way(*versions, *args))
                taken.append(time.process_time() - start)
            assert answers[0] == answers[1], answers
        manual, whole = map(statistics.median, times.values())
        print(f"| {kernel.__name__} | {manual:.2f} s | {whole:.2f} s | {whole / manual:.2f} |")


if __name__ == "__main__":
    main()
