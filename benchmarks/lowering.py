"""Measures the lowering, and prints Markdown tables.

time      CPU time of `mosaic-pipeline` with cold caches on 17 small kernels, beside that of Mosaic 0.5.3's C++ passes
large     the same on three large kernels
scaling   time and memory for ten times the vregs or the ops, and how soon a kernel over the budget is rejected
layouts   instructions with layouts chosen over the whole kernel, over those with layouts chosen greedily. The count
          is smalti's own, so it shows what the solver gains, and nothing about Google's passes.

The compilers take turns, and each kernel gets its best time. The C++ passes stay warm in one process, and each of
smalti's runs starts in a new one, with no plan cached. With `--against FOLDER`, another checkout takes part too.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "test"))
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", OPENBLAS_NUM_THREADS="1", PYTHONPATH=str(ROOT / "test"))

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.experimental import pallas as pl  # noqa: E402
from jaxlib.mlir import ir  # noqa: E402

import smalti  # noqa: E402
from smalti.framework import Pipeline  # noqa: E402
from smalti.mosaic.custom_call import copy_module  # noqa: E402
from smalti.targets import TARGETS, get_target  # noqa: E402
from smalti_passes.prices import WEIGHTS  # noqa: E402
from smalti_passes.vector_layout import work_by_op  # noqa: E402
from workloads import SUITES, large, mosaic_053  # noqa: E402

TIMERS = str(Path(__file__).with_name("lowering_timers.py"))

Program = tuple[Callable[..., object], Sequence[object]]


class Measurement(NamedTuple):
    """What `lowering_timers.py` reports: each kernel's time, the growth in peak memory, and any error."""

    seconds: list[float]
    bytes: int
    error: str


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(header) + " |\n|---" + "|--:" * (len(header) - 1) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def instructions(modules: Iterable[ir.Module], chip: str, greedy: bool) -> Counter[str]:
    """Counts the instructions by unit. A loop's body counts once."""
    total: Counter[str] = Counter()
    for module in map(copy_module, modules):
        Pipeline.parse(f"mosaic-layout-pipeline{{target={chip} greedy={str(greedy).lower()}}}").run(module)
        with module.context, module.operation.location:
            for function in module.body.operations:
                for work in work_by_op(function.operation, get_target(chip)).values():
                    total.update(work)
    return total


