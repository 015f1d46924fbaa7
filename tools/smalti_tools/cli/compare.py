"""`smalti compare`: puts a profile's measured times beside the predicted ones, and calibrates a target to them."""

import argparse
import sys

from smalti.profiles import ProfileComparison, ProfileError, compare, read_profile
from smalti_tools.cli import flags
from smalti_tools.cli.programs import users_code, with_shapes
from smalti_tools.cli.shapes import parse_trips
from smalti_tools.console import UsageError, write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", metavar="PROFILE", help="a .xplane.pb, a .trace.json.gz, or the folder that jax.profiler wrote")
    add("program", nargs="?", metavar="PROGRAM", help=f"the program that was profiled: {flags.ANY_PROGRAM}")
    flags.add_inputs(parser)
    flags.add_target(parser, systems=True, default=None)
    add("--module", metavar="NAME", help="compare only this module of the profile, such as jit_step")
    flags.add_trips(parser)
    flags.add_lines(parser)
    flags.add_json(parser, "comparison")
    flags.add_output(parser, "--calibrate", "fit the cost model to the profile, and write a file for --target", None)


def main(arguments: argparse.Namespace) -> None:
    try:
        comparison = _compare(arguments)
        chip = comparison.calibrated() if arguments.calibrate else None
    except ProfileError as error:
        raise UsageError(str(error)) from None
    uses_stdout = "-" in flags.outputs(arguments).values()
    if not uses_stdout:
        comparison.show(arguments.lines)
    if arguments.json:
        write_json(arguments.json, comparison.to_json())
    if chip:
        write_json(arguments.calibrate, chip.to_json())
        before, after = comparison.median_error, comparison.on(chip).median_error
        summary = f"\n{chip}\nOn this profile, the median error goes from {before:.1%} to {after:.1%}."
        print(summary, file=sys.stderr if uses_stdout else sys.stdout)


def _compare(arguments: argparse.Namespace) -> ProfileComparison:
    profile = read_profile(arguments.profile)
    flags.protect_inputs(arguments, str(profile.path))
    options = {"target": arguments.target, "module": arguments.module}
    if arguments.program is None:
        if arguments.set or arguments.trips or arguments.pipeline:
            raise UsageError("--set, --trips and --pipeline need a PROGRAM")
        return compare(profile, **options)
    with users_code(arguments):
        program, arrays = with_shapes(arguments)
        try:
            trips = parse_trips(arguments.trips)
            return compare(profile, program, *arrays, trips=trips, pipeline=arguments.pipeline, **options)
        except ProfileError as error:  # It is no exception of the user's code.
            raise UsageError(str(error)) from None
