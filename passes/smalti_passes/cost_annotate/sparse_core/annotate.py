"""Costs a kernel that uses the SparseCore: a launch, and then the time of its slowest core.

A core's time is that of its straight-line regions and of its waits for its own DMAs. Cores are taken not to wait for
each other, beyond a round trip at each barrier.
"""

import collections
import dataclasses
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.cost.annotations import write_kernel_cost
from smalti.cost.records import Cost, KernelCost, LineCost, Peaks
from smalti.framework import PassError, Pipeline, source_line
from smalti.mosaic import Graph, Trait, ops_with, ops_with_any
from smalti.mosaic.cores import CoreKind, core_kind, sparse_core_functions, tensor_core_part
from smalti.mosaic.graph import Op
from smalti.mosaic.kernel import Kernel, functions_of, kernels_of
from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions, Extreme, line_of
from smalti_passes.cost_annotate.call_sites import CallStacks, call_sites
from smalti_passes.cost_annotate.kernel import annotate_kernel, read_kernel
from smalti_passes.cost_annotate.kernel.annotate import REMOTE
from smalti_passes.cost_annotate.kernel.call import operands_of
from smalti_passes.cost_annotate.kernel.counts import counts_of, dead_ops
from smalti_passes.cost_annotate.kernel.evaluator import Evaluator
from smalti_passes.cost_annotate.kernel.grid import Contents, Grid
from smalti_passes.cost_annotate.kernel.recording import Recording
from smalti_passes.cost_annotate.kernel.straight_line import straight_line_regions
from smalti_passes.cost_annotate.kernel.tracing import trace_of
from smalti_passes.cost_annotate.sparse_core.cycles import issues_of, region_cycles
from smalti_passes.cost_annotate.sparse_core.memory import subcore_buffers
from smalti_passes.cost_annotate.sparse_core.rewriting import make_followable
from smalti_passes.cost_annotate.sparse_core.streams import Streams, copy_of

_COPIES, _STARTS = ops_with_any(Trait.DMA_START, Trait.DMA_WAIT), ops_with(Trait.DMA_START)
_SECONDS = operator.attrgetter("seconds")
_CORE_AXES = "core_parallel", "subcore_parallel"


class _Call(NamedTuple):
    """What one call adds to its kernel. `contents` returns an operand's value, or None if that is unknown."""

    name: str
    contents: Contents
    operand_types: Sequence[ir.Type] | None
    result_types: Sequence[ir.Type] | None
    recording: Recording | None


class _Part(NamedTuple):
    """The cost of one kind of core."""

    lines: Sequence[LineCost]
    call_sites: tuple[LineCost, ...]

    @property
    def seconds(self) -> float:
        return sum(line.seconds for line in self.lines)


