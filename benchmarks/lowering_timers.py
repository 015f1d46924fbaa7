"""The two timers of `lowering.py`, each for a process of its own. They print JSON, with CPU seconds.

python lowering_timers.py smalti CHIP KERNEL.mlir...    # in the project's environment; JAX is not imported
python lowering_timers.py c++                           # with jax==0.5.3, and test/ on PYTHONPATH
"""

import itertools
import json
import re
import sys
import time
from pathlib import Path


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_smalti(chip: str, *files: str) -> dict[str, object]:
    """One run of `mosaic-pipeline` on each file, with no plan cached.

    Imports are not timed, here or for the C++ passes: an empty kernel loads the passes, and the dialects' bindings,
    which MLIR would load on first use, are loaded as they are under JAX.
    """
    from jaxlib.mlir.dialects import arith, builtin, func, math, memref, scf, vector  # noqa: F401

    from smalti.framework import CompileError, Pipeline, parse_module

    pipeline = Pipeline.parse(f"mosaic-pipeline{{target={chip}}}")
    pipeline.run(parse_module("func.func @nothing() { return }"))
    modules = [parse_module(Path(file).read_bytes()) for file in files]
    refusal, memory, times = "", peak_bytes(), [time.process_time()]
    for module in modules:
        try:
            pipeline.run(module, verify_each=False)
        except CompileError as error:
            refusal = str(error)
        times.append(time.process_time())
    each = [end - start for start, end in itertools.pairwise(times)]
    return {"seconds": each, "bytes": peak_bytes() - memory, "refusal": refusal}


def serve_cpp() -> None:
    """For each line of input, times jaxlib's passes for a v5e on each of the kernels that so old a JAX can lower."""
    from jax._src import tpu_custom_call
    from jaxlib.mlir import ir

    from workloads.open_mosaic import each_case

    def run(context: ir.Context, bytecode: bytes) -> float:
        with context, ir.Location.unknown():
            module, start = ir.Module.parse(bytecode), time.process_time()
            tpu_custom_call._lower_tpu_kernel(module, 5, (8, 128))
            return time.process_time() - start

    cases = dict(each_case("kernels", lambda bytecode: (ir.Context.current, bytecode)))
    for _ in sys.stdin:
        print(json.dumps({name: [run(*kernel) for kernel in kernels] for name, kernels in cases.items()}), flush=True)


if __name__ == "__main__":
    serve_cpp() if sys.argv[1] == "c++" else print(json.dumps(time_smalti(*sys.argv[2:])))
