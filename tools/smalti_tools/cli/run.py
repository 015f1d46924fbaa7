"""`smalti run`: runs a program's kernels on the CPU, and compares the results with a reference."""

import argparse
import io
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxlib.mlir import ir

import smalti
from smalti.compat.interception import intercept
from smalti.cost.wording import plural
from smalti.executor.signatures import guess_signature
from smalti.framework import walk
from smalti.frontend.interpreter import Interpreter
from smalti.mosaic.ops import Trait, ops_with
from smalti.report.terminal import figure, show, table, text
from smalti.targets import Target
from smalti_tools.cli import flags
from smalti_tools.cli.programs import arrays_for, load_function, load_program, read_arrays, users_code
from smalti_tools.cli.shapes import Shape, is_integer
from smalti_tools.console import UsageError, write_output

_MAX_BYTES = 4 << 30
_INTEGERS = 8
_BF16_TOLERANCE = 2.0**-6
"""The tolerance if a matmul rounds its operands to bf16, since the reference may round other intermediate values."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program(parser, "file.py:function, package.module:function, or a Mosaic file ('-' is stdin)")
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
    add(
        "--tolerance",
        type=float,
        metavar="T",
        help="the error to allow, relative to the largest reference value (default: depends on the element type)",
    )
    add("-o", dest="output", metavar="FILE", help="write the results to a .npz file")


def main(arguments: argparse.Namespace) -> None:
    with users_code(arguments, prints_to_stdout=True):
        program = load_program(arguments)
        reference = load_function(arguments.reference) if arguments.reference else None
        if callable(program):
            function, given = program, arrays_for(program, arguments.arrays)
        else:
            function, given = _as_function(program, arguments)
        arrays = _filled(given, np.random.default_rng(arguments.seed))
        options = {"lowered": not arguments.no_lowering, "checks": arguments.checks, "pipeline": arguments.pipeline}
        options |= {"numerics": arguments.numerics, "waive": arguments.waive, "strict": arguments.strict}
        results = _leaves(smalti.interpret(function, target=arguments.target, **options)(*map(jnp.array, arrays)))
        with intercept(Interpreter(arguments.target, numerics=arguments.numerics, whole_program=True)):
            # The reference's matmuls are rounded as the kernel's are.
            expected = _leaves(reference(*map(jnp.array, arrays))) if reference else None
    if expected is not None and (shapes := _shapes(expected)) != _shapes(results):
        raise UsageError(f"the results have the shapes {_shapes(results)}, and the reference's have {shapes}")
    errors = None if expected is None else list(map(_error, results, expected))
    _show(results, errors)
    for number, error in enumerate(errors or ()):
        limit = _tolerance(results[number].dtype) if arguments.tolerance is None else arguments.tolerance
        if arguments.tolerance is None and limit and limit < error <= _BF16_TOLERANCE and arguments.numerics == "chip":
            limit = _BF16_TOLERANCE if _rounds_matmuls(function, arrays, arguments.target) else limit
        if not error <= limit:
            raise UsageError(f"result {number} is {error:.3g} from the reference, over the tolerance of {limit:.3g}")
    if arguments.output:
        buffer = io.BytesIO()
        np.savez(buffer, *(each if each.dtype.isbuiltin == 1 else _wide(each) for each in results))
        write_output(arguments.output, buffer.getvalue())


def _as_function(
    module: ir.Module, arguments: argparse.Namespace
) -> tuple[Callable[..., object], list[Shape | np.ndarray]]:
    """Wraps a Mosaic kernel as a function, and returns its arrays. Scalar prefetch operands default to zero."""
    if not any(isinstance(value.type, ir.MemRefType) for op in walk(module) for value in op.operands):
        raise UsageError(f"{arguments.program} is no Mosaic kernel; smalti-opt --extract-kernels finds a program's")
    signature, leading = guess_signature(module.operation, None, lambda type: np.zeros(type.shape, type.dtype))
    if not signature.results:
        raise UsageError(f"the kernel in {arguments.program} has no results: it does not write to its last operand")
    shapes = [Shape(type.shape, type.dtype) for type in signature.operands]
    given = read_arrays(arguments.arrays)
    if given and len(given) != len(shapes):
        wanted = f"{plural(len(shapes), 'array')} ({' '.join(map(str, shapes))})"
        raise UsageError(f"the kernel in {arguments.program} takes {wanted}, not {len(given)}")
    return smalti.as_tpu_kernel(module, list(signature.results)), given or [*leading, *shapes[len(leading) :]]


def _filled(arrays: Sequence[Shape | np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
    """Fills each shape with random values: standard normal floats, or small integers that can serve as indices."""

    def fill(shape: Shape) -> np.ndarray:
        assert shape.dtype is not None
        if np.prod(shape.sizes, dtype=object) * 4 > _MAX_BYTES:
            raise UsageError(f"{shape} is past the limit of {_MAX_BYTES >> 30} GiB for running; report takes any size")
        if not is_integer(shape.dtype):
            return np.asarray(random.standard_normal(shape.sizes, np.float32)).astype(shape.dtype)
        end = 2 if shape.dtype.kind == "b" else min(_INTEGERS, int(ml_dtypes.iinfo(shape.dtype).max) + 1)
        return np.asarray(random.integers(end, size=shape.sizes, dtype=np.int32)).astype(shape.dtype)

    return [fill(each) if isinstance(each, Shape) else each for each in arrays]


def _leaves(tree: object) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


def _shapes(arrays: list[np.ndarray]) -> str:
    return " ".join(str(Shape(array.shape, None)) for array in arrays)


def _wide(array: np.ndarray) -> np.ndarray:
    """Widens a narrow type to 32 bits, which NumPy can compute in and store."""
    return array.astype(np.int32 if is_integer(array.dtype) else np.float32) if array.itemsize < 4 else array


def _error(result: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference, relative to the largest finite expected value.

    NaNs and infinities must be in the same places.
    """
    if is_integer(result.dtype) and is_integer(expected.dtype) and max(result.itemsize, expected.itemsize) == 8:
        exact, wanted = result.astype(object).ravel(), expected.astype(object).ravel()  # f64 would round them.
        return float(np.abs(exact - wanted).max(initial=0) / (np.abs(wanted).max(initial=0) or 1))
    ours, theirs = (_wide(each) * np.float64(1) for each in (result, expected))
    differ = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) or 1
    return float(np.abs(ours[differ] - theirs[differ]).max(initial=0) / scale)


