"""Finds out whether a callable has changed since it was traced.

`jax.jit` keeps a trace for as long as the callable is the same object. smalti jits callables that the user did not, so
it has to notice when one would now compute something else.
"""

import array
import collections.abc
import contextlib
import contextvars
import dataclasses
import dis
import functools
import gc
import hashlib
import io
import logging
import random
import sys
import types
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

__all__ = ["Snapshot", "new_traces"]

_LIBRARIES = sys.stdlib_module_names | {"flax", "jax", "jaxlib", "ml_dtypes", "numpy", "smalti"}
"""Packages whose own classes and global variables are taken to be constant."""
_SCALARS = frozenset({bool, bytes, int, str, type(None)})
_CONTAINERS = frozenset({dict, frozenset, list, set, tuple})
_VARIABLE_KINDS = ("GLOBAL", "GLOBALS", "DEREF", "_NAME")
_OCCASION = jax.make_user_context(None)


def new_traces() -> contextlib.AbstractContextManager[Any]:
    """Keeps JAX from using earlier traces. It has them for kernels and loop bodies too, by the function's identity."""
    return _OCCASION(object())


class _Log(NamedTuple):
    """A list that a function only adds to. What is in it cannot change the function's result."""

    items: list[object]


class Snapshot:
    """The state of everything that some objects can reach. Two snapshots are equal if none of it has changed.

    It follows attributes, the items of containers, closures, and the global variables that a function's code names.
    It stops at jitted functions, which keep their own traces.

    For example, after `before = Snapshot(layer)` and `layer.scale = 2`, `Snapshot(layer) != before`.
    """

    def __init__(self, *roots: object) -> None:
        self._summaries: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}  # Holding each object keeps its `id` from being reused.
        pending = list(roots)
        while pending:
            value = pending.pop()
            if type(value) in _SCALARS:
                self._summaries.append((type(value), value))
            elif type(value) in (float, complex):
                self._summaries.append(repr(value))  # `==` is wrong for NaN and the two zeros.
            elif id(value) in self._seen:
                self._summaries.append(self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                summary, parts = _inspect(value)
                self._summaries.append((type(value), summary, len(parts)))
                pending += parts

    def objects(self) -> list[object]:
        """Returns the objects that were reached, except for numbers and strings."""
        return [value.items if type(value) is _Log else value for _, value in self._seen.values()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._summaries == other._summaries


def _inspect(value: Any) -> tuple[Hashable, Sequence[object]]:
    """Returns a summary of what `value` holds itself, and the objects that it refers to."""
    kind = type(value)
    if kind in _CONTAINERS:
        return None, [*value, *value.values()] if kind is dict else list(value)
    if kind is _Log:
        return id(value.items), ()
    if kind is types.FunctionType:
        return id(value), _function_parts(value)
    if issubclass(kind, type):
        return id(value), () if _is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    if issubclass(kind, types.ModuleType):
        return id(value), _module_parts(value)
    if issubclass(kind, np.ndarray | np.generic | bytearray | array.array):
        data = np.asarray(value)
        if data.dtype.hasobject:
            return data.shape, list(data.flat)
        return (data.shape, data.dtype, hashlib.sha256(data.ravel().view(np.uint8).data).digest()), ()
    if _is_constant(value):
        return id(value), ()
    if issubclass(kind, collections.abc.Iterator | random.SystemRandom):
        return object(), ()  # Its state cannot be read, so it never counts as unchanged.
    return id(value), [*_hidden_state(value), _attributes(value), *gc.get_referents(value)]


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _is_constant(value: object) -> bool:
    """Whether the object's state is of no concern. That of JAX's objects is, if they can hold a user's function."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if package == "jax":
        wraps_function = issubclass(kind, functools.partial) or "__wrapped__" in _attributes(value)
        return not (wraps_function or dataclasses.is_dataclass(kind))
    return package in ("jaxlib", "smalti") or issubclass(kind, io.IOBase | logging.Logger | types.CodeType)


def _attributes(value: object) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()


def _hidden_state(value: Any) -> list[object]:
    """Returns the state that the garbage collector does not show."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.keys(value))
    if issubclass(kind, random.Random):
        return [value.getstate()]
    if issubclass(kind, np.random.RandomState):
        return [value.get_state(legacy=False)]
    if issubclass(kind, np.random.BitGenerator):
        return [value.state]
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    return [value.get(None)] if kind is contextvars.ContextVar else []


def _module_parts(module: types.ModuleType) -> list[object]:
    variables = _attributes(module)
    if _is_library(variables.get("__name__")):
        return []
    return [value for name, value in variables.items() if not name.startswith("__")]


def _function_parts(function: types.FunctionType) -> list[object]:
    code, variables = function.__code__, function.__globals__
    captured = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            captured[name] = cell.cell_contents
    if _is_library(variables.get("__name__")):
        return [*captured.values(), vars(function).get("__wrapped__")]
    parts: list[object] = [code, function.__defaults__, function.__kwdefaults__, vars(function)]
    paths, imports = _names_in(code)
    for name, *attributes in paths:
        value = captured[name] if name in captured else variables.get(name)
        while attributes and issubclass(type(value), types.ModuleType):
            value = _attributes(value).get(attributes.pop(0))
        only_adds = attributes in (["append"], ["extend"])
        parts.append(_Log(value) if only_adds and type(value) is list else value)
    for name in imports:
        parts += sys.modules.get(name), sys.modules.get(f"{variables.get('__package__')}.{name}".rstrip("."))
    return parts


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[tuple[str, ...]], list[str]]:
    """Returns the dotted names that `code` uses from outside itself, such as `config.SCALE`, and what it imports."""
    paths: list[list[str]] = []
    imports, is_in_path = [], False
    for instruction in _instructions(code):
        opname = instruction.opname
        if opname.startswith(("LOAD_", "STORE_")) and opname.endswith(_VARIABLE_KINDS):
            paths.append([instruction.argval])
            is_in_path = True
        elif is_in_path and opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(instruction.argval)
        elif opname != "EXTENDED_ARG":
            is_in_path = False
        if opname == "IMPORT_NAME" and not _is_library(instruction.argval):
            imports.append(instruction.argval)
    return list(dict.fromkeys(map(tuple, paths))), imports


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
