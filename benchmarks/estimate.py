"""How long `smalti.estimate` takes beyond JAX's own tracing and lowering, in CPU seconds.

    python benchmarks/estimate.py
    python benchmarks/estimate.py --against path/to/other/smalti

With `--against`, each checkout costs the same programs in a process of its own, and the two take turns.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tpu_workloads
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox, paged_attention

import smalti

HERE = Path(__file__).resolve().parents[1]
sys.path.append(str(HERE / "examples"))
import transformer  # noqa: E402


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


def paged(sequences):
    q, pages = tpu_workloads.array(sequences, 32, 128), tpu_workloads.array(8, 4096, 16, 128)
    lengths, indices = np.arange(1, sequences + 1, dtype=np.int32) * 32, np.zeros((sequences, 128), np.int32)
    fn = functools.partial(paged_attention.paged_attention, pages_per_compute_block=16)
    return jax.jit(fn), q, pages, pages, lengths, indices


def experts(layers):
    """The gradient of unrolled layers, each of which routes 8,192 tokens to 2 of 64 experts."""

    def loss(weights, x):
        for router, w in weights:
            choice = lax.top_k(x @ router, 2)[1].ravel()
            rows = megablox.gmm(x[jnp.argsort(choice) // 2], w, jnp.bincount(choice, length=64), x.dtype, (512,) * 3)
            x = rows.reshape(len(x), 2, -1).sum(1)
        return x.astype(jnp.float32).sum()

    layer = tpu_workloads.array(1024, 64), tpu_workloads.array(64, 1024, 1024)
    return jax.jit(jax.grad(loss)), [layer] * layers, tpu_workloads.array(8192, 1024)


PROGRAMS = {
    "A loop of 10 iterations": lambda: loop(10),
    "A loop of 10^9 iterations": lambda: loop(10**9),
    "A triangular grid of 10^6 steps": lambda: grid(1000),
    "Causal flash attention, 2^20 steps": lambda: attention(tpu_workloads.flash),
    "Causal splash attention, 2^20 steps": lambda: attention(tpu_workloads.splash),
    "Paged attention, 64 sequences": lambda: paged(64),
    "A kernel with 500 DMAs in flight": lambda: rows_in_flight(500),
    "The gradient of 8 routed megablox layers": lambda: experts(8),
    "The 70B gradient, scanned": gradient,
    "The 70B gradient, its 80 layers unrolled": lambda: gradient(scan=False),
}


SCALING = {
    "The 70B gradient, 8 to 80 layers, unrolled": lambda: (gradient(layers=8, scan=False), gradient(scan=False)),
    "The 70B gradient, 80 to 800 layers, scanned": lambda: (gradient(), gradient(layers=800)),
    "The 70B gradient, 256 to 8,192 devices": lambda: (gradient(), gradient(data=2048, batch=8192)),
    "Routed megablox layers, 2 to 20": lambda: (experts(2), experts(20)),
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


def serve():
    """Prints the costing time of each program whose name arrives on a line of the input."""
    lowered = functools.cache(lambda name: PROGRAMS[name]())
    for name in sys.stdin:
        fn, *args = lowered(name.strip())
        smalti.lower(fn, *args, target="v5p")
        print(timed(smalti.estimate, fn, *args, target="v5p"), flush=True)


def compare(other, names, repeats):
    """Prints the least time of each checkout. Both build their programs from the examples of `other`."""

    def start(checkout):
        path = os.pathsep.join(map(str, [checkout / "python", checkout / "passes", other / "examples"]))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        return subprocess.Popen([sys.executable, __file__, "--serve"], env=os.environ | {"PYTHONPATH": path}, **pipes)

    def ask(process, name):
        print(name, file=process.stdin)
        return float(process.stdout.readline())

    print(f"| Program | {other} | This checkout | Ratio |\n|---|--:|--:|--:|")
    with start(other) as theirs, start(HERE) as ours:
        totals = np.zeros(2)
        for name in names:
            seconds = np.min([[ask(theirs, name), ask(ours, name)] for _ in range(repeats)], axis=0)
            totals += seconds
            print(f"| {name} | {seconds[0]:.3f} s | {seconds[1]:.3f} s | {seconds[1] / seconds[0]:.2f} |", flush=True)
    print(f"| All | {totals[0]:.2f} s | {totals[1]:.2f} s | {totals[1] / totals[0]:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="another checkout of smalti, to compare the times with")
    parser.add_argument("--only", default="", help="times only the programs whose names contain this")
    parser.add_argument("--repeats", type=int, default=3, help="how often each checkout costs each program")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    smalti.estimate(*grid(2))  # Imports are not timed.
    if options.serve:
        return serve()
    names = [name for name in PROGRAMS if options.only in name]
    if options.against:
        return compare(options.against.resolve(), names, options.repeats)
    print("| Program | JAX's lowering | Costing | Ratio |\n|---|--:|--:|--:|")
    for name in names:
        fn, *args = PROGRAMS[name]()
        # JAX keeps the lowering, so the second call only costs it.
        lowering, own = (timed(call, fn, *args, target="v5p") for call in (smalti.lower, smalti.estimate))
        print(f"| {name} | {lowering:.2f} s | {own:.2f} s | {own / lowering:.1f} |", flush=True)
    print("\n| From | Time | Memory |\n|---|--:|--:|")
    for name in (name for name in SCALING if options.only in name):
        (seconds, peak), (more_seconds, more_peak) = (costing(*program) for program in SCALING[name]())
        print(f"| {name} | {more_seconds / seconds:.1f} times | {more_peak / peak:.1f} times |", flush=True)


if __name__ == "__main__":
    main()
