"""`smalti check`: says whether a TPU's compiler will accept a program's kernels."""

import argparse

import smalti
from smalti.mosaic.verdicts import VERSION
from smalti_tools.cli.programs import users_code, with_shapes
from smalti_tools.console import write_json


def main(arguments: argparse.Namespace) -> int:
    """Prints the verdict, and returns 1 if it has an error, or a risk under --strict."""
    with users_code(arguments):
        program, arrays = with_shapes(arguments)
        verdict = smalti.check(program, *arrays, target=arguments.target)
    if arguments.json != "-":
        print(verdict)
    if arguments.json:
        write_json(arguments.json, {"schema": "smalti-check", "version": VERSION} | verdict.to_json())
    failed = verdict.errors or (arguments.strict and verdict.risks)
    return 1 if failed else 0
