"""Input, output and error handling that `smalti` and `smalti-opt` share."""

import argparse
import contextlib
import io
import os
import shutil
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from smalti.framework import CompileError, PipelineError, PluginError, new_context, parse_module
from smalti.framework.locations import printable
from smalti.framework.reading import BYTECODE_MAGIC, MAX_INPUT_BYTES
from smalti.framework.running import STEP_WATCHERS
from smalti_tools.supervising import note_activity

_ADVICE = "a pass may have used an op after erasing it, or left IR that the verifier cannot read"

STEP_WATCHERS.append(lambda step: note_activity(f"in or after the pass {step.name}; {_ADVICE}"))


class UsageError(Exception):
    """An error in what the user asked for, which is printed without a traceback."""


class ArgumentParser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class ShowVersion(argparse.Action):
    """The action of --version."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:  # type: ignore[override]
        from importlib.metadata import version

        print(f"smalti {version('smalti')} (jaxlib {version('jaxlib')})")
        parser.exit()


def exit_status(program: str, command: Callable[[], int]) -> int:
    """Runs a command, and reports the failures that are not bugs without a traceback."""
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # Python has None for a stream that was closed.
    try:
        if sys.stdout is None:
            raise UsageError("stdout is closed")
        status = command()
        sys.stdout.flush()
        return status
    except CompileError as error:
        print_failure(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, PipelineError, PluginError, OSError) as error:
        print(printable(f"{program}: error: {error}"), file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1


def warn(message: str) -> None:
    """Prints a warning to stderr."""
    print(printable(f"smalti: warning: {message}"), file=sys.stderr)


def print_failure(error: CompileError) -> None:
    """Prints the diagnostics, and the traceback if a pass crashed."""
    print(error, file=sys.stderr)
    if error.__cause__ is not None:
        traceback.print_exception(error.__cause__)


def read_input(path: str) -> bytes:
    """Reads an MLIR file, or stdin for "-". It stops just past the size that the parser rejects."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(BYTECODE_MAGIC) and (problem := _trial_read(data)):
        raise UsageError(f"cannot read the bytecode in {input_name(path)}: {problem}")
    return data


def _trial_read(bytecode: bytes) -> str | None:
    """Parses bytecode in a child process, and returns what is wrong with it, if anything.

    MLIR trusts the counts and indices in bytecode. On wrong ones it may abort, or report an error and corrupt its heap.
    """
    if not hasattr(os, "fork"):
        return None
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python warns of forking with threads, but the child uses none.
        child = os.fork()
    if child == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            context = new_context()
            context.allow_unregistered_dialects = True
            parse_module(bytecode, context, deserialize=False).operation.get_asm(enable_debug_info=True)
            os._exit(0)
        except CompileError as error:
            first = error.diagnostics[0]
            where = f"{first.source}: " if first.source and first.source.file != "-" else ""
            reason = first.message.removeprefix("cannot read the bytecode: ")
            os.write(writing, (where + reason)[:1000].encode(errors="replace"))
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, encoding="utf-8", errors="replace") as pipe:
        problem = pipe.read()
    return (problem or "it is damaged") if os.waitpid(child, 0)[1] else None


def input_name(path: str) -> str:
    """Returns the name by which messages refer to an input."""
    return "<stdin>" if path == "-" else printable(path)


def write_output(path: str, content: bytes) -> None:
    """Writes a file, or stdout for "-". A file is either replaced whole or left as it was."""
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        return
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(content)  # A device or a pipe.
        else:
            _replace(Path(path).resolve(), content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_json(path: str, content: object) -> None:
    """Writes JSON to a file, or to stdout for "-"."""
    import json

    write_output(path, (json.dumps(content, indent=2, default=str) + "\n").encode())


def write_page(path: str, html: str) -> None:
    """Writes an HTML page, and prints a link to it."""
    write_output(path, html.encode())
    if path != "-":
        print(f"Wrote {Path(path).resolve().as_uri()}", file=sys.stderr)


def _replace(file: Path, content: bytes) -> None:
    """Writes a temporary file, and renames it over `file`."""
    draft = file.with_name(f".smalti-{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        if file.exists():
            file.open("ab").close()  # Renaming would get around a file's being read-only.
            shutil.copymode(file, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
