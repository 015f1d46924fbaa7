"""Runs the sweep of extensions. Prints each case that is not right, and then the counts."""

import argparse
import fnmatch
import sys
import warnings

from smalti.mosaic.verdicts import PortabilityWarning
from smalti.targets import TARGETS
from workloads import executor
from workloads.extensions import CASES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=TARGETS, default="v5e")
    parser.add_argument("--only", nargs="+", metavar="CASE", default=["*"], help="names, with the shell's wildcards")
    parser.add_argument("--pipeline", help="run the output of only these passes, such as legalize-mosaic")
    parser.add_argument("--unlowered", action="store_true", help="run the kernels as they are made")
    options = parser.parse_args()
    warnings.simplefilter("ignore", PortabilityWarning)
    names = [name for name in CASES if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.only)]
    if not names:
        parser.error(f"no case matches {' '.join(options.only)}")
    lowered = options.pipeline is None and not options.unlowered
    failed = 0
    for name in names:
        try:
            executor.check(CASES[name](), options.chip, pipeline=options.pipeline, lowered=lowered)
        except Exception as error:
            failed += 1
            print(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"{len(names) - failed} of {len(names)} cases are right")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
