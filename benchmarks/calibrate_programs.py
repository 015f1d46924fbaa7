"""Fits the time model of programs to published timings on TPUs, and gives its errors.

    python benchmarks/calibrate_programs.py FOLDER [--list]

FOLDER holds tpu_operations.csv, tpu_programs.csv and tpu_training_steps.csv. A cross-validated error is that of a fit
that saw no record of the same kind of operation, the same kind of program, or the same model.
"""

import argparse
import collections
import dataclasses
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import program_workloads
import scipy.optimize

import smalti
from smalti.cost import CostWarning, Estimate
from smalti_passes.cost_annotate.program import estimate
from smalti_passes.cost_annotate.program.machines import FITTED, ProgramParameters, machine_for
from smalti_passes.cost_annotate.program.reading import HloProgram
from smalti_passes.cost_annotate.program.timing import ProgramTiming, Steps, Tally

GUESS = ProgramParameters(
    launch_seconds=2e-6,
    hbm_efficiency=0.85,
    vector_efficiency=0.5,
    matrix_efficiency=0.9,
    shared_efficiency=0.9,
    overlap=3,
    tile_bytes=20,
    collective_seconds=5e-6,
    shared_collective_seconds=5e-6,
    network_efficiency=0.5,
    network_hop_seconds=5e-5,
)


class Row(NamedTuple):
    record: program_workloads.Record
    estimate: Estimate
    program: HloProgram
    tally: Tally


def read_row(record: program_workloads.Record) -> Row:
    """A program's fusions and trip counts do not depend on the parameters, so each is read only once."""
    with mock.patch.object(estimate, "ProgramTiming", wraps=ProgramTiming) as spy, warnings.catch_warnings():
        warnings.simplefilter("ignore", CostWarning)
        found = smalti.estimate(record.fn, *record.args, target=record.target)
    steps, tally = spy.call_args.args
    return Row(record, found, steps.program, tally)


def ratios(rows: list[Row], parameters: ProgramParameters) -> np.ndarray:
    machines = {target: machine_for(target, parameters) for target in {row.record.target for row in rows}}
    timings = (ProgramTiming(Steps(row.program, machines[row.record.target]), row.tally) for row in rows)
    return np.array([timing.seconds / row.record.seconds for timing, row in zip(timings, rows, strict=True)])


def fit(rows: list[Row], start: ProgramParameters = GUESS) -> ProgramParameters:
    """Each table weighs the same. A weak pull to the guess settles what the rows do not."""
    sizes = collections.Counter(row.record.table for row in rows)
    weights, guess = np.array([sizes[row.record.table] ** -0.5 for row in rows]), np.log(dataclasses.astuple(GUESS))

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.log(ratios(rows, ProgramParameters(*np.exp(logs))))
        return np.concatenate([weights * errors / (1 + (errors / 0.05) ** 2) ** 0.25, 0.005 * (logs - guess)])

    most = [0 if name.endswith("efficiency") else np.inf for name in vars(GUESS)]
    first = np.minimum(np.log(dataclasses.astuple(start)), np.array(most) - 1e-3)
    found = scipy.optimize.least_squares(residuals, first, bounds=(-np.inf, most), ftol=1e-3)
    return ProgramParameters(*np.exp(found.x).tolist())


def cross_validated(rows: list[Row]) -> np.ndarray:
    found, families = np.zeros(len(rows)), np.array([row.record.family for row in rows])
    for family in set(families):
        held = families == family
        found[held] = ratios(rows, fit([row for row in rows if row.record.family != family]))[held]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="print each record's predicted time over its measured one")
    arguments = parser.parse_args()
    rows = [read_row(record) for record in program_workloads.records(arguments.folder)]
    print(", ".join(f"{name}={value:.3g}" for name, value in vars(fit(rows)).items()), flush=True)
    shipped, held_out = ratios(rows, FITTED), cross_validated(rows)
    for row, one, other in zip(rows, shipped, held_out, strict=True) if arguments.list else ():
        print(f"{one:.2f} {other:.2f} {row.record.target} {row.record.name}")
    print("| Records | Count | Median error, cross-validated | Worst | Median, as shipped | Worst |")
    print("|---|--:|--:|--:|--:|--:|")
    for table in dict.fromkeys(row.record.table for row in rows):
        chosen = np.array([row.record.table == table for row in rows])
        errors = [f"{how(abs(found[chosen] - 1)):.1%}" for found in (held_out, shipped) for how in (np.median, np.max)]
        print(f"| {table} | {chosen.sum()} | {' | '.join(errors)} |")
    peaks = [abs(row.estimate.peak_hbm_bytes / row.record.peak_bytes - 1) for row in rows if row.record.peak_bytes]
    print("Peak HBM of programs: median error {:.1%}, 9th decile {:.1%}".format(*np.quantile(peaks, [0.5, 0.9])))
    steps = [row.estimate for row in rows if row.record.table == "training steps"]
    in_hbm = sum(each.peak_hbm_bytes <= each.peaks.hbm_bytes for each in steps)
    print(f"Of {len(steps)} training steps, {in_hbm} fit in HBM, and {sum(each.fits for each in steps)} in VMEM too")


if __name__ == "__main__":
    main()
