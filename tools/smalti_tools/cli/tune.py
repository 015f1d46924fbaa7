"""`smalti tune`: ranks values of a function's keyword arguments by predicted time."""

import argparse
import inspect
import warnings
from collections.abc import Callable

from rich.table import Column

from smalti.cost import CostWarning
from smalti.cost.highlights import assumptions, bound_of, is_one_kernel, likely_range
from smalti.cost.wording import duration, plural, size
from smalti.report.schema import seconds_range
from smalti.report.terminal import figure, show, table, text
from smalti.tuning import Ranking, tune
from smalti.tuning.records import describe
from smalti_tools.cli import flags
from smalti_tools.cli.programs import (
    abstract,
    arrays_for,
    bind,
    load_function,
    names_function,
    read_arrays,
    settings,
    users_code,
)
from smalti_tools.cli.shapes import parse_assignments, parse_candidates, parse_trips
from smalti_tools.console import UsageError, write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program(parser, "file.py:function or package.module:function")
    flags.add_target(parser, systems=True)
    add = parser.add_argument
    add("--space", action="append", default=[], metavar="NAME=A,B,...", help="a keyword argument and the values to try")
    flags.add_data(parser, can_run=False)
    add("--per", metavar="NAME", help="rank by the time per unit of this argument, such as a batch size")
    add("--top", type=flags.count, default=10, metavar="N", help="how many to list (default: %(default)s)")
    flags.add_json(parser, "ranking")


def main(arguments: argparse.Namespace) -> None:
    if not names_function(arguments.program):
        raise UsageError(f"tune needs a Python function, and {arguments.program} is not file.py:name")
    space = {name: parse_candidates(words) for name, words in parse_assignments("--space", arguments.space).items()}
    if not space or not all(space.values()):
        raise UsageError("say what to try, as in --space rows=8,64,512")
    fixed = settings(arguments.set)
    trips = parse_trips(arguments.trips)
    if arguments.per not in (None, *space):
        raise UsageError(f"--per must name one of the --space arguments, which are {', '.join(space)}")
    if both := sorted(space.keys() & fixed.keys()):
        raise UsageError(f"both --set and --space give '{both[0]}'")
    with users_code(arguments), warnings.catch_warnings():
        warnings.simplefilter("ignore", CostWarning)  # The output says the same.
        function = load_function(arguments.program)
        is_factory = _is_factory(function, [*fixed, *space])

        def make_fn(**config: object) -> object:
            return function(**fixed, **config) if is_factory else bind(function, fixed | config)

        first = {name: values[0] for name, values in space.items()}
        if is_factory:
            arrays = read_arrays(arguments.arrays)
        else:
            arrays = arrays_for(bind(function, fixed | first), arguments.arrays)
        options = {"target": arguments.target, "trips": trips, "pipeline": arguments.pipeline, "per": arguments.per}
        ranking = tune(make_fn, space, *abstract(arrays), skew=arguments.skew, **options)
    if not ranking:
        raise UsageError(f"no configuration is left: {ranking}")
    if arguments.json != "-":
        _show(ranking, arguments.top)
    if arguments.json:
        write_json(arguments.json, _as_json(ranking, arguments.target.name))


def _is_factory(function: Callable[..., object], names: list[str]) -> bool:
    """Returns whether these keywords leave no parameter for an array, so the function must return another."""
    signature = inspect.signature(function)
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError:
        return False
    return all(each.kind is not each.VAR_POSITIONAL for each in signature.parameters.values())


def _show(ranking: Ranking, top: int) -> None:
    """Prints the `top` best candidates, and why others were dropped."""
    are_kernels = all(is_one_kernel(candidate.estimate) for candidate in ranking)
    grid = table(
        figure("predicted"),
        figure("range"),
        figure("of best"),
        Column("bound by", no_wrap=True),
        figure("VMEM" if are_kernels else "HBM"),
        Column("configuration", overflow="fold"),
    )
    for candidate in ranking[:top]:
        slowdown = candidate.score / ranking.best.score if ranking.best.score else 1
        memory = candidate.vmem_bytes if are_kernels else candidate.peak_hbm_bytes
        bound = bound_of(candidate.estimate, candidate.estimate)
        times = duration(candidate.seconds), likely_range(candidate.estimate), f"{slowdown:.2f}x"
        cells = *times, bound, size(memory), describe(candidate.config)
        grid.add_row(*map(text, cells), style="bold" if candidate is ranking.best else "")
    notes = []
    if len(ranking) > top:
        notes.append(f"and {plural(len(ranking) - top, 'slower configuration')}")
    notes += [f"dropped {describe(rejection.config)}: {rejection.reason}" for rejection in ranking.rejected[:top]]
    if len(ranking.rejected) > top:
        notes.append(f"dropped {len(ranking.rejected) - top} more")
    notes += [*ranking.caveats, *assumptions(ranking.best.estimate)]
    show(grid, *(text(note, "dim") for note in notes))


def _as_json(ranking: Ranking, target: str) -> dict[str, object]:
    fields = "config", "seconds", "bound", "vmem_bytes", "peak_hbm_bytes", "score", "refined"
    return {
        "schema": "smalti-tune",
        "version": 1,
        "target": target,
        "candidates": [
            {name: getattr(each, name) for name in fields} | {"seconds_range": seconds_range(each.estimate)}
            for each in ranking
        ],
        "rejected": [{"config": each.config, "kind": each.kind, "reason": each.reason} for each in ranking.rejected],
    }
