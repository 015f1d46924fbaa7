"""Fits the time model of TPU kernels to published timings, and gives its errors with each source held out.

    JAXBENCH=clone AUTOCOMP=clone unshare -n python benchmarks/calibrate_tpu.py FOLDER

FOLDER holds the timings that tpu_workloads.py and outside_workloads.py read. The latter runs other people's code. Most
grouped matmuls do not record their group sizes, so each counts twice: with uneven groups, and with equal ones.
"""

import argparse
import dataclasses
import functools
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import outside_workloads
import scipy.optimize
import tpu_workloads
from outside_workloads import DISPATCH_SECONDS, Timed

import smalti
from smalti.cost import CostWarning
from smalti.targets import TARGETS, Constants
from smalti_passes.cost_annotate.kernel import annotate
from smalti_passes.cost_annotate.kernel.ranges import kind_of_work
from smalti_passes.cost_annotate.kernel.timing import CallSchedule, predict
from smalti_passes.cost_annotate.kernel.units import UNITS

GUESSES = {
    ("unit_overlap", None): 3,
    ("cross_lane_overlap", None): 6,
    ("stall_factor", None): 0.8,
    ("step_cycles", None): 100,
    ("block_cycles", None): 30,
    ("index_op_cycles", None): 2,
    ("dma_start_cycles", None): 15,
    ("dma_seconds", None): 5e-7,
    ("dma_seconds", "v6e"): 5e-7,
    ("dma_efficiency", "v6e"): 0.875,
    ("dma_bytes_per_cycle", None): 1024,
    ("piece_bytes", None): 500,
    ("kernel_matrix_efficiency", None): 0.95,
    ("kernel_matrix_efficiency", "7x"): 0.85,
}
"""The fitted constants, for one chip or for all others, with the round values that the fit is weakly drawn to."""
NARROW = "attention, heads of 64"
SOURCES = {
    "matmul, uneven groups": "tokamax",
    "matmul, equal groups": "tokamax",
    "attention": "tokamax",
    NARROW: "tokamax",
    "matmul": "JAX's guide",
    "sweeps": "autoresearch wiki",
    "edits": "autocomp",
    "untuned": "JAXBench",
    "untuned, under 2 ms": "JAXBench",
    "programs": "JAXBench",
    "production": "kernel corpus",
}
PULL, OUTLIER, CLEAR_DIFFERENCE = 0.1, 0.05, 1.1
"""The pull of the guesses, the error from which a record's loss grows only linearly, and a gap that must be ordered."""
COVERAGES, WIDEST = np.linspace(0.95, 0.8, 16), 1.42
"""A range covers more than 8 in 10 of these records if it can stay narrow, since the model was built on them."""


class Row(NamedTuple):
    """A record, costed. `kernels` has the schedule of each kernel with its calls, and `outside` the other ops' time."""

    record: Timed
    kernels: list[tuple[CallSchedule, int]]
    outside: float


def records(folder: Path) -> Iterator[Timed]:
    """Yields the timings of kernels. Those around a convolution mostly time XLA, and are left to the program model."""
    for old in tpu_workloads.records(folder):
        seconds = old.seconds - DISPATCH_SECONDS * (old.table == "matmul")
        build = functools.partial(lambda old: (old.make_fn(**old.config), list(old.args)), old)
        table = NARROW if old.table == "attention" and old.shape[-1] < 128 else old.table
        yield Timed(table, str(old.shape), str(old.config), build, seconds, old.chip)
    yield from outside_workloads.block_sweeps(folder)
    yield from outside_workloads.edits(folder)
    yield from outside_workloads.production(folder)
    yield from (record for record in outside_workloads.programs(folder) if record.name == "optimized")
    for record in outside_workloads.untuned(folder, shortest=5e-4):
        if "conv" not in record.group.lower():
            is_short = record.seconds + DISPATCH_SECONDS < 2e-3
            yield dataclasses.replace(record, table="untuned, under 2 ms") if is_short else record


