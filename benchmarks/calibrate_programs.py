"""Fits the time model of programs to published timings on TPUs, and gives its errors.

    unshare -n python benchmarks/calibrate_programs.py FOLDER [--cache FOLDER] [--list]

FOLDER holds the CSV files. JAXBENCH, AUTOCOMP and LLM_EXAMPLES name git clones, as `outside_workloads.py` and
`serving_workloads.py` say. A cross-validated error is that of a fit that saw no record of the same program, of the same
kind of operation or of the same model. Kernels keep their own constants, which `calibrate_tpu.py` fits.
"""

import collections
import dataclasses
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import outside_workloads
import program_workloads
import scipy.optimize
import serving_workloads
from jaxlib.mlir import ir
from outside_workloads import Timed

from smalti.cost import CostWarning, Estimate
from smalti.frontend.estimate import cost_pass, lower_with_values, run
from smalti.frontend.programs import module_of
from smalti.targets import System, get_system
from smalti.targets.constants.programs import ProgramConstants
from smalti_passes.cost_annotate.program import estimate
from smalti_passes.cost_annotate.program.machines import machine_for
from smalti_passes.cost_annotate.program.reading import HloProgram
from smalti_passes.cost_annotate.program.timing import ProgramTiming, Steps, Tally

_SHORTEST_BASELINE_SECONDS = 4e-4
_DECODING_PARTS = 10
_ONLY_FOR = {"large_array_slowdown": "v6e"}
"""The constants that are fitted for one chip."""
_WEIGHTS = {"tokamax": 2, "programs": 2, "baselines": 0.5, "untuned": 0.5, "edits": 0.25, "operations 2": 0.5}
"""The tables that do not weigh 1. Those from the wall clock, or that mostly time kernels, weigh less."""
_STEP = 0.08
"""The change in the logarithm of a constant from which its effect is found."""
_LONGEST_MOVE = 0.5


class Row(NamedTuple):
    record: Timed
    estimate: Estimate
    program: HloProgram
    tally: Tally
    module: ir.Module
    """It owns the ops of `program`."""


def all_records(folder: Path) -> list[Timed]:
    return [
        *program_workloads.records(folder),
        *outside_workloads.programs(folder),
        *outside_workloads.baselines(folder, _SHORTEST_BASELINE_SECONDS),
        *outside_workloads.untuned(folder),
        *outside_workloads.edits(folder),
        *serving_workloads.decoding(folder, _DECODING_PARTS),
    ]


def read_row(record: Timed, cache: Path) -> Row:
    """Lowers and reads a program. Its fusions, trips and kernels do not depend on the fitted constants."""
    file = cache / (re.sub(r"\W+", "_", f"{record.table} {record.group} {record.name}") + ".mlirbc")
    if not file.exists():
        fn, args = record.build()
        module, _ = lower_with_values(fn, args, {}, get_system(record.chip).chip)
        with file.open("wb") as out:
            module.operation.write_bytecode(out)
    module = module_of(file)
    with mock.patch.object(estimate, "ProgramTiming", wraps=ProgramTiming) as spy, warnings.catch_warnings():
        warnings.simplefilter("ignore", CostWarning)
        found = run(cost_pass(record.chip), module)
    steps, tally = spy.call_args.args
    return Row(record, found, steps.program, tally, module)


def shipped_values() -> dict[str, float]:
    """Returns the constants that are fitted or tuned by hand. The ends of ranges are found afterwards."""
    return {
        field.name: field.metadata["by_chip"].get(_ONLY_FOR.get(field.name), field.default)
        for field in dataclasses.fields(ProgramConstants)
        if field.metadata["origin"] in ("fitted", "tuned by hand") and not field.name.endswith(("_low", "_high"))
    }


def system_with(name: str, values: Mapping[str, float]) -> System:
    system = get_system(name)
    own = {key: value for key, value in values.items() if _ONLY_FOR.get(key, system.chip.name) == system.chip.name}
    chip = dataclasses.replace(system.chip, constants=dataclasses.replace(system.chip.constants, **own))
    return System(chip, system.slices, system.topology)


def timings(rows: Sequence[Row], values: Mapping[str, float]) -> list[ProgramTiming]:
    machines = {chip: machine_for(system_with(chip, values)) for chip in {row.record.chip for row in rows}}
    return [ProgramTiming(Steps(row.program, machines[row.record.chip]), row.tally) for row in rows]


def log_ratios(rows: Sequence[Row], values: Mapping[str, float]) -> np.ndarray:
    pairs = zip(timings(rows, values), rows, strict=True)
    return np.log([timing.seconds / row.record.seconds for timing, row in pairs])


class Linearized(NamedTuple):
    """The log of each record's predicted over its measured time, as a linear function of the logs of the constants."""

    values: dict[str, float]
    errors: np.ndarray
    slopes: np.ndarray

    @classmethod
    def at(cls, rows: Sequence[Row], values: dict[str, float]) -> "Linearized":
        errors = log_ratios(rows, values)
        moved = [log_ratios(rows, values | {name: value * np.exp(-_STEP)}) for name, value in values.items()]
        return cls(values, errors, (errors - np.array(moved)).T / _STEP)

    def fit(self, weights: np.ndarray) -> dict[str, float]:
        """Returns the constants with the least robust error. A weak pull holds those that the records do not settle."""

        def residuals(moves: np.ndarray) -> np.ndarray:
            errors = self.errors + self.slopes @ moves
            return np.concatenate([weights * errors / (1 + (errors / 0.05) ** 2) ** 0.25, 0.02 * moves])

        logs = np.log(list(self.values.values()))
        is_share = np.array([name.endswith(("efficiency", "share")) for name in self.values])
        most = np.where(is_share, np.clip(-logs, 1e-9, _LONGEST_MOVE), _LONGEST_MOVE)
        found = scipy.optimize.least_squares(residuals, np.zeros(len(logs)), bounds=(-_LONGEST_MOVE, most))
        return dict(zip(self.values, np.exp(logs + found.x).tolist(), strict=True))


def weights_of(rows: Sequence[Row]) -> np.ndarray:
    """Gives each table its weight, however many records it has."""
    sizes = collections.Counter(row.record.table for row in rows)
    return np.array([(_WEIGHTS.get(row.record.table, 1) / sizes[row.record.table]) ** 0.5 for row in rows])
