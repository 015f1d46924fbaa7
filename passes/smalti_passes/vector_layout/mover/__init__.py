"""One mover for relayouts, reshapes, transposes, slices, concatenations, broadcasts, rolls, loads and width changes."""

from smalti_passes.vector_layout.mover.memory import Memory
from smalti_passes.vector_layout.mover.moves import Buffer, Placed, Unmappable, View
from smalti_passes.vector_layout.mover.natural import natural_layouts
from smalti_passes.vector_layout.mover.replay import Tensor, materialize
from smalti_passes.vector_layout.mover.schedule import can_hold, price_of_view, schedule

__all__ = [
    "Buffer",
    "Memory",
    "Placed",
    "Tensor",
    "Unmappable",
    "View",
    "can_hold",
    "materialize",
    "natural_layouts",
    "price_of_view",
    "schedule",
]
