"""Fits the time model of programs to published timings on TPUs, and gives its errors.

    unshare -n python benchmarks/calibrate_programs.py FOLDER [--cache FOLDER] [--list]

FOLDER holds the CSV files. JAXBENCH, AUTOCOMP and LLM_EXAMPLES name git clones, as `outside_workloads.py` and
`serving_workloads.py` say. A cross-validated error is that of a fit that saw no record of the same program, of the same
kind of operation or of the same model. Kernels keep their own constants, which `calibrate_tpu.py` fits.
"""

import argparse
import collections
import dataclasses
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import outside_workloads
import program_workloads
import scipy.optimize
import scipy.sparse
import serving_workloads
from jaxlib.mlir import ir
from outside_workloads import Timed

from smalti.cost import CostWarning, Estimate
from smalti.frontend.estimate import cost_pass, lower_with_values, run
from smalti.frontend.programs import module_of
from smalti.targets import System, get_system, get_target
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.program import estimate
from smalti_passes.cost_annotate.program.layout_rules import CONVOLUTION
from smalti_passes.cost_annotate.program.machines import machine_for
from smalti_passes.cost_annotate.program.ranges import KINDS_OF_WORK, seconds_by_kind, seconds_range
from smalti_passes.cost_annotate.program.reading import HloProgram
from smalti_passes.cost_annotate.program.timing import ProgramTiming, Steps, Tally

_SHORTEST_BASELINE_SECONDS = 4e-4
_DECODING_PARTS = 10
"""A decoding step is costed as this many equal parts, which saves time and adds about 2% to it."""
_WEIGHTS = {
    "tokamax": 2,
    "programs": 2,
    "baselines": 0.5,
    "untuned": 0.5,
    "edits": 0.25,
    "splash": 0.25,
    "profiled": 0.25,
}
"""The tables that do not weigh 1. Those from the wall clock, or that mostly time kernels, weigh less."""
_GUESSES = {
    "launch_seconds": 1e-7,
    "fusion_dma_seconds": 5e-7,
    "hbm_efficiency": 0.9,
    "hbm_efficiency on 7x": 0.9,
    "hbm_efficiency on v5p": 0.9,
    "vector_efficiency": 0.75,
    "matrix_efficiency": 0.9,
    "shared_efficiency": 0.9,
    "convolution_efficiency": 0.9,
    "dilated_slowdown": 1.2,
    "transpose_efficiency": 0.5,
    "overlap": 3,
    "issue_overlap": 2,
    "tile_bytes": 32,
    "ramp_share": 0.125,
    "transcendental_ops": 4,
    "reduction_slowdown": 3,
    "gather_row_cycles": 10,
    "large_array_slowdown on v6e": 1.2,
    "large_array_bytes": 4e9,
    "resident_share": 0.5,
    "prefetch_share": 0.5,
    "shared_collective_seconds": 5e-6,
    "network_efficiency": 0.5,
    "network_hop_seconds": 5e-5,
}
"""The constants that are fitted, each with the round value that it gets if no record depends on it."""
_HIGHEST = {"matrix_efficiency": 0.955, "hbm_efficiency": 0.93}
"""No published matmul or stream gets nearer to its chip's peak. The other shares can reach 1."""
_STEP = 0.08
"""The change in the logarithm of a constant from which its effect is found."""
_ROUNDS, _LONGEST_MOVE = 2, 1.0
_TAIL, _WIDEST = 0.05, [1.56 if kind == "layout" else 1.49 for kind in KINDS_OF_WORK]
"""The share of times that may lie beyond each end of a range, unless the ends would be further apart than this."""


class Row(NamedTuple):
    record: Timed
    estimate: Estimate
    program: HloProgram
    tally: Tally
    assumptions: Assumptions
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
    with mock.patch.object(estimate, "seconds_range", wraps=seconds_range) as spy, warnings.catch_warnings():
        warnings.simplefilter("ignore", CostWarning)
        found = run(cost_pass(record.chip), module)
    timing, assumptions = spy.call_args.args
    return Row(record, found, timing.program, timing.tally, assumptions, module)


