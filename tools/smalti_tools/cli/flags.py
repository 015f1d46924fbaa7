"""The flags that several commands share. A command's `add_arguments` calls those that it needs."""

import argparse
import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Collection

from smalti.framework.options import suggestion
from smalti.targets import DEFAULT_TARGET, TARGETS, System, get_system
from smalti.targets.calibrated import load_target, names_file
from smalti.targets.gpus import DEVICES
from smalti_tools.console import UsageError

ANY_PROGRAM = "file.py:function, package.module:function, or a Mosaic, StableHLO or HLO file ('-' is stdin)"


def add_program(parser: argparse.ArgumentParser, what: str = ANY_PROGRAM, has_pipeline: bool = True) -> None:
    """Adds the arguments that name a program and its inputs, which `programs.with_shapes` reads."""
    parser.add_argument("program", metavar="PROGRAM", help=what)
    add_inputs(parser, has_pipeline)


def add_inputs(parser: argparse.ArgumentParser, has_pipeline: bool = True) -> None:
    """Adds the arrays and the flags that go with a program, for a command that names its programs in its own way."""
    add = parser.add_argument
    add(
        "arrays",
        nargs="*",
        metavar="ARRAY",
        help="one for each argument: a shape such as 'bf16[1024,512]', values such as 'i32[2]=3,5', or a .npy file",
    )
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a keyword argument for the function")
    if has_pipeline:
        add("--pipeline", metavar="TEXT", help="passes to run on each kernel first; smalti adds the rest")
    add("--devices", metavar="N", help="how many devices the function sees (default: SMALTI_DEVICES, or 1)")
    add_plugins(parser)
    add("--traceback", action="store_true", help="if the function raises an exception, show the full traceback")


def add_plugins(parser: argparse.ArgumentParser) -> None:
    description = "load a .py file that defines passes, rules or targets"
    parser.add_argument("--load-pass-plugin", action="append", default=[], metavar="FILE", help=description)


def add_target(
    parser: argparse.ArgumentParser,
    *,
    several: bool = False,
    systems: bool = False,
    default: str | None = DEFAULT_TARGET,
) -> None:
    """Adds --target. The command gets a `Target`, or with `systems` a `System`; or with `several` a list of them.

    `systems` also allows GPUs, and adds --slices and --topology. Without the flag or a `default`, it gets None or [].
    """
    add = parser.add_argument
    choices = ", ".join([*TARGETS, "a file from `smalti compare`"])
    if systems:
        choices += ", a GPU from `smalti targets`"
    description = f"one or more of {choices}; or all" if several else f"one of {choices}"
    if default:
        description += f" (default: {default})"
    add("-t", "--target", action="append", metavar="NAME,..." if several else "NAME", help=description)
    if systems:
        slices = "how many TPU slices the devices are in; --target 4xv5e is short for this"
        add("--slices", type=count, metavar="N", help=slices)
        topology = "the number of chips along each axis of a slice; --target v5e:16x16 is short for this"
        add("--topology", metavar="AxB", help=topology)
    parser.set_defaults(read_target=functools.partial(_read_target, several=several, systems=systems, default=default))


def add_trips(parser: argparse.ArgumentParser) -> None:
    """Adds --trips, which `shapes.parse_trips` reads."""
    description = "the trip count of the loop at FILE:LINE, or of every loop whose count is unknown"
    parser.add_argument("--trips", action="append", default=[], metavar="[FILE:LINE=]COUNT", help=description)


def add_data(parser: argparse.ArgumentParser, can_run: bool = True) -> None:
    """Adds the flags that say what a program's data does to its cost: --trips, --skew and perhaps --run."""
    add_trips(parser)
    skew = "how many times its share of the rows a router's busiest group gets (default: 1)"
    parser.add_argument("--skew", type=at_least(1), default=1, metavar="X", help=skew)
    if can_run:
        parser.add_argument("--run", action="store_true", help="execute the program once, and cost that run")


def add_seed(parser: argparse.ArgumentParser) -> None:
    description = "the random seed for arrays that are given as shapes (default: %(default)s)"
    parser.add_argument("--seed", type=count, default=0, help=description)


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    description = "the error to allow, relative to the largest expected value (default: depends on the element type)"
    parser.add_argument("--tolerance", type=at_least(0), metavar="T", help=description)


