"""Finds the values of a module's arguments: a jitted function's own, and the constants that it has captured."""

from collections.abc import Mapping, Sequence

import jax

from smalti.compat.jit_options import jit_info
from smalti.compat.private import UnsupportedJaxError

__all__ = ["captured_constants", "module_arguments"]


def captured_constants(lowered: jax.stages.Lowered) -> list[object]:
    """Returns the constants that JAX passes as arguments, in the order of the arguments that are marked `jax.const`."""
    try:
        return list(lowered._lowering.const_args)
    except AttributeError as error:
        raise UnsupportedJaxError.of("list of a lowered program's constants", "read their values") from error


def module_arguments(
    jitted: object, lowered: jax.stages.Lowered, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    """Returns the leaves that are neither static nor unused. They are the last of the entry function's arguments."""
    info = jit_info(jitted)
    if info is None:
        return []
    static = {number % len(args) for number in info.static_argnums if -len(args) <= number < len(args)}
    positional = [arg for number, arg in enumerate(args) if number not in static]
    named = {name: arg for name, arg in kwargs.items() if name not in info.static_argnames}
    leaves = jax.tree.leaves((positional, named))
    try:
        numbering = lowered._lowering.compile_args
        count, kept = len(numbering["all_args_info"].in_avals), numbering["kept_var_idx"]
    except (AttributeError, KeyError) as error:
        raise UnsupportedJaxError.of("list of a lowered program's arguments", "read their values") from error
    # Constants that JAX passes as arguments are numbered first.
    return [leaf for number, leaf in enumerate(leaves, count - len(leaves)) if number in kept]
