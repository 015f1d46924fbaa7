"""`smalti report`: predicts a program's cost, and writes it as text, HTML, JSON or a trace."""

import argparse
from collections.abc import Callable
from pathlib import Path

from jaxlib.mlir import ir

import smalti
from smalti.mosaic.call_site import CallSite, for_call
from smalti.mosaic.custom_call import copy_module, is_sparse_core, kernel_calls, read_kernel
from smalti.mosaic.pipelines import whole_lowering
from smalti.report import Report, report
from smalti.targets import get_target
from smalti_tools.cli import flags
from smalti_tools.cli.programs import users_code, with_shapes
from smalti_tools.cli.shapes import parse_trips
from smalti_tools.console import write_json, write_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program(parser)
    flags.add_target(parser, several=True, systems=True)
    flags.add_trips(parser)
    flags.add_lines(parser)
    flags.add_json(parser, "figures")
    flags.add_output(parser, "--html", "write an HTML report", "report.html")
    flags.add_output(parser, "--trace", "write the predicted timelines as a trace for Perfetto", None)
    parser.add_argument("--dump-to", type=Path, metavar="FOLDER", help="write each kernel's IR after each pass")


def main(arguments: argparse.Namespace) -> None:
    trips = parse_trips(arguments.trips)
    with users_code(arguments):
        program, arrays = with_shapes(arguments)
        result = report(program, *arrays, target=arguments.target, trips=trips, pipeline=arguments.pipeline)
        if arguments.dump_to:
            _dump(arguments, result, program, arrays)
    if "-" not in flags.outputs(arguments).values():
        result.show(arguments.lines)
    if arguments.json:
        write_json(arguments.json, result.to_json())
    if arguments.trace:
        write_json(arguments.trace, result.to_trace())
    if arguments.html:
        write_page(arguments.html, result.to_html())


def _dump(
    arguments: argparse.Namespace, result: Report, program: Callable[..., object] | ir.Module, arrays: list[object]
) -> None:
    """Writes the IR of each kernel after each pass, in a folder for each target."""
    from smalti.frontend.hook import run_pipeline

    for system, estimate in zip(dict.fromkeys(arguments.target), result.estimates, strict=True):
        if not estimate.kernels:
            continue
        chip, folder = get_target(system), arguments.dump_to / estimate.target
        module = smalti.lower(program, *arrays, target=chip).module if callable(program) else program
        kernels = [(each.name, each.module, CallSite.of(each)) for each in map(read_kernel, kernel_calls(module))]
        for name, kernel, site in kernels or [(result.name, copy_module(module), CallSite())]:
            if not is_sparse_core(kernel):
                pipeline = for_call(whole_lowering(arguments.pipeline, chip), site)
                run_pipeline(kernel, chip, pipeline, dump_to=folder, name=name)