class _Function:
    """One kind of core's function, with the costs that do not depend on its operands."""

    def __init__(self, written: Graph, chip: Target, is_tiled: bool) -> None:
        self.chip, self.kind = chip, core_kind(written.function)
        self.buffers = subcore_buffers(Kernel(written.function), written, chip, is_tiled)
        self._module = written.function.parent.clone(ip=False).operation
        function = functions_of(self._module)[written.function.attributes["sym_name"].value]
        orders = make_followable(function)
        self.kernel, self.graph = Kernel(function), Graph(function)
        origins = {op: written.ops[orders[op.ir]] for op in self.graph.ops if op.ir in orders}
        self._stand_ins = {origin: op for op, origin in origins.items()}
        self.copies = {op: copy_of(origins[op], chip, is_tiled) for op in self.graph.ops if op.name in _COPIES}
        self.issues = issues_of(self.graph, chip)
        self.regions = straight_line_regions(self.graph, dict.fromkeys(self.graph.ops, ()), chip)
        self.seconds = [
            region_cycles(own.ops, not own.follows, self.issues, chip) / chip.clock_hz for own in self.regions
        ]

    def costs(self, call: _Call, assumptions: Assumptions) -> dict[Op, Cost]:
        """Returns each op's counts over all cores, and its seconds on the slowest core."""
        kernel, graph, chip = self.kernel, self.graph, self.chip
        operands = operands_of(kernel, graph, call.operand_types, call.result_types)
        grid = Grid(kernel, graph, operands, call.contents, chip, call.name, assumptions, self._own(call.recording))
        body = Evaluator(graph, grid.sizes, assumptions, grid.control)
        scope_seconds = collections.defaultdict[Hashable, float](float)
        for region, seconds in zip(self.regions, self.seconds, strict=True):
            scope_seconds[region.scope.number] += seconds
        body.scope_cost = scope_seconds.__getitem__
        tally = grid.tally(body)
        steps = tuple(axis for axis, kind in enumerate(kernel.semantics) if kind not in _CORE_AXES)

        def by_core(key: Hashable) -> np.ndarray:
            return np.ravel((grid.weights * tally.get(key, 0)).sum(steps))

        runs = {scope: by_core(scope.number) for scope in graph.scopes}
        amounts = {op: by_core(op) if op in tally else runs[op.scope] for op in self.copies if op.name in _STARTS}
        copying = sum((amounts[op] * self.copies[op].size.padded_bytes for op in amounts), by_core(None))
        streams = Streams(chip, self.kind, max(round(copying.sum() / max(copying.max(), 1)), 1))
        sizes, totals = {op: copy.size for op, copy in self.copies.items()}, [own.sum() for own in runs.values()]
        stalls = streams.mean_stalls(
            trace_of(grid, self.regions, sizes, totals, assumptions), self.copies, self.seconds
        )

        each = {**dict(self._shares()), **{op: stall + self._issue_seconds(op) for op, stall in stalls.items()}}
        slowest = int(np.argmax(sum(seconds * runs[op.scope] for op, seconds in each.items()) + by_core(None)))
        dead, costs = dead_ops(graph.ops), {}
        for op, seconds in each.items():
            times, total = float(runs[op.scope][slowest]), float(runs[op.scope].sum())
            busy = {self.issues[op].bound: self._issue_seconds(op) * times} if op in self.issues else {}
            if stalls.get(op):
                busy["latency"] = min(stalls[op], chip.constants.sparse_dma_seconds) * times
            costs[op] = Cost(seconds=seconds * times, unit_seconds=busy)
            if op.has_vectors and op not in dead:
                counts = counts_of(op)
                costs[op] += Cost(
                    flops=round(counts.flops * total), transcendentals=round(counts.transcendentals * total)
                )
        for op, amount in amounts.items():
            size, total = self.copies[op].size, float(amount.sum())
            if size.remote:
                busy = {"interconnect": streams.seconds(self.copies[op]) * float(amount[slowest])}
            else:
                busy = {"HBM": streams.hbm_seconds(self.copies[op]) * total}
            costs[op] += Cost(
                bytes_accessed=round(size.bytes * size.hbm_ends * total),
                ici_bytes={REMOTE: round(size.bytes * total)} if size.remote else {},
                unit_seconds=busy,
            )
        moved = sum(grid.traffic(own).logical_bytes for own in operands if own.block_spec.is_blocked)
        blocks = Cost(bytes_accessed=moved, unit_seconds={"HBM": moved / streams.hbm_rate})
        return costs | {graph.ops[-1]: costs.get(graph.ops[-1], Cost()) + blocks}

    def _own(self, recording: Recording | None) -> Recording | None:
        """Returns the part of a recording that is for this function, under its rewritten ops, or None."""
        steps = {
            point: {self._stand_ins[op]: results for op, results in step.items() if op in self._stand_ins}
            for point, step in (recording or {}).items()
        }
        return steps if any(steps.values()) else None

    def _issue_seconds(self, op: Op) -> float:
        return self.issues[op].cycles / self.chip.clock_hz

    def _shares(self) -> Iterator[tuple[Op, float]]:
        """Divides the time of each region between its ops, by their cycles. Without any, the last op gets it."""
        for region, seconds in zip(self.regions, self.seconds, strict=True):
            cycles = {op: self.issues[op].cycles for op in region.ops if op in self.issues} or {region.ops[-1]: 1}
            total = sum(cycles.values())
            yield from ((op, seconds * own / total) for op, own in cycles.items())


