"""The built-in rules. Importing them registers them."""

from smalti_passes.vector_layout.rules import (
    control,
    elementwise,
    gathers,
    indices,
    matrix,
    memory,
    movement,
    reductions,
    sources,
)

__all__ = ["control", "elementwise", "gathers", "indices", "matrix", "memory", "movement", "reductions", "sources"]
