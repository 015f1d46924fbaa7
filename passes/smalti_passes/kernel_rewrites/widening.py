"""Makes a kernel's ops wider, so that one run of its body does the work of several steps along an axis.

Each value is one of three kinds. For a kernel that computes `x[...] @ w[...] + pl.program_id(0)` in blocks of rows:

    wide      The steps' values lie side by side along one dimension: the load of x, the matmul and the sum.
    varying   It is computed from the step's index, and has no such dimension yet: `program_id` and its broadcast.
    uniform   It is the same in all the steps: the load of w.

An op with a wide operand must treat each position along that dimension by itself. Its other operands are then built
again at the new size, where it needs them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.cost.annotations import GIVEN_COST
from smalti.framework import Builder, constant_of
from smalti.framework.values import like
from smalti.mosaic import Trait, ops_with, ops_with_any
from smalti.mosaic.graph import Op, Value, carried
from smalti.mosaic.matmuls import FLOPS, MatmulDims
from smalti.mosaic.refs import access_strides, surviving_axes
from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable
from smalti_passes.kernel_rewrites.editing import resized, scaled
from smalti_passes.kernel_rewrites.growth import grow, growths_along
from smalti_passes.kernel_rewrites.independence import carried_scratch

_ELEMENTWISE = ops_with(Trait.ELEMENTWISE)
# These may give other bits on the scalar unit, or fail on an edge block's padding.
_NOT_MOVED_TO_VECTORS = ops_with_any(Trait.TRANSCENDENTAL, Trait.INTEGER_DIVISION)
_DIVISIONS = ops_with(Trait.INTEGER_DIVISION)
_ACCESSES = ops_with_any(Trait.LOAD, Trait.STORE, without=(Trait.SCALAR_ACCESS, Trait.BY_SUBLANES))
_RESHAPES, _TRANSPOSES = ops_with(Trait.RESHAPE), ops_with(Trait.TRANSPOSE)
_BITCASTS = ops_with(Trait.BITCAST, without=(Trait.VREG_LEVEL,))
_PASSING_ON = ops_with_any(Trait.CONTROL_FLOW, Trait.TERMINATOR)
_SUMS = ops_with_any(Trait.REDUCTION, Trait.MATMUL)
_ALLOCATIONS = ops_with(Trait.ALLOCATION)
_BROADCAST = "vector.broadcast"


class _Dimensions(NamedTuple):
    """The wide dimension of some operands of an op, by their positions, and of its result."""

    operands: Mapping[int, int]
    result: int


def widen(original: CalledKernel, axis: int, factor: int) -> CalledKernel:
    """Returns a copy in which each step does the work of `factor` steps along the axis, or raises NotApplicable."""
    called = original.copy()
    carried_scratch(called, axis)
    growths = growths_along(called, axis, factor)
    if uneven := [growth.ref.name for growth in growths if growth.descends or growth.parts != factor]:
        raise NotApplicable(called.function, f"the blocks of {uneven[0]} do not follow axis {axis} one by one")
    widening = _Widening(called, axis, factor, {growth.ref.argument: growth.dimension for growth in growths})
    widening.infer()
    widening.rewrite()
    grow(called, {axis: factor}, growths)
    return called.edited()


class _Widening:
    """Finds the wide dimension of each value, and then changes the ops in place."""

    def __init__(self, called: CalledKernel, axis: int, factor: int, blocks: Mapping[Value, int]) -> None:
        self.called, self.factor = called, factor
        self.index = called.graph.body.arguments[axis]
        self.has_edge = bool((called.grid[axis] or 0) % factor)
        self.wide = dict(blocks)
        self.blocks = blocks
        self.varying = {self.index}
        self.needs: dict[tuple[Op, int], int] = {}
        """The dimension along which each operand, given by its op and position, has to be wide."""

    def infer(self) -> None:
        """Visits the ops until nothing changes, since scratch and loops pass values back to earlier ops."""
        known = None
        while known != (known := (len(self.wide), len(self.varying))):
            self.needs.clear()
            for op in self.called.graph.ops:
                self._visit(op)
        self.varying -= self.wide.keys()
        for op in self.called.graph.ops:
            for position, operand in enumerate(op.operands):
                is_settled = (op, position) in self.needs or not self.varying.isdisjoint(op.results)
                if not is_settled and (operand in self.wide or operand in self.varying):
                    raise self._obstacle(op)

    def rewrite(self) -> None:
        for value, dimension in self.wide.items():
            if value not in self.blocks:
                value.ir.set_type(resized(value.ir.type, scaled(value.type.shape, dimension, self.factor)))
                if value.producer and value.producer.name == "vector.extract_strided_slice":
                    sizes = scaled(value.producer.integers("sizes"), dimension, self.factor)
                    value.producer.ir.attributes["sizes"] = ir.Attribute.parse(str(sizes))
        for (op, position), dimension in self.needs.items():
            operand = op.operands[position]
            if self.wide.get(operand) != dimension:
                op.ir.operands[position] = self._built(Builder(op.ir), operand, operand.type.shape, dimension, {})
        for op in reversed(self.called.graph.ops):
            if not self.varying.isdisjoint(op.results):
                op.ir.erase()

    def _obstacle(self, op: Op) -> NotApplicable:
        return NotApplicable(op.ir, f"'{op.name}' cannot do the work of several steps at once")

    def _visit(self, op: Op) -> None:
        if op.name in _PASSING_ON:
            for carry in carried(op) if op.regions else ():
                sources = (*carry.values, *(user.operands[position] for user, position in carry.uses))
                if (dimension := next((self.wide[one] for one in sources if one in self.wide), None)) is not None:
                    self.wide |= dict.fromkeys(carry.values, dimension)
                    self.needs |= dict.fromkeys(carry.uses, dimension)
            return
        wide = [position for position, operand in enumerate(op.operands) if operand in self.wide]
        if not wide:
            can_vary = op.name == _BROADCAST or (op.name in _ELEMENTWISE and op.name not in _NOT_MOVED_TO_VECTORS)
            if can_vary and len(op.results) == 1 and not self.varying.isdisjoint(op.operands):
                self.varying.add(op.result)
            return
        position = next((at for at in wide if op.operands[at].type.space), wide[0])
        found = _dimensions(op, position, self.wide[op.operands[position]])
        # An edge block's padding may be a divisor of zero, and a cost that the op carries is for its old size.
        is_fixed = (op.name in _DIVISIONS and self.has_edge) or op.has(FLOPS) or op.has(GIVEN_COST)
        if found is None or is_fixed or not self._keeps_bits(op, found):
            return
        for at, dimension in found.operands.items():
            operand = op.operands[at]
            if operand.type.space and operand not in self.wide:
                if operand not in self.called.scratch and not operand.made_by(*_ALLOCATIONS):
                    return
                self.wide[operand] = dimension
        for result in op.results:
            if self.wide.setdefault(result, found.result) != found.result:
                return
        self.needs |= {(op, at): dimension for at, dimension in found.operands.items()}

    def _keeps_bits(self, op: Op, found: _Dimensions) -> bool:
        """Returns False for a sum that a compiler may order in another way once it fills more of a vreg."""
        if op.name not in _SUMS:
            return True
        units = {1: self.called.chip.lanes, 2: self.called.chip.sublanes}
        shapes = (
            (op.operands[at].shape, dimension)
            for at, dimension in found.operands.items()
            if at < len(op.operands) - 1 or not at
        )
        return all(shape[dimension] % units.get(len(shape) - dimension, 1) == 0 for shape, dimension in shapes)

    def _built(
        self, b: Builder, value: Value, shape: Sequence[int], dimension: int, built: dict[Value, ir.Value]
    ) -> ir.Value:
        """Returns a value, broadcast to `shape`, for all the steps side by side along the dimension."""
        if value not in built:
            if value in self.varying:
                built[value] = self._computed(b, value, shape, dimension, built)
            elif value not in self.wide:
                built[value] = self._repeated(b, value, shape, dimension)
            elif math.prod(shape[: self.wide[value]]) == math.prod(shape[:dimension]):
                built[value] = b.reshape(value.ir, scaled(shape, dimension, self.factor))
            else:
                raise NotApplicable(b.before, "the steps would lie along two dimensions of one value")
        return built[value]

    def _computed(
        self, b: Builder, value: Value, shape: Sequence[int], dimension: int, built: dict[Value, ir.Value]
    ) -> ir.Value:
        """Builds a varying value from the index of the step that each element belongs to."""
        op, size, sizes = value.producer, shape[dimension], scaled(shape, dimension, self.factor)
        if op is None:
            if size.bit_count() != 1:
                raise NotApplicable(b.before, f"each element would have to divide its index by {size}")
            step = b("shrsi", b.iota(sizes, dimension), size.bit_length() - 1)
            return b("addi", step, b.broadcast(b("muli", value.ir, self.factor), sizes))
        source = op.operands[0]
        if op.name != _BROADCAST:
            operands = [self._built(b, operand, shape, dimension, built) for operand in op.operands]
            return b.again(op.ir, like(value.ir, value.element, sizes), *operands)
        if source.shape is None:
            return self._built(b, source, shape, dimension, built)
        own = dimension - len(shape) + len(source.shape)
        if own < 0 or source.shape[own] != size:
            raise self._obstacle(op)
        return b.broadcast(self._built(b, source, source.shape, own, {}), sizes)

    def _repeated(self, b: Builder, value: Value, shape: Sequence[int], dimension: int) -> ir.Value:
        """Builds a uniform value once for each step."""
        op, sizes = value.producer, scaled(shape, dimension, self.factor)
        kind = like(value.ir, value.element, sizes)
        if value.shape is None or shape[dimension] == 1:
            return b.broadcast(value.ir, sizes)
        if op and op.name == "arith.constant" and constant_of(value.ir) is not None:
            splat = op.ir.attributes["value"].get_splat_value()
            return b.op(op.name, kind, value=ir.DenseElementsAttr.get_splat(kind, splat))
        if (
            op
            and op.name == _BROADCAST
            and ((1,) * len(shape) + op.operands[0].type.shape)[dimension - len(shape)] == 1
        ):
            return b.broadcast(op.operands[0].ir, sizes)
        if op and op.name == "tpu.iota" and dimension not in op.integers("dimensions"):
            return b.again(op.ir, kind)
        return b.op("tpu.concatenate", kind, *[value.ir] * self.factor, dimension=f"{dimension} : i32")


def _dimensions(op: Op, position: int, dimension: int) -> _Dimensions | None:
    """Returns what follows if one operand is wide, or None if the op mixes the positions along that dimension."""
    if op.name in _ELEMENTWISE or (op.name in _BITCASTS and op.result.shape == op.operands[0].shape):
        return _all_along(op, dimension)
    if op.name in _ACCESSES:
        return _access(op, dimension)
    if op.name in _RESHAPES:
        return _reshape(op, dimension)
    if op.name in _TRANSPOSES:
        return _Dimensions({0: dimension}, op.integers("permutation").index(dimension))
    return _RULES[op.name](op, position, dimension) if op.name in _RULES else None


def _all_along(op: Op, dimension: int) -> _Dimensions:
    return _Dimensions({at: dimension for at, operand in enumerate(op.operands) if operand.type.shape}, dimension)


def _spans(op: Op, part: Sequence[int], dimension: int) -> bool:
    """Returns whether an access or a slice takes the whole of its ref along a dimension."""
    whole = op.ref.type.shape
    return len(part) == len(whole) and part[dimension] == whole[dimension] and op.indices[dimension].constant == 0


def _access(op: Op, dimension: int) -> _Dimensions | None:
    part = (op.result if op.results else op.stored).shape
    return _all_along(op, dimension) if _spans(op, part, dimension) and access_strides(op)[dimension] == 1 else None


def _reshape(op: Op, dimension: int) -> _Dimensions | None:
    """The steps can lie along any dimension of the result that has as many elements outside it as before."""
    old, new = op.operands[0].shape, op.result.shape
    fitting = [at for at in range(len(new)) if math.prod(new[:at]) == math.prod(old[:dimension])]
    if not fitting:
        return None
    return _Dimensions({0: dimension}, next((at for at in fitting if new[at] == old[dimension]), fitting[-1]))


def _broadcast(op: Op, position: int, dimension: int) -> _Dimensions | None:
    old, new = op.operands[0].shape, op.result.shape
    result = dimension + len(new) - len(old)
    return _Dimensions({0: dimension}, result) if new[result] == old[dimension] else None


def _reduction(op: Op, position: int, dimension: int) -> _Dimensions | None:
    reduced = op.integers("reduction_dims") if op.has("reduction_dims") else [op.integer("axis")]
    if position or dimension in reduced:
        return None
    result = dimension - sum(at < dimension for at in reduced)
    return _Dimensions(dict(enumerate([dimension, result][: len(op.operands)])), result)


def _matmul(op: Op, position: int, dimension: int) -> _Dimensions | None:
    left, right, order = MatmulDims.of(op.ir)
    # For each batch axis and then each free axis, the dimension that it has in either operand.
    axes = [{0: own, 1: other} for own, other in zip(left.batch, right.batch, strict=True)]
    axes += [{0: own} for own in left.free] + [{1: own} for own in right.free]
    for result, number in enumerate(order):
        if (operands := axes[number] | {2: result}).get(position) == dimension:
            return _Dimensions(operands, result)
    return None


def _strided_slice(op: Op, position: int, dimension: int) -> _Dimensions | None:
    return _all_along(op, dimension) if op.result.shape[dimension] == op.operands[0].shape[dimension] else None


def _extract(op: Op, position: int, dimension: int) -> _Dimensions | None:
    result = dimension - len(op.integers("static_position"))
    return _Dimensions({0: dimension}, result) if result >= 0 else None


def _along_another(op: Op, position: int, dimension: int) -> _Dimensions | None:
    """The rule for ops that move elements along the dimension that they name."""
    return None if op.integer("dimension") == dimension or op.has("stride") else _all_along(op, dimension)


def _memref_slice(op: Op, position: int, dimension: int) -> _Dimensions | None:
    return _all_along(op, dimension) if _spans(op, op.result.type.shape, dimension) else None


def _memref_squeeze(op: Op, position: int, dimension: int) -> _Dimensions | None:
    kept = list(surviving_axes(op))
    return _Dimensions({0: dimension}, kept.index(dimension)) if dimension in kept else None


_RULES: dict[str, Callable[[Op, int, int], _Dimensions | None]] = {
    _BROADCAST: _broadcast,
    "vector.multi_reduction": _reduction,
    "tpu.reduce_index": _reduction,
    "tpu.matmul": _matmul,
    "vector.extract_strided_slice": _strided_slice,
    "vector.extract": _extract,
    "tpu.concatenate": _along_another,
    "tpu.repeat": _along_another,
    "tpu.dynamic_rotate": _along_another,
    "tpu.memref_slice": _memref_slice,
    "tpu.memref_squeeze": _memref_squeeze,
}
