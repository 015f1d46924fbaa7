"""Measures the lowering beside its peers, and prints Markdown tables.

time      CPU time of `mosaic-pipeline` with cold caches, over that of the C++ passes of jaxlib 0.5.3
scaling   time and memory for ten times the vregs or the ops, and how soon a kernel past the budget is refused
layouts   instructions with layouts chosen over the whole kernel, over those with layouts chosen greedily. The count
          is smalti's own, so it shows what the solver gains, and nothing about Google's passes.
"""

import argparse
import contextlib
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "test"))
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", OPENBLAS_NUM_THREADS="1", PYTHONPATH=str(ROOT / "test"))

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas.ops.tpu import flash_attention as flash  # noqa: E402

import smalti  # noqa: E402
from smalti.framework import Pipeline  # noqa: E402
from smalti.mosaic.custom_call import copy_module  # noqa: E402
from smalti.targets import TARGETS, get_target  # noqa: E402
from smalti_passes.prices import WEIGHTS  # noqa: E402
from smalti_passes.vector_layout import work_by_op  # noqa: E402
from workloads import SUITES, kernels, open_mosaic  # noqa: E402

TIMERS = str(Path(__file__).with_name("lowering_timers.py"))
ROUNDS = 15

Program = tuple[Callable[..., Any], Sequence[Any]]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(header) + " |\n|---" + "|--:" * (len(header) - 1) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def instructions(modules: Iterable[Any], chip: str, greedy: bool) -> Counter[str]:
    """By unit, as the listing has them: a loop's body counts once."""
    total: Counter[str] = Counter()
    for module in map(copy_module, modules):
        Pipeline.parse(f"mosaic-layout-pipeline{{target={chip} greedy={str(greedy).lower()}}}").run(module)
        with module.context, module.operation.location:
            for function in module.body.operations:
                for work in work_by_op(function.operation, get_target(chip)).values():
                    total.update(work)
    return total


def compare_layouts(suite: str, chip: str) -> None:
    """Weighted, an instruction counts as it does in the solver's prices. Of a long suite, lists only the extremes."""
    counts, ratios = {}, {}
    for name, build in importlib.import_module(f"workloads.{suite}").CASES.items():
        if (case := build()).devices > 1:
            continue
        modules = [kernel.module for kernel in smalti.lower(case.fn, *case.args, target=chip).kernels]
        sides = [instructions(modules, chip, greedy) for greedy in (False, True)]
        if all(sides):
            counts[name] = [side.total() for side in sides]
            weighted = [sum(WEIGHTS[unit] * count for unit, count in side.items()) for side in sides]
            ratios[name] = counts[name][0] / counts[name][1], weighted[0] / weighted[1]
    ranked = sorted(ratios, key=ratios.__getitem__)
    shown = ranked[:5] + ranked[-5:] if len(ranked) > 30 else list(ratios)
    rows = [[name, *counts[name], *(f"{ratio:.2f}" for ratio in ratios[name])] for name in shown]
    means = (f"{statistics.geometric_mean(column):.3f}" for column in zip(*ratios.values(), strict=True))
    rows.append([f"Geometric mean of {len(ratios)}", "", "", *means])
    table([f"Instructions of {suite}, {chip}", "Whole kernel", "Greedy", "Ratio", "Weighted"], rows)


@contextlib.contextmanager
def timer_of(*programs: Program) -> Iterator[Callable[[], dict[str, Any]]]:
    """A function that runs the pipeline on the programs' kernels in a new process, so that caches start cold."""
    found = [kernel for fn, args in programs for kernel in smalti.lower(fn, *args, target="v5e").kernels]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.mlir") for number in range(len(found))]
        for file, kernel in zip(files, found, strict=True):
            file.write_text(kernel.module.operation.get_asm(enable_debug_info=True), encoding="utf-8")
        yield lambda: json.loads(subprocess.check_output([sys.executable, TIMERS, "smalti", "v5e", *files]))


def best(runs: Iterable[Sequence[float]]) -> float:
    """The sum of each kernel's best time."""
    return sum(map(min, zip(*runs, strict=True)))


def measure(program: Program, refused: bool = False) -> dict[str, Any]:
    with timer_of(program) as timer:
        runs = [timer() for _ in range(3)]
    if bool(runs[0]["refusal"]) != refused:
        sys.exit(runs[0]["refusal"] or "a kernel past the budget was not refused")
    return runs[0] | {"seconds": best(run["seconds"] for run in runs)}


