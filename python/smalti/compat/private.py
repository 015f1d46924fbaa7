"""Reads JAX's private names when they are used, so that a renamed one breaks only the feature that needs it.

A path is written as in an entry point: `jax._src.stages:Lowered.compile`.
"""

import importlib
import sys
import threading
import warnings
from typing import Any

import jax

__all__ = ["PrivateModule", "UnsupportedJaxError", "UnsupportedJaxWarning", "find", "read", "warn_of_missing"]

_ADVICE = "smalti is tested with JAX 0.10.2, 0.11.x and 0.12.x"
_warned_of: set[str] = set()
_warning_lock = threading.Lock()


class UnsupportedJaxError(RuntimeError):
    """The installed JAX lacks a private name that smalti cannot do without."""

    @classmethod
    def of(cls, name: str, purpose: str | None = None) -> "UnsupportedJaxError":
        """Returns the error for `name`. `purpose` completes "which smalti needs to"."""
        need = f"needs to {purpose}" if purpose else "needs"
        return cls(f"JAX {jax.__version__} has no {name}, which smalti {need}; {_ADVICE}")


class UnsupportedJaxWarning(RuntimeWarning):
    """The installed JAX lacks a private name, and smalti goes on without the feature that needs it."""


def warn_of_missing(name: str, purpose: str) -> None:
    """Warns that smalti cannot do `purpose` without `name`, once in a process."""
    with _warning_lock:
        if name in _warned_of:
            return
        _warned_of.add(name)
    message = f"JAX {jax.__version__} has no {name}, so smalti cannot {purpose}; {_ADVICE}"
    warnings.warn(message, UnsupportedJaxWarning, stacklevel=1)


def read(path: str) -> Any:
    """Returns the module or the attribute at `path`. Raises `UnsupportedJaxError` if there is none."""
    module, _, attributes = path.partition(":")
    try:
        value = sys.modules.get(module) or importlib.import_module(module)
        for name in attributes.split(".") if attributes else ():
            value = getattr(value, name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedJaxError.of(path) from error
    return value


def find(path: str) -> Any:
    """Returns the module or the attribute at `path`, or None if there is none."""
    try:
        return read(path)
    except UnsupportedJaxError:
        return None


class PrivateModule:
    """Stands for one of JAX's private modules. Each attribute is looked up with `read`, when it is used."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python's own tools probe for such names.
            raise AttributeError(name)
        return read(f"{self.__name__}:{name}")
