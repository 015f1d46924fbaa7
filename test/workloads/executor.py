"""Runs workloads in smalti's executor and checks their values.

PYTHONPATH=test python -m workloads.executor probes --chip v6e
"""

import argparse
import contextlib
import fnmatch
import importlib
import json
import sys
import warnings

import jax

import smalti
from smalti.mosaic.verdicts import PortabilityWarning
from smalti.targets import TARGETS
from workloads import SUITES


def mesh_of(case):
    """Returns a context that sets the mesh that the case needs, if it needs one."""
    mesh = jax.sharding.Mesh(jax.devices()[: case.devices], ("chip",))
    return jax.set_mesh(mesh) if case.devices > 1 else contextlib.nullcontext()


def check(case, chip="v5e", compiled=False, **options):
    """Runs a case with these options of `smalti.interpret`, and raises AssertionError on a wrong value."""
    with mesh_of(case):
        got = smalti.interpret(case.fn, target=case.chip or chip, compiled=compiled, **options)(*case.args)
    case.check(got)


def main():
    parser = argparse.ArgumentParser(description="Prints a line of JSON for each case. Fails if one is not right.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--chip", choices=TARGETS, default="v5e")
    parser.add_argument("--only", nargs="+", metavar="CASE", default=["*"], help="names, with the shell's wildcards")
    parser.add_argument("--unlowered", action="store_true", help="run the kernels as Pallas made them")
    parser.add_argument("--compiled", action="store_true", help="use the compiled executor, and not NumPy's")
    parser.add_argument("--checks", action="store_true", help="look for races and other faults too")
    options = parser.parse_args()
    warnings.simplefilter("ignore", PortabilityWarning)
    jax.config.update("jax_num_cpu_devices", 4)
    cases, failed = importlib.import_module(f"workloads.{options.suite}").CASES, False
    names = [name for name in cases if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.only)]
    if not names:
        parser.error(f"no case of {options.suite} matches {' '.join(options.only)}")
    for name in names:
        result = {"case": name, "status": "ok"}
        try:
            check(cases[name](), options.chip, options.compiled, lowered=not options.unlowered, checks=options.checks)
        except Exception as error:
            result |= {"status": type(error).__name__, "error": str(error).strip()[:1000]}
            failed = True
        print(json.dumps(result), flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
