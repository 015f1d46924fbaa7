"""What can be told of a kernel before it runs, by following its scalars as intervals and its memrefs as views.

An access that is sure to be in bounds needs no check, and a DMA that is waited for at once needs no record. A kernel
that has only those runs with no call to the host.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from smalti.executor.arrays import NUMPY
from smalti.executor.buffers import Buffer
from smalti.executor.meanings import memory
from smalti.executor.program import DYNAMIC, Block, Op
from smalti.executor.refs import Ref
from smalti.mosaic.analysis.ranges import Interval
from smalti.mosaic.ops import WAITS

if TYPE_CHECKING:
    from smalti.executor.kernel import Runnable

_ANY, _EITHER = Interval(), Interval(0, 1)


class Grain(NamedTuple):
    """The DMAs into a buffer cover whole runs of so many stored elements, in whole fields of so many bits."""

    run: int
    unit: int


def _shifted(a: Interval, b: Interval, combine: Callable[[Interval, int], Interval]) -> Interval:
    return combine(a, 1 << b.least) if 0 <= b.least == b.most < 31 else _ANY


def _select(condition: Interval, a: Interval, b: Interval) -> Interval:
    return a if condition.least else b if not condition.most else a | b


_FORMULAS: dict[str, Callable[..., Interval]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.floordivsi"), operator.floordiv),
    **dict.fromkeys(("arith.remsi", "arith.remui"), operator.mod),
    "arith.andi": operator.and_,
    "arith.minsi": Interval.minimum,
    "arith.maxsi": Interval.maximum,
    "arith.shli": functools.partial(_shifted, combine=operator.mul),
    **dict.fromkeys(("arith.shrsi", "arith.shrui"), functools.partial(_shifted, combine=operator.floordiv)),
    "arith.select": _select,
}


def _compare(predicate: int, a: Interval, b: Interval) -> Interval:
    """`predicate` counts eq, ne, slt, sle, sgt, sge, and then the unsigned ones."""
    below, above, same = a.most < b.least, a.least > b.most, a.least == a.most == b.least == b.most
    at_least, at_most = a.least >= b.most, a.most <= b.least
    cases = (same, below or above), (below or above, same), (below, at_least), (at_most, above)
    true, false = (*cases, (above, at_most), (at_least, below), *[(False, False)] * 4)[predicate]
    return Interval.of(1) if true else Interval.of(0) if false else _EITHER


class Survey:
    """Marks the kernel's ops and windows with what it finds.

    Attributes:
        doubtful: The loads and stores that may be out of bounds, each with what it accesses, if that is known.
        grains: Of the buffers into which some DMA is not waited for at once.
        counted: The semaphores that have any other use than a DMA and its own wait.
        makers: The op that makes each scalar and memref.
    """

    def __init__(self, kernel: "Runnable") -> None:
        self.kernel = kernel
        self.doubtful: dict[Op, Ref | None] = {}
        self.grains: dict[Buffer, Grain] = {}
        self.counted: set[Buffer] = set()
        self.makers: dict[int, Op] = {}
        self._facts: dict[int, Any] = {}
        self._names: dict[int, int] = {}
        self._named: dict[Hashable, int] = {}
        self._targets: dict[Buffer, list[Ref | None]] = {}
        point = [Interval(0, _ANY.most if size == DYNAMIC else max(size - 1, 0)) for size in kernel.grid]
        refs = [buffer.ref for buffer in kernel.arguments]
        self._visit(kernel.body, [*point, *refs])
        for window in kernel.windows:
            found = self._visit(window.index_map, [*point, *refs]) if window.index_map else [0] * len(window.shape)
            index = list(map(Interval.of, found))
            window.is_fixed = kernel.steps == 1 or all(at.least == at.most for at in index)
            window.in_bounds = all(0 <= index[axis].least <= index[axis].most < n for axis, n in window.limits())
        for buffer, targets in self._targets.items():
            run = math.gcd(*(ref.run(buffer.stored_shape) if ref else 1 for ref in targets))
            self.grains[buffer] = Grain(run, min(ref.frame.unit if ref else buffer.type.bits for ref in targets))

    def fact(self, value: int) -> Any:
        """An integer, an interval, a ref, or None for a ref that is chosen at run time."""
        if value in self._facts:
            return self._facts[value]
        type, constant = self.kernel.types[value], self.kernel.constants[value]
        if constant is not None and not type.shape and type.dtype in (np.int32, np.bool_):
            return int(constant)
        return None if type.space else _EITHER if type.bits == 1 else _ANY

    def name(self, value: int) -> int:
        """The same for values that are computed in the same way."""
        if value not in self._names:
            known = self.fact(value)
            self._names[value] = self._named.setdefault(("constant", known), value) if type(known) is int else value
        return self._names[value]

    def _visit(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        self._facts.update(zip(block.arguments, arguments, strict=False))
        for op in block.ops:
            if op.blocks:
                self._visit_regions(op)
            elif op.name in (*memory.LOADS, *memory.STORES):
                self._access(op)
            elif len(op.results) == 1 and (op.type.space or not op.type.shape):
                self._define(op)
        for position, op in enumerate(block.ops):
            if op.name == "tpu.enqueue_dma":
                self._copy(op, block.ops, position)
            if op.name in memory.SYNCHRONIZATIONS and not op.is_awaited:
                self.counted.update(buffer for buffer in self.kernel.buffers(op.operands) if buffer.is_semaphore)
        return list(map(self.fact, block.yields))

    def _visit_regions(self, op: Op) -> None:
        arguments = []
        if op.name == "scf.for":
            start, stop, step = (Interval.of(self.fact(value)) for value in op.operands[:3])
            if step.least > 0 and op.operand_types[0].dtype == np.int32:
                last = max(stop.most - 1, start.least)
                if start.least == start.most and step.least == step.most:
                    last -= (last - start.least) % step.least
                arguments = [Interval(start.least, last, math.gcd(start.multiple, step.multiple))]
                trips = (last - start.least) // step.least + 1
                op.trips = trips if trips < 1 << 30 else None
        for block in op.blocks:
            self._visit(block, arguments)

    def _define(self, op: Op) -> None:
        result, operands = op.results[0], list(map(self.fact, op.operands))
        self.makers[result] = op
        if op.pure or op.name == "tpu.assume_multiple":
            key = op.name, op.type, repr(op.attributes), *map(self.name, op.operands)
            self._names[result] = self._named.setdefault(key, result)
        if op.name in memory.ALLOCATIONS:
            self._facts[result] = self.kernel.roots[result][0].ref
        elif op.type.space:
            self._facts[result] = self._view(op, operands)
        elif all(type.dtype in (np.int32, np.bool_) and not type.shape for type in (op.type, *op.operand_types)):
            found = self._scalar(op, list(map(Interval.of, operands)))
            self._facts[result] = found.least if found.least == found.most else found

    def _view(self, op: Op, operands: Sequence[Any]) -> Ref | None:
        if not op.pure or not operands or type(operands[0]) is not Ref:
            return None
        if op.name == "tpu.memref_slice" and operands[0].axes:
            op.lane_multiple = Interval.of(operands[len(operands[0].axes)]).multiple
        try:
            return op.rule(NUMPY, op, *operands)
        except NotImplementedError:
            return None

    def _scalar(self, op: Op, operands: Sequence[Interval]) -> Interval:
        is_flag = op.type.bits == 1
        if op.name == "arith.cmpi" and (op.operand_types[0].bits > 1 or op["predicate"] < 2):
            return _compare(op["predicate"], *operands)
        if op.name == "arith.xori" and is_flag:
            return _compare(1, *operands)
        if op.name in _FORMULAS and (not is_flag or op.name in ("arith.andi", "arith.select")):
            return _FORMULAS[op.name](*operands)
        if op.name in ("arith.extui", "arith.index_cast") and op.name.endswith("ui") == (op.operand_types[0].bits == 1):
            return _EITHER if is_flag else operands[0]
        if op.name == "tpu.assume_multiple":
            return dataclasses.replace(operands[0], multiple=math.lcm(operands[0].multiple, op["multiple"] or 1))
        if op.name == "tpu.iteration_bound" and self.kernel.grid[op["dim"]] != DYNAMIC:
            return Interval.of(self.kernel.grid[op["dim"]])
        return _EITHER if is_flag else _ANY

    def _access(self, op: Op) -> None:
        ref, *rest = map(self.fact, op.operands[op.name in memory.STORES :])
        if ref and ref.axes:
            op.lane_multiple = Interval.of(rest[len(ref.axes) - 1]).multiple
        part = ref and memory.accessed(op, ref, rest)
        op.in_bounds = bool(part) and not part.doubts()
        if not op.in_bounds:
            self.doubtful[op] = part

    def _copy(self, op: Op, ops: Sequence[Op], position: int) -> None:
        source, target, semaphore = memory.named(op, op.operands, "source", "target", "target_semaphore")
        op.in_bounds = all((ref := self.fact(value)) and not ref.doubts() for value in (source, target))
        semaphores = self.kernel.buffers([semaphore])
        if all(buffer in (*self.kernel.operands, *self.kernel.results) for buffer in semaphores):
            op.is_awaited = True  # Perhaps by another kernel.
            self.counted.update(semaphores)
        elif wait := self._own_wait(op, target, semaphore, ops[position + 1 :]):
            op.is_awaited = wait.is_awaited = True
        for buffer in () if op.is_awaited else self.kernel.buffers([target]):
            self._targets.setdefault(buffer, []).append(self.fact(target))

    def _own_wait(self, op: Op, target: int, semaphore: int, rest: Sequence[Op]) -> Op | None:
        """If it follows in the DMA's block, before anything could see that the DMA is still in flight."""
        kernel, names = self.kernel, [self.name(target), self.name(semaphore)]
        if any(place is not None for place in memory.named(op, op.operands, "device", "core", "source_semaphore")):
            return None
        watched = set(kernel.buffers([target]))
        for later in rest:
            if later.name in WAITS and later.get("wait_target", True) and not later.is_awaited:
                if names == list(map(self.name, memory.named(later, later.operands, "target", "target_semaphore"))):
                    return later
            elif any(not watched.isdisjoint(kernel.reads(inner)) for inner in Block([], [later], []).walk()):
                return None
        return None
