"""Remarks on movement that costs far more than touching its vregs once."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from smalti.framework import remark
from smalti.layout import RELAYOUT
from smalti.mosaic.graph import Op
from smalti_passes.prices import work_of
from smalti_passes.vector_layout.program import Node

_USUAL_INSTRUCTIONS = 4
"""For each vreg made."""
_SETTING_UP = 8

_ACCESS = (
    "start at a multiple of 128 lanes and of the tile's rows, say so with pl.multiple_of, and stride over rows only"
)
_ADVICE = {
    "vector.shape_cast tpu.reshape": "keep the last dimension, or keep it a multiple of 128 on both sides",
    "vector.extract_strided_slice tpu.concatenate": "cut and join at multiples of 8 rows and 128 lanes",
    "tpu.transpose vector.transpose": "leave the last dimension in place, or swap two that are multiples of 128",
    "tpu.dynamic_rotate": "roll by a constant, along a dimension that fills its vregs",
    "vector.load tpu.vector_load tpu.strided_load": _ACCESS,
    "vector.store vector.maskedstore tpu.vector_store tpu.strided_store": _ACCESS,
}


class SlowPath(NamedTuple):
    op: Op
    vregs: int
    nodes: Sequence[Node]
    avoidable: bool
    """Whether it is worth a remark however small it is."""


def is_slow(instructions: int, vregs: int) -> bool:
    return instructions > _USUAL_INSTRUCTIONS * vregs + _SETTING_UP


def _is_instruction(node: Node) -> bool:
    return node.live and node.name != "result" and (node.name == "tpu.store" or str(node.type).startswith("vector"))


def remark_on(paths: Sequence[SlowPath]) -> None:
    for op, vregs, nodes, avoidable in paths:
        work: Counter[str] = Counter()
        for kind, count in Counter(node.kind for node in nodes if _is_instruction(node)).items():
            work.update({unit: count * each for unit, each in work_of(kind).items()})
        if avoidable or is_slow(work.total(), vregs):
            units = ", ".join(f"{count:,} {unit}" for unit, count in work.most_common())
            advice = "".join(
                f"; to make it cheap, {text}" for names, text in _ADVICE.items() if op.name in names.split()
            )
            what = "a change of layout" if op.name == RELAYOUT else f"'{op.name}'"
            price = f"{work.total():,} instructions ({units}) for {vregs:,} vreg{'s' * (vregs > 1)}"
            remark(op.ir, f"slow path: {what} takes {price}{advice}")
