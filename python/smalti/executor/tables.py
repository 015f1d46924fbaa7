"""Holds the two tables of op semantics, which every mode of the executor reads."""

from collections.abc import Callable
from typing import Any

from smalti.framework import Rules

Rule = Callable[..., Any]
"""Takes a context, the decoded op and the op's operands. Returns its result, or a sequence if it has several."""

MEANINGS: Rules[Rule] = Rules("execution")
"""The semantics of pure ops, as `rule(xp, op, *operands)`. `xp` has the functions of NumPy or of `jax.numpy`."""

EFFECTS: Rules[Rule] = Rules("execution")
"""The semantics of ops that use memory or run a region, as `rule(machine, op, *operands)`."""
