"""Suggests changes to a kernel. The gain of each is the difference to the estimate of a copy with that change.

Costing a copy takes as long as costing the kernel, so each kind of advice first checks that it could be worth it.
Advice for which no copy can be made has no figure.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator

from jaxlib.mlir import ir

from smalti.cost import Advice, KernelCost
from smalti.framework import CompileError, PassError, source_line
from smalti.mosaic.analysis import Dmas
from smalti.mosaic.call_site import CallSite
from smalti.mosaic.graph import Op
from smalti.mosaic.ops import Trait, ops_with
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.layouts import Relayout
from smalti_passes.cost_annotate.kernel.mxu import passes_of
from smalti_passes.cost_annotate.kernel.static_costs import StaticCosts, read_static_costs
from smalti_passes.cost_annotate.kernel.straight_line import straight_line_regions
from smalti_passes.kernel_rewrites.buffering import add_second_buffers, prefetch
from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable, Rewrite, listed
from smalti_passes.kernel_rewrites.coarsening import coarsen
from smalti_passes.kernel_rewrites.narrowing import narrow_inputs, with_default_precision
from smalti_passes.kernel_rewrites.proposals import Coarsenings, best_order, fetches, fits
from smalti_passes.kernel_rewrites.reordering import reorder
from smalti_passes.kernel_rewrites.unrolling import factors_to_unroll, unroll

_WORTHWHILE = 0.05
"""The share of the time that a change must save."""
_CONSPICUOUS = 0.25
"""The share of the time that a cause must take, for advice that has no figure."""
_MATMULS = ops_with(Trait.MATMUL)
_REARRANGING = {
    *ops_with(Trait.RESHAPE),
    *ops_with(Trait.TRANSPOSE),
    *ops_with(Trait.EXTRACT, Trait.ALIAS),
    "tpu.concatenate",
}
_LINES = 2
"""How many of the slowest source lines are tried for relayouts."""
_WAITING = "grid overhead", "latency", "scalar"

_Line = tuple[str, int]


def advice_for(
    cost: KernelCost,
    static: StaticCosts,
    site: CallSite,
    chip: Target,
    recost: Callable[[StaticCosts], KernelCost] | None,
) -> tuple[Advice, ...]:
    """Returns the changes that are worth making, with the largest gain first.

    `recost` costs another kernel in the same call. Without it there is only the advice that has no figure.
    """
    advisor = _Advisor(cost, static, site, chip, recost)
    found: list[Advice] = []
    for kind in advisor.kinds:
        with contextlib.suppress(NotApplicable):
            found.extend(kind())
    return tuple(sorted(found, key=lambda advice: -advice.seconds))


def _line(location: ir.Location) -> _Line:
    return (source_line(location) or ("", 0))[:2]


class _Advisor:
    def __init__(
        self,
        cost: KernelCost,
        static: StaticCosts,
        site: CallSite,
        chip: Target,
        recost: Callable[[StaticCosts], KernelCost] | None,
    ) -> None:
        self.cost, self.static, self.site, self.chip, self.recost = cost, static, site, chip, recost
        self.least = _WORTHWHILE * cost.seconds
        self.line_seconds = {(line.file, line.line): line.seconds for line in cost.lines}
        self.kinds = (
            self._second_buffers,
            self._other_order,
            self._larger_blocks,
            self._prefetching,
            self._unrolling,
            self._relayouts,
            self._lower_precision,
            self._narrower_inputs,
        )

    @functools.cached_property
    def called(self) -> CalledKernel:
        called = CalledKernel(self.static.kernel.function.parent, self.site, self.chip)
        called.graph = self.static.graph
        return called

    def _busiest(self, *but: str) -> float:
        """Returns the time of the busiest resource, apart from these."""
        return max((seconds for unit, seconds in self.cost.unit_seconds.items() if unit not in but), default=0.0)

    def _cost_of(self, changed: CalledKernel | StaticCosts) -> KernelCost:
        if self.recost is None:
            raise NotApplicable(self.static.kernel.function, "a copy cannot be costed")
        try:
            if isinstance(changed, StaticCosts):
                return self.recost(changed)
            return self.recost(read_static_costs(changed.function, self.chip, layouts=True))
        except (PassError, CompileError) as error:
            raise NotApplicable(self.static.kernel.function, str(error)) from None

    def _advice(self, kind: str, message: str, where: _Line, changed: KernelCost) -> Iterator[Advice]:
        """Yields the advice, if the changed kernel fits and gains enough."""
        if (gain := self.cost.seconds - changed.seconds) > self.least and fits(changed, self.cost):
            yield Advice(kind=kind, message=message, file=where[0], line=where[1], seconds=gain)

    def _rewritten(self, kind: str, opening: str, rewrite: Rewrite) -> Iterator[Advice]:
        return self._advice(
            kind, f"{opening}: {rewrite.recipe}.", _line(rewrite.location), self._cost_of(rewrite.kernel)
        )

    def _second_buffers(self) -> Iterator[Advice]:
        if any(spec.is_synchronous for spec in self.static.kernel.block_specs) and math.prod(self.cost.grid) > 1:
            yield from self._rewritten("buffers", "Let copies overlap the work", add_second_buffers(self.called))

    def _refetched(self) -> tuple[float, str]:
        """Returns the seconds that go to fetching blocks again, and a sentence on the input that takes the most."""
        extra, times = {}, {}
        for ref in self.called.refs if sum(size > 1 for size in self.cost.grid) > 1 else ():
            distinct = math.prod(self.cost.grid[axis] for axis in ref.axes)
            if ref.axes and not ref.is_output and (copies := fetches(ref, self.cost.grid)) > distinct:
                extra[ref], times[ref] = (copies - distinct) * ref.block_bytes, copies // distinct
        if not extra:
            return 0.0, ""
        worst, copying = max(extra, key=extra.__getitem__), self.cost.unit_seconds.get("HBM", 0.0)
        seconds = copying * min(sum(extra.values()) / max(self.cost.bytes_accessed, 1), 1)
        return min(
            seconds, copying - self._busiest("HBM")
        ), f"{worst.name.capitalize()} is fetched {times[worst]:,} times"

    def _other_order(self) -> Iterator[Advice]:
        seconds, finding = self._refetched()
        if seconds > self.least and (order := best_order(self.called, self.cost.grid)):
            yield from self._rewritten("refetch", f"{finding}. Reorder the grid", reorder(self.called, order))

    def _larger_blocks(self) -> Iterator[Advice]:
        """Suggests larger blocks, against the overhead of steps or against fetching blocks again."""
        steps, where = math.prod(self.cost.grid), (self.cost.file, self.cost.line)
        if steps < 2:
            return
        overhead = min(self.cost.unit_seconds.get("grid overhead", 0.0), self.cost.seconds - self._busiest(*_WAITING))
        refetching, finding = self._refetched()
        if max(overhead, refetching) <= self.least:
            return
        kind = "refetch" if refetching > overhead else "blocks"
        cause = finding if kind == "refetch" else f"{steps:,} grid steps add too much overhead"
        try:
            factors, rewrite, changed = self._coarsened()
        except NotApplicable:
            has_room = 2 * self.cost.vmem_bytes < self.cost.vmem_limit_bytes
            if has_room and max(overhead, refetching) > _CONSPICUOUS * self.cost.seconds:
                message = f"{cause}. Try larger blocks: 'smalti tune' ranks sizes."
                yield Advice(kind=kind, message=message, file=where[0], line=where[1])
            return
        remedy = f"Make the blocks {math.prod(factors)} times as large: {rewrite.recipe}."
        yield from self._advice(
            kind, f"{cause}. {remedy}" if kind == "refetch" else f"{remedy} {cause}.", where, changed
        )
        is_waiting = changed.unit_seconds.get("latency", 0.0) > _CONSPICUOUS * changed.seconds
        if is_waiting and not any(scope.is_loop for scope in self.static.graph.scopes):
            for factor in factors_to_unroll(rewrite.kernel)[:1]:
                message = f"Interleave independent steps: {rewrite.recipe}; unroll that loop {factor} times."
                if (
                    unrolled := self._cost_of(unroll(rewrite.kernel, factor).kernel)
                ).seconds < changed.seconds - self.least:
                    yield from self._advice("interleave", message, where, unrolled)

    def _coarsened(self) -> tuple[tuple[int, ...], Rewrite, KernelCost]:
        """Returns the likeliest coarsening or, if that does not fit, one that is smaller by as much as it is over."""
        proposals = Coarsenings(self.called, self.cost)
        if not proposals.chain:
            raise NotApplicable(self.called.function, "the grid cannot be coarsened")
        at = proposals.likeliest
        while True:
            rewrite = coarsen(self.called, proposals.chain[at])
            changed = self._cost_of(rewrite.kernel)
            if not at or fits(changed, self.cost):
                return proposals.chain[at], rewrite, changed
            at = max(at - max(math.ceil(math.log2(changed.vmem_bytes / changed.vmem_limit_bytes)), 1), 0)

    def _prefetching(self) -> Iterator[Advice]:
        """Suggests overlapping a DMA that is waited for in the iteration or the step that starts it."""
        if not self.static.copies or self.cost.seconds - self._busiest(*_WAITING) <= self.least:
            return
        repeats = math.prod(self.cost.grid) > 1
        waits = Dmas.of(self.static.graph).waits
        seconds = {
            dma: self.line_seconds.get(_line(wait.ir.location), 0.0)
            for dma, wait in waits.items()
            if repeats or any(scope.is_loop for scope in dma.scope.visible)
        }
        fetching = [dma for dma in seconds if dma.operands[0].type.in_hbm]
        writing = [dma for dma in seconds if dma not in fetching]
        if sum(seconds[dma] for dma in fetching) > self.least:
            with contextlib.suppress(NotApplicable):
                yield from self._rewritten("prefetch", "Prefetch this DMA", prefetch(self.called))
                fetching = []
        for dmas, message in (
            (fetching, "Prefetch this DMA: start each copy one iteration ahead, into a second buffer, and then wait."),
            (writing, "Wait for this DMA one iteration later, and use a second buffer meanwhile."),
        ):
            if dmas and seconds[slowest := max(dmas, key=seconds.__getitem__)] > _CONSPICUOUS * self.cost.seconds:
                file, line = _line(waits[slowest].ir.location)
                yield Advice(kind="prefetch", message=message, file=file, line=line)

    def _unrolling(self) -> Iterator[Advice]:
        waiting = min(self.cost.unit_seconds.get("latency", 0.0), self.cost.seconds - self._busiest(*_WAITING))
        if waiting > self.least and any(scope.is_loop for scope in self.static.graph.scopes):
            for factor in factors_to_unroll(self.called)[:1]:
                opening = "Interleave independent iterations of this loop"
                yield from self._rewritten("interleave", opening, unroll(self.called, factor))

    def _relayouts(self) -> Iterator[Advice]:
        """Suggests avoiding the slowest relayouts. An op that only moves elements counts as one too."""
        static = self.static
        moving = [op for op in static.graph.vector_ops() if op.name in _REARRANGING and static.work[op]]
        relayouts = [one for one in static.relayouts if one.op.name not in _REARRANGING]
        relayouts += [
            Relayout(op, op.name.partition(".")[2], collections.Counter(dict(static.work[op]))) for op in moving
        ]
        lines = collections.defaultdict[_Line, list[Relayout]](list)
        for one in relayouts:
            lines[_line(one.op.ir.location)].append(one)
        room = self.cost.seconds - self.cost.unit_seconds.get("HBM", 0.0)
        seconds = {where: min(self.line_seconds.get(where, 0.0), room) for where in lines}
        remedy = (
            f"keep reduced axes with keepdims, slice at multiples of {self.chip.sublanes} and {self.chip.lanes}, "
            "and leave the last two axes as they are"
        )
        for where in sorted(seconds, key=lambda where: -seconds[where])[:_LINES]:
            if seconds[where] > self.least:
                change = max(lines[where], key=lambda one: one.work.total()).change
                changed = self._cost_of(self._without(lines[where]))
                yield from self._advice("relayout", f"Avoid this relayout ({change}): {remedy}.", where, changed)

    def _without(self, relayouts: list[Relayout]) -> StaticCosts:
        """Returns the kernel scheduled again, without the instructions of these relayouts."""
        work = dict(self.static.work)
        for op, _, saved in relayouts:
            left = sum((collections.Counter({unit: count}) for unit, count in work[op]), collections.Counter[str]())
            work[op] = tuple((left - saved).items())
        regions = straight_line_regions(self.static.graph, work, self.chip)
        region_of = {op: number for number, region in enumerate(regions) for op in region.ops}
        return self.static._replace(work=work, regions=regions, region_of=region_of)

    def _lower_precision(self) -> Iterator[Advice]:
        """Suggests the default precision for the matmuls that take several passes."""
        precise = {_line(op.ir.location): op for op in self._matmuls() if passes_of(op) > 1}
        if precise and self.cost.seconds - self.cost.unit_seconds.get("HBM", 0.0) > self.least:
            where = max(precise, key=lambda where: self.line_seconds.get(where, 0.0))
            others = [str(line) for file, line in sorted(precise) if file == where[0] and line != where[1]]
            also = f" So could those on {'lines' if others[1:] else 'line'} {listed(others)}." if others else ""
            passes = f"its precision takes {passes_of(precise[where])} passes, and the default takes one"
            changed = self._cost_of(with_default_precision(self.called))
            yield from self._advice("precision", f"This matmul could be bf16: {passes}.{also}", where, changed)

    def _narrower_inputs(self) -> Iterator[Advice]:
        """Suggests bf16 for the f32 inputs that only feed matmuls, which round them to bf16 anyway."""
        rounding = [
            op for op in self._matmuls() if passes_of(op) == 1 and "f32" in (one.element for one in op.operands[:2])
        ]
        if rounding and self.cost.unit_seconds.get("HBM", 0.0) - self._busiest("HBM") > self.least:
            opening = "This matmul could be bf16, since it rounds its operands to that anyway"
            yield from self._rewritten("precision", opening, narrow_inputs(self.called, rounding))

    def _matmuls(self) -> list[Op]:
        return [op for op in self.static.graph.vector_ops() if op.name in _MATMULS]
