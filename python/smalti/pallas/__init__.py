"""Extensions to Pallas: what it rejects or gets wrong, in terms of what it accepts. Importing this registers them.

They lean on the lowering being total: any slice, reshape, transpose and concatenation will do, at any shape and type.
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
