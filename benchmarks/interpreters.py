"""Times smalti's executor against JAX's two interpreters, on the kernels of test/workloads.

    PYTHONPATH=test python benchmarks/interpreters.py            # every kernel
    PYTHONPATH=test python benchmarks/interpreters.py --lowered  # vreg-level IR, against Pallas's own
    PYTHONPATH=test python benchmarks/interpreters.py --scaling  # time against the size of the grid
    PYTHONPATH=test python benchmarks/interpreters.py --work     # time against the work, where that might not follow

Each engine gets the same jitted function, with JAX's caches cleared. A first call includes tracing and compiling. A
warm call is the mean of several. Every result is checked. Times are the process's CPU time, unless `--wall` is given.
"""

import argparse
import contextlib
import functools
import statistics
import time
import warnings

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from workloads.case import Case
from workloads.kernels import CASES

PEERS = {"InterpretParams": pltpu.InterpretParams(), "interpret=True": True}
OURS = {"unlowered": {"lowered": False}, "checked": {"lowered": False, "checks": True}}
LOWERED = {
    "compiled": {"lowered": False, "compiled": True},
    "compiled, lowered": {"compiled": True},
    "numpy, lowered": {"compiled": False},
    "default": {},
}
# Each is a name, and the engine and the call whose time is divided by that of another.
RATIOS = [
    ("warm: InterpretParams / unlowered", "InterpretParams", "unlowered", 1),
    ("warm: interpret=True / unlowered", "interpret=True", "unlowered", 1),
    ("first: unlowered / InterpretParams", "unlowered", "InterpretParams", 0),
    ("warm: InterpretParams / checked", "InterpretParams", "checked", 1),
    ("first: compiled, lowered / compiled", "compiled, lowered", "compiled", 0),
    ("warm: compiled, lowered / compiled", "compiled, lowered", "compiled", 1),
    ("warm: numpy, lowered / compiled", "numpy, lowered", "compiled", 1),
]
WARM_SECONDS = 0.4


def measure(engine, build, clock):
    """The seconds of a first call and of a warm one, and the result."""
    with pltpu.force_tpu_interpret_mode(PEERS[engine]) if engine in PEERS else contextlib.nullcontext():
        case = build()
        jax.clear_caches()
        fn = jax.jit(case.fn if engine in PEERS else smalti.interpret(case.fn, **(OURS | LOWERED)[engine]))
        start = clock()
        result = jax.block_until_ready(fn(*case.args))
        first, start, calls = clock() - start, clock(), 0
        while clock() - start < WARM_SECONDS:
            jax.block_until_ready(fn(*case.args))
            calls += 1
    return (first, (clock() - start) / calls), result


def compare(names, engines, clock):
    for engine in engines:  # So that no kernel pays for imports.
        measure(engine, lambda: doubling(2), clock)
    print(f"{'first call, s / warm call, ms':30}", *(f"{engine:>18}" for engine in engines))
    table = []
    for name in names:
        case, row = CASES[name](), {}
        expected = case.reference(*case.args)
        reference = Case(None, (), lambda expected=expected: expected, case.tolerance)
        for engine in engines:
            try:
                times, result = measure(engine, CASES[name], clock)
                reference.check(result)
                row[engine] = times
            except Exception:
                if engine not in PEERS:
                    raise
                pltpu.reset_tpu_interpret_mode_state()
        cells = (f"{row[e][0]:7.2f} /{row[e][1] * 1e3:9.2f}" if e in row else f"{'fails':>18}" for e in engines)
        print(f"{name:30}", *cells, flush=True)
        table.append(row)
    for title, above, below, call in RATIOS:
        if ratios := [row[above][call] / row[below][call] for row in table if above in row and below in row]:
            print(f"{title:38} {statistics.geometric_mean(ratios):7.2f}   geometric mean of {len(ratios)} kernels")


