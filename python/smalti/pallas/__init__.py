"""What Pallas's own lowering refuses, rewritten in terms of what it accepts. Importing this registers the rewrites.

They lean on the lowering being total: any slice, reshape, transpose and concatenation will do, at any shape and type.
"""

from smalti.pallas import (
    casts,
    elementwise,
    gathers,
    loops,
    memory,
    movement,
    products,
    reductions,
    sorting,
    windows,
)

__all__ = [
    "casts",
    "elementwise",
    "gathers",
    "loops",
    "memory",
    "movement",
    "products",
    "reductions",
    "sorting",
    "windows",
]
