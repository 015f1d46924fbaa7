"""Stands in for a router whose scores are unknown, with choices that load every group equally.

The stand-in enters at the op that turns unknown numbers into choices or counts. Everything after that is evaluated as
usual, so the sizes of a ragged matmul, of an all-to-all and of a kernel's loops all agree.

- Choices come from an argmax, a top-k, the first or last entries of an argsort, or a comparison of scores with their
  own greatest.
- Counts come from a scatter-add at unknown indices, as in a bincount, or from the sum of a one-hot encoding.

With a `skew` of 2, group 0 gets twice its share, and the others share the rest.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from smalti.framework import Rules
from smalti_passes.cost_annotate.kernel.sampling import GOLDEN
from smalti_passes.cost_annotate.program.folding import APPROXIMATE_TOP_K, IDENTITIES, TOP_K, Array, ufunc_of
from smalti_passes.cost_annotate.program.graph import WHILE, HloNode, HloValue

_MAX_CHOICES = 1 << 18
"""More choices than this stay unknown, since it is quicker to stand in for their counts."""
_SAME_ORDER = (*IDENTITIES, "stablehlo.convert")
_SAME_ELEMENTS = (*_SAME_ORDER, "stablehlo.reshape", "stablehlo.transpose")
_REPEATED = (*_SAME_ELEMENTS, "stablehlo.broadcast_in_dim")
_TOP_K = (*TOP_K, APPROXIMATE_TOP_K)


class Router(NamedTuple):
    """The assumed router on one device. Choices that cannot be divided evenly favour other groups on each device."""

    skew: float = 1
    device: int = 0

    def choices(self, rows: int, each: int, groups: int) -> Array:
        """Returns `each` different groups for every row.

        The columns count on from one another, so that all groups come round before any repeats. A stride then spreads
        neighbours over the whole range, and so over the devices that hold the groups.
        """
        phase = self.device * GOLDEN % 1 if rows * each % groups else 0
        row, column = np.ogrid[:rows, :each]
        turns = row + column * rows + column // (groups // math.gcd(rows, groups)) + int(phase * groups)
        stride = next(n for n in range(int(groups * GOLDEN), groups + 1) if math.gcd(n, groups) == 1)
        chosen = turns * stride % groups
        if self.skew > 1:
            (without,) = np.nonzero((chosen != 0).all(axis=1))
            wanted = int(self.skew * rows * each / groups + phase)
            spread = without[np.argsort(without * GOLDEN % 1)]  # The rows may yet be split between devices.
            chosen[spread[: max(wanted - (rows - len(without)), 0)], 0] = 0
        return chosen

    def sizes(self, total: int, groups: int) -> Array:
        """Returns how many of `total` rows each group gets."""
        if self.skew > 1 and groups > 1:
            first = min(round(self.skew * total / groups), total)
            return np.append(first, Router(1, self.device).sizes(total - first, groups - 1))
        return total // groups + np.bincount(self.choices(total % groups, 1, groups).ravel(), minlength=groups)


class Routed(NamedTuple):
    """The stand-in for an op's last result. `is_even` says that it is the same on every device."""

    array: Array
    is_even: bool


Known: TypeAlias = Callable[[HloValue], Array]
"""Returns a value, or raises `NoValue`."""

ROUTING_RULES: Rules[Callable[[HloNode, Router, Known], Routed | None]] = Rules("routing")
"""Each takes an op that has an unknown operand. It returns None if this use of the op does not route."""


