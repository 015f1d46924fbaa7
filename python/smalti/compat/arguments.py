"""Finds which of a jitted function's arguments become arguments of its module."""

from collections.abc import Mapping, Sequence

import jax

from smalti.compat.jit_options import jit_info
from smalti.compat.private import UnsupportedJaxError

__all__ = ["module_arguments"]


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
