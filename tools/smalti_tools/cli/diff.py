"""`smalti diff`: compares two versions of a program, and fails if the new one is wrong or over its budget."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from smalti.diffs.building import Program, diff
from smalti.diffs.stored import StoredReport, is_report, parse_report
from smalti_tools.cli import flags
from smalti_tools.cli.guarding import add_budget, read_budget, report_failures
from smalti_tools.cli.programs import (
    abstract,
    bind,
    check_arguments,
    load_function,
    names_function,
    parse_input,
    read_arrays,
    settings,
    users_code,
)
from smalti_tools.cli.shapes import parse_trips
from smalti_tools.console import UsageError, input_name, read_input, write_json, write_output, write_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help="file.py:function, package.module:function, an MLIR file, or a JSON report")
    add("new", metavar="NEW", help="the version to compare with it, in any of those forms")
    flags.add_inputs(parser)
    for side in "old", "new":
        add(f"--{side}-set", action="append", default=[], metavar="NAME=VALUE", help=f"--set for {side.upper()} alone")
    add("--new-pipeline", metavar="TEXT", help="passes for NEW, in place of those of --pipeline")
    flags.add_target(parser, systems=True, default=None)
    flags.add_data(parser)
    values = parser.add_mutually_exclusive_group().add_argument
    values("--values-at", nargs="+", metavar="ARRAY", help="compare values on these arrays, such as smaller ones")
    values("--no-values", action="store_true", help="do not run the versions")
    flags.add_seed(parser)
    flags.add_tolerance(parser)
    flags.add_lines(parser)
    flags.add_json(parser, "changes")
    flags.add_output(parser, "--markdown", "write a comment for a pull request")
    flags.add_output(parser, "--html", "write a page with both versions side by side", "diff.html")
    add_budget(parser, "OLD")


def main(arguments: argparse.Namespace) -> int:
    budget, trips = read_budget(arguments), parse_trips(arguments.trips)
    flags.protect_inputs(arguments, arguments.old, arguments.new)
    with users_code(arguments):
        programs = _load_both(arguments)
        functions = [program for program in programs if callable(program)]
        if arguments.arrays and all(isinstance(program, StoredReport) for program in programs):
            raise UsageError("two reports take no arrays")
        arrays = _arrays(functions, arguments.arrays)
        result = diff(
            *programs,
            *arrays,
            target=arguments.target,
            values=_arrays(functions, arguments.values_at) if arguments.values_at else not arguments.no_values,
            seed=arguments.seed,
            tolerance=arguments.tolerance,
            budget=budget,
            trips=trips,
            run=arguments.run,
            skew=arguments.skew,
            pipeline=arguments.pipeline,
            new_pipeline=arguments.new_pipeline,
        )
    if "-" not in flags.outputs(arguments).values():
        result.show(arguments.lines)
    if arguments.json:
        write_json(arguments.json, result.to_json())
    if arguments.markdown:
        write_output(arguments.markdown, result.to_markdown(arguments.lines).encode())
    if arguments.html:
        write_page(arguments.html, result.to_html())
    if result.values.has_failed and not result.failures:
        raise UsageError(f"cannot compare values: {result.values.details} (see --values-at and --no-values)")
    return report_failures(result.failures)


def _load_both(arguments: argparse.Namespace) -> tuple[Program, Program]:
    if arguments.old == arguments.new == "-":
        raise UsageError("only one version can come from stdin")
    if arguments.set and not (names_function(arguments.old) or names_function(arguments.new)):
        raise UsageError("--set is for a Python function, and neither version is one")
    imported = set(sys.modules)
    old = _load(arguments.old, settings(arguments.set), settings(arguments.old_set, "--old-set"))
    _forget_shadowed(set(sys.modules) - imported, arguments.new)
    return old, _load(arguments.new, settings(arguments.set), settings(arguments.new_set, "--new-set"))


def _load(name: str, shared: dict[str, object], own: dict[str, object]) -> Program:
    """Loads one version. A function gets the keywords that both versions share, and its own."""
    if names_function(name):
        return bind(load_function(name), shared | own)
    if own:
        raise UsageError(f"only a Python function takes keyword arguments, and {name} is none")
    data = read_input(name)
    return parse_report(data, input_name(name)) if is_report(data, name) else parse_input(data, name)


def _forget_shadowed(modules: set[str], new: str) -> None:
    """Forgets the old version's imports that have a namesake beside the new version's file, as in two checkouts."""
    file = new.rpartition(":")[0]
    if not file.endswith(".py"):
        return
    folder = Path(file).resolve().parent
    for name in modules:
        top = name.partition(".")[0]
        loaded = Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
        homes = folder / top, folder / f"{top}.py"
        if any(home.exists() for home in homes) and not any(map(loaded.is_relative_to, homes)):
            del sys.modules[name]


def _arrays(functions: list[Callable[..., object]], words: list[str]) -> list[object]:
    """Parses the arrays, and checks that each function takes that many."""
    arrays = read_arrays(words)
    for function in functions:
        check_arguments(function, arrays)
    return abstract(arrays)
