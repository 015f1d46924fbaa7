"""How long `smalti.estimate` takes beyond JAX's own tracing and lowering, in CPU seconds."""

import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import tpu_workloads
from jax import lax
from jax.experimental import pallas as pl

import smalti

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import transformer


def loop(trips):
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    return jax.jit(lambda x: lax.fori_loop(0, trips, lambda _, x: jnp.tanh(x @ x), x)), x


def grid(side):
    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(1) <= pl.program_id(0))
        def _():
            out_ref[...] = jnp.exp(x_ref[...])

    x, block = jax.ShapeDtypeStruct((8 * side, 128 * side), jnp.float32), pl.BlockSpec((8, 128), lambda i, j: (i, j))
    return jax.jit(pl.pallas_call(kernel, x, grid=(side, side), in_specs=[block], out_specs=block)), x


def attention(kernel):
    q = tpu_workloads.array(4, 64, 8192, 128)
    return jax.jit(kernel(128, 128, 128)), q, q, q


PROGRAMS = {
    "A loop of 10 trips": lambda: loop(10),
    "A loop of 10^9 trips": lambda: loop(10**9),
    "A triangular grid of 10^6 steps": lambda: grid(1000),
    "Causal flash attention, 2^20 steps": lambda: attention(tpu_workloads.flash),
    "Causal splash attention, 2^20 steps": lambda: attention(tpu_workloads.splash),
    "The 70B gradient, scanned": lambda: transformer.gradient(transformer.Config()),
    "The 70B gradient, its 80 layers unrolled": lambda: transformer.gradient(transformer.Config(scan=False)),
}


SCALING = {
    "8 to 80 layers, unrolled": ({"layers": 8, "scan": False}, {"scan": False}),
    "80 to 800 layers, scanned": ({}, {"layers": 800}),
    "256 to 8,192 devices": ({}, {"data": 2048, "batch": 8192}),
}


def costing(config):
    """The seconds, and the most bytes of Python's that are held at once."""
    fn, *args = transformer.gradient(transformer.Config(**config))
    smalti.lower(fn, *args, target="v5p")
    seconds = timed(smalti.estimate, fn, *args, target="v5p")
    tracemalloc.start()
    smalti.estimate(fn, *args, target="v5p")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak


def timed(fn, *args, **kwargs):
    start = time.process_time()
    fn(*args, **kwargs)
    return time.process_time() - start


def main():
    warnings.simplefilter("ignore")
    smalti.estimate(*grid(2))  # Imports are not timed.
    print("| Program | JAX's lowering | Costing | Ratio |\n|---|--:|--:|--:|")
    for name, build in PROGRAMS.items():
        fn, *args = build()
        # JAX keeps the lowering, so the second call only costs it.
        lowering, own = (timed(call, fn, *args, target="v5p") for call in (smalti.lower, smalti.estimate))
        print(f"| {name} | {lowering:.2f} s | {own:.2f} s | {own / lowering:.1f} |", flush=True)
    print("\n| The 70B gradient, from | Time | Memory |\n|---|--:|--:|")
    for name, configs in SCALING.items():
        (seconds, peak), (more_seconds, more_peak) = map(costing, configs)
        print(f"| {name} | {more_seconds / seconds:.1f} times | {more_peak / peak:.1f} times |", flush=True)


if __name__ == "__main__":
    main()
