"""Describes where the elements of a vector lie in vregs, and those of a buffer in memory."""

from smalti.layout.names import IN_LAYOUT, LOWERED, OUT_LAYOUT, OVERRUNS, RELAYOUT
from smalti.layout.tiling import Tiling, kept_axes
from smalti.layout.vector import VectorLayout

__all__ = ["IN_LAYOUT", "LOWERED", "OUT_LAYOUT", "OVERRUNS", "RELAYOUT", "Tiling", "VectorLayout", "kept_axes"]
