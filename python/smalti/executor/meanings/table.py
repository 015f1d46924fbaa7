"""The tables of what ops do. Every mode of the executor reads the same two."""

from collections.abc import Callable
from typing import Any

from smalti.framework import Rules

MEANINGS: Rules[Callable[..., Any]] = Rules("execution")
"""`meaning(xp, op, *operands)` is the result of a pure op, or a sequence of them if it has several."""

EFFECTS: Rules[Callable[..., Any]] = Rules("execution")
"""`effect(machine, op, *operands)` is the same for an op that needs memory or runs a region."""
