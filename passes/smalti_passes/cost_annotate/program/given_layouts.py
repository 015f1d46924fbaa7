"""Reads the layouts that a module states: those of its arguments and results, and any that `assign-layouts` left."""

from collections.abc import Mapping

from jaxlib.mlir import ir

from smalti.cost.annotations import listed_attributes
from smalti.cost.rules import rule_name
from smalti.framework import PassError
from smalti.framework.hlo import LAYOUT, LAYOUTS
from smalti_passes.cost_annotate.program.array_layout import ArrayLayout, Order, Shape, compact_order
from smalti_passes.cost_annotate.program.graph import HloNode, HloValue

_MODE = "mhlo.layout_mode"
"""Where JAX puts the layout of a `jax.experimental.layout.Format`: XLA's notation, "default" or "auto"."""


class GivenLayouts:
    """The stated layouts of a function. `arguments` has the attributes of each argument. `sublanes` is the chip's."""

    def __init__(
        self, function: ir.Operation, arguments: Mapping[HloValue, Mapping[str, ir.Attribute]], sublanes: int
    ) -> None:
        self.sublanes = sublanes
        self._function = function
        self._arguments = arguments
        self._results = dict(enumerate(listed_attributes(function, "res_attrs")))

    def of_argument(self, value: HloValue, shape: Shape) -> Order | None:
        """Returns the order in which an argument arrives, or None if XLA may choose it."""
        return self._at_entry(self._arguments.get(value, {}), shape)

    def of_result(self, index: int, shape: Shape) -> Order | None:
        """Returns the order in which a result is returned, or None if XLA may choose it."""
        return self._at_entry(self._results.get(index, {}), shape)

    def _at_entry(self, attributes: Mapping[str, ir.Attribute], shape: Shape) -> Order | None:
        mode = getattr(attributes.get(_MODE), "value", "default")
        if mode == "auto":
            return None
        return (
            compact_order(shape, self.sublanes)
            if mode == "default"
            else _order(attributes[_MODE], shape, self._function)
        )

    def of_value(self, value: HloValue) -> Order | None:
        """Returns the order that an attribute of smalti's gives this array, if there is one."""
        if (node := value.node) is None:
            stated = self._arguments.get(value, {}).get(LAYOUT)
            return None if stated is None else _order(stated, value.type.shape, self._function)
        if (listed := node.attribute(LAYOUTS)) is None or not is_whole_op(node):
            return None
        if not isinstance(listed, ir.ArrayAttr) or len(listed) != len(node.results):
            raise PassError(node.op, f"{LAYOUTS} must list one layout for each result")
        return _order(listed[value.index], value.type.shape, node.op)


def is_whole_op(node: HloNode) -> bool:
    """Returns whether a node has the results of its op. Added nodes do not, nor do loops that lost unused values."""
    return node.name == rule_name(node.op) and len(node.results) == len(node.op.results)


def _order(attribute: ir.Attribute, shape: Shape, op: ir.Operation) -> Order:
    try:
        order = ArrayLayout.parse(attribute.value if isinstance(attribute, ir.StringAttr) else str(attribute)).order
    except ValueError as error:
        raise PassError(op, str(error)) from None
    if len(order) != len(shape):
        raise PassError(op, f"the layout {attribute} has {len(order)} dimensions, and its array has {len(shape)}")
    return order
