"""Fits the time model of TPU kernels to published timings, and gives its errors.

    python benchmarks/calibrate_tpu.py FOLDER

FOLDER holds tpu_grouped_matmul.csv, tpu_attention.csv and v5e_matmul.csv. The last has wall-clock times, so one
constant for dispatch is fitted with the parameters. Most grouped matmuls do not record their group sizes, so each
counts twice: with uneven groups, and with equal ones.
"""

import argparse
import collections
import dataclasses
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import scipy.optimize
import tpu_workloads

import smalti
from smalti.cost import CostWarning
from smalti_passes.cost_annotate.kernel import annotate, timing
from smalti_passes.cost_annotate.kernel.units import UNITS

GUESS = timing.KernelParameters(
    overlap=3,
    stall_factor=1,
    step_cycles=200,
    dma_seconds=3e-7,
    piece_bytes=1024,
    core_bytes_per_second=1.5e12,
    shared_efficiency=1,
)
DISPATCH_GUESS = 1e-4
FOLDS = 10


class Row(NamedTuple):
    table: str
    chip: str
    shape: tuple[int, ...]
    schedule: timing.CallSchedule
    outside_seconds: float
    """Predicted for the ops around the kernel."""
    measured_seconds: float


class Fit(NamedTuple):
    parameters: timing.KernelParameters
    dispatch_seconds: float


def read_row(record: tpu_workloads.Record) -> Row:
    """A kernel's schedule does not depend on the parameters, so each record is costed only once."""
    with mock.patch.object(annotate, "predict", wraps=timing.predict) as spy, warnings.catch_warnings():
        warnings.simplefilter("ignore", CostWarning)  # The records were made with a raised VMEM limit.
        estimate = smalti.estimate(record.make_fn(**record.config), *record.args, target=record.chip)
    (kernel,), (schedule,) = estimate.kernels, spy.call_args.args
    return Row(record.table, record.chip, record.shape, schedule, estimate.seconds - kernel.seconds, record.seconds)


def ratios(rows: list[Row], fitted: Fit) -> np.ndarray:
    def seconds(row: Row) -> float:
        dispatch = fitted.dispatch_seconds * (row.table == "matmul")
        return timing.predict(row.schedule, fitted.parameters).seconds + row.outside_seconds + dispatch

    return np.array([seconds(row) / row.measured_seconds for row in rows])


def is_possible(row: Row) -> bool:
    """Some records are faster than the matrix units' peak allows with their tiles. They are scored but not fitted."""
    schedule = row.schedule
    cycles = (schedule.weights @ schedule.runs)[schedule.scopes] @ schedule.cycles[:, UNITS.index("matrix")]
    return cycles / schedule.cores / schedule.chip.clock_hz <= row.measured_seconds


def fit(rows: list[Row]) -> Fit:
    """Starts from round guesses and is drawn weakly to them, so that what the rows do not tell stays plausible."""
    rows = list(filter(is_possible, rows))
    guess = np.array([*dataclasses.astuple(GUESS), DISPATCH_GUESS])

    def at(logs: np.ndarray) -> Fit:
        *values, dispatch = (guess * np.exp(logs)).tolist()
        return Fit(timing.KernelParameters(*values), dispatch)

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([np.log(ratios(rows, at(logs))), 0.05 * logs])

    return at(scipy.optimize.least_squares(residuals, 0 * guess, loss="soft_l1", f_scale=0.05, ftol=1e-4).x)


def held_out(rows: list[Row], groups: list[object]) -> np.ndarray:
    """Each group is predicted by a fit to all the others."""
    found = np.zeros(len(rows))
    for group in dict.fromkeys(groups):
        inside = [number for number, other in enumerate(groups) if other == group]
        rest = [row for number, row in enumerate(rows) if number not in inside]
        found[inside] = ratios([rows[number] for number in inside], fit(rest))
    return found


def report(rows: list[Row]) -> None:
    fitted = fit(rows)
    rounded = timing.KernelParameters(*(float(f"{value:.3g}") for value in dataclasses.astuple(fitted.parameters)))
    print(f"fitted:  {rounded}\nshipped: {timing.FITTED}\ndispatch: {fitted.dispatch_seconds * 1e6:.0f} µs\n")
    impossible = collections.Counter(row.table for row in rows if not is_possible(row))
    print(f"records that are faster than their tiles allow: {dict(impossible)}\n")
    shapes = list(dict.fromkeys(row.shape for row in rows))
    results = {
        "as shipped": ratios(rows, fitted._replace(parameters=timing.FITTED)),
        "shapes held out": held_out(rows, [shapes.index(row.shape) % FOLDS for row in rows]),
        "chip held out": held_out(rows, [row.chip for row in rows]),
    }
    print(f"{'median (9th decile)':24}{'rows':>5}" + "".join(f"{name:>18}" for name in results))
    for table in dict.fromkeys(row.table for row in rows):
        for chip in ["", *sorted({row.chip for row in rows if row.table == table})]:
            chosen = [row.table == table and chip in ("", row.chip) for row in rows]
            errors = (abs(found[chosen] - 1) for found in results.values())
            cells = "".join("{:.1%} ({:.0%})".format(*np.quantile(error, [0.5, 0.9])).rjust(18) for error in errors)
            print(f"{f'  {chip}' if chip else table:24}{sum(chosen):5}{cells}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        records = tpu_workloads.records(folder)
    except (OSError, KeyError, ValueError, TypeError) as error:
        parser.error(f"cannot read the timings in {folder}: {error}")
    report([read_row(record) for record in records])


if __name__ == "__main__":
    main()
