"""Predicts the cost of one Mosaic kernel from its IR.

1. `static_costs.py` counts the instructions of each op, and schedules each straight-line region.
2. `profile.py` evaluates the kernel's scalars over the grid, to learn how often each region runs and what is copied.
3. `timing.py` turns that into seconds, and `vmem.py` adds up the memory.
4. `annotate.py` puts the results together.

In this package a block is what a `BlockSpec` selects. A block of MLIR, such as the body of a loop, is a scope.
"""

from smalti_passes.cost_annotate.kernel.annotate import annotate_kernel, read_kernel
from smalti_passes.cost_annotate.kernel.vmem import warn_about_memory

__all__ = ["annotate_kernel", "read_kernel", "warn_about_memory"]
