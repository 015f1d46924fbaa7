"""Runs random kernels, and prints a minimal reproducer for each that is rejected, crashes or gives a wrong value."""

import argparse
import collections
import contextlib
import faulthandler
import functools
import re
import sys
import warnings
from pathlib import Path

from smalti.mosaic.verdicts import PortabilityWarning
from smalti.targets import TARGETS
from workloads.generator import DTYPES, KINDS, case_of, generate, shrink
from workloads.generator.reference import Undefined


def executor_failure(source, chip, **options):
    """Returns what is wrong with the kernel in the executor, or None."""
    import smalti

    case = case_of(source)
    try:
        got = smalti.interpret(case.fn, target=chip, compiled=False, **options)(*case.args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    try:
        case.check(got)
    except AssertionError as error:
        return f"wrong value\n{str(error).strip()}"
    return None


def _symptom(failure):
    """Returns the failure's first line, without the names, places and sizes that change as a kernel shrinks."""
    headline = re.search(r"error: (.*)|^\w.*", failure[failure.find("error: ") :] if "error: " in failure else failure)
    return re.sub(r"<.*>|\(.*\)|\[.*\]|\S*\d\S*", "_", headline[0])[:100]


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m workloads.generator", description=__doc__)
    parser.add_argument("kernels", nargs="+", help="a seed, a range of seeds FIRST:END, or a file with a reproducer")
    parser.add_argument("--chip", nargs="+", choices=TARGETS, default=["v5e"], help="seeds take these in turn")
    parser.add_argument(
        "--through",
        choices=["executor", "unlowered", "print"],
        default="executor",
        help="run in the executor, lowered or not, or only print",
    )
    parser.add_argument("--kinds", nargs="+", choices=KINDS, metavar="KIND", help=f"only of {', '.join(KINDS)}")
    parser.add_argument("--without", nargs="+", choices=KINDS, default=[], metavar="KIND")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES)
    parser.add_argument("--max-vregs", type=int, default=32, help="the size of the largest value (default: 32)")
    parser.add_argument("--examples", type=int, default=3, help="failures to shrink of each symptom (default: 3)")
    parser.add_argument("--save-to", type=Path, metavar="FOLDER", help="write each reproducer there too")
    options = parser.parse_args()
    kernels = []
    for text in options.kernels:
        if seeds := re.fullmatch(r"(\d+)(?::(\d+))?", text):
            kernels += range(int(seeds[1]), int(seeds[2] or int(seeds[1]) + 1))
        elif Path(text).is_file():
            kernels.append(Path(text))
        else:
            parser.error(f"{text} is not a seed, a range of seeds or a file")
    if options.max_vregs < 2:
        parser.error("--max-vregs must be at least 2")
    return options, kernels


def main():
    options, kernels = _arguments()
    faulthandler.enable()
    warnings.simplefilter("ignore", PortabilityWarning)
    kinds = [name for name in options.kinds or KINDS if name not in options.without]
    seen = collections.defaultdict(list)
    failure_of = functools.partial(executor_failure, lowered=options.through == "executor")
    for kernel in kernels:
        if isinstance(kernel, Path):
            program, source, chip = None, kernel.read_text(), options.chip[0]
        else:
            program = generate(kernel, kinds=kinds, dtypes=options.dtypes, max_vregs=options.max_vregs)
            source, chip = program.source, options.chip[kernel % len(options.chip)]
        if options.through == "print":
            print(f"# {kernel}\n{source}")
            continue
        if (failure := failure_of(source, chip)) is None:
            continue
        symptom = _symptom(failure)
        seen[symptom].append(kernel)
        # Wrong values all have one symptom, but seldom one cause.
        if len(seen[symptom]) > options.examples * (10 if symptom == "wrong value" else 1):
            continue
        failures = {source: failure}

        def still_fails(candidate, chip=chip, symptom=symptom, failures=failures):
            with contextlib.suppress(Undefined):
                failures[candidate] = failure_of(candidate, chip)
            return failures.get(candidate) is not None and _symptom(failures[candidate]) == symptom

        source = shrink(program, still_fails).source if program else source
        remarks = [f"{kernel} on {chip}", *filter(None, failures[source].splitlines())]
        report = source + "".join(f"# {line[:300]}\n" for line in remarks[:9])
        print(report, flush=True)
        if options.save_to and program:
            options.save_to.mkdir(parents=True, exist_ok=True)
            (options.save_to / f"{kernel}.py").write_text(report)
    if options.through != "print":
        for symptom, failed in sorted(seen.items(), key=lambda item: -len(item[1])):
            print(f"{len(failed):5} {symptom}: {' '.join(map(str, failed[:10]))}")
        print(f"{sum(map(len, seen.values()))} of {len(kernels)} kernels failed")
    return bool(seen)


if __name__ == "__main__":
    sys.exit(main())
