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
from jax.experimental.pallas import tpu as pltpu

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


def rows_in_flight(count):
    """Every row's DMA starts before the first is waited for."""

    def kernel(x_ref, out_ref, semaphore):
        copies = [pltpu.make_async_copy(x_ref.at[row], out_ref.at[row], semaphore) for row in range(count)]
        for copy in copies:
            copy.start()
        for copy in copies:
            copy.wait()

    x, anywhere = jax.ShapeDtypeStruct((count, 8, 128), jnp.float32), [pl.BlockSpec(memory_space=pl.ANY)]
    return jax.jit(pl.pallas_call(kernel, x, in_specs=anywhere, scratch_shapes=[pltpu.SemaphoreType.DMA])), x


def repeating(steps):
    x = tpu_workloads.array(steps * 8, 1024)
    return jax.jit(tpu_workloads.rowwise(8, "softmax")), x


def attention(kernel):
    q = tpu_workloads.array(4, 64, 8192, 128)
    return jax.jit(kernel(128, 128, 128)), q, q, q


def gradient(**config):
    return transformer.gradient(transformer.Config(**config))


PROGRAMS = {
    "A loop of 10 iterations": lambda: loop(10),
    "A loop of 10^9 iterations": lambda: loop(10**9),
    "A triangular grid of 10^6 steps": lambda: grid(1000),
    "Causal flash attention, 2^20 steps": lambda: attention(tpu_workloads.flash),
    "Causal splash attention, 2^20 steps": lambda: attention(tpu_workloads.splash),
    "The 70B gradient, scanned": gradient,
    "The 70B gradient, its 80 layers unrolled": lambda: gradient(scan=False),
}


SCALING = {
    "The 70B gradient, 8 to 80 layers, unrolled": lambda: (gradient(layers=8, scan=False), gradient(scan=False)),
    "The 70B gradient, 80 to 800 layers, scanned": lambda: (gradient(), gradient(layers=800)),
    "The 70B gradient, 256 to 8,192 devices": lambda: (gradient(), gradient(data=2048, batch=8192)),
    "A kernel, 200 to 2,000 DMAs in flight": lambda: (rows_in_flight(200), rows_in_flight(2000)),
    "A kernel, 10^3 to 10^6 grid steps that repeat": lambda: (repeating(10**3), repeating(10**6)),
}


def costing(fn, *args):
    """The seconds, and the most bytes of Python's that are held at once."""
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
    print("\n| From | Time | Memory |\n|---|--:|--:|")
    for name, build in SCALING.items():
        (seconds, peak), (more_seconds, more_peak) = (costing(*program) for program in build())
        print(f"| {name} | {more_seconds / seconds:.1f} times | {more_peak / peak:.1f} times |", flush=True)


if __name__ == "__main__":
    main()
