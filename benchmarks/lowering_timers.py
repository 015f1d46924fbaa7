"""The two timers of `lowering.py`, each for a process of its own. They print JSON, with CPU seconds.

python lowering_timers.py smalti CHIP KERNEL.mlir...    # in the project's environment; JAX is not imported
python lowering_timers.py c++ SUITE                     # with jax==0.5.3, and test/ on PYTHONPATH
"""

import itertools
import json
import re
import sys
import time
from pathlib import Path


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_smalti(chip: str, *files: str) -> tuple[list[float], int, str]:
    """Runs `mosaic-pipeline` once on each file, with no plan cached. Returns the times, the memory and any error.

    Imports are not timed, here or for the C++ passes: an empty kernel loads the passes, and the dialects' bindings,
    which MLIR would load on first use, are loaded as they are under JAX.
    """
    from jaxlib.mlir.dialects import arith, builtin, func, math, memref, scf, vector  # noqa: F401

    from smalti.framework import CompileError, Pipeline, parse_module

    pipeline = Pipeline.parse(f"mosaic-pipeline{{target={chip}}}")
    pipeline.run(parse_module("func.func @nothing() { return }"))
    modules = [parse_module(Path(file).read_bytes()) for file in files]
    message = ""
    memory = peak_bytes()
    times = [time.process_time()]
    for module in modules:
        try:
            pipeline.run(module, verify_each=False)
        except CompileError as error:
            message = str(error)
        times.append(time.process_time())
    each = [end - start for start, end in itertools.pairwise(times)]
    return each, peak_bytes() - memory, message


def serve_cpp(suite: str) -> None:
    """Prints the suite's cases that JAX 0.5.3 can lower. Then times its passes on those that each input line names."""
    from jax._src import tpu_custom_call
    from jaxlib.mlir import ir

    from workloads.mosaic_053 import each_case

    def run(context: ir.Context, bytecode: bytes) -> float:
        with context, ir.Location.unknown():
            module, start = ir.Module.parse(bytecode), time.process_time()
            tpu_custom_call._lower_tpu_kernel(module, 5, (8, 128))
            return time.process_time() - start

    cases = dict(each_case(suite, lambda bytecode: (ir.Context.current, bytecode)))
    print(json.dumps(list(cases)), flush=True)
    for line in sys.stdin:
        print(json.dumps([run(*kernel) for name in line.split() for kernel in cases[name]]), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "c++":
        serve_cpp(sys.argv[2])
    else:
        print(json.dumps(time_smalti(*sys.argv[2:])))