def shipped_values() -> dict[str, float]:
    parts = {key: key.partition(" on ") for key in _GUESSES}
    return {key: getattr(get_target(chip or "v5e").constants, name) for key, (name, _, chip) in parts.items()}


def system_with(name: str, values: Mapping[str, float]) -> System:
    system = get_system(name)
    suffix = f" on {system.chip.name}"
    own = {key: value for key, value in values.items() if " on " not in key}
    own |= {key.removesuffix(suffix): value for key, value in values.items() if key.endswith(suffix)}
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

        logs = np.log(list(self.values.values()))
        guesses = np.log([_GUESSES[name] for name in self.values])

        def residuals(moves: np.ndarray) -> np.ndarray:
            errors = self.errors + self.slopes @ moves
            robust = weights * errors / (1 + (errors / 0.05) ** 2) ** 0.25
            return np.concatenate([robust, 0.025 * (logs + moves - guesses)])

        highest = [_HIGHEST.get(name, 1) if re.search("efficiency|share$", name) else np.inf for name in self.values]
        most = np.clip(np.log(highest) - logs, 1e-9, _LONGEST_MOVE)
        found = scipy.optimize.least_squares(residuals, np.zeros(len(logs)), bounds=(-_LONGEST_MOVE, most))
        return dict(zip(self.values, np.exp(logs + found.x).tolist(), strict=True))


def weights_of(rows: Sequence[Row]) -> np.ndarray:
    """Gives each table its weight, however many records it has."""
    sizes = collections.Counter(row.record.table for row in rows)
    return np.array([(_WEIGHTS.get(row.record.table, 1) / sizes[row.record.table]) ** 0.5 for row in rows])


def family_of(record: Timed) -> str:
    """Returns what is held out together: all versions of a program in every table, or all records of a model."""
    return re.sub(r"^(.*/)?\d+[kp]?_|_?\.py$|_trace$| on \d+$", "", record.group).lower()


