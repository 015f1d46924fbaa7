"""Runs random calls in each mode, and prints those that go wrong."""

import argparse
import gc
import sys

import jax

from workloads.calls import COMPILED, MODES, check, generate, traced_once


def main():
    modes = MODES | COMPILED
    parser = argparse.ArgumentParser(prog="python -m workloads.calls", description=__doc__)
    parser.add_argument("seeds", metavar="FIRST:END", type=lambda text: range(*map(int, text.split(":"))))
    parser.add_argument("--modes", nargs="+", choices=modes, default=list(MODES))
    options, wrong = parser.parse_args(), set()
    gc.set_threshold(100_000)
    for seed in options.seeds:
        plan, expected = generate(seed)
        call = traced_once(plan)
        for mode in options.modes:
            try:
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
