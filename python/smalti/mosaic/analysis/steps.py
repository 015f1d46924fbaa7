"""Finds the value that an integer has in each step of the grid, and what a step first does to a buffer."""

import enum
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from smalti.framework.kernels import arguments_of
from smalti.framework.values import INTEGER_TESTS
from smalti.mosaic.analysis.effects import is_plain_access, may_alias, reads
from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.mosaic.ops import Trait, ops_with, ops_with_any

_MOST_STEPS = 1 << 22
_LOADS, _STORES = ops_with(Trait.LOAD), ops_with(Trait.STORE)
_RESHAPES = ops_with(Trait.RESHAPE)
_MAY_SKIP = ops_with_any(Trait.LOOP, Trait.BRANCH)
_RULES: dict[str, Callable[..., np.ndarray]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "arith.remsi": np.fmod,
    "arith.floordivsi": np.floor_divide,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.select": np.where,
    "arith.extui": np.asarray,
    "arith.index_cast": np.asarray,
    "tpu.assume_multiple": np.asarray,
    "eq": np.equal,
    "ne": np.not_equal,
    "slt": np.less,
    "sle": np.less_equal,
    "sgt": np.greater,
    "sge": np.greater_equal,
}


class StepValues:
    """Tabulates the scalars that follow from the grid's indices alone. In a kernel with a grid of (2, 4):

        steps[pl.program_id(1) // 2]         # array([[0, 0, 1, 1]])
        steps[table_ref[pl.program_id(0)]]   # None
        steps.axes(table_ref[pl.program_id(0)])   # {0}

    A table has an axis for each of the grid's, whose size is 1 where the value does not depend on it.
    """

    def __init__(self, graph: Graph, grid: Sequence[int | None] | None = None) -> None:
        """Takes the function's first arguments as indices in `grid`, which by default is the function's own."""
        self._graph = graph
        self.function = graph.function
        self.grid = arguments_of(graph.function).grid if grid is None else tuple(grid)
        self._tables: dict[Value, np.ndarray | None] = {}
        self._axes: dict[Value, frozenset[int]] = {}
        for axis, (index, size) in enumerate(zip(graph.body.arguments, self.grid, strict=False)):
            is_known = size is not None and 0 < size <= _MOST_STEPS
            shape = [-1 if other == axis else 1 for other in range(len(self.grid))]
            self._tables[index] = np.arange(size or 0, dtype=np.int64).reshape(shape) if is_known else None

    @classmethod
    def of(cls, graph: Graph) -> "StepValues":
        """Returns the analysis that all passes share for this graph."""
        return graph.cached(cls)

    def __getitem__(self, value: Value) -> np.ndarray | None:
        """Returns the value in each step, or None if it depends on anything else or the table would be too large."""
        tables, pending = self._tables, [value]
        while value not in tables:  # A chain of values can be too long for recursion.
            last = pending[-1]
            rule = _rule(last)
            operands = last.producer.operands if rule and last.producer else []
            if missing := [operand for operand in operands if operand not in tables]:
                pending += missing
            elif rule:
                tables[pending.pop()] = _apply(rule, [tables[operand] for operand in operands], last)
            else:
                tables[pending.pop()] = self._constant(last)
        return tables[value]

    def axes(self, value: Value) -> frozenset[int]:
        """Returns the axes whose indices a value of the function's own block is computed from.

        Axes of size 1 are left out. So is anything that reaches the value through memory.
        """
        if not self._axes:
            for axis, (index, size) in enumerate(zip(self._graph.body.arguments, self.grid, strict=False)):
                self._axes[index] = frozenset([] if size == 1 else [axis])
            for op in self._graph.body.ops:
                inputs = (self._axes.get(operand, ()) for inner in op.walk() for operand in inner.operands)
                self._axes |= dict.fromkeys(op.results, frozenset[int]().union(*inputs))
        return self._axes.get(value, frozenset())

    def _constant(self, value: Value) -> np.ndarray | None:
        number = value.constant
        if (query := value.made_by("tpu.iteration_bound")) and query.integer("dim") < len(self.grid):
            number = self.grid[query.integer("dim")]
        if number is None:
            return None
        return np.full([1] * len(self.grid), number & 1 if value.element == "i1" else number, np.int64)