def doubling(steps, by_dma=False):
    """With `by_dma`, each step copies its block to the output itself, under a condition."""

    def kernel(x, o):
        o[...] = 2 * x[...]

    def copying(x, o, rows):
        rows[...] = 2 * x[...]
        pl.when(pl.program_id(0) >= 0)(lambda: pltpu.sync_copy(rows, o.at[pl.ds(8 * pl.program_id(0), 8)]))

    x, spec = jnp.ones((8 * steps, 128), jnp.bfloat16), pl.BlockSpec((8, 128), lambda i: (i, 0))
    options = {"out_specs": spec}
    if by_dma:
        options = {"out_specs": pl.BlockSpec(memory_space=pl.ANY), "scratch_shapes": [pltpu.VMEM((8, 128), x.dtype)]}
    return Case(
        pl.pallas_call(copying if by_dma else kernel, x, grid=steps, in_specs=[spec], **options), (x,), lambda x: 2 * x
    )


def scaling(clock):
    sizes = (256, 1024, 4096)
    print(f"{'warm call, µs for each step':34}", *(f"{steps:8}" for steps in sizes))
    for by_dma in (False, True):
        for engine in ("compiled", "compiled, lowered", "checked"):
            each = [measure(engine, lambda n=n, by_dma=by_dma: doubling(n, by_dma), clock)[0][1] / n for n in sizes]
            print(f"{engine + (', by DMA' if by_dma else ''):34}", *(f"{1e6 * t:8.2f}" for t in each), flush=True)


def unrolled(rows):
    def kernel(x, o):
        total = x[:1] * 0
        for i in range(rows):
            total = o[i : i + 1] = total * 3 + x[i : i + 1]

    x = jnp.ones((rows, 128), jnp.int32)
    return Case(pl.pallas_call(kernel, x), (x,), None)


def dmas_of_run_time_size(count):
    def kernel(sizes, x, o):
        for i in range(count):
            pltpu.sync_copy(x.at[pl.ds(i * 16, sizes[i])], o.at[pl.ds(i * 16, sizes[i])])

    x, hbm = jnp.ones((16 * count, 2, 128), jnp.bfloat16), pl.BlockSpec(memory_space=pl.ANY)
    fn = pl.pallas_call(kernel, x, in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), hbm], out_specs=hbm)
    return Case(fn, (jnp.full(count, 16), x), None)


def stores_through_a_bitcast(rows):
    def kernel(o):
        o[...] = jnp.zeros_like(o)

        @pl.loop(0, 64)
        def _(i):
            o.bitcast(jnp.uint32)[pl.ds(i, 1), :] = jnp.ones((1, 128), jnp.uint32)

    return Case(pl.pallas_call(kernel, jax.ShapeDtypeStruct((rows, 128), jnp.uint8)), (), None)


def first_calls(clock, sizes):
    engines = "default", "numpy, lowered", "checked"
    for engine in engines:
        measure(engine, lambda: unrolled(2), clock)
    print(f"{'first call, s':34}", *(f"{engine:>15}" for engine in engines), " default / numpy")
    for build, counts in sizes.items():
        for count in counts:
            times = [measure(engine, functools.partial(build, count), clock)[0][0] for engine in engines]
            print(f"{f'{build.__name__} {count}':34}", *(f"{t:15.2f}" for t in times), f"{times[0] / times[1]:16.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="KERNEL")
    parser.add_argument("--lowered", action="store_true", help="compare the vreg-level IR with Pallas's, and not peers")
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--work", action="store_true")
    parser.add_argument("--wall", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    clock = time.perf_counter if options.wall else time.process_time
    print(f"JAX {jax.__version__}")
    if options.scaling:
        scaling(clock)
    elif options.work:
        sizes = {unrolled: (32, 128, 512), dmas_of_run_time_size: (16, 64, 256), stores_through_a_bitcast: (256, 4096)}
        first_calls(clock, sizes)
    elif options.lowered:
        compare(options.only or CASES, list(LOWERED), clock)
    else:
        compare(options.only or CASES, [*PEERS, *OURS], clock)
        first_calls(clock, {unrolled: (128,)})


if __name__ == "__main__":
    main()