def read_row(record: Timed) -> Row:
    """Costs a record. Its kernels' schedules do not depend on the fitted constants, so this is done only once."""
    fn, args = record.build()
    with mock.patch.object(annotate, "predict", wraps=predict) as spy, warnings.catch_warnings():
        warnings.simplefilter("ignore", CostWarning)  # Some records were made with a raised VMEM limit.
        estimate = smalti.estimate(fn, *args, target=record.chip)
    schedules = {predict(call.args[0]).seconds: call.args[0] for call in spy.call_args_list}
    found = [kernel for kernel in estimate.kernels if kernel.seconds in schedules]
    outside = estimate.seconds - sum(kernel.seconds * kernel.calls for kernel in found)
    return Row(record, [(schedules[kernel.seconds], kernel.calls) for kernel in found], outside)


def values_at(logs: np.ndarray) -> dict[tuple[str, str | None], float]:
    """Returns the constants that are `exp(logs)` times their guesses. No efficiency passes 1."""
    values = {key: guess * float(np.exp(log)) for (key, guess), log in zip(GUESSES.items(), logs, strict=True)}
    return {key: min(value, 1) if key[0].endswith("efficiency") else value for key, value in values.items()}


def ratios(rows: Sequence[Row], logs: np.ndarray | None = None) -> np.ndarray:
    """Returns each row's predicted time over its measured time. Without `logs`, the constants are those shipped."""
    chips = dict(TARGETS)
    for (name, only), value in ({} if logs is None else values_at(logs)).items():
        usual = (chip for chip in TARGETS.values() if getattr(chip.constants, name) == getattr(Constants(), name))
        for chip in [chips[only]] if only else [chips[chip.name] for chip in usual]:
            chips[chip.name] = dataclasses.replace(chip, constants=dataclasses.replace(chip.constants, **{name: value}))

    def seconds(row: Row) -> float:
        chip = chips[row.record.chip]
        return row.outside + sum(predict(dataclasses.replace(one, chip=chip)).seconds * n for one, n in row.kernels)

    return np.array([seconds(row) / row.record.seconds for row in rows])


def is_fitted(row: Row) -> bool:
    """Returns whether a record's time can be that of the code which is costed. Others are scored but not fitted.

    Some are faster than the MXUs' peak allows with their tiles. And attention with heads of 64 was timed in layouts
    that the records do not give: with JAX's default ones, the padded kernel alone takes the recorded time.
    """
    seconds = 0.0
    for schedule, calls in row.kernels:
        runs = (schedule.steps.weights @ schedule.steps.runs)[schedule.scopes]
        seconds += calls * runs @ schedule.cycles[:, UNITS.index("matrix")] / schedule.cores / schedule.chip.clock_hz
    return seconds <= row.record.seconds and row.record.table != NARROW


class Fitter:
    """Fits the constants to a choice of rows, by robust Gauss-Newton steps on the logarithms."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        sizes = Counter(SOURCES[row.record.table] for row in rows)  # A large source's records are much alike.
        self._weights = np.array([is_fitted(row) * sizes[SOURCES[row.record.table]] ** -0.25 for row in rows]) * 2
        self.logs = np.zeros(len(GUESSES))
        for _ in range(4):
            errors = np.log(ratios(rows, self.logs))
            nudged = (np.log(ratios(rows, self.logs - 0.03 * step)) for step in np.eye(len(GUESSES)))
            self._slopes = np.stack([(errors - other) / 0.03 for other in nudged], axis=1)
            self.logs = self._step(self.logs, errors, self._weights)

    def without(self, held_out: np.ndarray) -> np.ndarray:
        """Returns the fit to the rows that are not held out. It reuses the slopes of the fit to all."""
        logs = self.logs
        for _ in range(3):
            logs = self._step(logs, np.log(ratios(self.rows, logs)), self._weights * ~held_out)
        return logs

    def _step(self, logs: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        def loss(at: np.ndarray) -> float:
            misses = errors + self._slopes @ (at - logs)
            return weights**2 @ (2 * np.hypot(1, misses / OUTLIER)) + np.sum((PULL * at / OUTLIER) ** 2)

        highest = [np.log(1 / guess) if name.endswith("efficiency") else 3 for (name, _), guess in GUESSES.items()]
        bounds = [(log - 0.7, min(log + 0.7, most)) for log, most in zip(logs, highest, strict=True)]
        return scipy.optimize.minimize(loss, logs, bounds=bounds).x


def kind_of(row: Row) -> str:
    """Returns the kind of work of a row's slowest kernel."""
    timings = [(predict(schedule), calls) for schedule, calls in row.kernels]
    return kind_of_work(max(timings, key=lambda pair: pair[0].seconds * pair[1])[0]) if timings else ""


