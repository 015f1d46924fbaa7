"""Measures how long `smalti.interpret` takes to prepare large kernels, and how its time and memory grow.

    python benchmarks/preparation.py moe path/to/tpu-inference --against path/to/other/smalti
    python benchmarks/preparation.py dmas --against path/to/other/smalti
    python benchmarks/preparation.py devices

`moe` prepares tpu-inference's fused MoE from shapes alone, for two devices of a 7x. JAX's tracing is timed apart.
`dmas` and `devices` run a kernel once in each mode, at one size and at ten times that size. Each figure comes from a
new process. Times are CPU time, and memory is the growth of the peak resident size after a small first kernel.
"""

import argparse
import json
import logging
import os
import resource
import subprocess
import sys
import time
import types
import warnings
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
MODES = {
    "default": {},
    "numpy": {"compiled": False},
    "compiled": {"compiled": True},
    "unlowered": {"lowered": False},
    "checked": {"checks": True},
}


def import_fused_moe(checkout):
    """Imports the kernel without the package's __init__.py, which asks a cloud's metadata server."""
    package, logger = types.ModuleType("tpu_inference"), types.ModuleType("tpu_inference.logger")
    package.__path__ = [str(Path(checkout, "tpu_inference"))]
    logger.init_logger = logging.getLogger
    sys.modules.update({package.__name__: package, logger.__name__: logger})
    from tpu_inference.kernels.fused_moe.v1.kernel import fused_ep_moe

    return fused_ep_moe


def time_moe(checkout):
    """Returns the seconds that tracing and preparing take, at the sizes of tpu-inference's `test_basic`."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    import smalti

    fused_ep_moe = import_fused_moe(checkout)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]).reshape(1, 2), ("data", "model"))
    blocks = {"bt": 32, "bf": 1024, "bd1": 1024, "bd2": 1024, "btc": 32, "bfc": 256, "bd1c": 256, "bd2c": 256}
    shapes = (256, 1024), (128, 2, 1024, 1024), (128, 1024, 1024), (256, 128)
    moe = jax.jit(smalti.interpret(lambda *arrays: fused_ep_moe(mesh, *arrays, top_k=8, **blocks), "7x"))
    start = time.process_time()
    traced = moe.trace(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
    middle = time.process_time()
    traced.lower()
    return {"tracing, s": middle - start, "preparing, s": time.process_time() - middle}


def many_dmas(count):
    """Returns a function and its argument. The kernel starts `count` DMAs, and then waits for them."""
    import jax
    import numpy as np
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def kernel(x, out, rows, done):
        copies = [pltpu.make_async_copy(x.at[i], rows.at[i], done.at[i % 8]) for i in range(count)]
        for copy in copies:
            copy.start()
        for copy in copies:
            copy.wait()
        out[...] = rows[count - 1]

    x = np.ones((count, 8, 128), np.float32)
    scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA((8,))]
    result = jax.ShapeDtypeStruct((8, 128), x.dtype)
    return pl.pallas_call(kernel, result, in_specs=[pl.BlockSpec(memory_space=pl.ANY)], scratch_shapes=scratch), x


def many_devices(count):
    """Returns a function and its argument. Each of `count` devices sends 512 KB to its neighbour."""
    import jax
    import numpy as np
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def kernel(x, out, send, receive):
        right = ((jax.lax.axis_index("x") + 1) % count,)
        copy = pltpu.make_async_remote_copy(x, out, send, receive, right)
        copy.start()
        copy.wait()

    result = jax.ShapeDtypeStruct((256, 512), np.float32)
    call = pl.pallas_call(kernel, result, scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)
    mesh = jax.sharding.Mesh(jax.devices()[:count], ("x",))
    fn = jax.shard_map(call, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
    return fn, np.ones((count * 256, 512), np.float32)


def time_first_call(kind, mode, count):
    """Returns the seconds and the megabytes that a first call takes."""
    import smalti

    def run(size):
        fn, x = {"dmas": many_dmas, "devices": many_devices}[kind](size)
        start = time.process_time()
        smalti.interpret(fn, "v6e", **MODES[mode])(x).block_until_ready()
        return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    _, before = run(2)
    seconds, after = run(count)
    return {"s": seconds, "MB": after - before}


def in_new_process(checkout, devices, function, *arguments):
    """Calls a function of this file with the smalti of `checkout`."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(checkout / "python"), str(checkout / "passes")]),
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *arguments])]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("moe", "dmas", "devices"))
    parser.add_argument("checkout", nargs="?", type=Path, help="of tpu-inference, for `moe`")
    parser.add_argument("--against", type=Path, help="another checkout of smalti, to be measured too")
    parser.add_argument("--size", type=int, help="the smaller size; by default 300 DMAs, or 8 devices")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    if options.what == "moe" and options.checkout is None:
        parser.error("`moe` needs a checkout of tpu-inference")
    size = options.size or (300 if options.what == "dmas" else 8)
    for checkout in filter(None, (HERE, options.against)):
        print(checkout)
        if options.what == "moe":
            figures = in_new_process(checkout, 2, time_moe, str(options.checkout))
            print(*(f"    {name} {value:.2f}" for name, value in figures.items()), flush=True)
            continue
        devices = 10 * size if options.what == "devices" else 1
        for mode in options.modes:
            few, many = (
                in_new_process(checkout, devices, time_first_call, options.what, mode, n) for n in (size, 10 * size)
            )
            cells = (
                f"{few[unit]:8.2f} -> {many[unit]:8.2f} {unit} ({many[unit] / max(few[unit], 0.01):4.1f}x)"
                for unit in few
            )
            print(f"    {mode:10} {size} -> {10 * size} {options.what}", *cells, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        warnings.simplefilter("ignore")
        name, *given = json.loads(sys.argv[2])
        print(json.dumps(globals()[name](*given)))
    else:
        main()
