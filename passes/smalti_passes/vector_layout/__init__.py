"""Lowers vectors of any shape to vregs: chooses layouts, marks where they change, and applies them.

`passes.py` has the three passes. They call `solver.py` to choose and `lowering.py` to apply, and both of those ask each
op's rule in `rules/`. Rules leave all data movement to `mover/`, and emit ops through `vregs.py`.
"""

from smalti.mosaic.graph import Op, Value
from smalti_passes.vector_layout import rules  # noqa: F401
from smalti_passes.vector_layout.lowering import DEFAULT_BUDGET, Lowering
from smalti_passes.vector_layout.passes import ApplyVectorLayout, InferVectorLayout, InsertRelayouts, work_by_op
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Movement, Option, Rule
from smalti_passes.vector_layout.rules.elementwise import Elementwise

__all__ = [
    "DEFAULT_BUDGET",
    "LAYOUT_RULES",
    "ApplyVectorLayout",
    "Elementwise",
    "InferVectorLayout",
    "InsertRelayouts",
    "Lowering",
    "Movement",
    "Op",
    "Option",
    "Rule",
    "Value",
    "work_by_op",
]
