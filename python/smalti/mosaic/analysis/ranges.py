"""Finds the interval and the divisibility of each integer in a kernel, as far as they are known before it runs."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence

from smalti.framework.kernels import arguments_of
from smalti.framework.values import INTEGER_TESTS, constant_of
from smalti.mosaic.analysis import intervals
from smalti.mosaic.analysis.divisibility import Prover, is_proven_multiple, loop_counted_by
from smalti.mosaic.analysis.intervals import Interval
from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.ops import OPS, Trait, ops_with

__all__ = ["Interval", "Ranges"]

_MOVEMENTS = ops_with(Trait.MOVEMENT, without=(Trait.VREG_LEVEL,))
_CASE_DEPTH = 6
"""How many ops are followed back from a select, for each sign of its last operand."""


class Ranges:
    """Finds an interval that holds an integer, or every element of a vector of integers.

    Integers count as signed, and a mask is 0 or 1. In a kernel with a grid of 4:

        start = pl.program_id(0) * 8
        ranges[start]                  # Interval(least=0, most=24, multiple=8)
        ranges.is_multiple(start, 4)   # True

    Each value is worked out when it is first asked for. A value that a loop carries can be any number.
    """

    def __init__(self, graph: Graph, grid: Sequence[int | None] | None = None) -> None:
        """Takes the function's first arguments as indices in `grid`, which by default is the function's own.

        Pass the kernel's grid for an index map. A size that is None or negative is not known.
        """
        if grid is None:
            grid = arguments_of(graph.function).grid
        self._grid = [None if size is None or size < 0 else size for size in grid]
        self._known: dict[Value, Interval] = {}
        for index, size in zip(graph.body.arguments, self._grid, strict=False):
            last = Interval().most if size is None else max(size - 1, 0)
            self._known[index] = _fit(Interval(0, last), index)

    @classmethod
    def of(cls, graph: Graph) -> "Ranges":
        """Returns the analysis that all passes share for this graph."""
        return graph.cached(cls)

    def __getitem__(self, value: Value) -> Interval:
        known, pending = self._known, [value]
        while value not in known:  # A chain of values can be too long for recursion.
            last = pending[-1]
            if missing := [each for each in _inputs(last) if each not in known]:
                pending += missing
            elif pending.pop() not in known:
                known[last] = _fit(self._infer(last), last)
        return known[value]

    def is_multiple(self, value: Value, factor: int, prover: Prover = Prover.SMALTI) -> bool:
        """Returns whether the value is sure to be a multiple of `factor`, by smalti's reasoning or by Mosaic's."""
        if prover is Prover.SMALTI and self[value].multiple % factor == 0:
            return True
        return is_proven_multiple(value, factor, prover)

    def _infer(self, value: Value) -> Interval | None:
        """Returns the interval of a value whose `_inputs` are known."""
        if not _is_followed(value):
            return None
        if loop := loop_counted_by(value):
            return None if loop.has("unsignedCmp") else _counter(*(self[bound] for bound in loop.operands[:3]))
        op = value.producer
        if op is None:
            return None
        if op.name in _MOVEMENTS:
            return _union(self[operand] for operand in _inputs(value))
        match op.name:
            case "arith.constant":
                number = value.constant if value.constant is not None else constant_of(value.ir)
                numbers = op.ir.attributes["value"] if number is None else [number]
                return _union(Interval.of(int(each)) for each in numbers)
            case "tpu.iota":
                return Interval(0, math.prod(value.shape[axis] for axis in op.integers("dimensions")) - 1)
            case "tpu.reduce_index":
                return Interval(0, op.operands[0].shape[op.integer("axis")] - 1)
            case "tpu.iteration_bound" if op.integer("dim") < len(self._grid):
                return Interval.of(self._grid[op.integer("dim")])
            case "tpu.assume_multiple":
                given = self[op.operands[0]]
                return dataclasses.replace(given, multiple=math.lcm(given.multiple, op.integer("multiple") or 1))
            case "arith.select":
                # Code that wraps a negative index, or corrects a remainder, selects by the sign of the last operand.
                pivot = op.operands[2]
                cases = _split_by_sign(self[pivot])
                return _union(self._assuming({pivot: case}, pivot, value, _CASE_DEPTH) for case in cases)
        return _apply(op, self._known) if _has_rule(op) else None

    def _assuming(self, facts: dict[Value, Interval], pivot: Value, value: Value, depth: int) -> Interval:
        """Returns the interval of those elements of `value` for which `facts` hold, and adds it to them."""
        if value not in facts:
            op = value.producer
            if op is None or not depth or not _has_rule(op) or (pivot.producer and op.order < pivot.producer.order):
                return self[value]
            operands = {operand: self._assuming(facts, pivot, operand, depth - 1) for operand in op.operands}
            facts[value] = _fit(_apply(op, operands), value)
        return facts[value]


def _is_followed(value: Value) -> bool:
    """Returns whether the value holds integers of 32 bits or fewer."""
    return value.element[0] == "i" and value.type.bits <= 32 and not value.type.space


def _has_rule(op: Op) -> bool:
    is_known = op.name in intervals.RULES or op.name == "arith.cmpi"
    return is_known and all(map(_is_followed, (*op.operands, op.result)))


def _inputs(value: Value) -> Sequence[Value]:
    """Returns the values whose intervals decide this one's."""
    op = value.producer
    if op is None:
        loop = loop_counted_by(value)
        return loop.operands[:3] if loop else ()
    if op.name in _MOVEMENTS:
        return op.operands[: OPS[op.name].data]
    return op.operands if op.name == "tpu.assume_multiple" or _has_rule(op) else ()


def _apply(op: Op, known: Mapping[Value, Interval]) -> Interval | None:
    operands, bits = [known[operand] for operand in op.operands], op.operands[-1].type.bits
    if op.name == "arith.cmpi":
        return intervals.compare(INTEGER_TESTS[op.integer("predicate")], operands[0], operands[1], bits)
    return intervals.apply(op.name, operands, bits)


def _counter(start: Interval, stop: Interval, step: Interval) -> Interval | None:
    """Returns the interval of a loop's counter."""
    if step.most <= 0:
        return None
    last = max(stop.most - 1, start.least)
    if start.constant is not None and step.constant is not None:
        last -= (last - start.constant) % step.constant
    return Interval(start.least, last, math.gcd(start.multiple, step.multiple))


def _union(parts: Iterable[Interval]) -> Interval:
    return functools.reduce(operator.or_, parts)


def _fit(found: Interval | None, value: Value) -> Interval:
    """Returns the interval if the value's type can hold it. Otherwise the value wraps around, and can be anything."""
    whole = Interval.of_width(value.type.bits)
    if found is None or found.least < whole.least or found.most > whole.most:
        return whole
    return found if found.constant is None else Interval.of(found.constant)


def _split_by_sign(x: Interval) -> list[Interval]:
    parts = (x.least, min(x.most, -1)), (max(x.least, 0), min(x.most, 0)), (max(x.least, 1), x.most)
    return [Interval(least, most, x.multiple) for least, most in parts if least <= most]