def compare_layouts(suite: str, chip: str) -> None:
    """Prints what the solver gains over greedy layouts. Of a long suite, it lists only the extremes.

    In the weighted ratio, an instruction counts as it does in the solver's costs.
    """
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
def timer_of(*programs: Program) -> Iterator[Callable[[Path], Measurement]]:
    """Yields a function that times a checkout's pipeline on their kernels, in a new process with cold caches."""
    found = [kernel for fn, args in programs for kernel in smalti.lower(fn, *args, target="v5e").kernels]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.mlir") for number in range(len(found))]
        for file, kernel in zip(files, found, strict=True):
            file.write_text(kernel.module.operation.get_asm(enable_debug_info=True), encoding="utf-8")

        def timer(checkout: Path) -> Measurement:
            sources = os.pathsep.join(str(checkout / top) for top in ("python", "passes"))
            command = [sys.executable, TIMERS, "smalti", "v5e", *map(str, files)]
            return Measurement(*json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": sources})))

        yield timer


def best(runs: Iterable[Sequence[float]]) -> float:
    """Returns the sum of each kernel's best time."""
    return sum(map(min, zip(*runs, strict=True)))


def measure(program: Program, is_rejected: bool = False) -> Measurement:
    with timer_of(program) as timer:
        runs = [timer(ROOT) for _ in range(3)]
    if bool(runs[0].error) != is_rejected:
        sys.exit(runs[0].error or "a kernel over the budget was not rejected")
    return runs[0]._replace(seconds=[best(run.seconds for run in runs)])


def compare_time(suite: str, python: Path, other: Path | None, rounds: int, each: bool, together: bool) -> None:
    """Prints the time for each of a suite's kernels by itself, for all of them in one process, or both.

    The contenders take turns, since a shared machine's speed drifts. The C++ passes stay warm in one process.
    """
    cases = importlib.import_module(f"workloads.{suite}").CASES
    checkouts = [ROOT, other] if other else [ROOT]
    pipe = subprocess.PIPE
    with subprocess.Popen([python, TIMERS, "c++", suite], stdin=pipe, stdout=pipe, text=True) as peer:

        def time_peer(names: Sequence[str]) -> list[float]:
            print(*names, file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        def row(label: str, names: Sequence[str]) -> list[str]:
            built = [cases[name]() for name in names]
            own_runs: list[list[list[float]]] = [[] for _ in checkouts]
            peer_runs = []
            with timer_of(*((case.fn, case.args) for case in built)) as timer:
                for _ in range(rounds):
                    for checkout, runs in zip(checkouts, own_runs, strict=True):
                        measured = timer(checkout)
                        if measured.error:
                            sys.exit(measured.error)
                        runs.append(measured.seconds)
                    peer_runs.append(time_peer(names))
            ours = best(own_runs[0])
            cells = [label, f"{ours * 1e3:.1f}"]
            for theirs in map(best, (peer_runs, *own_runs[1:])):
                cells += [f"{theirs * 1e3:.1f}", f"{ours / theirs:.2f}"]
            return cells

        names = json.loads(peer.stdout.readline())
        groups = {name: [name] for name in names} if each else {}
        if together:
            groups[f"All {len(names)}, in one process"] = names
        header = ["Pipeline time, v5e", "smalti, ms", "Mosaic 0.5.3, ms", "Ratio"]
        if other:
            header += [f"{other.name}, ms", "Ratio"]
        table(header, (row(label, group) for label, group in groups.items()))


def whole(op: Callable[..., jax.Array], *shapes: tuple[int, int], dtype: jax.typing.DTypeLike = jnp.float32) -> Program:
    """Returns a kernel that applies `op` to whole arrays of these shapes."""

    def kernel(*refs: jax.Ref) -> None:
        refs[-1][...] = op(*(ref[...] for ref in refs[:-1]))

    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return pl.pallas_call(kernel, jax.eval_shape(op, *args)), args


def matmul(size: int) -> Program:
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    return whole(dot, (size, size), (size, size), dtype=jnp.bfloat16)


def attention(block: int) -> Program:
    case = large.attention(block, block)
    return case.fn, case.args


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
        runs = [measure(build(size)) for size in sizes]
        milliseconds = [run.seconds[0] * 1e3 for run in runs]
        mebibytes = [run.bytes / (1 << 20) for run in runs]
        cells = [name]
        for before, after in milliseconds, mebibytes:
            cells += [f"{before:.1f} to {after:.1f}", f"{after / max(before, 1e-9):.1f}"]
        return cells

    table(["Scaling, v5e", "ms", "Ratio", "MiB", "Ratio"], (row(name, *pair) for name, pair in pairs.items()))
    huge = measure(whole(jnp.exp, (1 << 20, 1 << 14)), is_rejected=True)
    outcome = huge.error.partition("error: ")[2].partition("\n")[0]
    print(f"\nA kernel of 16 million vregs, after {huge.seconds[0]:.2f} s: {outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["time", "large", "scaling", "layouts"]
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["kernels", "probes"])
    parser.add_argument("--chips", nargs="+", choices=TARGETS, default=["v5e", "v6e"])
    parser.add_argument("--old-python", type=Path, help="one with jax==0.5.3 and absl-py (default: install one)")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="another checkout of smalti to time as well")
    parser.add_argument("--rounds", type=int, default=7, help="runs of each kernel, of which the best counts")
    parser.add_argument("--brief", action="store_true", help="time the small kernels only together")
    options = parser.parse_args()
    if options.against and not (options.against / "passes" / "smalti_passes").is_dir():
        parser.error(f"{options.against} is not a checkout of smalti")
    if options.rounds < 1:
        parser.error("--rounds must be positive")
    chosen = options.only or parts
    print(f"JAX {jax.__version__}")
    if "time" in chosen or "large" in chosen:
        how = options.old_python or mosaic_053.python(), options.against and options.against.resolve(), options.rounds
        if "time" in chosen:
            compare_time("kernels", *how, each=not options.brief, together=True)
        if "large" in chosen:
            compare_time("large", *how, each=True, together=False)
    if "scaling" in chosen:
        compare_sizes()
    if "layouts" in chosen:
        for suite, chip in itertools.product(options.suites, options.chips):
            compare_layouts(suite, chip)


if __name__ == "__main__":
    main()
