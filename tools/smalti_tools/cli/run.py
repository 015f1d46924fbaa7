"""`smalti run`: runs a program's kernels on the CPU, and compares the results with a reference."""

import argparse
import io
from collections.abc import Callable

import jax
import numpy as np
from jaxlib.mlir import ir

import smalti
from smalti.compat.interception import intercept
from smalti.cost.wording import plural
from smalti.diffs.inputs import on_device, seeded, type_name, why_too_large
from smalti.diffs.modules import module_as_function
from smalti.diffs.tolerances import default_tolerance, largest_error, rounds_matmuls, widened
from smalti.frontend.interpreter import Interpreter
from smalti.report.terminal import figure, show, table, text
from smalti_tools.cli import flags
from smalti_tools.cli.programs import abstract, arrays_for, load_function, load_program, read_arrays, users_code
from smalti_tools.cli.shapes import Shape
from smalti_tools.console import UsageError, write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program(parser)
    flags.add_target(parser)
    add = parser.add_argument
    add(
        "--checks",
        action="store_true",
        help="also check for uninitialised memory, races and more; out-of-bounds accesses are always checked",
    )
    add("--strict", action="store_true", help="fail on a kernel that the chip's compiler is certain to reject")
    add("--waive", action="append", default=[], metavar="KIND", help="ignore this kind of fault; can be repeated")
    add(
        "--numerics",
        choices=["chip", "exact"],
        default="chip",
        help="round as a TPU does (chip, the default), or do not (exact)",
    )
    add("--no-lowering", action="store_true", help="run kernels without lowering them to vregs, which starts sooner")
    flags.add_seed(parser)
    add("--reference", metavar="FUNCTION", help="fail unless the results are close to this function's")
    flags.add_tolerance(parser)
    add("-o", dest="output", metavar="FILE", help="write the results to a .npz file")


def main(arguments: argparse.Namespace) -> None:
    with users_code(arguments, prints_to_stdout=True):
        program = load_program(arguments)
        reference = load_function(arguments.reference) if arguments.reference else None
        if callable(program):
            function, given = program, abstract(arrays_for(program, arguments.arrays))
        else:
            function, given = _as_function(program, arguments)
        if reason := why_too_large(given):
            raise UsageError(f"{reason}; report takes any size")
        arrays = seeded(given, arguments.seed)
        options = {"lowered": not arguments.no_lowering, "checks": arguments.checks, "pipeline": arguments.pipeline}
        options |= {"numerics": arguments.numerics, "waive": arguments.waive, "strict": arguments.strict}
        results = _leaves(smalti.interpret(function, target=arguments.target, **options)(*on_device(arrays)))
        with intercept(Interpreter(arguments.target, numerics=arguments.numerics, whole_program=True)):
            # The reference's matmuls are rounded as the kernel's are.
            expected = _leaves(reference(*on_device(arrays))) if reference else None
    if expected is not None and (shapes := _shapes(expected)) != _shapes(results):
        raise UsageError(f"the results have the shapes {_shapes(results)}, and the reference's have {shapes}")
    errors = list(map(largest_error, results, expected or ()))
    _show(results, errors)

    def has_rounding() -> bool:
        return arguments.numerics == "chip" and rounds_matmuls(function, arrays, arguments.target)

    for number, error in enumerate(errors):
        limit = arguments.tolerance
        if limit is None:
            limit = default_tolerance(results[number].dtype, error, has_rounding)
        if error > limit:
            raise UsageError(f"result {number} is {error:.3g} from the reference, over the tolerance of {limit:.3g}")
    if arguments.output:
        buffer = io.BytesIO()
        np.savez(buffer, *(each if each.dtype.isbuiltin == 1 else widened(each) for each in results))
        write_output(arguments.output, buffer.getvalue())


def _as_function(module: ir.Module, arguments: argparse.Namespace) -> tuple[Callable[..., object], list[object]]:
    """Wraps a module as a function, and returns its arrays: those that are given, or else its own."""
    try:
        function, defaults = module_as_function(module)
    except ValueError as error:
        raise UsageError(f"cannot run {arguments.program}: {error}") from None
    given = abstract(read_arrays(arguments.arrays))
    if given and len(given) != len(defaults):
        wanted = f"{plural(len(defaults), 'array')} ({' '.join(map(type_name, defaults))})"
        raise UsageError(f"{arguments.program} takes {wanted}, not {len(given)}")
    return function, given or list(defaults)


def _leaves(tree: object) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


def _shapes(arrays: list[np.ndarray]) -> str:
    return " ".join(str(Shape(array.shape, None)) for array in arrays)


def _show(results: list[np.ndarray], errors: list[float]) -> None:
    """Prints a row of statistics for each result."""
    headings = ["least", "mean", "greatest", "not finite"]
    if errors:
        headings.append("error")
    grid = table("result", "shape", *map(figure, headings))
    for number, result in enumerate(results):
        values = np.abs(result) if result.dtype.kind == "c" else widened(result)
        finite = values[np.isfinite(values)].astype(np.float64)
        figures = [f"{summary(finite):.6g}" if finite.size else "-" for summary in (np.min, np.mean, np.max)]
        cells = [number, Shape(result.shape, result.dtype), *figures, values.size - finite.size]
        if errors:
            cells.append(f"{errors[number]:.2g}")
        grid.add_row(*map(text, cells))
    show(grid)
