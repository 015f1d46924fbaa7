"""The built-in rules. Importing them registers them."""

from smalti_passes.vector_layout.rules import (
    control,
    elementwise,
    gathers,
    index_maps,
    indices,
    matrix,
    memory,
    movement,
    reductions,
    sources,
    transposes,
)

__all__ = [
    "control",
    "elementwise",
    "gathers",
    "index_maps",
    "indices",
    "matrix",
    "memory",
    "movement",
    "reductions",
    "sources",
    "transposes",
]
