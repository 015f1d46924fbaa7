"""Loads the program that a command works on: a Python function with its arrays, or an MLIR module."""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir

from smalti.diffs.stored import ReportError
from smalti.framework import CompileError, PipelineError, PluginError, parse_module
from smalti.framework.locations import is_users
from smalti.framework.options import suggestion
from smalti.frontend.narrowing import ADVICE, describe_overflow, distinct_elements
from smalti_tools.cli.shapes import Shape, parse_arrays, parse_assignments, parse_value
from smalti_tools.console import UsageError, input_name, read_input, warn

_MAX_MESSAGE_LINES = 8


def names_function(program: str) -> bool:
    """Returns whether the PROGRAM argument names a Python function, and not an MLIR file."""
    return program.endswith(".py") or (":" in program and not os.path.exists(program))


def load_program(arguments: argparse.Namespace) -> Callable[..., object] | ir.Module:
    """Loads the function, with the keywords of --set bound, or parses the module."""
    if names_function(arguments.program):
        return bind(load_function(arguments.program), settings(arguments.set))
    if arguments.set:
        raise UsageError(f"--set is for a Python function, and {arguments.program} is a module")
    return parse_input(read_input(arguments.program), arguments.program)


def parse_input(data: bytes, path: str) -> ir.Module:
    """Parses the module that `read_input` has read from `path`."""
    name = input_name(path)
    if path == "-":
        linecache.cache[name] = len(data), None, data.decode("utf-8-sig", "replace").split("\n"), name
    return parse_module(data, name=name)


def with_shapes(arguments: argparse.Namespace) -> tuple[Callable[..., object] | ir.Module, list[object]]:
    """Returns the program, and the arguments to trace it with if it is a function."""
    program = load_program(arguments)
    if arguments.arrays and not callable(program):
        raise UsageError(f"{arguments.program} is a module, which has its shapes already")
    if not callable(program):
        return program, []
    return program, abstract(arrays_for(program, arguments.arrays))


def settings(words: list[str], flag: str = "--set") -> dict[str, object]:
    """Returns the keyword arguments that the NAME=VALUE words of a flag give."""
    return {name: parse_value(text) for name, text in parse_assignments(flag, words).items()}


def bind(function: Callable[..., object], keywords: dict[str, object]) -> Callable[..., object]:
    """Binds keyword arguments to a function, and keeps its name."""
    if not keywords:
        return function
    bound = functools.partial(function, **keywords)
    vars(bound)["__name__"] = getattr(function, "__name__", "function")
    return bound


def load_function(reference: str) -> Callable[..., object]:
    """Imports `file.py:name` or `package.module:name`. The name may have dots."""
    if reference.endswith(".py"):
        home, name = reference, ""
    else:
        home, _, name = reference.rpartition(":")
    found: Any = _import_file(Path(home)) if home.endswith(".py") else _import_module(home)
    for part in name.split("."):
        if not hasattr(found, part):
            own = [key for key, value in vars(found).items() if getattr(value, "__module__", 0) == found.__name__]
            problem = f"{home} has no '{name}'{suggestion(part, own)}" if name else f"name a function: {home}:NAME"
            raise UsageError(f"{problem} (it defines {', '.join(own[:12]) or 'no function'})")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{reference} is not a function")
    return found


def read_arrays(words: list[str]) -> list[Shape | np.ndarray]:
    """Parses the arrays, and gives each the type that it will have in JAX."""
    return [_narrowed(array, number) for number, array in enumerate(parse_arrays(words), 1)]


