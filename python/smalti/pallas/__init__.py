"""Extends Pallas: lowers what it rejects or gets wrong, in terms of what it accepts.

Importing this registers the extensions with smalti, and changes nothing in JAX. They rely on smalti's passes to lower
any slice, reshape, transpose and concatenation, at any shape and type.
"""

from smalti.pallas import (
    callbacks,
    casts,
    elementwise,
    gathers,
    loops,
    matmuls,
    memory,
    movement,
    reductions,
    sorting,
    windows,
)

__all__ = [
    "callbacks",
    "casts",
    "elementwise",
    "gathers",
    "loops",
    "matmuls",
    "memory",
    "movement",
    "reductions",
    "sorting",
    "windows",
]
