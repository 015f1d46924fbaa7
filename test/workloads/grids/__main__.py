"""Optimizes random calls with grids, and prints those whose results or verdicts change."""

import argparse
import collections
import gc
import sys
import warnings

import jax

from workloads.grids import Original, check_interpreted, forced_pipelines
from workloads.grids.drawing import draw
from workloads.mosaic_081 import Mosaic081


def main():
    parser = argparse.ArgumentParser(prog="python -m workloads.grids", description=__doc__)
    parser.add_argument("seeds", metavar="FIRST:END", type=lambda text: range(*map(int, text.split(":"))))
    parser.add_argument("--mosaic", action="store_true", help="ask Mosaic 0.8.1's passes about each optimized kernel")
    parser.add_argument("--forced", action="store_true", help="also apply each rewrite whatever it costs")
    parser.add_argument("--interpret", action="store_true", help="also compare under smalti.interpret, lowered")
    options, counts = parser.parse_args(), collections.Counter()
    mosaic = Mosaic081() if options.mosaic else None
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)
    for seed in options.seeds:
        call = draw(seed)
        try:
            original = Original(call)
            counts["faulty as written"] += original.results is None
            counts["changed"] += original.check("optimize-mosaic", mosaic)
            for pipeline in forced_pipelines(call, seed) if options.forced else ():
                counts["forced changes"] += original.check(pipeline)
            if options.interpret and original.results is not None:
                check_interpreted(call.fn, call.args, call.chip, checks=bool(seed % 2), waive=original.waived)
        except Exception as error:
            counts["wrong"] += 1
            print(f"{seed} {call.grid} {sorted(call.features)}: {type(error).__name__}: {error}"[:600], flush=True)
        if seed % 100 == 99:
            jax.clear_caches()
    print(f"{len(options.seeds)} calls: {dict(counts)}")
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
