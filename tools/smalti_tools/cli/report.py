"""`smalti report`: predicts a program's cost, and writes it as text, HTML, JSON or a trace."""

import argparse
from collections.abc import Callable
from pathlib import Path

from jaxlib.mlir import ir

import smalti
from smalti.cost import Estimate
from smalti.cost.records import positive
from smalti.diffs.stored import parse_report
from smalti.diffs.versions import note_on_releases, this_release
from smalti.mosaic.call_site import CallSite, for_call
from smalti.mosaic.custom_call import copy_module, is_sparse_core, kernel_calls, read_kernel
from smalti.mosaic.pipelines import whole_lowering
from smalti.report import Report, report
from smalti.targets import get_target
from smalti_tools.cli import flags
from smalti_tools.cli.guarding import add_budget, read_budget, report_failures
from smalti_tools.cli.programs import users_code, with_shapes
from smalti_tools.cli.shapes import parse_trips
from smalti_tools.console import UsageError, input_name, read_input, warn, write_json, write_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program(parser)
    flags.add_target(parser, several=True, systems=True)
    flags.add_data(parser)
    add = parser.add_argument
    add("--tokens", type=_positive, metavar="N", help="the tokens in one step, for tokens a second")
    add("--price", action="append", default=[], metavar="[CHIP=]P", help="the price of one chip for an hour")
    flags.add_lines(parser)
    flags.add_json(parser, "figures")
    flags.add_output(parser, "--html", "write an HTML report", "report.html")
    flags.add_output(parser, "--trace", "write the predicted timelines as a trace for Perfetto", None)
    add("--dump-to", type=Path, metavar="FOLDER", help="write each kernel's IR after each pass")
    add("--baseline", metavar="FILE", help="an earlier report's JSON, for --max-regression")
    add_budget(parser, "--baseline")


def main(arguments: argparse.Namespace) -> int:
    budget, trips, prices = read_budget(arguments), parse_trips(arguments.trips), _prices(arguments.price)
    with users_code(arguments):
        baselines = _baselines(arguments)
        program, arrays = with_shapes(arguments)
        result = report(
            program,
            *arrays,
            target=arguments.target,
            trips=trips,
            run=arguments.run,
            skew=arguments.skew,
            pipeline=arguments.pipeline,
            tokens_per_step=arguments.tokens,
            chip_hour_price=prices,
        )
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
    return report_failures(
        [each for new in result.estimates for each in budget.failures(new, baselines.get(new.target))]
    )


def _baselines(arguments: argparse.Namespace) -> dict[str, Estimate | None]:
    """Reads the estimate of each target from --baseline."""
    if (arguments.baseline is None) != (arguments.max_regression is None):
        raise UsageError("--baseline and --max-regression need each other")
    if arguments.baseline is None:
        return {}
    flags.protect_inputs(arguments, arguments.baseline)
    stored = parse_report(read_input(arguments.baseline), input_name(arguments.baseline))
    versions = [stored.on(system.name) for system in arguments.target]
    if note := note_on_releases(versions[0].release, this_release()):
        warn(note)
    return {version.target: version.estimate for version in versions}


def _prices(words: list[str]) -> float | dict[str, float] | None:
    """Parses --price into one price for all chips, or prices by chip, or None."""
    entries = [word.rpartition("=") for word in words]
    try:
        prices = {chip.strip().lower(): _positive(price) for chip, _, price in entries}
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"--price: {error}") from None
    if len(prices) < len(entries) or ("" in prices and len(prices) > 1):
        raise UsageError("--price takes one price for all chips, or CHIP=PRICE for each")
    return prices.get("", prices or None)


def _positive(text: str) -> float:
    try:
        return positive("it", float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a positive number") from None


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
