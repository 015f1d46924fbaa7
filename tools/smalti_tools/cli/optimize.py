"""`smalti optimize`: shows what `optimize-mosaic` changes in a program's kernels, and checks their values."""

import argparse
import warnings
from collections.abc import Callable

from jaxlib.mlir import ir

import smalti
from smalti.cost import CostWarning
from smalti.cost.wording import duration, place, plural, ratio
from smalti.diffs.modules import is_mosaic, kernel_as_function
from smalti.diffs.values import ValueCheck, compare_values
from smalti.framework import Diagnostic, Pipeline
from smalti.mosaic.custom_call import copy_module, kernel_calls
from smalti_tools.cli import flags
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
    """Prints each change and the predicted times. Returns 1 if a bit differs, or if the kernels cannot be run."""
    chip = arguments.target
    with users_code(arguments), warnings.catch_warnings():
        program, arrays = with_shapes(arguments)
        module = smalti.lower(program, *arrays, target=chip).module if callable(program) else copy_module(program)
        if not (kernel_calls(module) or is_mosaic(module)):
            raise UsageError(f"{arguments.program} has no Pallas kernel to optimize")
        diagnostics = Pipeline.parse(_PASS).for_target(chip).run(module)
        remarks = list({str(one): one for one in diagnostics if one.severity == "remark"}.values())
        before = smalti.estimate(program, *arrays, target=chip).seconds
        warnings.simplefilter("ignore", CostWarning)  # The first estimate has given them.
        after = smalti.estimate(program, *arrays, target=chip, pipeline=_PASS).seconds
        changes = [remark for remark in remarks if remark.notes]
        values = _values(arguments, program, arrays) if changes else ValueCheck(None, "nothing was changed")
    if arguments.json != "-":
        for remark in remarks:
            where = f"{place(*remark.source[:2])}: " if remark.source else ""
            print("\n    ".join([where + remark.message, *(note.message for note in remark.notes)]))
        times = f"{duration(before)} before and {duration(after)} after, {ratio(before, after) or 1:.2f} times as fast"
        print(f"{plural(len(changes), 'change')}. Predicted on {chip.name}: {times}.\n{values}")
        if changes:
            print(f'To apply them, pass pipeline="{_PASS}" to smalti.hook, or set SMALTI_PIPELINE={_PASS}.')
    if arguments.json:
        summary = {"schema": "smalti-optimize", "version": 1, "target": chip.name}
        summary |= {"seconds_before": before, "seconds_after": after, "remarks": list(map(_as_json, remarks))}
        same_bits = None if values.match is None else values.is_identical
        write_json(arguments.json, summary | {"same_bits": same_bits, "values": str(values)})
    return int(values.has_failed or (values.match is not None and not values.is_identical))


def _values(
    arguments: argparse.Namespace, program: Callable[..., object] | ir.Module, arrays: list[object]
) -> ValueCheck:
    if arguments.no_values:
        return ValueCheck(None, "--no-values was given")
    if not callable(program):
        if not is_mosaic(program):
            return ValueCheck(None, "a StableHLO file cannot be run; give the function")
        program, operands = kernel_as_function(program)
        arrays = [*operands]
    return compare_values(
        program, program, arrays, target=arguments.target, seed=arguments.seed, tolerance=0, pipelines=(None, _PASS)
    )


def _as_json(remark: Diagnostic) -> dict[str, object]:
    """A remark about a change has a note that says how to make it in Pallas. The others say what is left alone."""
    file, line = (remark.source or ("", 0))[:2]
    recipe = next((note.message for note in remark.notes), None)
    return {"file": file, "line": line, "message": remark.message, "is_change": bool(recipe), "in_source": recipe}
