"""`smalti optimize`: shows what `optimize-mosaic` changes in a program's kernels, and checks their values."""

import argparse

import smalti
from smalti.cost.wording import duration, place, plural, ratio
from smalti.diffs.budgets import Failure
from smalti.diffs.modules import is_mosaic
from smalti.framework import Diagnostic, Pipeline
from smalti.framework.locations import printable
from smalti.mosaic.custom_call import copy_module, kernel_calls
from smalti_tools.cli import flags
from smalti_tools.cli.guarding import report_failures
from smalti_tools.cli.programs import users_code, with_shapes
from smalti_tools.console import UsageError, write_json

_PASS = "optimize-mosaic"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program(parser, has_pipeline=False)
    flags.add_target(parser)
    flags.add_seed(parser)
    parser.add_argument("--no-values", action="store_true", help="do not run the kernels to compare their results")
    flags.add_json(parser, "changes")


def main(arguments: argparse.Namespace) -> int:
    """Prints each change and the predicted times. Fails if a bit differs, or if the kernels cannot be run."""
    chip = arguments.target
    with users_code(arguments):
        program, arrays = with_shapes(arguments)
        module = smalti.lower(program, *arrays, target=chip).module if callable(program) else copy_module(program)
        if not (kernel_calls(module) or is_mosaic(module)):
            raise UsageError(f"{arguments.program} has no Pallas kernel to optimize")
        diagnostics = Pipeline.parse(_PASS).for_target(chip).run(module)
        remarks = list({str(one): one for one in diagnostics if one.severity == "remark"}.values())
        changes = sum(bool(remark.notes) for remark in remarks)
        runs = bool(changes) and not arguments.no_values
        options = {"target": chip, "values": runs, "seed": arguments.seed, "tolerance": 0, "new_pipeline": _PASS}
        result = smalti.diff(program, program, *arrays, **options)
    if result.old.estimate is None or result.new.estimate is None:
        raise UsageError(f"a {chip.name}'s compiler would reject {arguments.program}: see smalti check")
    before, after, values = result.old.estimate.seconds, result.new.estimate.seconds, result.values
    if arguments.json != "-":
        for remark in remarks:
            where = f"{place(*remark.source[:2])}: " if remark.source else ""
            print(printable("\n    ".join([where + remark.message, *(note.message for note in remark.notes)])))
        times = f"{duration(before)} before and {duration(after)} after, {ratio(before, after) or 1:.2f} times as fast"
        print(f"{plural(changes, 'change')}. Predicted on {chip.name}: {times}.")
        if changes:
            print(f'{values}\nTo apply this, pass pipeline="{_PASS}" to smalti.hook, or set SMALTI_PIPELINE={_PASS}.')
    same_bits = None if values.match is None else values.is_identical
    if arguments.json:
        summary = {"schema": "smalti-optimize", "version": 1, "target": chip.name}
        summary |= {"seconds_before": before, "seconds_after": after, "remarks": list(map(_as_json, remarks))}
        write_json(arguments.json, summary | {"same_bits": same_bits, "values": str(values)})
    if values.has_failed:
        raise UsageError(f"cannot compare values: {values.details} (see --no-values)")
    return report_failures([Failure("values", f"the bits differ: {values.details}")] if same_bits is False else [])


def _as_json(remark: Diagnostic) -> dict[str, object]:
    """A remark about a change has a note that says how to make it in Pallas. The others say what is left alone."""
    file, line = (remark.source or ("", 0))[:2]
    recipe = next((note.message for note in remark.notes), None)
    return {"file": file, "line": line, "message": remark.message, "is_change": bool(recipe), "in_source": recipe}