def range_ends(found: np.ndarray) -> tuple[float, float]:
    """Returns a range of real time over predicted time for these ratios.

    It leaves out the same share at each end. Any width that is left goes to the high end, where the surprises are.
    """
    ranges = [np.quantile(1 / found, [(1 - coverage) / 2, (1 + coverage) / 2]) for coverage in COVERAGES]
    low, high = next((ends for ends in ranges if ends[1] / ends[0] <= WIDEST), ranges[-1])
    return min(low, 1), max(high, min(ranges[0][1], low * WIDEST), 1)


def ranking(rows: Sequence[Row], found: np.ndarray) -> tuple[float, float]:
    """Returns the share of clearly different pairs that are in the right order, and the worst pick over its best."""
    groups = defaultdict(list)
    for row, ratio in zip(rows, found, strict=True):
        groups[row.record.group].append((ratio * row.record.seconds, row.record.seconds))
    pairs = (pair for group in groups.values() for pair in itertools.permutations(group, 2))
    ordered = [fast[0] < slow[0] for fast, slow in pairs if fast[1] * CLEAR_DIFFERENCE <= slow[1]]
    return np.mean(ordered), max(min(group)[1] / min(real for _, real in group) for group in groups.values())


def report(rows: Sequence[Row]) -> None:
    fitter = Fitter(rows)
    for (name, chip), value in values_at(fitter.logs).items():
        shipped = getattr(TARGETS[chip].constants if chip else Constants(), name)
        print(f"{name + (f' ({chip})' if chip else ''):34} fitted {value:<9.3g} shipped {shipped:.3g}")

    tables, kinds = np.array([row.record.table for row in rows]), np.array(list(map(kind_of, rows)))
    sources = np.array([SOURCES[table] for table in tables])
    held_out = np.zeros(len(rows))
    for source in dict.fromkeys(sources):
        held_out[sources == source] = ratios(rows, fitter.without(sources == source))[sources == source]

    has_kernel = kinds != ""
    # Only the v6e has several sources for its constants. Elsewhere, holding out a source leaves nothing of the chip.
    usable = np.array([is_fitted(row) and row.record.chip == "v6e" for row in rows]) & has_kernel
    ends = np.ones((len(rows), 2))
    for kind in dict.fromkeys(kinds[usable]):
        ends[kinds == kind] = low, high = range_ends(held_out[usable & (kinds == kind)])
        print(f"kernel_{kind}_low and _high: {low:.2f} {high:.2f}")
    print(f"the ends are {np.median((ends[:, 1] / ends[:, 0])[has_kernel]):.2f} times apart in the median")

    results = {"source held out": held_out, "as shipped": ratios(rows)}
    print(f"\n{'median (9th decile, worst), in range':38}{'rows':>5}" + "".join(f"{name:>30}" for name in results))
    for name, chosen in [*((table, tables == table) for table in SOURCES), ("all", tables != "")]:
        cells = []
        for found in results.values():
            inside = ((ends[:, 0] <= 1 / found) & (1 / found <= ends[:, 1]))[chosen & has_kernel]
            errors = np.quantile(abs(found[chosen] - 1), [0.5, 0.9, 1])
            cells.append("{:.1%} ({:.0%}, {:.0%}), {:.0%}".format(*errors, inside.mean()).rjust(30))
        print(f"{name:38}{chosen.sum():5}{''.join(cells)}")
    for table, (name, found) in itertools.product(("sweeps", "edits"), results.items()):
        ordered, pick = ranking([row for row in rows if row.record.table == table], found[tables == table])
        print(f"{table}, {name}: {ordered:.1%} of pairs in order; the worst pick is {pick - 1:.1%} off the best")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        timed = list(records(folder))
    except (OSError, KeyError, ValueError, TypeError) as error:
        parser.error(f"cannot read the timings in {folder}: {error}")
    report([read_row(record) for record in timed])


if __name__ == "__main__":
    main()
