"""Sweeps the portable subset, `smalti.check` and `legalize-mosaic` against Mosaic 0.8.1's passes.

    python benchmarks/portability.py probes reports kernels --chip v5e v6e
    python benchmarks/portability.py 100000:102000 --list     # random kernels of those seeds
    python benchmarks/portability.py 0:1500 --steps 1 --list  # single ops, by shapes, types and offsets
    python benchmarks/portability.py kernels probes --time    # how long `check` takes beyond JAX's own lowering

Each case that `--list` names is a fact that the subset lacks, or a rewrite to fix.
"""

import argparse
import concurrent.futures
import functools
import importlib
import itertools
import multiprocessing
import os
import re
import statistics
import sys
import time
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

import jax

import smalti
from smalti.targets import TARGETS
from workloads.generator import case_of, generate
from workloads.judge import Judge, Ruling
from workloads.portability import Outcome, outcome_of

_judge = functools.cache(Judge)


def names_in(source):
    """A range of seeds, a suite, or one case of it as SUITE/CASE."""
    if seeds := re.fullmatch(r"(\d+)(?::(\d+))?", source):
        return list(map(str, range(int(seeds[1]), int(seeds[2] or int(seeds[1]) + 1))))
    return [source] if "/" in source else [f"{source}/{name}" for name in _cases(source)]


def _cases(suite):
    return importlib.import_module(f"workloads.{suite}").CASES


def case_named(name, steps):
    suite, _, case = name.partition("/")
    return _cases(suite)[case]() if case else case_of(generate(int(name), steps=steps).source)


def judged(name, chip, steps):
    case = case_named(name, steps)
    try:
        return outcome_of(_judge(), case, chip) if case.devices == 1 else None
    except Exception as error:
        return Outcome(Ruling("unreadable"), (), Ruling("refused", f"crash: {error!r}"[:300]))
    finally:
        jax.clear_caches()


def summarise(chip, outcomes, lists):
    def among(test):
        return {name: outcome for name, outcome in outcomes.items() if test(outcome) and not outcome.is_newer}

    def share(label, whole, test, detail):
        found = {name: outcome for name, outcome in whole.items() if test(outcome)}
        print(f"{chip}: {label}: {len(found)} of {len(whole)} ({len(found) / max(len(whole), 1):.1%})")
        for name, outcome in found.items() if lists else ():
            print(f"    {name}: {' '.join(str(detail(outcome)).split())}")

    share("left aside, since newer evidence covers them", outcomes, lambda each: each.is_newer, lambda each: "")
    refused, taken = (among(lambda each, status=status: each.stock.status == status) for status in ("refused", "taken"))
    readable, rewritten = among(lambda each: each.legalized.status != "unreadable"), among(lambda each: each.own_ops)
    share("refused, and missed by check", refused, lambda each: not each.kinds, lambda each: each.stock.reason)
    share("taken, but flagged by check", taken, lambda each: each.kinds, lambda each: each.kinds)
    share(
        "refused after legalize-mosaic",
        readable,
        lambda each: each.legalized.status != "taken",
        lambda each: each.legalized.reason,
    )
    share("rewritten, and wrong", rewritten, lambda each: each.wrong, lambda each: each.wrong)
    ratios = {
        name: each.legalized.vreg_ops / each.own_ops for name, each in rewritten.items() if each.legalized.vreg_ops
    }
    if ratios:
        worst = ", ".join(
            f"{name} {ratios[name]:.1f}" for name in sorted(ratios, key=ratios.get)[::-1][: 20 if lists else 1]
        )
        mean = statistics.geometric_mean(ratios.values())
        print(
            f"{chip}: vreg ops of rewritten kernels, over smalti's own: {mean:.2f} in geometric mean; at worst {worst}"
        )


def time_check(names, chip, steps):
    """JAX's own lowering is that of `smalti.lower`, since Pallas by itself refuses some kernels."""

    def seconds(function, case):
        jax.clear_caches()
        start = time.perf_counter()
        function(case.fn, *case.args, target=case.chip or chip)
        return time.perf_counter() - start

    cases = {name: case for name in names if (case := case_named(name, steps)).devices == 1}
    times = {
        name: [min(seconds(each, case) for _ in range(2)) for each in (smalti.lower, smalti.check)]
        for name, case in cases.items()
    }
    name = max(times, key=lambda name: times[name][1] - times[name][0])
    ratio = statistics.geometric_mean(checked / lowered for lowered, checked in times.values())
    print(f"{chip}: check takes {ratio:.2f} times as long as the lowering, in geometric mean of {len(times)} cases")
    print(f"{chip}: at most {times[name][1] - times[name][0]:.2f} s longer, on {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", help="suites, cases as SUITE/CASE, seeds, or ranges of seeds FIRST:END")
    parser.add_argument("--chip", nargs="+", choices=TARGETS, default=["v5e"])
    parser.add_argument("--steps", type=int, help="the number of ops in a random kernel (default: 2 to 6)")
    parser.add_argument("--list", action="store_true", help="name each case that counts against smalti")
    parser.add_argument("--time", action="store_true", help="time check, and judge nothing")
    options = parser.parse_args()
    names = [name for source in options.sources for name in names_in(source)]
    for chip in options.chip if options.time else ():
        time_check(names, chip, options.steps)
    if not options.time:
        Judge()  # Installs it, once.
        with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            for chip in options.chip:
                outcomes = pool.map(judged, names, itertools.repeat(chip), itertools.repeat(options.steps), chunksize=4)
                summarise(chip, {name: each for name, each in zip(names, outcomes, strict=True) if each}, options.list)


if __name__ == "__main__":
    main()
