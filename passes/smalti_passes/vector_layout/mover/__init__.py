"""One mover for relayouts, reshapes, transposes, slices, concatenations, broadcasts, rolls, loads and width changes."""

from smalti_passes.vector_layout.mover.moves import Unmappable, View, Buffer
from smalti_passes.vector_layout.mover.replay import Memory, Tensor, materialize
from smalti_passes.vector_layout.mover.schedule import can_hold, schedule

__all__ = ["Memory", "Tensor", "Unmappable", "View", "Buffer", "can_hold", "materialize", "schedule"]