def range_ends(shares: np.ndarray, real: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Returns the ends for each kind of work, by quantile regression over the records that are not mostly kernels.

    `shares` has each record's shares of the kinds, and `real` its measured time over its predicted one.
    """
    used = (shares.sum(axis=1) > 0.8) & (weights > 0)
    shares, real, weights = shares[used] / shares[used].sum(axis=1, keepdims=True), real[used], weights[used] ** 2
    kinds, slack = np.identity(len(KINDS_OF_WORK)), scipy.sparse.identity(len(real))
    # The unknowns are the low ends, the high ends, and then how far each record lies above and below each of its own.
    misses = [share * weights for share in (_TAIL, 1 - _TAIL, 1 - _TAIL, _TAIL)]
    found = scipy.optimize.linprog(
        np.concatenate([np.zeros(2 * len(kinds)), *misses]),
        A_eq=scipy.sparse.bmat([[shares, None, slack, -slack, None, None], [None, shares, None, None, slack, -slack]]),
        b_eq=np.tile(real, 2),
        A_ub=np.hstack([-np.diag(_WIDEST), kinds, np.zeros((len(kinds), 4 * len(real)))]),
        b_ub=np.zeros(len(kinds)),
        bounds=[(0.5, 0.87)] * len(kinds) + [(1.15, 2)] * len(kinds) + [(0, None)] * 4 * len(real),
    )
    names = [f"program_{kind}_{end}" for end in ("low", "high") for kind in KINDS_OF_WORK]
    return dict(zip(names, found.x.tolist(), strict=False))


class Scores(NamedTuple):
    """For each record: its predicted over its measured time, and the ends of its range over its measured time."""

    ratio: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Row], found: Sequence[ProgramTiming]) -> "Scores":
        times = [(one.seconds, *seconds_range(one, row.assumptions)) for row, one in zip(rows, found, strict=True)]
        return cls(*np.array(times).T / [row.record.seconds for row in rows])


def cross_validated(rows: Sequence[Row], model: Linearized) -> tuple[Scores, dict[str, float]]:
    """Returns each record's scores from fits that did not see its family, and the ends that those errors give."""
    weights, families = weights_of(rows), np.array([family_of(row.record) for row in rows])
    fits = {family: model.fit(weights * (families != family)) for family in set(families)}
    held_out = [timings([row], fits[family])[0] for row, family in zip(rows, families, strict=True)]
    shares = np.array([[part / one.seconds for part in seconds_by_kind(one).values()] for one in held_out])
    real = np.array([row.record.seconds / one.seconds for row, one in zip(rows, held_out, strict=True)])
    for family, values in fits.items():
        values |= range_ends(shares, real, weights * (families != family))
    ranged = [timings([row], fits[family])[0] for row, family in zip(rows, families, strict=True)]
    return Scores.of(rows, ranged), range_ends(shares, real, weights)


def selections(rows: Sequence[Row]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the sets of records that the report has a line for."""
    tables = np.array([row.record.table for row in rows])
    convolves = np.array([any(node.name == CONVOLUTION for node in row.program.nodes) for row in rows])
    for table in dict.fromkeys(tables):
        yield table, tables == table
        if (convolves & (tables == table)).any():
            yield f"{table}, with a convolution", convolves & (tables == table)
    yield "programs, untuned and decoding", np.isin(tables, ("programs", "untuned", "decoding"))
    yield "all", np.ones(len(rows), bool)


def report(rows: Sequence[Row], held_out: Scores, shipped: Scores, peaks: Mapping[str, int]) -> None:
    print("| Records | Count | Median error, held out (worst) | As shipped | In range | High over low, median |")
    print("|---|--:|--:|--:|--:|--:|")
    inside, width = (held_out.low <= 1) & (held_out.high >= 1), held_out.high / held_out.low
    for name, chosen in selections(rows):
        errors = (abs(scores.ratio[chosen] - 1) for scores in (held_out, shipped))
        cells = " | ".join(f"{np.median(each):.1%} ({each.max():.0%})" for each in errors)
        print(f"| {name} | {chosen.sum()} | {cells} | {inside[chosen].mean():.0%} | {np.median(width[chosen]):.2f} |")
    misses = [abs(row.estimate.peak_hbm_bytes / peaks[row.record.name] - 1) for row in rows if row.record.name in peaks]
    print(
        "Peak HBM of tokamax's programs: median error {:.1%}, 9th decile {:.1%}".format(
            *np.quantile(misses, [0.5, 0.9])
        )
    )
    steps = [row.estimate for row in rows if row.record.table == "training"]
    in_hbm = sum(each.peak_hbm_bytes <= each.limits.hbm_bytes for each in steps)
    print(f"Of {len(steps)} training steps, {in_hbm} fit in HBM, and {sum(each.fits for each in steps)} in VMEM too")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the lowered programs from one run to the next")
    parser.add_argument("--list", action="store_true", help="print each record's predicted time over its measured one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        cache = arguments.cache or Path(temporary)
        cache.mkdir(parents=True, exist_ok=True)
        rows = [read_row(record, cache) for record in all_records(arguments.folder)]
    values = shipped_values()
    for _ in range(_ROUNDS):
        model = Linearized.at(rows, values)
        values = model.fit(weights_of(rows))
    held_out, ends = cross_validated(rows, model)
    print(json.dumps({name: float(f"{value:.3g}") for name, value in (values | ends).items()}))
    shipped = Scores.of(rows, timings(rows, {}))
    for row, one, other in zip(rows, shipped.ratio, held_out.ratio, strict=True) if arguments.list else ():
        print(f"{one:.2f} {other:.2f} {row.record.table} {row.record.group} {row.record.name}")
    report(rows, held_out, shipped, program_workloads.peak_bytes(arguments.folder))


if __name__ == "__main__":
    main()
