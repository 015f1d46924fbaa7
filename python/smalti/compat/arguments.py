"""Which of a jitted function's arguments become arguments of its module."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

__all__ = ["module_arguments"]


def module_arguments(jitted: Any, lowered: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The leaves that are neither static nor unused. They are the last of the entry function's arguments."""
    info = getattr(jitted, "_jit_info", None)
    if info is None:
        return []
    static = {number % len(args) for number in info.static_argnums if -len(args) <= number < len(args)}
    positional = [arg for number, arg in enumerate(args) if number not in static]
    leaves = jax.tree.leaves((positional, {key: arg for key, arg in kwargs.items() if key not in info.static_argnames}))
    # Constants that JAX passes as arguments are numbered first.
    numbering = lowered._lowering.compile_args
    first = len(numbering["all_args_info"].in_avals) - len(leaves)
    return [leaf for number, leaf in enumerate(leaves, first) if number in numbering["kept_var_idx"]]
