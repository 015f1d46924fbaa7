"""Emits a remark for data movement that costs far more than touching each vreg once."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from smalti.framework import remark
from smalti.layout import RELAYOUT
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op
from smalti_passes.prices import work_of
from smalti_passes.vector_layout.program import Node

_USUAL_INSTRUCTIONS_PER_VREG = 4
_SETUP_INSTRUCTIONS = 8

_ALIGN_ACCESS = (
    "start at a multiple of 128 lanes and of the tile's rows, say so with pl.multiple_of, and stride over rows only"
)
_ALIGN_CUTS = "cut and join at multiples of {sublanes} rows and 128 lanes"
_ADVICE = (
    (ops_with(Trait.RESHAPE), "keep the last dimension, or keep it a multiple of 128 on both sides"),
    (ops_with(Trait.EXTRACT), _ALIGN_CUTS),
    ({"tpu.concatenate"}, _ALIGN_CUTS),
    (ops_with(Trait.TRANSPOSE), "leave the last dimension in place, or swap two that are multiples of 128"),
    (ops_with(Trait.ROTATION), "roll by a constant, along a dimension that fills its vregs"),
    (ops_with(Trait.LOAD), _ALIGN_ACCESS),
    (ops_with(Trait.STORE), _ALIGN_ACCESS),
)


class SlowPath(NamedTuple):
    """The nodes that were made to move so many vregs for an op. Some of them may turn out to be unused."""

    op: Op
    vregs: int
    nodes: Sequence[Node]
    avoidable: bool
    """Whether it is worth a remark however small it is."""


def is_slow(instructions: int, vregs: int) -> bool:
    """Returns whether that is unusually many instructions for moving so many vregs."""
    return instructions > _USUAL_INSTRUCTIONS_PER_VREG * vregs + _SETUP_INSTRUCTIONS


def _is_instruction(node: Node) -> bool:
    return node.live and node.name != "result" and (node.name == "tpu.store" or node.type.startswith("vector"))


def remark_on(paths: Sequence[SlowPath], sublanes: int) -> None:
    """Emits a remark for each path that is still slow without its unused nodes."""
    for op, vregs, nodes, avoidable in paths:
        work: Counter[str] = Counter()
        for kind, count in Counter(node.kind for node in nodes if _is_instruction(node)).items():
            work.update({unit: count * each for unit, each in work_of(kind).items()})
        if avoidable or is_slow(work.total(), vregs):
            units = ", ".join(f"{count:,} {unit}" for unit, count in work.most_common())
            texts = (text.format(sublanes=sublanes) for names, text in _ADVICE if op.name in names)
            advice = "".join(f"; to make it cheap, {text}" for text in texts)
            what = "a change of layout" if op.name == RELAYOUT else f"'{op.name}'"
            size = f"{vregs:,} vregs" if vregs > 1 else f"{vregs} vreg"
            remark(op.ir, f"slow path: {what} takes {work.total():,} instructions ({units}) for {size}{advice}")