def _narrowed(array: Shape | np.ndarray, number: int) -> Shape | np.ndarray:
    """Rejects a 64-bit array whose values do not fit in 32 bits, and warns if they are only rounded."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    if isinstance(array, Shape):
        raise UsageError(f"JAX would make {array} a {Shape(array.sizes, dtype)}, {ADVICE}")
    name = f"array {number}, {Shape(array.shape, array.dtype)},"
    if problem := describe_overflow(array):
        raise UsageError(f"{name} would be cut: {problem}")
    given = distinct_elements(array)
    held = given.astype(dtype)
    if not np.array_equal(held, given, equal_nan=True):
        warn(f"{name} is rounded to {Shape(array.shape, dtype)}, {ADVICE}")
    return np.broadcast_to(held, array.shape)


def arrays_for(function: Callable[..., object], words: list[str]) -> list[Shape | np.ndarray]:
    """Parses the arrays, and checks that the function takes that many."""
    arrays = read_arrays(words)
    check_arguments(function, arrays)
    return arrays


def check_arguments(function: Callable[..., object], arrays: list[Shape | np.ndarray]) -> None:
    """Rejects arrays or keywords that the function does not take."""
    original, keywords = function, {}
    if isinstance(function, functools.partial):
        original, keywords = function.func, function.keywords
    try:
        signature = inspect.signature(original)
    except ValueError:  # It is written in C.
        return
    try:
        signature.bind(*getattr(function, "args", ()), *arrays, **keywords)
    except TypeError as error:
        name = getattr(function, "__name__", "the function")
        hint = next((suggestion(key, signature.parameters) for key in keywords if key not in signature.parameters), "")
        advice = hint or "; give a shape such as 'f32[8,128]' for each array, and --set NAME=VALUE for the rest"
        raise UsageError(f"{name}({', '.join(signature.parameters)}): {error}{advice}") from None


def abstract(arrays: list[Shape | np.ndarray]) -> list[object]:
    """Converts each `Shape` to a `jax.ShapeDtypeStruct`, and leaves arrays as they are."""
    return [jax.ShapeDtypeStruct(each.sizes, each.dtype) if isinstance(each, Shape) else each for each in arrays]


@contextlib.contextmanager
def users_code(arguments: argparse.Namespace, *, prints_to_stdout: bool = False) -> Iterator[None]:
    """Turns an exception in the user's code into a short message at their line, and sends their prints to stderr."""
    try:
        with contextlib.redirect_stdout(sys.stdout if prints_to_stdout else sys.stderr):
            yield
    except (UsageError, CompileError, PipelineError, PluginError, BrokenPipeError):
        raise
    except ReportError as error:
        raise UsageError(str(error)) from None
    except (Exception, SystemExit) as error:
        if arguments.traceback:
            traceback.print_exception(error)
        hint = "" if arguments.traceback else " (--traceback shows more)"
        if "number of devices" in str(error).lower():
            hint = " (--devices sets how many there are)"
        raise UsageError(_describe(error) + hint) from None


def _describe(error: BaseException) -> str:
    """Formats an exception, after the innermost line of the user's own code."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    frames = [(file, line) for file, line in frames if is_users(file) and not _is_library(file)]
    where = "{}:{}: ".format(*frames[-1]) if frames else ""
    lines = str(error).strip().split("\n")
    return f"{where}{type(error).__name__}: " + "\n".join(line[:600] for line in lines[:_MAX_MESSAGE_LINES])


def _is_library(file: str) -> bool:
    homes = os.path.dirname(os.__file__), str(Path(__file__).parents[1])
    return file.startswith(("<", *homes)) or any(
        part in ("site-packages", "smalti_passes") for part in Path(file).parts
    )


def _import_file(file: Path) -> ModuleType:
    """Imports a file as `python file.py` would, but not as `__main__`. A file that is already loaded is reused."""
    if not file.is_file():
        raise UsageError(f"cannot read {file}: {'it is not a file' if file.exists() else 'no such file'}")
    path = str(file.resolve())
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == path:
            return module
    name = file.stem.replace(".", "_")
    while name in sys.modules or name == "__main__":
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, os.path.dirname(path))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"cannot find '{name}': a function is file.py:name or package.module:name")
    sys.path.append(os.getcwd())
    return importlib.import_module(name)
