"""Proves what it can about a kernel before it runs, so that the executor can skip the checks for that.

An access that is sure to be in bounds needs no check, and a DMA that nothing can observe in flight needs no record. A
compiled kernel that has only those never calls the host. Integers and DMAs come from the core's analyses. Views come
from the executor's own semantics, applied to intervals in place of numbers.
"""

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from smalti.executor.accesses import ALLOCATIONS, LOADS, SEMAPHORE_OPS, STORES, accessed, named
from smalti.executor.arrays import NUMPY
from smalti.executor.buffers import KernelBuffer
from smalti.executor.program import ArrayType, DecodedBlock, DecodedOp, Decoder
from smalti.executor.refs import RefView
from smalti.mosaic import Graph
from smalti.mosaic.analysis import Dmas, Interval, Loops, Ranges
from smalti.mosaic.graph import Op
from smalti.mosaic.ops import DMA

if TYPE_CHECKING:
    from smalti.executor.kernel import Runnable


class Granularity(NamedTuple):
    """Says that the DMAs into a buffer cover whole runs of `run` stored elements, in whole fields of `unit` bits."""

    run: int
    unit: int


class AccessAnalysis(NamedTuple):
    """What the compiled executor must track while a kernel runs.

    Attributes:
        granularities: One for each buffer that some DMA writes while the kernel can observe it.
        counted: The semaphores that have any other use than an unobserved DMA and its own wait.
    """

    granularities: dict[KernelBuffer, Granularity]
    counted: set[KernelBuffer]


def analyse(kernel: "Runnable", decoder: Decoder) -> AccessAnalysis:
    """Sets `in_bounds` and the other proven fields of the kernel's ops and blocked operands."""
    refs = [buffer.ref for buffer in kernel.arguments]
    body = _FunctionWalk(kernel, decoder, Ranges.of(decoder.graphs[kernel.body]), kernel.body, refs)
    for blocked in kernel.blocked_operands:
        index = [Interval.of(0)] * len(blocked.shape)
        if index_map := blocked.index_map:
            ranges = Ranges(decoder.graphs[index_map], kernel.grid)
            _FunctionWalk(kernel, decoder, ranges, index_map, refs)
            index = [ranges[decoder.values[value]] for value in index_map.yields]
        blocked.is_fixed = kernel.steps == 1 or all(at.least == at.most for at in index)
        blocked.in_bounds = all(index[axis].least >= 0 and index[axis].most < n for axis, n in blocked.limits())
    granularities = {}
    for buffer, targets in body.targets.items():
        run = math.gcd(*(ref.run(buffer.stored_shape) if ref else 1 for ref in targets))
        granularities[buffer] = Granularity(run, min(ref.unit if ref else buffer.type.bits for ref in targets))
    return AccessAnalysis(granularities, body.counted)


class _FunctionWalk:
    """Visits one function's ops and those of its callees. `refs` are its arguments after the grid's indices."""

    def __init__(
        self, kernel: "Runnable", decoder: Decoder, ranges: Ranges, body: DecodedBlock, refs: Sequence[RefView]
    ) -> None:
        self.kernel, self.decoder = kernel, decoder
        self.counted: set[KernelBuffer] = set()
        self.targets: dict[KernelBuffer, list[RefView | None]] = collections.defaultdict(list)
        """The target of each observable DMA, or None for one that is chosen at run time."""
        self._ranges, self._graph = ranges, decoder.graphs[body]
        self._refs = dict(zip(body.arguments[len(kernel.grid) :], refs, strict=False))
        self._external = {*kernel.operands, *kernel.results}
        self._aliased = {buffer for buffer, count in collections.Counter(kernel.arguments).items() if count > 1}
        self._awaited = set[Op]()
        self._visit(body)

    def _integer(self, value: int) -> int | Interval:
        found = self._ranges[self.decoder.values[value]]
        return found.least if found.least == found.most else found

    def _visit(self, block: DecodedBlock) -> None:
        for op in block.ops:
            if op.blocks:
                self._visit_regions(op)
            elif op.name in LOADS or op.name in STORES:
                self._visit_access(op)
            elif op.name in SEMAPHORE_OPS:
                self._visit_synchronization(op)
            elif op.name in ALLOCATIONS:
                self._refs.update((result, self.kernel.roots[result][0].ref) for result in op.results)
            elif op.pure and op.types and op.type.space and self._follows(op.type):
                self._visit_view(op)

    def _visit_regions(self, op: DecodedOp) -> None:
        if op.name == "scf.for":
            most = Loops.of(self._graph).max_trips(self.decoder.ops[op])
            op.trips = None if most is None else max(most, 1)
        for block in op.blocks:
            outer = self._ranges, self._graph
            if callee := self.decoder.graphs.get(block):
                self._ranges, self._graph = Ranges.of(callee), callee
            self._visit(block)
            self._ranges, self._graph = outer

    def _follows(self, view: ArrayType) -> bool:
        """Returns whether proofs about a view can pay for themselves.

        A kernel that communicates runs on NumPy, where checking a view costs less than proving it.
        """
        return view.space != "semaphore_mem" and not self.kernel.communicates

    def _visit_view(self, op: DecodedOp) -> None:
        if not op.operands or any(type.space for type in op.operand_types[1:]):
            return
        scalars = [self._integer(value) for value in op.operands[1:]]
        if op.name == "tpu.memref_slice":
            op.multiples = tuple(Interval.of(offset).multiple for offset in scalars[: len(op.type.shape)])
        if source := self._refs.get(op.operands[0]):
            try:
                self._refs[op.results[0]] = op.rule(NUMPY, op, source, *scalars)
            except NotImplementedError:
                return  # It is reported if it runs.

    def _visit_access(self, op: DecodedOp) -> None:
        position = 1 if op.name in STORES else 0
        if ref := self._refs.get(op.operands[position]):
            indices = [self._integer(value) for value in op.operands[position + 1 :][: len(ref.axes)]]
            op.multiples = tuple(Interval.of(index).multiple for index in indices)
            op.in_bounds = not accessed(op, ref, indices).unproven_ranges()

    def _visit_synchronization(self, op: DecodedOp) -> None:
        if op.name == DMA:
            self._visit_dma(op)
        else:
            op.is_awaited = self.decoder.ops[op] in self._awaited
        if not op.is_awaited:
            self.counted.update(buffer for buffer in self.kernel.buffers(op.operands) if buffer.is_semaphore)

    def _visit_dma(self, op: DecodedOp) -> None:
        source, target, semaphore = named(op, op.operands, "source", "target", "target_semaphore")
        ends = self._refs.get(source), self._refs.get(target)
        op.in_bounds = all(end and not end.unproven_ranges() for end in ends)
        semaphores, buffers = self.kernel.buffers([semaphore]), self.kernel.buffers([target])
        if self._external.issuperset(semaphores):
            op.is_awaited = True  # Perhaps by another kernel.
            self.counted.update(semaphores)
        elif self._has_one_name(buffers, self._graph) and Dmas.of(self._graph).is_unobserved(self.decoder.ops[op]):
            op.is_awaited = True
            self._awaited.add(Dmas.of(self._graph).waits[self.decoder.ops[op]])
        else:
            for buffer in buffers:
                self.targets[buffer].append(self._refs.get(target))

    def _has_one_name(self, buffers: Sequence[KernelBuffer], graph: Graph) -> bool:
        """Returns False if a call may pass one of these buffers twice, which the function itself cannot tell."""
        return graph is self.decoder.graphs[self.kernel.body] and self._aliased.isdisjoint(buffers)