def compare_time(python: Path) -> None:
    """The two take turns, since a shared machine's speed drifts. The C++ passes stay warm in one process."""
    with subprocess.Popen([python, TIMERS, "c++"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def time_peer() -> dict[str, list[float]]:
            print(file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        def row(label: str, *names: str) -> list[str]:
            cases = [kernels.CASES[name]() for name in names]
            with timer_of(*((case.fn, case.args) for case in cases)) as timer:
                rounds = [(timer(), time_peer()) for _ in range(ROUNDS if len(names) > 1 else 3)]
            if refusal := rounds[0][0]["refusal"]:
                sys.exit(refusal)
            ours = best(run["seconds"] for run, _ in rounds)
            theirs = sum(best(run[name] for _, run in rounds) for name in names)
            return [label, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{ours / theirs:.2f}"]

        names = list(time_peer())
        rows = [*(row(name, name) for name in names), row(f"All {len(names)}, in one process", *names)]
    table(["Pipeline time, v5e", "smalti, ms", "C++, ms", "Ratio"], rows)


def whole(op: Callable[..., Any], *shapes: tuple[int, int], dtype: Any = jnp.float32) -> Program:
    def kernel(*refs: Any) -> None:
        refs[-1][...] = op(*(ref[...] for ref in refs[:-1]))

    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return pl.pallas_call(kernel, jax.eval_shape(op, *args)), args


def matmul(size: int) -> Program:
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    return whole(dot, (size, size), (size, size), dtype=jnp.bfloat16)


def attention(block: int) -> Program:
    sizes = flash.BlockSizes(block_q=block, block_k_major=block, block_k=block, block_b=1)
    qkv = [jax.ShapeDtypeStruct((1, 1, 2 * block, 128), jnp.bfloat16)] * 3
    return functools.partial(flash.flash_attention, causal=True, block_sizes=sizes), qkv


def shuffle(rows: int) -> Program:
    return whole(lambda x: x[1:, 3:].T + x[:-1, :-3].T, (rows, 1000))


def chain(steps: int) -> Program:
    def op(x: jax.Array) -> jax.Array:
        for step in range(steps):
            x = jnp.roll(x, step + 1, step % 2) - x.max(1 - step % 2, keepdims=True)
        return x

    return whole(op, (40, 256))


def compare_sizes() -> None:
    pairs = {
        "Matmul, 640 to 2048 wide (10.2 times the vregs)": (matmul, 640, 2048),
        "Attention, blocks of 640 to 2048 (10.2 times)": (attention, 640, 2048),
        "Unaligned slices and transposes, 10 times the rows": (shuffle, 256, 2560),
        "Rolls and reductions, 10 times the ops": (chain, 10, 100),
    }

    def row(name: str, build: Callable[[int], Program], *sizes: int) -> list[str]:
        small, large = (measure(build(size)) for size in sizes)
        cells = [name]
        for key, unit in (("seconds", 1e-3), ("bytes", 1 << 20)):
            cells += [
                f"{small[key] / unit:.1f} to {large[key] / unit:.1f}",
                f"{large[key] / max(small[key], 1e-9):.1f}",
            ]
        return cells

    table(["Scaling, v5e", "ms", "Ratio", "MiB", "Ratio"], (row(name, *pair) for name, pair in pairs.items()))
    huge = measure(whole(jnp.exp, (1 << 20, 1 << 14)), refused=True)
    outcome = huge["refusal"].partition("error: ")[2].partition("\n")[0]
    print(f"\nA kernel of 16 million vregs, after {huge['seconds']:.2f} s: {outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["time", "scaling", "layouts"]
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["kernels", "probes"])
    parser.add_argument("--chips", nargs="+", choices=TARGETS, default=["v5e", "v6e"])
    parser.add_argument("--old-python", type=Path, help="one with jax==0.5.3 and absl-py (default: install one)")
    options = parser.parse_args()
    chosen, runs = options.only or parts, [(suite, chip) for suite in options.suites for chip in options.chips]
    print(f"JAX {jax.__version__}")
    if "time" in chosen:
        compare_time(options.old_python or open_mosaic.python())
    if "scaling" in chosen:
        compare_sizes()
    if "layouts" in chosen:
        for suite, chip in runs:
            compare_layouts(suite, chip)


if __name__ == "__main__":
    main()
