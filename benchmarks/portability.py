"""Compares the portable subset, `smalti.check` and `legalize-mosaic` with Mosaic 0.8.1's passes.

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
from workloads.mosaic_081 import Mosaic081, PassResult
from workloads.portability import Outcome, outcome_of

_open_mosaic = functools.cache(Mosaic081)  # One for each worker process.


def names_in(source):
    """Returns the names of the cases in `source`: a range of seeds, a suite, or one case as SUITE/CASE."""
    if seeds := re.fullmatch(r"(\d+)(?::(\d+))?", source):
        return list(map(str, range(int(seeds[1]), int(seeds[2] or int(seeds[1]) + 1))))
    return [source] if "/" in source else [f"{source}/{name}" for name in _cases(source)]


def _cases(suite):
    return importlib.import_module(f"workloads.{suite}").CASES


def case_named(name, steps):
    suite, _, case = name.partition("/")
    return _cases(suite)[case]() if case else case_of(generate(int(name), steps=steps).source)


def compare(name, chip, steps):
    """Returns the `Outcome` of the named case, or None if it needs several devices."""
    case = case_named(name, steps)
    try:
        return outcome_of(_open_mosaic(), case, chip) if case.devices == 1 else None
    except Exception as error:
        return Outcome(PassResult("unreadable"), (), PassResult("rejected", f"crash: {error!r}"[:300]))
    finally:
        jax.clear_caches()


def summarise(chip, outcomes, list_cases):
    """Prints how often smalti and Mosaic 0.8.1's passes disagree, and how many vreg ops the rewrite costs."""

    def print_share(label, cases, counts, detail):
        found = {name: outcome for name, outcome in cases.items() if counts(outcome)}
        print(f"{chip}: {label}: {len(found)} of {len(cases)} ({len(found) / max(len(cases), 1):.1%})")
        if list_cases:
            for name, outcome in found.items():
                print(f"    {name}: {' '.join(str(detail(outcome)).split())}")

    def where(test):
        return {name: outcome for name, outcome in outcomes.items() if test(outcome) and not outcome.is_newer}

    rejected = where(lambda each: each.stock.status == "rejected")
    accepted = where(lambda each: each.stock.status == "accepted")
    readable = where(lambda each: each.legalized.status != "unreadable")
    rewritten = where(lambda each: each.own_ops)
    print_share("left out, since a newer compiler accepts them", outcomes, lambda each: each.is_newer, lambda each: "")
    print_share("rejected, but missed by check", rejected, lambda each: not each.kinds, lambda each: each.stock.reason)
    print_share("accepted, but flagged by check", accepted, lambda each: each.kinds, lambda each: each.kinds)
    print_share(
        "rejected after legalize-mosaic",
        readable,
        lambda each: each.legalized.status != "accepted",
        lambda each: each.legalized.reason,
    )
    print_share("rewritten, and wrong", rewritten, lambda each: each.wrong, lambda each: each.wrong)
    ratios = {
        name: each.legalized.vreg_ops / each.own_ops for name, each in rewritten.items() if each.legalized.vreg_ops
    }
    if ratios:
        worst_first = sorted(ratios, key=ratios.get, reverse=True)
        worst = ", ".join(f"{name} {ratios[name]:.1f}" for name in worst_first[: 20 if list_cases else 1])
        mean = statistics.geometric_mean(ratios.values())
        print(
            f"{chip}: vreg ops of rewritten kernels, over smalti's own: {mean:.2f} in geometric mean; at worst {worst}"
        )


def time_check(names, chip, steps):
    """Prints how much longer `smalti.check` takes than JAX's own lowering.

    That lowering is timed through `smalti.lower`, since Pallas by itself rejects some kernels.
    """

    def seconds(function, case):
        jax.clear_caches()
        start = time.perf_counter()
        function(case.fn, *case.args, target=case.chip or chip)
        return time.perf_counter() - start

    cases = {name: case_named(name, steps) for name in names}
    times = {
        name: [min(seconds(each, case) for _ in range(2)) for each in (smalti.lower, smalti.check)]
        for name, case in cases.items()
        if case.devices == 1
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
    parser.add_argument("--time", action="store_true", help="only time check")
    options = parser.parse_args()
    names = [name for source in options.sources for name in names_in(source)]
    if options.time:
        for chip in options.chip:
            time_check(names, chip, options.steps)
        return
    Mosaic081()  # Installs jaxlib 0.8.1 if need be, before the workers all try to.
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for chip in options.chip:
            outcomes = pool.map(compare, names, itertools.repeat(chip), itertools.repeat(options.steps), chunksize=4)
            summarise(chip, {name: each for name, each in zip(names, outcomes, strict=True) if each}, options.list)


if __name__ == "__main__":
    main()
