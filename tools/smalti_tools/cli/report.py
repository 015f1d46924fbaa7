"""`smalti report`: predicts a program's cost, and writes it as text, HTML, JSON or a trace."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from jaxlib.mlir import ir

import smalti
from smalti.mosaic.custom_call import copy_module, is_sparse_core, kernel_calls, read_kernel
from smalti.mosaic.pipelines import whole_lowering
from smalti.report import Report, report
from smalti.targets import get_target
from smalti_tools.cli.programs import users_code, with_shapes
from smalti_tools.cli.shapes import parse_trips
from smalti_tools.console import write_json, write_output


def main(arguments: argparse.Namespace) -> None:
    trips = parse_trips(arguments.trips)
    with users_code(arguments):
        program, arrays = with_shapes(arguments)
        result = report(program, *arrays, target=arguments.target, trips=trips, pipeline=arguments.pipeline)
        if arguments.dump_to:
            _dump(arguments.dump_to, result, program, arrays, arguments.pipeline)
    if "-" not in (arguments.json, arguments.html, arguments.trace):
        result.show(arguments.lines)
    if arguments.json:
        write_json(arguments.json, result.to_json())
    if arguments.trace:
        write_json(arguments.trace, result.to_trace())
    if arguments.html:
        write_output(arguments.html, result.to_html().encode())
        if arguments.html != "-":
            print(f"Wrote {Path(arguments.html).resolve().as_uri()}", file=sys.stderr)


def _dump(
    folder: Path, result: Report, program: Callable[..., object] | ir.Module, arrays: list[object], pipeline: str | None
) -> None:
    """Writes the IR of each kernel after each pass, in a folder for each target."""
    from smalti.frontend.hook import run_pipeline

    for target in result.lowerings:
        module = smalti.lower(program, *arrays, target=target).module if callable(program) else program
        kernels = [(kernel.name, kernel.module) for kernel in map(read_kernel, kernel_calls(module))]
        for name, kernel in kernels or [(result.name, copy_module(module))]:
            if not is_sparse_core(kernel):
                chip = get_target(target)
                run_pipeline(kernel, chip, whole_lowering(pipeline, chip), dump_to=folder / target, name=name)
