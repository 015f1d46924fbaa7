"""Defines `optimize-mosaic`, which tries the kernel rewrites on copies and keeps those that the cost model prefers."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.cost import KernelCost
from smalti.cost.records import NATIVE_LAYOUTS
from smalti.cost.wording import duration
from smalti.framework import CompileError, PassError, Pipeline, count, remark
from smalti.framework.garbage import collecting_later
from smalti.mosaic import Graph
from smalti.mosaic.call_site import CallPass, CallSite
from smalti.mosaic.cores import replace_tensor_core_part
from smalti.mosaic.kernel import functions_of
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel import annotate_kernel, read_kernel
from smalti_passes.kernel_rewrites.buffering import add_second_buffers, awaited_fetches, prefetch
from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable, Rewrite
from smalti_passes.kernel_rewrites.coarsening import coarsen
from smalti_passes.kernel_rewrites.proposals import Coarsenings, best_order, fits
from smalti_passes.kernel_rewrites.reordering import reorder
from smalti_passes.kernel_rewrites.unrolling import factors_to_unroll, unroll
from smalti_passes.portable.analysis import SubsetAnalysis
from smalti_passes.portable.findings import TIDY

_LEAST_GAIN = 0.02
"""The share of the time that a rewrite must save."""
_MOST_TRIES = 4
"""How many sizes of blocks are costed."""
_MOST_VREGS = 1 << 16
"""The most vregs that a rewritten body may compute, since compile time grows with them."""


class OptimizeMosaic(CallPass):
    """Makes a kernel faster by the cost model's prediction, with the same results bit for bit.

    A remark tells of each change, and of each that could not be proved safe.
    """

    name = "optimize-mosaic"

    def run_on_kernel(self, module: ir.Operation, site: CallSite, chip: Target) -> bool:
        with collecting_later():
            try:
                search = _Search(CalledKernel(module, site, chip))
            except NotApplicable as obstacle:
                remark(obstacle.location, f"the kernel is left alone: {obstacle}")
                return False
            search.run()
        if search.changes:
            replace_tensor_core_part(module, search.kernel.module)
            count("rewrites", search.changes)
        return bool(search.changes)


class _Candidate(NamedTuple):
    rewrite: Rewrite
    cost: KernelCost


class _Search:
    """Takes each kind of rewrite in turn, and keeps its fastest candidate if that is faster than the kernel so far."""

    def __init__(self, original: CalledKernel) -> None:
        self.original = self.kernel = original
        self.cost = _cost(original)
        self.changes = 0

    def run(self) -> None:
        kinds = {
            "no block gets a second buffer": self._second_buffers,
            "the grid keeps its order": self._orders,
            "the grid is not coarsened": self._coarsenings,
            "no DMA starts ahead": self._prefetches,
            "no loop is unrolled": self._unrollings,
        }
        for otherwise, candidates in kinds.items():
            try:
                self._keep_fastest(list(candidates()))
            except NotApplicable as obstacle:
                remark(obstacle.location, f"{otherwise}: {obstacle}")

    def _keep_fastest(self, candidates: list[_Candidate]) -> None:
        """Raises NotApplicable if there are candidates, and none can be kept."""
        fitting = [one for one in candidates if self._fits(one)]
        faster = sorted(filter(self._is_faster, fitting), key=lambda one: one.cost.seconds)
        best = next(filter(self._is_portable, faster), None)
        if best is None:
            if not candidates:
                return
            reason = "is predicted to gain little" if fitting else "would not fit in VMEM"
            raise NotApplicable(self.kernel.function, f"that {'would leave the portable subset' if faster else reason}")
        times = f"predicted {duration(self.cost.seconds)} before, {duration(best.cost.seconds)} after"
        location = best.rewrite.location
        remark(location, f"{best.rewrite.change}: {times}", [(location, f"in Pallas, {best.rewrite.recipe}")])
        self.kernel, self.cost = best.rewrite.kernel, best.cost
        self.changes += 1

    def _fits(self, candidate: _Candidate) -> bool:
        return fits(candidate.cost, self.cost) and _vregs(candidate.rewrite.kernel) <= max(
            _MOST_VREGS, _vregs(self.kernel)
        )

    def _is_faster(self, candidate: _Candidate) -> bool:
        return candidate.cost.seconds < (1 - _LEAST_GAIN) * self.cost.seconds

    def _is_portable(self, candidate: _Candidate) -> bool:
        """Returns whether smalti's lowering and Mosaic 0.8.1's passes accept as much of it as of the original."""
        if _is_lowerable(self.cost) and not _is_lowerable(candidate.cost):
            return False
        found = _violations(candidate.rewrite.kernel)
        return not found or found <= self._own_violations

    @functools.cached_property
    def _own_violations(self) -> set[Hashable]:
        return _violations(self.original)

    def _try(self, rewrite: Callable[..., Rewrite], *options: object) -> _Candidate:
        rewritten = rewrite(self.kernel, *options)
        return _Candidate(rewritten, _cost(rewritten.kernel))

    def _second_buffers(self) -> Iterator[_Candidate]:
        if any(ref.spec.is_synchronous and ref.axes for ref in self.kernel.refs):
            yield self._try(add_second_buffers)

    def _orders(self) -> Iterator[_Candidate]:
        if order := best_order(self.kernel, self.cost.grid):
            yield self._try(reorder, order)

    def _coarsenings(self) -> Iterator[_Candidate]:
        """Walks along the chain of factors from the likeliest, for as long as that helps."""
        if all(size == 1 for size in self.kernel.grid):
            return
        proposals = Coarsenings(self.kernel, self.cost)
        if not proposals.chain:
            raise NotApplicable(self.kernel.function, "; ".join(dict.fromkeys(proposals.obstacles)))
        tried: dict[int, _Candidate] = {}

        def seconds(at: int) -> float:
            return tried[at].cost.seconds if self._fits(tried[at]) else float("inf")

        def best() -> int:
            """Returns the smallest blocks that are nearly as fast as any."""
            return min(at for at in tried if (1 - _LEAST_GAIN) * seconds(at) <= min(map(seconds, tried)))

        wanted = [proposals.likeliest]
        while wanted and len(tried) < _MOST_TRIES:
            tried[wanted[0]] = self._try(coarsen, proposals.chain[wanted[0]])
            at = best()
            if not self._fits(tried[at]):
                wanted = [max(at - len(tried), 0)]
            else:
                wanted = [] if _is_at_hbm_rate(tried[at].cost) else [at + 1, at - 1]
            wanted = [one for one in wanted if 0 <= one < len(proposals.chain) and one not in tried]
        chosen = tried[at := best()]
        is_usable = self._fits(chosen) and self._is_faster(chosen) and self._is_portable(chosen)
        yield chosen
        if "widened" in chosen.rewrite.change and not (is_usable and _is_at_hbm_rate(chosen.cost)):
            with contextlib.suppress(NotApplicable):
                yield self._try(coarsen, proposals.chain[at if is_usable else proposals.likeliest], False)

    def _prefetches(self) -> Iterator[_Candidate]:
        if awaited_fetches(self.kernel):
            yield self._try(prefetch)

    def _unrollings(self) -> Iterator[_Candidate]:
        waiting = self.cost.unit_seconds.get("latency", 0.0) + self.cost.unit_seconds.get("scalar", 0.0)
        if waiting > 5 * _LEAST_GAIN * self.cost.seconds and not _is_at_hbm_rate(self.cost):
            for factor in factors_to_unroll(self.kernel):
                yield (candidate := self._try(unroll, factor))
                if self._fits(candidate):
                    return


def _cost(called: CalledKernel) -> KernelCost:
    """Returns the cost of one call, as `cost-annotate` finds it without the values of the operands."""
    site, i32 = called.site, ir.IntegerType.get_signless(32)
    operands, results = (
        None if shapes is None else [ir.RankedTensorType.get(list(shape), i32) for shape in shapes]
        for shapes in (site.operands, site.results)
    )
    try:
        return annotate_kernel(
            read_kernel(called.module, called.chip, True),
            called.chip,
            operand_types=operands,
            result_types=results,
            vmem_limit_bytes=site.vmem_limit_bytes,
            annotate_ops=False,
            annotate_function=False,
            advise=False,
        )
    except (PassError, CompileError) as error:
        raise NotApplicable(called.function, f"the cost model cannot read it: {error}") from None


def _is_at_hbm_rate(cost: KernelCost) -> bool:
    """Returns whether the kernel takes hardly longer than its copies do."""
    return (1 - _LEAST_GAIN) * cost.seconds < cost.unit_seconds.get("HBM", 0.0)


def _is_lowerable(cost: KernelCost) -> bool:
    return not any(NATIVE_LAYOUTS in note for note in cost.notes)


def _vregs(called: CalledKernel) -> int:
    return sum(result.type.vregs(called.chip) for op in called.graph.ops for result in op.results)


def _violations(called: CalledKernel) -> set[Hashable]:
    """Returns the ops that Mosaic 0.8.1's passes reject, by the limit, their name and their place in the source."""
    copy = called.module.clone(ip=False).operation
    Pipeline.parse(TIDY).run(copy, verify_each=False)
    analyses = (SubsetAnalysis(Graph(function), called.chip) for function in functions_of(copy).values())
    return {(limit, op.name, op.ir.location.attr) for analysis in analyses for op, limit, _ in analysis.violations}
