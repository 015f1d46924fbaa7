"""The command line of `smalti`."""

import argparse
import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from smalti.framework import load_plugin
from smalti.framework.options import suggestion
from smalti.framework.registry import load_installed_plugins
from smalti.targets import DEFAULT_TARGET, TARGETS, System, get_system
from smalti.targets.gpus import DEVICES
from smalti_tools.console import ArgumentParser, ShowVersion, UsageError

_COMMANDS = {
    "check": "say whether a TPU's compiler will accept the kernels, and if not, why",
    "report": "predict time and memory, and show the slowest source lines",
    "run": "run the kernels on the CPU, from their IR",
    "tune": "rank block sizes, or any other keyword arguments, by predicted time",
    "targets": "list the known chips with their peak rates and memory sizes",
    "explain-layout": "draw a vector layout, such as one from a Mosaic error message",
}
_ANY_PROGRAM = "file.py:function, package.module:function, or a Mosaic or StableHLO file ('-' is stdin)"
_EXAMPLES = """examples:
  smalti check examples/softmax.py:softmax 'f32[4096,1024]' --target v6e --strict
  smalti report examples/softmax.py:softmax 'f32[4096,1024]' --target v5e,v6e --html report.html
  smalti run examples/softmax.py:softmax 'f32[64,256]' --reference jax.nn:softmax --checks
  smalti tune examples/softmax.py:softmax 'f32[4096,1024]' --space rows=8,64,512
  smalti explain-layout '16,{0,0},(16,128)' 'bf16[24,200]'"""


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parses the command line, and loads the plugins that it names."""
    parser = ArgumentParser(
        prog="smalti",
        description="Checks, runs, tunes and predicts the cost of TPU programs, without a TPU.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    commands = {
        name: subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        for name, summary in _COMMANDS.items()
    }
    _add_check(commands["check"])
    _add_report(commands["report"])
    _add_run(commands["run"])
    _add_tune(commands["tune"])
    _add_explain_layout(commands["explain-layout"])
    commands["targets"].add_argument("--json", action="store_true", help="print every property of each chip, as JSON")
    _add_plugins(commands["targets"])

    name, *rest = words or ["--help"]
    if name not in commands:
        if name.startswith("-"):
            parser.parse_args([name])
        raise UsageError(f"unknown command '{name}'{suggestion(name, commands)} (there are {', '.join(commands)})")
    arguments, unknown = commands[name].parse_known_intermixed_args(rest)
    if unknown:
        flags = [flag for action in commands[name]._actions for flag in action.option_strings]
        hint = suggestion(unknown[0].partition("=")[0], flags)
        raise UsageError(f"{name} does not take '{unknown[0]}'{hint} (see smalti {name} --help)")
    arguments.command = name
    load_installed_plugins()
    for plugin in getattr(arguments, "load_pass_plugin", ()):
        load_plugin(plugin)
    if name in ("check", "run"):
        arguments.target = _system(arguments.target, TARGETS).chip.name
    if name == "tune":
        arguments.target = _system_name(arguments.target, arguments)
    if name == "report":
        names: list[str] = []
        for text in arguments.target or [DEFAULT_TARGET]:
            names += TARGETS if text == "all" else text.split(",")
        arguments.target = [_system_name(text, arguments) for text in names]
        for one, other in itertools.combinations(("json", "html", "trace"), 2):
            if getattr(arguments, one) is not None and getattr(arguments, one) == getattr(arguments, other):
                raise UsageError(f"--{one} and --{other} cannot write to the same place")
    return arguments


def _add_program(parser: argparse.ArgumentParser, what: str, has_pipeline: bool = True) -> None:
    """Adds the arguments that name a program and its inputs."""
    add = parser.add_argument
    add("program", metavar="PROGRAM", help=what)
    add(
        "arrays",
        nargs="*",
        metavar="ARRAY",
        help="one for each argument: a shape such as 'bf16[1024,512]', values such as 'i32[2]=3,5', or a .npy file",
    )
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a keyword argument for the function")
    if has_pipeline:
        add("--pipeline", metavar="TEXT", help="passes to run on each kernel first; smalti adds the rest")
    _add_plugins(parser)
    add("--traceback", action="store_true", help="if the function raises an exception, show the full traceback")


def _add_plugins(parser: argparse.ArgumentParser) -> None:
    description = "load a .py file that defines passes, rules or targets"
    parser.add_argument("--load-pass-plugin", action="append", default=[], metavar="FILE", help=description)


def _add_target(parser: argparse.ArgumentParser) -> None:
    names = f"the chip: {', '.join(TARGETS)} (default: %(default)s)"
    parser.add_argument("-t", "--target", default=DEFAULT_TARGET, help=names)


def _add_wiring(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--slices",
        type=_count,
        metavar="N",
        help="how many TPU slices the devices are in; --target 4xv5e is short for this",
    )
    add(
        "--topology",
        metavar="AxB",
        help="the number of chips along each axis of a slice; --target v5e:16x16 is short for this",
    )


def _add_trips(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trips",
        action="append",
        default=[],
        metavar="[FILE:LINE=]COUNT",
        help="the trip count of the loop at FILE:LINE, or of every loop whose count is unknown",
    )


def _add_json(parser: argparse.ArgumentParser, what: str) -> None:
    description = f"write the {what} as JSON (default: to stdout)"
    parser.add_argument("--json", nargs="?", type=_output, const="-", metavar="FILE", help=description)


def _add_check(parser: argparse.ArgumentParser) -> None:
    _add_program(parser, _ANY_PROGRAM, has_pipeline=False)
    _add_target(parser)
    parser.add_argument("--strict", action="store_true", help="also fail on risks: what the compiler may reject")
    _add_json(parser, "findings")


def _add_report(parser: argparse.ArgumentParser) -> None:
    _add_program(parser, _ANY_PROGRAM)
    add = parser.add_argument
    add(
        "-t",
        "--target",
        action="append",
        metavar="NAME,...",
        help=f"one or more of {', '.join(TARGETS)}, or all, or a GPU from `smalti targets` (default: {DEFAULT_TARGET})",
    )
    add(
        "--lines",
        type=_count,
        default=8,
        metavar="N",
        help="how many rows to show in each table (default: %(default)s)",
    )
    _add_json(parser, "figures")
    add(
        "--html",
        nargs="?",
        type=_output,
        const="report.html",
        metavar="FILE",
        help="write an HTML report (default: report.html)",
    )
    add("--trace", type=_output, metavar="FILE", help="write the predicted timelines as a trace for Perfetto")
    _add_wiring(parser)
    add("--dump-to", type=Path, metavar="FOLDER", help="write each kernel's IR after each pass")
    _add_trips(parser)


def _add_run(parser: argparse.ArgumentParser) -> None:
    _add_program(parser, "file.py:function, package.module:function, or a Mosaic file ('-' is stdin)")
    _add_target(parser)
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
    add(
        "--seed",
        type=_count,
        default=0,
        help="the random seed for arrays that are given as shapes (default: %(default)s)",
    )
    add("--reference", metavar="FUNCTION", help="fail unless the results are close to this function's")
    add(
        "--tolerance",
        type=float,
        metavar="T",
        help="the error to allow, relative to the largest reference value (default: depends on the element type)",
    )
    add("-o", dest="output", metavar="FILE", help="write the results to a .npz file")


def _add_tune(parser: argparse.ArgumentParser) -> None:
    _add_program(parser, "file.py:function or package.module:function")
    _add_target(parser)
    add = parser.add_argument
    add("--space", action="append", default=[], metavar="NAME=A,B,...", help="a keyword argument and the values to try")
    _add_trips(parser)
    _add_wiring(parser)
    add("--per", metavar="NAME", help="rank by the time per unit of this argument, such as a batch size")
    add("--top", type=_count, default=10, metavar="N", help="how many configurations to list (default: %(default)s)")
    _add_json(parser, "ranking")


def _add_explain_layout(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("layout", metavar="LAYOUT", help="such as '32,{0,0},(8,128)', or a whole error message that contains layouts")
    add("shape", nargs="*", metavar="SHAPE", help="such as 'f32[16,200]', 16x200 or 'vector<16x200xf32>'")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _system(text: str, names: Collection[str]) -> System:
    """Looks up a target such as "v5e" or "4xv5e:16x16", whose chip must be one of `names`."""
    spelled = text if text in names else text.strip().lower()
    name = re.sub(r"^\d+x(?=[^:])|:.*", "", spelled)
    if name not in names and spelled not in names:
        raise UsageError(f"unknown target '{text}'{suggestion(name, names)} (there are {', '.join(names)})")
    try:
        return get_system(spelled)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _system_name(text: str, arguments: argparse.Namespace) -> str:
    """Returns the full name of a target, with --slices and --topology applied."""
    system = _system(text, [*TARGETS, *DEVICES])
    slices = system.slices if arguments.slices is None else arguments.slices
    try:
        return System(system.chip, slices, arguments.topology or system.topology).name
    except ValueError as error:
        raise UsageError(str(error)) from None


def _output(path: str) -> str:
    """Validates an output path. The file name is optional after its flag, so another argument can be taken for it."""
    if re.search(r"^$|^\w+\[|\.(py|mlir|npy)$|\.py:", path):
        raise argparse.ArgumentTypeError(f"took '{path}' as the file to write; put the flag last, or name a file")
    return path
