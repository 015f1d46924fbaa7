"""Plans and emits all data movement: relayouts, reshapes, transposes, slices, broadcasts, rolls, loads and conversions.

Each of these is a map from every element to the address that it comes from. Such ops emit nothing. They compose their
maps into a `View`, which is put in vregs only when an op that computes needs it, in the layout that this op needs.

For example, `x = ref[...]` of 16 by 128 f32, and then `x.reshape(8, 256)[:, 128:]`:

1. `moves.py` composes the load, the reshape and the slice. Element (i, j) comes from row 2 * i + 1 and lane j.
2. `schedule.py` cuts that map into vregs. Here there is one, which needs rows 1, 3, ..., 15. Vregs whose maps differ
   only in where they start share a plan.
3. `planner.py` sees that no word leaves its lane and the rows are evenly spaced, so it plans one load with a stride
   of 2. It takes the cheapest that fits: a source vreg as it is; a load; a rotation or a choice of sublanes; a rotation
   or a gather of lanes; or several of these, joined by selects. The last always works, so no shape is rejected.
4. `replay.py` emits the plan, with masks and index vectors from `patterns.py`.

`stores.py` goes the other way, and `shifts.py` moves by amounts that are known only at run time.
"""

from smalti_passes.vector_layout.mover.memory import Memory
from smalti_passes.vector_layout.mover.moves import BufferLayout, Placed, Unmappable, View
from smalti_passes.vector_layout.mover.natural import natural_layouts
from smalti_passes.vector_layout.mover.replay import VregArray, materialize
from smalti_passes.vector_layout.mover.schedule import can_hold, cost_of_view, schedule

__all__ = [
    "BufferLayout",
    "Memory",
    "Placed",
    "Unmappable",
    "View",
    "VregArray",
    "can_hold",
    "cost_of_view",
    "materialize",
    "natural_layouts",
    "schedule",
]
