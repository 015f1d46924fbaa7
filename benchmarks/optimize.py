"""What `optimize-mosaic` is predicted to gain on a v6e, and how long it takes beside an estimate, in CPU seconds.

    python benchmarks/optimize.py [FOLDER]

With the folder of published timings, it takes the kernels of v6e_llm_kernels.csv that ran: see outside_workloads.py.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import outside_workloads
import tpu_workloads
from jaxlib.mlir import ir
from tpu_workloads import array

import smalti
from smalti.framework import Pipeline
from smalti.mosaic.custom_call import copy_module

CHIP, PASS = "v6e", "optimize-mosaic"
SQUARE, HEADS = array(4096, 4096), array(2, 16, 4096, 128)
CALLS = {
    "relu, blocks of 8 rows": lambda: (tpu_workloads.rowwise(8, "relu"), [array(1 << 16, 1024)]),
    "softmax, blocks of 8 rows": lambda: (tpu_workloads.rowwise(8, "softmax"), [array(1 << 16, 1024)]),
    "matmul, blocks of 128": lambda: (tpu_workloads.matmul(128, 128, 128), [SQUARE, SQUARE]),
    "matmul, strips of 128": lambda: (tpu_workloads.whole_k_matmul(128, 128), [SQUARE, SQUARE]),
    "flash attention, blocks of 128": lambda: (tpu_workloads.flash(128, 128, 128, causal=False), [HEADS] * 3),
    "causal flash attention, blocks of 128": lambda: (tpu_workloads.flash(128, 128, 128), [HEADS] * 3),
    "causal splash attention, blocks of 128": lambda: (tpu_workloads.splash(128, 128, 128), [HEADS] * 3),
}


class Result(NamedTuple):
    """`gain` is the ratio of the kernels' predicted times, and `effort` that of optimizing to estimating."""

    name: str
    bound: str | None
    gain: float
    effort: float


def cpu_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(2):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def measure(name: str, module: ir.Module) -> Result | None:
    """Returns None for a program whose kernels have no steps. Tracing and lowering count on neither side."""
    old, new = (smalti.estimate(module, target=CHIP, pipeline=passes).kernels for passes in (None, PASS))
    before, after = (sum(kernel.seconds * kernel.calls for kernel in kernels) for kernels in (old, new))
    if not before:
        return None
    optimizing = cpu_seconds(lambda: Pipeline.parse(PASS).for_target(CHIP).run(copy_module(module)))
    estimating = cpu_seconds(lambda: smalti.estimate(module, target=CHIP))
    return Result(name, max(old, key=lambda kernel: kernel.seconds).bound, before / after, optimizing / estimating)


def lowered(calls: Iterable[tuple[str, Callable[[], outside_workloads.Call]]]) -> Iterator[tuple[str, ir.Module]]:
    for name, build in calls:
        fn, args = build()
        yield name, smalti.lower(fn, *args, target=CHIP).module


def show(modules: Iterable[tuple[str, ir.Module]]) -> None:
    results = []
    for result in filter(None, (measure(*named) for named in modules)):
        print(
            f"{result.name[-60:]:60} {result.bound:14} gain {result.gain:6.2f}  effort {result.effort:5.1f}", flush=True
        )
        results.append(result)
    for title, chosen in ("all", results), ("grid overhead", [one for one in results if one.bound == "grid overhead"]):
        if gains := [one.gain for one in chosen]:
            mean = statistics.geometric_mean(gains)
            print(f"{title}: {len(gains)} kernels, geometric mean {mean:.2f}, least {min(gains):.2f}")
    efforts = [one.effort for one in results]
    print(f"optimizing over estimating: median {statistics.median(efforts):.1f}, most {max(efforts):.1f}")


def against_tune() -> None:
    def matmul(m: int, k: int, n: int) -> Callable[..., object]:
        return tpu_workloads.matmul(m, k, n)

    sizes = [512, 1024, 2048]
    best = smalti.tune(
        matmul, {"m": sizes, "k": [*sizes, 4096], "n": sizes}, SQUARE, SQUARE, target=CHIP, processes=1
    ).best
    optimized = smalti.estimate(matmul(128, 128, 128), SQUARE, SQUARE, target=CHIP, pipeline=PASS).seconds
    print(f"the optimized matmul in blocks of 128 takes {optimized / best.seconds:.2f} times as long as {best.config}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        records = outside_workloads.untuned(Path(sys.argv[1]), shortest=0)
        show(lowered((f"{record.group} {record.name}", record.build) for record in records))
    else:
        show(lowered(CALLS.items()))
        against_tune()
