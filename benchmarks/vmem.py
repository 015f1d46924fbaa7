"""Compares the predicted VMEM of kernels with what libtpu allocates, on both sides of the limit.

python benchmarks/vmem.py [--chip v5e] [--cases 120] [--seed 0]
"""

import argparse
import itertools
import sys
import warnings
from pathlib import Path

import numpy as np
import vmem_cases

import smalti
from smalti.cost import CostWarning
from smalti.targets import TARGETS

sys.path.append(str(Path(__file__).parents[1] / "test"))
from workloads import libtpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chip", choices=TARGETS, default="v5e")
    parser.add_argument("--cases", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not libtpu.AVAILABLE:
        parser.error("this needs libtpu")
    warnings.simplefilter("ignore", CostWarning)
    drawn = vmem_cases.draw(list(vmem_cases.FAMILIES), TARGETS[options.chip].scoped_vmem_bytes, options.seed)
    names, agreements, errors = itertools.islice(drawn, options.cases), [], []
    for compiled in libtpu.compile_cases("vmem_cases", names, chip=options.chip, through="google"):
        if not compiled.ok and "vmem" not in compiled.error.lower():
            print(f"skipped {compiled.case}: {compiled.error}")
            continue
        case = vmem_cases.build(compiled.case)
        estimate = smalti.estimate(case.fn, *case.args, target=options.chip)
        agreements.append(all(kernel.fits for kernel in estimate.kernels) == compiled.ok)
        errors += [abs(estimate.vmem_bytes / compiled.vmem_bytes - 1)] if compiled.vmem_bytes else []
        print(f"{compiled.case}: predicted {estimate.vmem_bytes}, libtpu {compiled.vmem_bytes or 'too much'}")
    print(f"fits or not: {np.mean(agreements):.0%} of {len(agreements)} agree")
    print(f"bytes, of the {len(errors)} that fit: median error {np.median(errors):.1%}")


if __name__ == "__main__":
    main()