class SparseKernel:
    """A kernel that uses the SparseCore, ready to be costed for any call.

    Attributes:
        graph: Its first function, in a copy of the kernel that the executor can run.
    """

    def __init__(self, module: ir.Operation, chip: Target, is_tiled: bool = True) -> None:
        first = sparse_core_functions(module)[0]
        if chip.sparse_core is None:
            raise PassError(first, f"this kernel is for the SparseCore, and a {chip.name} has none that Pallas can use")
        self.chip, self.function, self._cores = chip, first, chip.sparse_core
        self._module = module.clone(ip=False).operation
        Pipeline.parse("canonicalize,cse").run(self._module, verify_each=False)
        graphs = [Graph(entry) for entry in kernels_of(self._module) if core_kind(entry) is not CoreKind.TENSOR]
        self.graph = graphs[0]
        self._functions = [_Function(graph, chip, is_tiled) for graph in graphs]
        self._tensor_module = tensor_core_part(module)
        self._tensor = self._tensor_module and read_kernel(self._tensor_module, chip, layouts=False)

    def annotate(
        self,
        *,
        name: str,
        trips: Mapping[str, int],
        contents: Contents = lambda position: None,
        operand_types: Sequence[ir.Type] | None = None,
        result_types: Sequence[ir.Type] | None = None,
        recording: Recording | None = None,
        annotate_function: bool = True,
    ) -> KernelCost:
        """Costs one call. The arguments are those of `annotate_kernel`."""
        chip, assumptions = self.chip, Assumptions(trips)
        call = _Call(name, contents, operand_types, result_types, recording)
        parts = self._parts(call, assumptions)
        lines = _together(parts, chip)
        total = Cost.total((line, 1) for line in lines)
        low, high = total.seconds, _launch(chip).seconds + sum(part.seconds for part in parts)
        if assumptions.has_guesses:
            fewest, fullest = (Assumptions(trips, extreme=end) for end in (Extreme.LEAST, Extreme.MOST))
            least, most = (sum(x.seconds for x in _together(self._parts(call, end), chip)) for end in (fewest, fullest))
            low, high = min(low, least), math.inf if fullest.is_unbounded else max(high, most)
        spread = chip.constants.sparse_spread * (1 if self._cores.is_timed else chip.constants.untimed_widening)
        file, line, _ = line_of(self.function)
        cost = KernelCost.of(
            total,
            name=call.name,
            target=chip.name,
            peaks=Peaks.of(chip),
            seconds_range=(low / spread, high * spread),
            file=file,
            line=line,
            grid=max((tuple(size or 1 for size in own.kernel.grid) for own in self._functions), key=len),
            vmem=tuple(max((own.buffers for own in self._functions), key=lambda some: sum(x.bytes for x in some))),
            vmem_limit_bytes=self._cores.vmem_bytes,
            vmem_capacity_bytes=self._cores.vmem_bytes,
            lines=tuple(sorted(lines, key=lambda line: -line.seconds)),
            call_sites=max(parts, key=_SECONDS).call_sites,
            unknowns=assumptions.unknowns,
            notes=tuple(assumptions.notes),
            depends_on_data=assumptions.depends_on_data,
        )
        if annotate_function:
            write_kernel_cost(self.function, cost)
        return cost

    def _parts(self, call: _Call, assumptions: Assumptions) -> list[_Part]:
        parts = [_part_of(own.costs(call, assumptions)) for own in self._functions]
        if self._tensor:
            cost = annotate_kernel(
                self._tensor,
                self.chip,
                contents=call.contents,
                operand_types=call.operand_types,
                result_types=call.result_types,
                trips=assumptions.trips,
                annotate_ops=False,
                annotate_function=False,
                advise=False,
            )
            assumptions.add(self.function.location, cost)
            parts.append(_Part(cost.lines, cost.call_sites))
        return parts


def _launch(chip: Target) -> LineCost:
    seconds = chip.constants.sparse_launch_seconds
    return LineCost(ops=("the SparseCore's launch",), seconds=seconds, unit_seconds={"launch": seconds})


def _together(parts: Sequence[_Part], chip: Target) -> list[LineCost]:
    """Returns the lines of all parts, which run at once. Only those of the slowest keep their time.

    One more line has the time by which the DMAs outlast it, if they do.
    """
    slowest = max(parts, key=_SECONDS)
    lines = [x if part is slowest else dataclasses.replace(x, seconds=0.0) for part in parts for x in part.lines]
    total = Cost.total((line, 1) for line in lines)
    late = max(total.unit_seconds.get(bound, 0) for bound in ("HBM", "interconnect")) - total.seconds
    return [*lines, _launch(chip), *([LineCost(ops=("the rest of its DMAs",), seconds=late)] if late > 0 else [])]


def _part_of(costs: Mapping[Op, Cost]) -> _Part:
    ops = collections.defaultdict[tuple[str, int], list[Op]](list)
    for op, cost in costs.items():
        if cost.seconds or cost.bytes_accessed:
            ops[(source_line(op.ir.location) or ("", 0))[:2]].append(op)
    lines = [
        LineCost.of(
            Cost.total((costs[op], 1) for op in own),
            file=file,
            line=line,
            ops=tuple(dict.fromkeys(op.name for op in own)),
        )
        for (file, line), own in ops.items()
    ]
    stacks = CallStacks()
    return _Part(lines, call_sites((stacks(op.ir.location), costs[op], 1) for own in ops.values() for op in own))
