"""The names under which the lowering records its work in the IR."""

IN_LAYOUT, OUT_LAYOUT = "smalti.in_layout", "smalti.out_layout"
"""On an op: a string for each operand, and one for each result, "none" for any that is not a vector."""

RELAYOUT = "tpu.assume_layout"
"""The op that marks a change of layout."""

LOWERED = "smalti.lowered"
"""On a function whose vectors are all vregs."""

OVERRUNS = "smalti.overruns"
"""On a function whose loads and stores may reach outside their buffers. The parts that lie inside still count."""
