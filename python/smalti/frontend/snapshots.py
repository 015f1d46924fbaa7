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
import itertools
import logging
import operator
import random
import sys
import types
import weakref
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

__all__ = ["Snapshot", "new_traces"]

_LIBRARIES = sys.stdlib_module_names | {"flax", "jax", "jaxlib", "ml_dtypes", "numpy", "smalti"}
"""Packages whose own classes and global variables are taken to be constant."""
_SCALARS = frozenset({bool, bytes, int, str, type(None)})
_CONTAINERS = frozenset({frozenset, list, set, tuple})
_ARRAYS = (np.ndarray, np.generic, bytearray, array.array)
_WITH_HIDDEN_STATE = (random.Random, np.random.RandomState, np.random.BitGenerator, weakref.ref, contextvars.ContextVar)
_VARIABLE_KINDS = ("GLOBAL", "GLOBALS", "DEREF", "_NAME")
_CACHE_KEY = jax.make_user_context(None)


def new_traces() -> contextlib.AbstractContextManager[object]:
    """Keeps JAX from using earlier traces. It has them for kernels and loop bodies too, by the function's identity."""
    return _CACHE_KEY(object())


class _Log(NamedTuple):
    """A list that a function only adds to. What is in it cannot change the function's result."""

    items: list[object]


class _References:
    """The places that a snapshot has read, in a form that a few loops in C can read again.

    If each place still holds the very same object, then a new snapshot would visit the same objects.
    """

    _SEPARATOR = (object(),)

    def __init__(self) -> None:
        self.collections: list[Collection[object]] = []
        """Lists, sets, and live views of the keys or values of dictionaries."""
        self.others: list[tuple[object, Hashable, Sequence[object]]] = []
        """Objects that must be inspected again, such as NumPy arrays, each with what `_inspect` has returned."""
        self._holders: list[object] = []
        self._tables: list[dict] = []
        self._names: list[str] = []

    def add_holder(self, holder: object) -> None:
        """Adds an object whose references the garbage collector shows."""
        self._holders += holder, self._SEPARATOR

    def look_up(self, table: dict, name: str) -> object:
        """Returns a variable's value, or None, and adds the variable."""
        self._tables.append(table)
        self._names.append(name)
        return dict.get(table, name)

    def record(self) -> None:
        self._lengths, self._objects = self._read()

    def are_the_same(self) -> bool:
        lengths, objects = self._read()
        if lengths != self._lengths or not _are_identical(objects, self._objects):
            return False
        for value, summary, parts in self.others:
            new_summary, new_parts = _inspect(value, _References())
            if new_summary != summary or not _are_identical(new_parts, parts):
                return False
        return True

    def _read(self) -> tuple[list[int], list[object]]:
        objects = gc.get_referents(*self._holders)
        objects += itertools.chain.from_iterable(self.collections)
        objects += map(dict.get, self._tables, self._names)
        return list(map(len, self.collections)), objects


