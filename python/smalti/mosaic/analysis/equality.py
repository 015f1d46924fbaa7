"""Finds values that are sure to be equal, by value numbering."""

from collections.abc import Hashable

from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.ops import Trait, ops_with_any

_REPEATABLE = ops_with_any(Trait.ELEMENTWISE, Trait.INDEX_CAST, Trait.GENERATOR, Trait.VIEW, Trait.QUERY)


class EqualValues:
    """Tells which values are computed in the same way from the same inputs, whether or not `cse` has run.

    Two slices `ref.at[i + 1]` are equal, for example. Two loads never are, since memory can change between them.
    """

    def __init__(self, graph: Graph) -> None:
        self._first: dict[Value, Value] = {}
        self._by_recipe: dict[Hashable, Value] = {}

    @classmethod
    def of(cls, graph: Graph) -> "EqualValues":
        """Returns the analysis that all passes share for this graph."""
        return graph.cached(cls)

    def __getitem__(self, value: Value) -> Value:
        """Returns one value that stands for all those equal to this one, for use as a dictionary key."""
        first, pending = self._first, [value]
        while value not in first:  # A chain of values can be too long for recursion.
            last = pending[-1]
            op = last.producer
            if op is None or not _is_repeatable(op):
                first[pending.pop()] = last
            elif missing := [operand for operand in op.operands if operand not in first]:
                pending += missing
            else:
                recipe = op.name, last.type.text, op.attributes(), *(first[operand] for operand in op.operands)
                first[pending.pop()] = self._by_recipe.setdefault(recipe, last)
        return first[value]


def _is_repeatable(op: Op) -> bool:
    return len(op.results) == 1 and (op.name in _REPEATABLE or op.name == "tpu.assume_multiple")
