"""Declares changes to JAX as records, and applies each one when its feature is first used.

For example, this record changes nothing until `apply([patch])` is called:

    patch = Patch(Attribute("jax._src.x:helper"), "count the calls", wrapped(count_call), optional=True)

From then on JAX's `helper(*args)` is `count_call(original_helper, *args)`.

Patches stay in place, in every thread. So each must leave JAX's behaviour alone unless a context asks for the change,
that context must be part of the key of JAX's caches, and the patch must be applied before the context is entered. Then
no cache holds a result that the patch would have changed.
"""

import dataclasses
import functools
import sys
import threading
import types
from collections.abc import Callable, Collection
from typing import Any, Protocol

from smalti.compat.private import PrivateModule, UnsupportedJaxError, read, warn_of_missing

__all__ = [
    "Attribute",
    "ImportedFunction",
    "LoweringRules",
    "NewAttribute",
    "Patch",
    "TableEntry",
    "applied",
    "apply",
    "wrapped",
    "wrapped_rules",
]

mlir = PrivateModule("jax._src.interpreters.mlir")

Function = Callable[..., Any]
Rules = dict[str | None, Function]
"""A primitive's lowering rules by platform. None stands for all platforms that have no rule of their own."""


class PatchTarget(Protocol):
    """A place in JAX that holds a value."""

    @property
    def path(self) -> str:
        """The name that JAX must have for the place to exist."""

    def get(self) -> object:
        """Returns the value. Raises `UnsupportedJaxError` if JAX has no such place."""

    def set(self, value: Any) -> None:
        """Replaces the value."""


@dataclasses.dataclass(frozen=True)
class Attribute:
    """An attribute of a module or a class."""

    path: str

    def get(self) -> object:
        return read(self.path)

    def set(self, value: object) -> None:
        setattr(*self._owner_and_name(), value)

    def _owner_and_name(self) -> tuple[object, str]:
        module, _, attributes = self.path.partition(":")
        owner, _, name = attributes.rpartition(".")
        return read(f"{module}:{owner}"), name


class NewAttribute(Attribute):
    """An attribute that the class need not have. Its value is None while it is absent."""

    def get(self) -> object:
        return getattr(*self._owner_and_name(), None)

    def set(self, value: object) -> None:
        if value is None:
            delattr(*self._owner_and_name())
        else:
            super().set(value)


class ImportedFunction(Attribute):
    """A function of a module, which is also replaced in every module that has imported it by name."""

    def set(self, value: object) -> None:
        before = self.get()
        super().set(value)
        _, name = self._owner_and_name()
        for module in list(sys.modules.values()):
            if type(module) is types.ModuleType and vars(module).get(name) is before:
                setattr(module, name, value)


@dataclasses.dataclass(frozen=True)
class TableEntry:
    """An entry of the dictionary at `table`. Its key is the object at `path`."""

    table: str
    path: str

    def get(self) -> object:
        try:
            return read(self.table)[read(self.path)]
        except KeyError:
            raise UnsupportedJaxError.of(f"entry for {self.path} in {self.table}") from None

    def set(self, value: object) -> None:
        read(self.table)[read(self.path)] = value


@dataclasses.dataclass(frozen=True)
class LoweringRules:
    """The `Rules` that lower the primitive at `path` to StableHLO."""

    path: str

    def get(self) -> Rules:
        primitive = read(self.path)
        return {platform: table[primitive].rule for platform, table in _rule_tables().items() if primitive in table}

    def set(self, rules: Rules) -> None:
        primitive, tables = read(self.path), _rule_tables()
        for platform in self.get().keys() - rules.keys():
            del tables[platform][primitive]
        for platform, rule in rules.items():
            if entry := tables.get(platform, {}).get(primitive):
                tables[platform][primitive] = dataclasses.replace(entry, rule=rule)
            else:
                mlir.register_lowering(primitive, rule, platform)


def _rule_tables() -> dict[str | None, dict]:
    return {None: mlir._lowerings, **mlir._platform_specific_lowerings}


@dataclasses.dataclass(frozen=True, eq=False)
class Patch:
    """One change to JAX.

    Attributes:
        target: The place that it changes.
        purpose: What it is for. This completes "smalti needs it to".
        make: Takes JAX's own value, and returns the replacement.
        optional: Whether values and verdicts stay right without it, even if JAX has only renamed the target.
    """

    target: PatchTarget
    purpose: str
    make: Function
    optional: bool = False

    @property
    def original(self) -> Any:
        """JAX's own value of the target, whether or not the patch is in place."""
        if self not in _originals:
            current = self.target.get()
            if self not in _originals:  # Otherwise another thread has just applied the patch.
                return current
        return _originals[self]


_lock = threading.RLock()
_originals: dict[Patch, object] = {}
_finished: set[Patch] = set()
"""The patches that are in place, and the optional ones whose target is missing."""


def apply(patches: Collection[Patch]) -> None:
    """Applies those of `patches` that are not in place yet. When it returns, in any thread, all are in place.

    If a required target is missing, this raises `UnsupportedJaxError` and changes nothing. An optional patch whose
    target is missing is left out, with one warning.
    """
    if _finished.issuperset(patches):
        return
    with _lock:
        found, missing = {}, []
        for patch in (patch for patch in patches if patch not in _finished):
            try:
                found[patch] = patch.target.get()
            except UnsupportedJaxError as error:
                if not patch.optional:
                    raise UnsupportedJaxError.of(_missing_name(patch), patch.purpose) from error
                missing.append(patch)
        for patch, original in found.items():
            replacement = patch.make(original)
            _originals[patch] = original
            patch.target.set(replacement)
            _finished.add(patch)
        _finished.update(missing)
    for patch in missing:
        warn_of_missing(_missing_name(patch), patch.purpose)


def _missing_name(patch: Patch) -> str:
    """Returns the target's path, or says that JAX has the name but not the table in which it is a key."""
    try:
        read(patch.target.path)
    except UnsupportedJaxError:
        return patch.target.path
    return f"table with an entry for {patch.target.path}"


def applied() -> list[Patch]:
    """Returns the patches that are in place, oldest first."""
    with _lock:
        return list(_originals)


def wrapped(function: Function) -> Callable[[Function], Function]:
    """Returns a `Patch.make` whose replacement calls `function(original, *args, **kwargs)`."""

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def replacement(*args: object, **kwargs: object) -> object:
            return function(original, *args, **kwargs)

        return replacement

    return make


def wrapped_rules(function: Function) -> Callable[[Rules], Rules]:
    """Returns a `Patch.make` that wraps each of a primitive's rules as `wrapped` does, except the TPU's own."""

    def make(rules: Rules) -> Rules:
        return {
            platform: rule if platform == "tpu" else functools.partial(function, rule)
            for platform, rule in rules.items()
        }

    return make