def _rule(value: Value) -> Callable[..., np.ndarray] | None:
    op = value.producer
    if op is None or op.has_vectors or any(one.element not in ("i1", "i32", "index") for one in (value, *op.operands)):
        return None
    name = INTEGER_TESTS[op.integer("predicate")] if op.name == "arith.cmpi" else op.name
    is_signed = name.endswith("si") or name in INTEGER_TESTS[2:] or name == "arith.index_cast"
    return None if is_signed and op.operands[0].element == "i1" else _RULES.get(name)


def _apply(rule: Callable[..., np.ndarray], operands: list[np.ndarray | None], value: Value) -> np.ndarray | None:
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands) or math.prod(np.broadcast_shapes(*(one.shape for one in known))) > _MOST_STEPS:
        return None
    try:
        with np.errstate(all="raise"):
            table = np.asarray(rule(*known)).astype(np.int32).astype(np.int64)
    except FloatingPointError:  # A division by zero.
        return None
    return table & 1 if value.element == "i1" else table


class FirstUse(enum.Enum):
    """What a step does to a buffer first."""

    MAY_READ = enum.auto()
    """It may read what an earlier step left there."""
    OVERWRITES = enum.auto()
    """It surely stores to all of it, before it reads any."""
    NEITHER = enum.auto()
    """It reads nothing of an earlier step's, but may leave some of that there."""


def first_use(graph: Graph, buffer: Value, at_zero: Collection[int] = ()) -> FirstUse:
    """Returns what every step whose index is 0 along the axes `at_zero` does to a buffer first.

    An accumulator that is cleared under `pl.when(pl.program_id(2) == 0)` gives OVERWRITES with `at_zero=[2]`, and
    MAY_READ without.
    """
    steps = StepValues.of(graph)
    chosen = tuple(slice(0, 1) if axis in at_zero else slice(None) for axis in range(len(steps.grid)))

    def in_scope(scope: Scope) -> FirstUse:
        return next((use for use in map(of_op, scope.ops) if use is not FirstUse.NEITHER), FirstUse.NEITHER)

    def of_op(op: Op) -> FirstUse:
        if not op.regions:
            return _own_use(op, buffer)
        uses = [in_scope(scope) for scope in op.regions]
        if op.name == "scf.if":
            if_true, if_false = (*uses, FirstUse.NEITHER)[:2]
            condition = steps[op.operands[0]]
            outcomes = [0, 1] if condition is None else np.unique(condition[chosen])
            uses = [if_true if outcome else if_false for outcome in outcomes]
        elif op.name in _MAY_SKIP:
            uses.append(FirstUse.NEITHER)
        if FirstUse.MAY_READ in uses:
            return FirstUse.MAY_READ
        return FirstUse.NEITHER if FirstUse.NEITHER in uses else FirstUse.OVERWRITES

    return in_scope(graph.body)


def _own_use(op: Op, buffer: Value) -> FirstUse:
    if not (op.name in _LOADS and _is_unused(op.result)) and any(may_alias(ref, buffer) for ref in reads(op)):
        return FirstUse.MAY_READ
    if op.name in _STORES and op.ref is buffer and is_plain_access(op):
        is_whole = math.prod(op.stored.type.shape) == math.prod(buffer.type.shape)
        if is_whole and all(index.constant == 0 for index in op.indices):
            return FirstUse.OVERWRITES
    return FirstUse.NEITHER


def _is_unused(loaded: Value) -> bool:
    """Returns whether a value is at most reshaped, as that of the load that Pallas puts before each store is."""
    return all(user.name in _RESHAPES and _is_unused(user.result) for user, _ in loaded.uses)
