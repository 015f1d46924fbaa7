"""The names of passes and pipelines, and the plugins that provide them."""

import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from smalti.entry_points import PLUGINS, entry_points
from smalti.framework.syntax import NAME
from smalti.targets import LOADERS

# MLIR's bindings cannot list the passes linked into jaxlib. Others than these can be named in a pipeline too.
NATIVE_PASSES = {
    "canonicalize": "Folds and simplifies ops.",
    "control-flow-sink": "Moves ops into the only conditional region that uses them.",
    "cse": "Removes common subexpressions.",
    "inline": "Inlines function calls.",
    "loop-invariant-code-motion": "Hoists invariant ops out of loops.",
    "mosaic-serde": "Converts a Mosaic module to its stable form (serialize=true) or back (serialize=false).",
    "remove-dead-values": "Removes unused values, arguments and results.",
    "sccp": "Propagates constants through control flow.",
    "strip-debuginfo": "Removes all locations.",
    "symbol-dce": "Removes private symbols that nothing uses.",
}


class PluginError(Exception):
    """A plugin could not be loaded, or claims a name that is taken."""


class Entry(NamedTuple):
    """A registered name. The factory takes the options and gives a pass, or the text of a pipeline."""

    kind: Literal["pass", "pipeline"]
    summary: str
    factory: Callable[..., object]


_entries: dict[str, Entry] = {}
_lazy_packages: set[str] = set()
_unimported: list[str] = []
_homes: dict[str, str] = {}
_entry_points_seen: set[str] = set()
_installed_plugins_loaded = False
_loading = threading.RLock()


def register(name: str, entry: Entry) -> None:
    """Registers a pass or a pipeline. Raises PluginError if the name is invalid or taken."""
    if not NAME.fullmatch(name):
        raise PluginError(f"{name!r} cannot name a {entry.kind}: use letters, digits and dashes")
    if name in NATIVE_PASSES:
        raise PluginError(f"{origin(entry.factory)} claims the name '{name}', which is one of MLIR's own passes")
    # The same definition may come again, as when a notebook cell is run twice.
    if name in _entries and origin(_entries[name].factory) != origin(entry.factory):
        raise PluginError(f"both {origin(_entries[name].factory)} and {origin(entry.factory)} claim the name '{name}'")
    _entries[name] = entry


def register_pipeline(name: str, summary: str, build: Callable[..., object]) -> None:
    """Names a pipeline. The typed parameters of `build` are its options, and `build` returns its text."""
    register(name, Entry("pipeline", summary, build))


def register_lazily(package: str, homes: Mapping[str, str] | None = None) -> None:
    """Registers a package whose modules define passes. Each module is imported only when a name is looked up.

    A pass is sought first in the module of its name, `my_pass` for `my-pass`, or in the one that `homes` gives for it.
    """
    modules = [module.name for module in pkgutil.iter_modules(sys.modules[package].__path__)]
    _lazy_packages.add(package)
    _unimported.extend(f"{package}.{module}" for module in dict.fromkeys([*modules, *(homes or {}).values()]))
    for name, module in [*((module.replace("_", "-"), module) for module in modules), *(homes or {}).items()]:
        _homes[name] = f"{package}.{module}"


def lookup(name: str) -> Entry | None:
    """Returns the Python pass or the named pipeline of that name, if there is one."""
    with _loading:
        load_installed_plugins()
        if name in NATIVE_PASSES:
            return None
        _unimported.sort(key=lambda module: module == _homes.get(name))
        # A name from outside the lazy packages could clash with one inside, which only importing them all reveals.
        while _unimported and not (name in _entries and _is_from_lazy_package(_entries[name])):
            _import_next()
        return _entries.get(name)


def registered() -> dict[str, Entry]:
    """Returns every Python pass and named pipeline, in alphabetical order."""
    with _loading:
        load_installed_plugins()
        while _unimported:
            _import_next()
        return dict(sorted(_entries.items()))


def load_installed_plugins() -> None:
    """Imports each module in the `smalti.passes` entry-point group, once."""
    global _installed_plugins_loaded
    if _installed_plugins_loaded:
        return
    with _loading:
        for name, target in entry_points(PLUGINS):
            if target in _entry_points_seen:
                continue
            _entry_points_seen.add(target)
            try:
                pkgutil.resolve_name(target if ":" in target else f"{target}:")
            except Exception as error:
                _entry_points_seen.remove(target)
                raise _cannot_load(f"{name} ({target})", error) from error
        _installed_plugins_loaded = True


LOADERS.append(load_installed_plugins)


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Runs a .py file, once, for the passes, pipelines and rules that it defines."""
    file = Path(path).resolve()
    name = f"{file.stem.replace('.', '_')}_{zlib.crc32(bytes(file)):08x}"
    with _loading:
        load_installed_plugins()
        if any(getattr(sys.modules.get(known), "__file__", None) == str(file) for known in (name, file.stem)):
            return
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        if not file.is_file() or file.suffix.lower() != ".py" or spec is None:
            raise PluginError(f"cannot load the plugin {path}: {'not a .py file' if file.exists() else 'no such file'}")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            for orphan in [key for key, entry in _entries.items() if entry.factory.__module__ == name]:
                del _entries[orphan]
            raise _cannot_load(str(path), error, str(file)) from error


def origin(definition: object) -> str:
    """Returns the qualified name of a class or a function, which stays the same if it is defined again."""
    return f"{getattr(definition, '__module__', '?')}.{getattr(definition, '__qualname__', repr(definition))}"


def _import_next() -> None:
    module = _unimported.pop()
    try:
        importlib.import_module(module)
    except Exception as error:
        _unimported.insert(0, module)
        raise _cannot_load(module, error) from error


def _is_from_lazy_package(entry: Entry) -> bool:
    return any(origin(entry.factory).startswith(f"{package}.") for package in _lazy_packages)


def _cannot_load(plugin: str, error: BaseException, file: str | None = None) -> PluginError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if file in (None, frame.filename)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames and frames[-1].line else ""
    cause = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"
    return PluginError(f"cannot load the plugin {plugin}: {cause}{where}")