def _tolerance(dtype: np.dtype) -> float:
    """Returns the default tolerance: a few epsilons, or only one for 8 bits or fewer, where zeros would else pass."""
    if is_integer(dtype):
        return 0
    step = float(ml_dtypes.finfo(dtype).eps)
    return max(4 * step, 1e-4) if dtype.itemsize > 1 else min(step, 0.5)


def _rounds_matmuls(function: Callable[..., object], arrays: Sequence[np.ndarray], target: Target) -> bool:
    """Returns whether a kernel has a matmul at the default precision, which rounds its operands to bf16."""
    ops = (op for kernel in smalti.lower(function, *arrays, target=target).kernels for op in walk(kernel.module))
    return any(op.name in ops_with(Trait.MATMUL) and "precision" not in op.attributes for op in ops)


def _show(results: list[np.ndarray], errors: list[float] | None) -> None:
    """Prints a row of statistics for each result."""
    headings = ["least", "mean", "greatest", "not finite"]
    if errors:
        headings.append("error")
    grid = table("result", "shape", *map(figure, headings))
    for number, result in enumerate(results):
        values = np.abs(result) if result.dtype.kind == "c" else _wide(result)
        finite = values[np.isfinite(values)].astype(np.float64)
        figures = [f"{summary(finite):.6g}" if finite.size else "-" for summary in (np.min, np.mean, np.max)]
        cells = [number, Shape(result.shape, result.dtype), *figures, values.size - finite.size]
        if errors:
            cells.append(f"{errors[number]:.2g}")
        grid.add_row(*map(text, cells))
    show(grid)
