"""The command line of `smalti`.

To add a command, give it a row in `_COMMANDS` and a module of the same name in this package. The module has
`add_arguments(parser)`, which finds the shared flags in `flags`, and `main(arguments)`, which may return a status.
"""

import argparse
import importlib
from collections.abc import Sequence

from smalti.framework import load_plugin
from smalti.framework.options import suggestion
from smalti.framework.registry import load_installed_plugins
from smalti_tools.cli.flags import check_outputs
from smalti_tools.console import ArgumentParser, ShowVersion, UsageError

_COMMANDS = {
    "check": "say whether a TPU's compiler will accept the kernels, and if not, why",
    "report": "predict time and memory, and show the slowest source lines",
    "diff": "compare two versions: their verdicts, values, and predicted time and memory",
    "run": "run the kernels on the CPU, from their IR",
    "tune": "rank block sizes, or any other keyword arguments, by predicted time",
    "compare": "put the times in a TPU profile beside the predicted ones, and calibrate to them",
    "optimize": "make the kernels faster with the same bits, and show the changes and the predicted gain",
    "targets": "list the known chips with their peak rates and memory sizes",
    "explain-layout": "draw a vector layout, such as one from a Mosaic error message",
}
_EXAMPLES = """examples:
  smalti check examples/softmax.py:softmax 'f32[4096,1024]' --target v6e --strict
  smalti report examples/softmax.py:softmax 'f32[4096,1024]' --target v5e,v6e --html report.html
  smalti diff old.py:softmax new.py:softmax 'f32[4096,1024]' --values-at 'f32[64,1024]' --max-regression 5%
  smalti run examples/softmax.py:softmax 'f32[64,256]' --reference jax.nn:softmax --checks
  smalti tune examples/softmax.py:softmax 'f32[4096,1024]' --space rows=8,64,512
  smalti explain-layout '16,{0,0},(16,128)' 'bf16[24,200]'"""


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parses the command line, and loads the plugins that it names. The result's `main` runs the command."""
    parser = ArgumentParser(
        prog="smalti",
        description="Checks, runs, compares, tunes and predicts the cost of TPU programs, without a TPU.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    commands = {
        name: subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        for name, summary in _COMMANDS.items()
    }
    name, *rest = words or ["--help"]
    if name not in commands:
        if name.startswith("-"):
            parser.parse_args([name])
        raise UsageError(f"unknown command '{name}'{suggestion(name, commands)} (there are {', '.join(commands)})")
    # Only this command's module is imported, since most load JAX, which takes a second.
    module = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
    module.add_arguments(commands[name])
    arguments, unknown = commands[name].parse_known_intermixed_args(rest)
    if unknown:
        flags = [flag for action in commands[name]._actions for flag in action.option_strings]
        hint = suggestion(unknown[0].partition("=")[0], flags)
        raise UsageError(f"{name} does not take '{unknown[0]}'{hint} (see smalti {name} --help)")
    arguments.command, arguments.main = name, module.main
    check_outputs(arguments)
    load_installed_plugins()
    for plugin in getattr(arguments, "load_pass_plugin", ()):
        load_plugin(plugin)
    if "read_target" in arguments:
        arguments.target = arguments.read_target(arguments)
    return arguments
