"""Reads XLA's HLO text as a StableHLO module. `parse_module` calls it, and `importing.py` is the file to read first.

HLO from after XLA's optimisation keeps what XLA decided, in these attributes:

    smalti.compiled_for  on the module: "TPU", "GPU" or "CPU"
    smalti.instruction   on each op of XLA's schedule: the name of its instruction. A fusion is a call.
    smalti.layouts       on an op: XLA's layout of each result, such as "{1,0:T(8,128)(2,1)S(1)}"
    smalti.layout        on an argument of `main`: the same
    smalti.started_by    on an asynchronous op, which stands where it is waited for: the instruction that starts it
    smalti.trip_count    on a loop: the trip count that XLA found
"""

import re

COMPILED_FOR = "smalti.compiled_for"
INSTRUCTION = "smalti.instruction"
LAYOUTS, LAYOUT = "smalti.layouts", "smalti.layout"
STARTED_BY = "smalti.started_by"
TRIP_COUNT = "smalti.trip_count"

# The targets of custom calls that stand for what StableHLO cannot say.
START = "smalti.start"
"""Starts an asynchronous op."""
PLACEHOLDER = "smalti.placeholder"
"""The state or the result of an asynchronous op that spans the iterations of a loop. It takes no work."""
CONSTANT = "smalti.constant"
"""A constant whose values the text leaves out. XLA's parser would make some up."""

HOST_SPACE = "S(5)"
"""The memory space, in a layout, of an array on the host."""

_HEADING = re.compile(r"^[ \t]*(HloModule|ENTRY)\b", re.M)


def is_hlo(text: str) -> bool:
    """Returns whether a text is HLO, and not MLIR."""
    return _HEADING.search(text) is not None


class HloError(ValueError):
    """A fault at a line of an HLO text."""

    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line
