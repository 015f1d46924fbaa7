"""Compares the number of vreg ops that smalti emits with that of Mosaic 0.8.1's passes, on the kernels they accept.

python benchmarks/tightness.py kernels layers probes --chip v5e v6e --list 10
"""

import argparse
import importlib
import itertools
import os
import statistics
import sys
import warnings
from collections import Counter
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

from smalti.targets import TARGETS, get_target
from workloads.mosaic_081 import Mosaic081
from workloads.portability import mosaic_result, own_ops


def counts_in(suite, chip, mosaic):
    """Yields the name of each case that Mosaic 0.8.1 accepts, smalti's counts of vreg ops, and Mosaic's."""
    for name, build in importlib.import_module(f"workloads.{suite}").CASES.items():
        case = build()
        if case.devices > 1:
            continue
        result, _ = mosaic_result(mosaic, case, chip)
        if result.status == "accepted" and result.vreg_ops:
            yield name, own_ops(case, chip), Counter(result.ops)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+")
    parser.add_argument("--chip", nargs="+", choices=TARGETS, default=["v5e"])
    parser.add_argument("--list", type=int, default=0, metavar="N", help="show the ops of the N worst cases")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with Mosaic081() as mosaic:
        for chip, suite in itertools.product(options.chip, options.suites):
            found = counts_in(suite, get_target(chip), mosaic)
            rows = sorted(
                ((ours.total() / theirs.total(), name, ours, theirs) for name, ours, theirs in found), reverse=True
            )
            mean = statistics.geometric_mean(row[0] for row in rows)
            print(
                f"{chip}, {len(rows)} {suite}: {mean:.2f} in geometric mean; at worst {rows[0][0]:.2f}, on {rows[0][1]}"
            )
            for ratio, name, ours, theirs in rows[: options.list]:
                differing = (f"{op} {ours[op]}/{theirs[op]}" for op in ours | theirs if ours[op] != theirs[op])
                print(f"    {ratio:.2f} {name}, {ours.total()}/{theirs.total()}: {', '.join(differing)}", flush=True)


if __name__ == "__main__":
    main()
