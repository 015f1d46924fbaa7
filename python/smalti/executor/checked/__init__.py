"""Defines the checked mode: the NumPy executor, with checks for what goes wrong on a chip.

Each value and buffer has a shadow, with a one in each bit that is undefined. Ops pass shadows on, and a fault is raised
only when an undefined bit reaches an output, an index or a branch. With scratch memory of 16 rows:

    scratch[:8] = x                      # The shadow of scratch: rows 0-7 defined, 8-15 undefined.
    y = scratch[...] * 2                 # No fault yet. y has the same shadow.
    out[...] = where(row < 8, y, 0)      # Passes, since the select drops the undefined rows.
    out[...] = y * (row < 8)             # "uninitialised", at the read: a NaN times zero is a NaN.

Races are found with vector clocks, in `races.py`. Each machine here adds one kind of check to the one before it:
`SynchronizedMachine`, `ShadowingMachine`, `AliasingMachine`, `CarryingMachine` and `CheckedMachine`.
"""

from smalti.executor.checked.running import WAIVABLE, run_checked

__all__ = ["WAIVABLE", "run_checked"]
