"""From vectors of any shape to vregs: choosing layouts, marking where they change, and applying them."""

from smalti.mosaic.graph import Op, Value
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