def add_lines(parser: argparse.ArgumentParser) -> None:
    description = "how many rows to show in each table (default: %(default)s)"
    parser.add_argument("--lines", type=count, default=8, metavar="N", help=description)


def add_json(parser: argparse.ArgumentParser, what: str) -> None:
    add_output(parser, "--json", f"write the {what} as JSON")


def add_output(parser: argparse.ArgumentParser, flag: str, description: str, default: str | None = "-") -> None:
    """Adds a flag that names a file to write, where "-" is stdout. With a `default`, the name may be left out."""
    if default is None:
        action = parser.add_argument(flag, type=_output, metavar="FILE", help=description)
    else:
        description += f" (default: {'to stdout' if default == '-' else default})"
        action = parser.add_argument(flag, nargs="?", type=_output, const=default, metavar="FILE", help=description)
    parser.set_defaults(outputs=[*(parser.get_default("outputs") or ()), action.dest])


def outputs(arguments: argparse.Namespace) -> dict[str, str]:
    """Returns the file that each flag of `add_output` names, for those that were given."""
    paths = {name: getattr(arguments, name) for name in getattr(arguments, "outputs", ())}
    return {name: path for name, path in paths.items() if path is not None}


def check_outputs(arguments: argparse.Namespace) -> None:
    """Rejects two flags that write to one file."""
    for (one, path), (other, other_path) in itertools.combinations(outputs(arguments).items(), 2):
        if path == other_path:
            raise UsageError(f"--{one} and --{other} cannot write to the same place")


def protect_inputs(arguments: argparse.Namespace, *inputs: str) -> None:
    """Rejects a flag that would write over one of these input files."""
    for (name, path), read in itertools.product(outputs(arguments).items(), inputs):
        if os.path.isfile(path) and os.path.isfile(read) and os.path.samefile(path, read):
            raise UsageError(f"--{name} would replace the input {read}")


def count(text: str) -> int:
    """Parses a whole number, as the `type` of a flag."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def at_least(least: float) -> Callable[[str], float]:
    """Returns the `type` of a flag that takes a finite number of `least` or more."""

    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= float(text) < math.inf:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a number of {least} or more")

    return number


def _read_target(arguments: argparse.Namespace, *, several: bool, systems: bool, default: str | None) -> object:
    """Looks up what --target names. This waits until plugins are loaded, since they may define targets."""
    given = arguments.target or ([default] if default else [])
    names: list[str] = []
    for text in given if several else given[-1:]:
        if text == "all":
            names += TARGETS
        else:
            names += [text] if os.path.isfile(text) else text.split(",")
    if systems and not names and (arguments.slices is not None or arguments.topology):
        raise UsageError("--slices and --topology need a --target")
    if len(names) > 1 and not several:
        raise UsageError(f"{arguments.command} takes one target, not '{given[-1]}'")
    found = [_wired_system(name, arguments) if systems else _system(name, TARGETS).chip for name in names]
    return found if several else next(iter(found), None)


def _system(text: str, names: Collection[str]) -> System:
    """Looks up a target such as "v5e" or "4xv5e:16x16", whose chip must be one of `names`, or reads its file."""
    spelled = text if text in names else text.strip().lower()
    name = re.sub(r"^\d+x(?=[^:])|:.*", "", spelled)
    if name not in names and spelled not in names and not names_file(text):
        raise UsageError(f"unknown target '{text}'{suggestion(name, names)} (there are {', '.join(names)})")
    try:
        return get_system(load_target(text) if names_file(text) else spelled)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _wired_system(text: str, arguments: argparse.Namespace) -> System:
    """Looks up a TPU or a GPU, and applies --slices and --topology."""
    system = _system(text, [*TARGETS, *DEVICES])
    slices = system.slices if arguments.slices is None else arguments.slices
    try:
        return System(system.chip, slices, arguments.topology or system.topology)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _output(path: str) -> str:
    """Validates an output path. The file name is optional after its flag, so another argument can be taken for it."""
    if re.search(r"^$|^\w+\[|\.(py|mlir|npy)$|\.py:", path):
        raise argparse.ArgumentTypeError(f"took '{path}' as the file to write; put the flag last, or name a file")
    return path
