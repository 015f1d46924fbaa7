"""Runs random calls in each mode, and prints those that go wrong."""

import argparse
import gc
import sys
import warnings

import jax

from smalti.mosaic.verdicts import PortabilityWarning
from workloads import calls
from workloads.calls import COMPILED, MODES, check, stores, traced_once
from workloads.mosaic_081 import Mosaic081


def main():
    modes = MODES | COMPILED | stores.MODES
    parser = argparse.ArgumentParser(prog="python -m workloads.calls", description=__doc__)
    parser.add_argument("seeds", metavar="FIRST:END", type=lambda text: range(*map(int, text.split(":"))))
    parser.add_argument(
        "--modes", nargs="+", choices=[*modes, "mosaic-0.8.1"], help="with --stores, mosaic-0.8.1 asks Mosaic 0.8.1"
    )
    parser.add_argument("--stores", action="store_true", help="draw calls with DMAs in flight beside a store")
    options, wrong = parser.parse_args(), set()
    family = stores if options.stores else calls
    options.modes = options.modes or list(family.MODES)
    jax.config.update("jax_disable_most_optimizations", True)  # Each program runs once.
    warnings.simplefilter("ignore", PortabilityWarning)
    mosaic = Mosaic081() if "mosaic-0.8.1" in options.modes else None
    gc.set_threshold(100_000)
    for seed in options.seeds:
        plan, expected = family.generate(seed)
        call = traced_once(plan, family.function_of)
        for mode in options.modes:
            try:
                if mode == "mosaic-0.8.1":
                    stores.check_accepted(mosaic, plan)
                else:
                    check(plan, expected, call, **modes[mode])
            except Exception as error:
                print(f"seed {seed}, {mode}: {type(error).__name__}: {str(error).strip()[:600]}", flush=True)
                wrong.add(seed)
        if seed % 50 == 49:
            jax.clear_caches()
            print(f"up to seed {seed}: {len(wrong)} wrong", file=sys.stderr, flush=True)
    print(f"{len(options.seeds) - len(wrong)} of {len(options.seeds)} calls are right in {', '.join(options.modes)}")
    return bool(wrong)


sys.exit(main())
