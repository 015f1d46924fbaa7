"""The forms in which users give a program: a function with its arguments, or a module."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jaxlib.mlir import ir

from smalti.framework import parse_module
from smalti.frontend.narrowing import warn_of_overflow
from smalti.frontend.snapshots import new_traces
from smalti.mosaic.custom_call import copy_module


def traceable(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
    """Returns the same call as one of a jitted function, with shapes in place of tracers.

    A function that was not jitted is traced anew, since what it reads may have changed.
    """
    warn_of_overflow(jax.tree.leaves((args, kwargs)), stacklevel=2)
    jitted: Any = fn
    if not hasattr(fn, "trace"):
        fn, args, kwargs = _over_arrays(fn, args, kwargs)
        jitted = _Retraced(jax.jit(fn, keep_unused=True))
    return jitted, jax.tree.map(_untraced, tuple(args)), jax.tree.map(_untraced, dict(kwargs))


class _Retraced:
    """A jitted function whose `trace` uses none of JAX's earlier traces."""

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        with new_traces():
            return self._jitted.trace(*args, **kwargs)


def module_of(source: Any) -> ir.Module:
    if isinstance(source, ir.Module):
        return copy_module(source)
    if isinstance(getattr(source, "module", None), ir.Module):
        return copy_module(source.module)
    if isinstance(source, jax.export.Exported):
        return parse_module(source.mlir_module())
    if hasattr(source, "compiler_ir"):
        return copy_module(source.compiler_ir())
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source.endswith((".mlir", ".mlirbc"))):
        return parse_module(Path(source).read_bytes(), name=os.fspath(source))
    if isinstance(source, str | bytes):
        return parse_module(source)
    raise TypeError(f"expected a function or a module, not {source!r}")


def _over_arrays(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]:
    """The same call, with the leaves that JAX cannot trace, such as strings and functions, fixed in the function."""
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    traced = [isinstance(leaf, int | float | complex) or hasattr(leaf, "shape") for leaf in leaves]
    if all(traced):
        return fn, args, kwargs

    def fixed(*arrays: Any) -> Any:
        given = iter(arrays)
        args, kwargs = tree.unflatten(next(given) if each else leaf for leaf, each in zip(leaves, traced, strict=True))
        return [leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(leaf, jax.Array)]

    fixed.__name__ = getattr(fn, "__name__", "function")
    return fixed, list(itertools.compress(leaves, traced)), {}


def _untraced(leaf: Any) -> Any:
    if not isinstance(leaf, jax.core.Tracer):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