def _are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Snapshot:
    """The state of everything that some objects can reach. Two snapshots are equal if none of it has changed.

    It follows attributes, the items of containers, closures, and the global variables that a function's code names.
    It stops at jitted functions, which keep their own traces.

    For example, after `before = Snapshot(layer)` and `layer.scale = 2`, `Snapshot(layer) != before`.
    """

    def __init__(self, *roots: object) -> None:
        self._summaries: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}  # Holding each object keeps its `id` from being reused.
        self._references = _References()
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
                summary, parts = _inspect(value, self._references)
                self._summaries.append((type(value), summary, len(parts)))
                pending += parts
        self._references.record()

    def is_untouched(self) -> bool:
        """Returns True if nothing has been assigned since the snapshot. This is far quicker than taking another.

        False is not proof of a change: an object may have been replaced by an equal one.
        """
        return self._references.are_the_same()

    def objects(self) -> list[object]:
        """Returns the objects that were reached, except for numbers and strings."""
        return [value.items if type(value) is _Log else value for _, value in self._seen.values()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._summaries == other._summaries


def _inspect(value: Any, references: _References) -> tuple[Hashable, Sequence[object]]:
    """Returns a summary of what `value` holds itself, and the objects that it refers to.

    Every place that this reads, and that can change, is added to `references`.
    """
    kind = type(value)
    if kind is dict:
        references.collections += value.keys(), value.values()
        return None, [*value, *value.values()]
    if kind in _CONTAINERS:
        if kind in (list, set):
            references.collections.append(value)
        return None, list(value)
    if kind is _Log:
        return id(value.items), ()
    if kind is types.FunctionType:
        return id(value), _function_parts(value, references)
    if issubclass(kind, type):
        if _is_library(value.__module__):
            return id(value), ()
        references.collections.append(vars(value).values())
        references.add_holder(value)  # For its bases.
        return id(value), [*vars(value).values(), *value.__bases__]
    if issubclass(kind, types.ModuleType):
        return id(value), _module_parts(value, references)
    if issubclass(kind, _ARRAYS):
        summary, parts = _inspect_array(np.asarray(value))
    elif _is_constant(value):
        return id(value), ()
    elif issubclass(kind, collections.abc.Iterator | random.SystemRandom):
        summary, parts = object(), []  # Its state cannot be read, so it never counts as unchanged.
    else:
        summary, parts = id(value), [_attributes(value), *gc.get_referents(value)]
        if issubclass(kind, dict):  # The garbage collector does not show keys that are strings.
            references.collections.append(dict.keys(value))
            parts += dict.keys(value)
        if not issubclass(kind, _WITH_HIDDEN_STATE):
            references.add_holder(value)
            return summary, parts
        parts += _hidden_state(value)
    references.others.append((value, summary, parts))
    return summary, parts


def _inspect_array(data: np.ndarray) -> tuple[Hashable, list[object]]:
    if data.dtype.hasobject:
        return data.shape, list(data.flat)
    return (data.shape, data.dtype, hashlib.sha256(data.ravel().view(np.uint8).data).digest()), []


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _is_constant(value: object) -> bool:
    """Returns whether the object's state can be ignored. That of JAX's objects can, unless they hold a function."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if package == "jax":
        wraps_function = issubclass(kind, functools.partial) or "__wrapped__" in _attributes(value)
        return not (wraps_function or dataclasses.is_dataclass(kind))
    return package in ("jaxlib", "smalti") or issubclass(kind, io.IOBase | logging.Logger | types.CodeType)


def _attributes(value: object) -> Any:
    """Returns the object's `__dict__` without running any of its code, or () if it has none."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()


def _hidden_state(value: Any) -> list[object]:
    """Returns the state that the garbage collector does not show."""
    kind = type(value)
    if issubclass(kind, random.Random):
        return [value.getstate()]
    if issubclass(kind, np.random.RandomState):
        return [value.get_state(legacy=False)]
    if issubclass(kind, np.random.BitGenerator):
        return [value.state]
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    return [value.get(None)] if kind is contextvars.ContextVar else []


def _module_parts(module: types.ModuleType, references: _References) -> list[object]:
    variables = _attributes(module)
    if _is_library(variables.get("__name__")):
        return []
    references.collections += variables.keys(), variables.values()
    return [value for name, value in variables.items() if not name.startswith("__")]


def _function_parts(function: types.FunctionType, references: _References) -> list[object]:
    """Returns what a function can read besides its arguments."""
    code, variables = function.__code__, function.__globals__
    references.add_holder(function)
    captured = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        references.add_holder(cell)
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            captured[name] = cell.cell_contents
    if _is_library(variables.get("__name__")):
        return [*captured.values(), references.look_up(vars(function), "__wrapped__")]
    parts: list[object] = [code, function.__defaults__, function.__kwdefaults__, vars(function)]
    paths, imports = _names_in(code)
    for name, *attributes in paths:
        value = captured[name] if name in captured else references.look_up(variables, name)
        while attributes and issubclass(type(value), types.ModuleType):
            value = references.look_up(_attributes(value), attributes.pop(0))
        only_adds = attributes in (["append"], ["extend"])
        parts.append(_Log(value) if only_adds and type(value) is list else value)
    for name in imports:
        relative_name = f"{variables.get('__package__')}.{name}".rstrip(".")
        parts += references.look_up(sys.modules, name), references.look_up(sys.modules, relative_name)
    return parts


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[tuple[str, ...]], list[str]]:
    """Returns the dotted names that `code` uses from outside itself, such as `config.SCALE`, and what it imports."""
    paths: list[list[str]] = []
    imports = []
    is_in_path = False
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
