"""Calibrates on half of the ops of a real training profile, and gives the median error on the other half.

    python benchmarks/calibrate_profile.py FOLDER

FOLDER has v5p_xprof_ops.csv, which lists each op's line of HLO and its mean time.
"""

import argparse
import csv
import random
from pathlib import Path

import smalti
from smalti.profiles import Profile, ProfiledOp


def read_ops(file: Path) -> list[ProfiledOp]:
    with open(file, encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    ops = []
    for row in rows:
        calls = int(row["occurrences"])
        seconds = float(row["self_us"]) * calls / 1e6
        details = {"module": row["program"], "hlo": row["hlo"], "category": row["category"]}
        ops.append(ProfiledOp(name=row["op"], calls=calls, seconds=seconds, device_seconds=seconds, **details))
    return ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=5, help="how many random halves to try")
    arguments = parser.parse_args()
    file = arguments.folder / "v5p_xprof_ops.csv"
    ops = read_ops(file)
    print("split  ops predicted  held-out median error  constants")
    for seed in range(arguments.splits):
        random.Random(seed).shuffle(ops)
        halves = (Profile(path=file, ops=tuple(half)) for half in (ops[::2], ops[1::2]))
        fitted_on, held_out = (smalti.compare(half, target="v5p") for half in halves)
        chip = fitted_on.calibrated()
        count = f"{sum(row.predicted is not None for row in held_out.ops)} of {len(held_out.ops)}"
        errors = f"{held_out.median_error:.1%} -> {held_out.on(chip).median_error:.1%}"
        constants = ", ".join(f"{name}={value:.3g}" for name, value in chip.fitted.items())
        print(f"{seed:5}  {count:>13}  {errors:>21}  {constants}", flush=True)


if __name__ == "__main__":
    main()
