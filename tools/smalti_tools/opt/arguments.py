"""The command line of `smalti-opt`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from smalti.framework import Pipeline, load_plugin
from smalti.framework.options import BOOLEANS, REQUIRED, describe, format_value, options_of, suggestion
from smalti.framework.pipeline import is_known
from smalti.framework.registry import NATIVE_PASSES, registered
from smalti.framework.syntax import NAME
from smalti_tools.console import ArgumentParser, ShowVersion, UsageError

_BOOLEAN_FLAGS = {
    "--emit-bytecode": "write bytecode instead of text",
    "--split-input-file": "treat each part between '// -----' lines as a file of its own",
    "--verify-diagnostics": "check the diagnostics against the input's expected-error comments and the like",
    "--verify-execution": "run the kernel after each pass, and fail at the first pass that changes its results",
    "--allow-unregistered-dialect": "accept ops of unknown dialects",
    "--dump-pass-pipeline": "print the expanded pipeline",
    "--list-passes": "list the passes and named pipelines with their options, and exit",
    "--run-reproducer": "run the pipeline that is recorded in the input",
    "--mlir-pass-pipeline-local-reproducer": "keep only the failing pass in the reproducer, with the IR just before it",
    "--mlir-print-ir-before-all": "print the IR before each pass",
    "--mlir-print-ir-after-all": "print the IR after each pass",
    "--mlir-print-ir-after-change": "print the IR only after passes that change it",
    "--mlir-print-ir-after-failure": "print the IR after a pass that fails",
    "--mlir-print-op-generic": "print ops in the generic form",
    "--mlir-print-debuginfo": "print locations",
    "--mlir-print-local-scope": "print locations and attributes in place, without aliases",
    "--mlir-pass-statistics": "print what each pass counted, and the number of ops before and after it",
    "--mlir-timing": "print the time that each pass takes",
    "--verify-each": "verify the IR after each pass (the default); with =false, only after the last",
    "--mlir-disable-threading": "accepted as in mlir-opt, with no effect: passes always run on one thread",
    "--mlir-print-ir-module-scope": "accepted as in mlir-opt, with no effect: dumps always show the whole module",
}


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parses the flags and loads the plugins. The result's `pipeline` is what the flags ask to run."""
    parser = _parser()
    flags = [flag for action in parser._actions for flag in action.option_strings]
    own = []
    passes = []
    booleans = {"--verify-each": True}
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        flag = f"-{name}" if len(name) == 1 else f"--{name}"
        if not word.startswith("-") or not name:
            own.append(word)
        elif flag in _BOOLEAN_FLAGS and value.lower() in BOOLEANS:
            booleans[flag] = BOOLEANS[value.lower()]
        elif flag in flags:
            own.append(flag + equals + value)
        else:
            passes.append((name, value))
    arguments = parser.parse_args([flag for flag, on in booleans.items() if on] + own)
    if arguments.mlir_pass_pipeline_local_reproducer and not arguments.reproducer:
        raise UsageError("--mlir-pass-pipeline-local-reproducer needs --mlir-pass-pipeline-crash-reproducer=FILE")
    if arguments.emit_bytecode and arguments.split_input_file:
        raise UsageError("--emit-bytecode writes one module, so it cannot be used with --split-input-file")
    if arguments.verify_execution and not arguments.verify_each:
        raise UsageError("--verify-execution runs only IR that verifies, so it cannot be used with --verify-each=false")
    if bool(passes) + (arguments.pass_pipeline is not None) + arguments.run_reproducer > 1:
        raise UsageError("give only one of: flags that name passes, --pass-pipeline, --run-reproducer")
    for plugin in arguments.load_pass_plugin:
        load_plugin(plugin)
    pieces = [_named_by_flag(name, options, flags) for name, options in passes]
    arguments.pipeline = Pipeline.parse(arguments.pass_pipeline or "", *pieces)
    return arguments


def pass_listing() -> str:
    """Returns the text of --list-passes."""
    sections: dict[str, list[str]] = {"pass": [], "pipeline": []}
    for name, entry in registered().items():
        sections[entry.kind].append(f"  --{name:<30} {entry.summary}")
        for key, option in options_of(entry.factory).items():
            default = "" if option.default in (None, ()) else f"  (default: {format_value(option.default)})"
            remark = "  (required)" if option.default is REQUIRED else default
            sections[entry.kind].append(f"        {key}=<{describe(option.type)}>{remark}")
    native = [f"  --{name:<30} {summary}" for name, summary in NATIVE_PASSES.items()]
    return "\n".join(["Passes:", *sections["pass"], "Pipelines:", *sections["pipeline"], "MLIR's own passes:", *native])


def _named_by_flag(name: str, options: str, flags: Sequence[str]) -> Pipeline:
    """Returns the pipeline for a flag such as `--cse`, or raises UsageError with a suggestion."""
    if not NAME.fullmatch(name):
        hint = "; a flag gives options as --PASS='option=value ...'" if "{" in name else ""
        raise UsageError(f"unknown flag or pass '--{name}'{hint}")
    if not is_known(name):
        known = [*flags, *(f"--{known}" for known in (*registered(), *NATIVE_PASSES))]
        raise UsageError(f"unknown flag or pass '--{name}'{suggestion(f'--{name}', known)}")
    return Pipeline.parse(f"{name}{{{options}}}")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="smalti-opt",
        usage="%(prog)s [input] [flags] [--PASS[='option=value ...'] ...]",
        description="Runs passes on an MLIR module. Passes run in the order given. Flags take one dash or two.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", nargs="?", default="-", help="a text or bytecode file (default: stdin)")
    add("-o", dest="output", default="-", metavar="FILE", help="where to write the result (default: stdout)")
    add("--pass-pipeline", "-p", metavar="TEXT", help="such as 'builtin.module(cse,func.func(canonicalize))'")
    add(
        "--load-pass-plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="load a .py file that defines passes, rules or targets",
    )
    for flag, description in _BOOLEAN_FLAGS.items():
        add(flag, action="store_true", help=description)
    for when in ("before", "after"):
        add(
            f"--mlir-print-ir-{when}",
            action="extend",
            type=lambda names: names.split(","),
            default=[],
            metavar="PASS,...",
            help=f"print the IR {when} these passes",
        )
    add("--mlir-print-ir-tree-dir", type=Path, metavar="FOLDER", help="print the IR to files instead of stderr")
    add(
        "--mlir-pass-pipeline-crash-reproducer",
        dest="reproducer",
        metavar="FILE",
        help="on failure, write a file for --run-reproducer",
    )
    add("--version", action=ShowVersion, nargs=0, help="print the version and exit")
    return parser
