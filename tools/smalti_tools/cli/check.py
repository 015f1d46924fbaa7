"""`smalti check`: says whether a TPU's compiler will accept a program's kernels."""

import argparse
import collections

import smalti
from smalti.mosaic.verdicts import VERSION, Verdict
from smalti_tools.cli import flags
from smalti_tools.cli.programs import users_code, with_shapes
from smalti_tools.console import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program(parser, has_pipeline=False)
    flags.add_target(parser, several=True)
    parser.add_argument("--strict", action="store_true", help="also fail on risks: what the compiler may reject")
    flags.add_json(parser, "findings")


def main(arguments: argparse.Namespace) -> int:
    """Prints each target's verdict, and returns 1 if one has an error, or a risk under --strict."""
    with users_code(arguments):
        program, arrays = with_shapes(arguments)
        verdicts = [smalti.check(program, *arrays, target=chip) for chip in dict.fromkeys(arguments.target)]
    if arguments.json != "-":
        print(_as_text(verdicts))
    if arguments.json:
        write_json(arguments.json, {"schema": "smalti-check", "version": VERSION} | _as_json(verdicts))
    failed = any(verdict.errors or (arguments.strict and verdict.risks) for verdict in verdicts)
    return 1 if failed else 0


def _as_text(verdicts: list[Verdict]) -> str:
    """Lists each finding once, with its targets unless it is on all of them, and then each target's summary."""
    targets = collections.defaultdict(list)
    for verdict in verdicts:
        for finding in (*verdict.errors, *verdict.risks):
            targets[finding].append(verdict.target)
    lines = []
    for finding, names in targets.items():
        lines.append(str(finding))
        if len(names) < len(verdicts):
            lines.append(f"    on: {', '.join(names)}")
    return "\n".join([*lines, *(f"{verdict.target}: {verdict.summary}" for verdict in verdicts)])


def _as_json(verdicts: list[Verdict]) -> dict[str, object]:
    if len(verdicts) == 1:
        return verdicts[0].to_json()
    return {"ok": all(verdict.ok for verdict in verdicts), "targets": [verdict.to_json() for verdict in verdicts]}
