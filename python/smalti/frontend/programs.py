"""Accepts a program in any of the forms that users give: a function with its arguments, or a module."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard, cast

import jax
from jaxlib.mlir import ir

from smalti.compat.capture.host_callbacks import lower_with_stand_ins
from smalti.compat.custom_partitioning import expand_custom_partitioning, lower_on_any_mesh
from smalti.framework import parse_module
from smalti.frontend.argument_values import module_with_values
from smalti.frontend.narrowing import warn_of_overflow
from smalti.frontend.snapshots import new_traces
from smalti.frontend.static_shapes import with_static_shapes
from smalti.mosaic.custom_call import copy_module

__all__ = ["JittedCall", "is_function", "jitted_call", "lower_for", "module_of"]


class JittedCall(NamedTuple):
    """A jitted function with its arguments, none of which is a tracer."""

    function: jax.stages.Wrapped
    args: Sequence[object]
    kwargs: Mapping[str, object]
    is_jitted_by_user: bool

    def trace(self) -> jax.stages.Traced:
        """Traces the call. A function that smalti has jitted is traced anew, since what it reads may have changed."""
        if self.is_jitted_by_user:
            return self.function.trace(*self.args, **self.kwargs)
        with new_traces():
            return self.function.trace(*self.args, **self.kwargs)


def jitted_call(fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> JittedCall:
    """Returns `fn(*args, **kwargs)` as a call of a jitted function, with shapes in place of tracers."""
    warn_of_overflow(jax.tree.leaves((args, kwargs)), stacklevel=2)
    is_jitted = hasattr(fn, "trace")
    if not is_jitted:
        fn, args, kwargs = _over_arrays(fn, args, kwargs)
        fn = jax.jit(fn, keep_unused=True)
    args, kwargs = jax.tree.map(_untraced, (tuple(args), dict(kwargs)))
    return JittedCall(cast(jax.stages.Wrapped, fn), args, kwargs, is_jitted)


def lower_for(traced: jax.stages.Traced, platform: str) -> jax.stages.Lowered:
    """Lowers a program for a platform that need not be here."""
    lowered = lower_on_any_mesh(lambda: lower_with_stand_ins(lambda: traced.lower(lowering_platforms=(platform,))))
    expand_custom_partitioning(lowered, platform)
    return lowered


def module_of(source: object) -> ir.Module:
    """Returns the caller's own copy of a module: parsed, lowered or compiled, or MLIR or HLO as text or a path."""
    return with_static_shapes(_read(source))


def _read(source: object) -> ir.Module:
    if isinstance(source, jax.stages.Compiled):
        if (text := source.as_text()) is None:
            raise ValueError("the Compiled has no HLO: its backend does not give any")
        return parse_module(text)
    if isinstance(source, jax.stages.Lowered):
        return module_with_values(source)
    if isinstance(source, ir.Module):
        return copy_module(source)
    if isinstance(module := getattr(source, "module", None), ir.Module):
        return copy_module(module)
    if isinstance(source, jax.export.Exported):
        return parse_module(source.mlir_module())
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        return parse_module(Path(source).read_bytes(), name=os.fspath(source))
    if isinstance(source, str | bytes):
        return parse_module(source)
    raise TypeError(f"expected a function or a module, not {source!r}")


def is_function(program: object) -> TypeGuard[Callable[..., object]]:
    """Returns whether a program is a function to trace. A `Compiled` can be called too, but it is a module."""
    return callable(program) and not isinstance(program, jax.stages.Compiled)


def _is_path(text: str) -> bool:
    return "\n" not in text and (text.endswith((".mlir", ".mlirbc", ".hlo", ".txt")) or os.path.exists(text))


def _over_arrays(
    fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Callable[..., object], Sequence[object], Mapping[str, object]]:
    """Returns the same call, with the leaves that JAX cannot trace, such as strings, fixed in the function."""
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    are_arrays = [isinstance(leaf, int | float | complex) or hasattr(leaf, "shape") for leaf in leaves]
    if all(are_arrays):
        return fn, args, kwargs

    def fixed(*arrays: jax.Array) -> list[jax.Array]:
        given = iter(arrays)
        pairs = zip(leaves, are_arrays, strict=True)
        args, kwargs = tree.unflatten(next(given) if is_array else leaf for leaf, is_array in pairs)
        return [leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(leaf, jax.Array)]

    fixed.__name__ = getattr(fn, "__name__", "function")
    return fixed, list(itertools.compress(leaves, are_arrays)), {}


def _untraced(leaf: object) -> object:
    if not isinstance(leaf, jax.core.Tracer):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
