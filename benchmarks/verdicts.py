"""Collects the kernels of another project's TPU tests, and counts the findings of `check` on them.

    python benchmarks/verdicts.py collect path/to/jax kernels.jsonl --files tpu_ops tpu_pallas ops --chip v6e
    python benchmarks/verdicts.py collect path/to/tpu-inference kernels.jsonl --chip 7x --each 2
    python benchmarks/verdicts.py count kernels.jsonl --list

These tests pass on a chip, so each finding is a false alarm, and `--list` names the forms that the portable subset
lacks. `collect` needs what suites.py needs. It adds to its file, and runs no kernel.
"""

import argparse
import base64
import collections
import json
import sys
import tempfile
import warnings
from pathlib import Path

import suites

from smalti.framework import Pipeline, new_context
from smalti.frontend.check import verdict_on
from smalti.mosaic.custom_call import deserialize, is_sparse_core
from smalti.mosaic.verdicts import Finding
from smalti.targets import get_target


def collect(options, others):
    """Runs the checkout's tests until each has lowered its kernels, and appends those to the file of kernels."""
    checkout = options.checkout.resolve()
    folder = suites.tests_folder(checkout)
    if options.files or folder == "tests/pallas":
        files = [f"{folder}/{name}_test.py" for name in options.files or suites.SUITES[folder][0].split()]
    else:
        files = [folder, "--continue-on-collection-errors"]
    with tempfile.TemporaryDirectory() as scratch:
        arguments, kernels = ["-p", "collecting", *files, *others], str(options.kernels.resolve())
        reports = suites.run_pytest(checkout, options, Path(scratch, "log"), arguments, kernels=kernels)
    for report in reports:
        if report["outcome"] == "failed":
            print(f"failed before a kernel: {report['test']}: {' '.join(report['message'].split())[:200]}")


def check_entry(entry):
    """Returns the findings on a stored kernel and whether `legalize-mosaic` changes it, or None for a SparseCore's."""
    if "rejection" in entry:
        return [Finding(severity="error", kind="call", reason=entry["rejection"], evidence="", advice="")], False
    module, _ = deserialize(base64.b64decode(entry["body"]), new_context())
    if is_sparse_core(module):
        return None
    chip = get_target(entry["chip"])
    with module.context:
        verdict = verdict_on(module, chip, try_fixes=False, **entry["options"])
        if not verdict.ok:
            return [*verdict.errors, *verdict.risks], False
        before = str(module)
        Pipeline.parse("legalize-mosaic").for_target(chip).run(module)
        return [], str(module) != before


def list_findings(forms, limit):
    """Prints each form of finding, with at most `limit` of the tests that have it."""
    for form, found in sorted(forms.items()):
        print(*form, f"({len(found)})")
        by_test = {test.rpartition("::")[2].rstrip("0123456789"): (test, one) for test, one in found}
        for test, one in list(by_test.values())[:limit]:
            print(f"    {test.rpartition('::')[2]}: {Path(one.file).name}:{one.line}: {one.reason}")


def count(options):
    """Prints the counts of findings. Returns whether a kernel has an error, or is changed though it has no finding."""
    totals, forms = collections.defaultdict(collections.Counter), collections.defaultdict(list)
    lines = (line for path in options.kernels for line in path.read_text(encoding="utf-8").splitlines())
    for entry in map(json.loads, lines):
        if options.k not in entry["test"] or entry["expects_error"]:
            continue
        checked = check_entry(entry)
        if checked is None:
            continue
        findings, is_changed = checked
        total = totals[entry["chip"], Path(entry["test"].partition("::")[0]).parts[1]]
        total.update(kernels=1, changed=int(is_changed))
        if any(one.severity == "error" for one in findings):
            total["errors"] += 1
        elif findings:
            total["risks"] += 1
        for one in findings:
            forms[one.severity, one.kind, one.op, entry["chip"]].append((entry["test"], one))
    for (chip, suite), total in totals.items():
        share = total["risks"] / total["kernels"]
        counts = f"{total['errors']} with an error, {total['risks']} with a risk ({share:.1%})"
        print(f"{chip} {suite}: {total['kernels']} kernels, {counts}; the hook changes {total['changed']} others")
    if options.list:
        list_findings(forms, options.list)
    return any(total["errors"] or total["changed"] for total in totals.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    collecting = commands.add_parser("collect", help="other arguments go to pytest")
    collecting.add_argument("checkout", type=Path)
    collecting.add_argument("kernels", type=Path)
    suites.add_suite_options(collecting)
    counting = commands.add_parser("count")
    counting.add_argument("kernels", type=Path, nargs="+")
    counting.add_argument("--list", type=int, nargs="?", const=5, metavar="N", help="show N tests of each finding")
    counting.add_argument("-k", default="", metavar="TEXT", help="only the tests whose names have this")
    options, others = parser.parse_known_args()
    warnings.simplefilter("ignore")
    return collect(options, others) if options.command == "collect" else count(parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