def _chosen(router: Router, result: HloValue, axis: int | None, groups: int) -> Routed | None:
    """Returns choices that lie along an axis of the result. A lone choice has no balance, and stays unknown."""
    shape = result.type.shape
    if not 1 < result.type.size <= _MAX_CHOICES or not groups:
        return None
    each = 1 if axis is None else shape[axis]
    chosen = router.choices(result.type.size // each, each, groups)
    if axis is not None:
        chosen = np.moveaxis(chosen.reshape(np.moveaxis(np.empty(shape, bool), axis, -1).shape), -1, axis)
    return Routed(chosen.reshape(shape), chosen.size % groups == 0)


def _counted(router: Router, result: HloValue, total: int, groups: int) -> Routed | None:
    """Returns counts that add up to `total`, along the last axis of the result that has `groups` entries."""
    shape = result.type.shape
    if groups not in shape or not result.type.size:
        return None
    axis = len(shape) - 1 - shape[::-1].index(groups)
    rows = result.type.size // groups
    sizes = router.sizes(total, groups)
    # Dealing the choices to the rows in turn keeps each row's total and each group's.
    ends = (np.append(0, np.cumsum(sizes)) + np.arange(rows)[:, None]) // rows
    counts = np.diff(ends).reshape(*shape[:axis], *shape[axis + 1 :], groups)
    return Routed(np.moveaxis(counts, -1, axis), total % groups == 0)


@ROUTING_RULES.register(*_TOP_K)
def _top_k(node: HloNode, router: Router, known: Known) -> Routed | None:
    scores, indices = node.operands[0].type.shape, node.results[-1]
    axis = next((axis for axis, size in enumerate(scores) if size != indices.type.shape[axis]), -1)
    return _chosen(router, indices, axis, scores[axis]) if _is_score(node.operands[0]) else None


@ROUTING_RULES.register("stablehlo.reduce")
def _reduce(node: HloNode, router: Router, known: Known) -> Routed | None:
    """Routes an argmax, or the sum of a one-hot encoding."""
    source = node.operands[0]
    if len(node.results) == 2 and _is_score(source) and _iota_size(node.operands[1]):
        return _chosen(router, node.results[1], None, source.type.size // max(node.results[1].type.size, 1))
    summed = node.results[0]
    while summed.node and _is_sum(summed.node):
        summed = _origin(summed.node.operands[0], _SAME_ELEMENTS)
    test = summed.node
    if test is None or test.name != "stablehlo.compare" or test.keyword("comparison_direction") != "EQ":
        return None
    indices, classes = sorted(test.operands, key=_iota_size)
    if not (groups := _iota_size(classes)) or not _are_choices(indices):
        return None
    return _counted(router, node.results[0], summed.type.size // groups, groups)


@ROUTING_RULES.register("stablehlo.slice", "stablehlo.dynamic_slice")
def _argsort(node: HloNode, router: Router, known: Known) -> Routed | None:
    """Routes some columns of an argsort."""
    order = _origin(node.operands[0], (*_SAME_ORDER, "stablehlo.reverse"))
    sort = order.node
    if sort is None or sort.name != "stablehlo.sort" or not _is_score(sort.operands[0]):
        return None
    positions = _origin(sort.operands[order.index], ("stablehlo.reverse",))
    axis, groups = sort.attribute("dimension").value, _iota_size(positions)
    return _chosen(router, node.results[0], axis, groups) if node.results[0].type.shape[axis] < groups else None


@ROUTING_RULES.register("stablehlo.compare")
def _threshold(node: HloNode, router: Router, known: Known) -> Routed | None:
    """Routes a mask of the scores that reach the greatest in their row, or the last of its top k."""
    scores, limit = node.operands
    direction = node.keyword("comparison_direction")
    if direction not in ("EQ", "GE") or not _is_score(scores) or len(scores.type.shape) < 2:
        return None
    top = _origin(limit, (*_REPEATED, "stablehlo.slice", "stablehlo.maximum")).node
    if top is None or not top.operands or _origin(top.operands[0], _SAME_ORDER) is not _origin(scores, _SAME_ORDER):
        return None
    if top.name in _TOP_K and direction == "GE":
        each = top.results[0].type.shape[-1]
    elif top.name == "stablehlo.reduce" and ufunc_of(top.regions[0]) is np.maximum:
        each = 1
    else:
        return None
    groups = scores.type.shape[-1]
    mask = np.zeros((scores.type.size // groups, groups), bool)
    np.put_along_axis(mask, router.choices(len(mask), each, groups), True, axis=1)
    return Routed(mask.reshape(scores.type.shape), len(mask) * each % groups == 0)


@ROUTING_RULES.register("stablehlo.scatter")
def _bincount(node: HloNode, router: Router, known: Known) -> Routed | None:
    """Routes a scatter that adds a known total at unknown indices."""
    if len(node.results) > 1 or ufunc_of(node.regions[0]) is not np.add or not node.results[0].type.shape:
        return None
    start, indices, updates = node.operands
    ones = _origin(updates, _REPEATED)
    if ones.type.size != 1 or known(ones) != 1 or not _are_choices(indices):
        return None
    counts = _counted(router, start, updates.type.size, start.type.shape[-1])
    return counts and Routed(known(start) + counts.array, counts.is_even)


def _origin(value: HloValue, through: tuple[str, ...]) -> HloValue:
    """Returns the value that another was made from by a chain of these ops. A constant operand is passed over."""
    while (node := value.node) and node.name in through:
        sources = [operand for operand in node.operands if operand.type.size and not _is_splat(operand)]
        value = node.operands[value.index] if node.name in IDENTITIES or not sources else sources[0]
    return value


def _is_splat(value: HloValue) -> bool:
    while value.node and value.node.name == "stablehlo.broadcast_in_dim":
        value = value.node.operands[0]
    return not value.type.shape


def _is_score(value: HloValue) -> bool:
    return value.type.dtype.startswith(("f", "bf"))


def _is_sum(node: HloNode) -> bool:
    return node.name == "stablehlo.reduce" and ufunc_of(node.regions[0]) is np.add


def _iota_size(value: HloValue) -> int:
    """Returns how far a repeated iota counts, or 0 for any other value."""
    node = _origin(value, _REPEATED).node
    if node is None or node.name != "stablehlo.iota":
        return 0
    return node.results[0].type.shape[node.attribute("iota_dimension").value]


def _are_choices(indices: HloValue) -> bool:
    """Returns whether integers could be the groups of rows. Offsets, from a cumulative sum or a search, are not."""
    pending, seen = [indices], set[HloValue]()
    while pending:
        value = pending.pop()
        if value in seen or value.node is None or _is_score(value):
            continue
        seen.add(value)
        if value.node.name in ("stablehlo.reduce_window", WHILE):
            return False
        pending += value.node.operands
    return True
