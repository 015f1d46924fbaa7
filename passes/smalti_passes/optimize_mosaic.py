"""Defines `optimize-mosaic`, which tries the kernel rewrites on copies and keeps those that the cost model prefers."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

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
from smalti_passes.kernel_rewrites.proposals import VMEM_SHARE, Coarsenings, best_order, fits
from smalti_passes.kernel_rewrites.reordering import reorder
from smalti_passes.kernel_rewrites.residence import keep_resident
from smalti_passes.kernel_rewrites.unrolling import factors_to_unroll, unroll
from smalti_passes.portable.analysis import SubsetAnalysis
from smalti_passes.portable.findings import TIDY

_LEAST_GAIN = 0.02
"""The share of the time that a rewrite must save."""
_NEAR_LIMIT = 0.95
_LARGE_SHARE = 0.2
"""The share of the time at which latency, or the overhead of steps, is worth a further rewrite."""
_INTERLEAVED = 4
_MOST_TRIES = 3
"""How many sizes of blocks are costed, once one fits."""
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
            replace_tensor_core_part(module, search.best.kernel.module)
            count("rewrites", search.changes)
        return bool(search.changes)


class _Version:
    """A kernel with its costs. Choosing layouts takes most of an estimate's time, so candidates are ranked without."""

    def __init__(self, kernel: CalledKernel) -> None:
        self.kernel = kernel

    @functools.cached_property
    def cost(self) -> KernelCost:
        return _cost(self.kernel, layouts=True)

    @functools.cached_property
    def rough_cost(self) -> KernelCost:
        return _cost(self.kernel, layouts=False)

    @functools.cached_property
    def violations(self) -> set[Hashable]:
        """The ops that Mosaic 0.8.1's passes reject, by the limit, their name and their place in the source."""
        copy = self.kernel.module.clone(ip=False).operation
        Pipeline.parse(TIDY).run(copy, verify_each=False)
        analyses = (SubsetAnalysis(Graph(function), self.kernel.chip) for function in functions_of(copy).values())
        return {(limit, op.name, op.ir.location.attr) for found in analyses for op, limit, _ in found.violations}

    @property
    def vregs(self) -> int:
        return sum(result.type.vregs(self.kernel.chip) for op in self.kernel.graph.ops for result in op.results)


class _Rewritten(_Version):
    def __init__(self, rewrite: Rewrite) -> None:
        super().__init__(rewrite.kernel)
        self.rewrite = rewrite


class _Search:
    """Takes each kind of rewrite in turn, and keeps its first candidate that is better than the kernel so far."""

    def __init__(self, original: CalledKernel) -> None:
        self.original, self.best = original, _Version(original)
        self.changes = 0

    def run(self) -> None:
        self._try("no block gets a second buffer", self._second_buffers)
        self._try("the grid keeps its order", self._orders)
        self._try("the grid is not coarsened", lambda: self._coarsenings(self.best), self._further_coarsenings)
        self._try("no DMA starts ahead", self._prefetches)
        self._try("no loop is unrolled", self._unrollings)

    def _try(self, otherwise: str, *rounds: Callable[[], Iterator[_Rewritten]]) -> None:
        """Keeps one candidate of each round, if it can. If it keeps none, a remark gives the reasons."""
        before, obstacles = self.best, []
        for candidates in rounds:
            try:
                self._keep_first(candidates())
            except NotApplicable as obstacle:
                obstacles.append(obstacle)
        if obstacles and self.best is before:
            reasons = dict.fromkeys(reason for obstacle in obstacles for reason in str(obstacle).split("; "))
            remark(obstacles[0].location, f"{otherwise}: {'; '.join(reasons)}")

    def _keep_first(self, candidates: Iterator[_Rewritten]) -> None:
        """Raises NotApplicable if there are candidates, and none can be kept."""
        flaws = []
        for candidate in candidates:
            if flaw := self._flaw(candidate):
                flaws.append(flaw)
                continue
            _, change, recipe, location = candidate.rewrite
            times = f"predicted {duration(self.best.cost.seconds)} before, {duration(candidate.cost.seconds)} after"
            remark(location, f"{change}: {times}", [(location, f"in Pallas, {recipe}")])
            self.best = candidate
            self.changes += 1
            return
        if flaws:
            raise NotApplicable(self.best.kernel.function, f"that {flaws[0]}")

    def _flaw(self, new: _Version) -> str | None:
        """Returns why a candidate is not to be kept, if it is not. The quick tests come first."""
        old = self.best
        if not self._fits(new):
            return "would make the kernel too large"
        if not _is_faster(new.rough_cost, old.rough_cost):
            return "is predicted to gain little"
        if (new.violations and new.violations - old.violations) or _is_lowerable(new.cost) < _is_lowerable(old.cost):
            return "would leave the portable subset"
        if not fits(new.cost, old.cost):
            return "would make the kernel too large"
        return None if _is_faster(new.cost, old.cost) else "is predicted to gain little"

    def _fits(self, new: _Version) -> bool:
        return fits(new.rough_cost, self.best.rough_cost) and new.vregs <= max(_MOST_VREGS, self.best.vregs)

    def _second_buffers(self) -> Iterator[_Rewritten]:
        if any(ref.spec.is_synchronous and ref.axes for ref in self.best.kernel.refs):
            yield _Rewritten(add_second_buffers(self.best.kernel))

    def _orders(self) -> Iterator[_Rewritten]:
        if order := best_order(self.best.kernel, self.best.rough_cost.grid):
            yield _Rewritten(reorder(self.best.kernel, order))

    def _coarsenings(self, start: _Version) -> Iterator[_Rewritten]:
        """Walks along the chain of factors from the likeliest, for as long as that helps. Then tries loops alone."""
        kernel = start.kernel
        if all(size == 1 for size in kernel.grid):
            return
        proposals = Coarsenings(kernel, start.rough_cost)
        if not proposals.chain:
            raise NotApplicable(kernel.function, "; ".join(dict.fromkeys(proposals.obstacles)))
        tried: dict[int, _Rewritten] = {}
        seconds: dict[int, float] = {}
        wanted = [proposals.likeliest]
        while wanted and (len(tried) < _MOST_TRIES or not seconds):
            tried[wanted[0]] = candidate = _Rewritten(coarsen(kernel, proposals.chain[wanted[0]]))
            if self._fits(candidate):
                if not seconds:
                    yield from _interleavings(kernel, proposals.chain[wanted[0]], candidate)
                seconds[wanted[0]] = candidate.rough_cost.seconds
            # The smallest blocks that are nearly as fast as any.
            best = min((at for at in seconds if (1 - _LEAST_GAIN) * seconds[at] <= min(seconds.values())), default=None)
            smaller = max(min(tried) - len(tried), 0)
            wanted = [smaller] if best is None else _neighbours(best, tried[best].rough_cost)
            wanted = [at for at in wanted if 0 <= at < len(proposals.chain) and at not in tried]
        yield tried[min(tried) if best is None else best]
        yield _Rewritten(coarsen(kernel, proposals.chain[proposals.likeliest], widens=False))

    def _further_coarsenings(self) -> Iterator[_Rewritten]:
        """Coarsens the grid once more if its steps still cost much, with whole arrays where index maps need them."""
        cost = self.best.rough_cost
        if _share(cost, "grid overhead") < _LARGE_SHARE:
            return
        if resident := keep_resident(self.best.kernel, VMEM_SHARE * cost.vmem_limit_bytes - cost.vmem_bytes):
            for candidate in self._coarsenings(_Version(resident.kernel)):
                _, change, recipe, _ = candidate.rewrite
                candidate.rewrite = candidate.rewrite._replace(
                    change=f"{resident.change}, and {change}", recipe=f"{resident.recipe}; then {recipe}"
                )
                yield candidate
        elif self.best.kernel.grid != self.original.grid:  # Merging j lets an index i * n + j follow i.
            yield from self._coarsenings(self.best)

    def _prefetches(self) -> Iterator[_Rewritten]:
        if awaited_fetches(self.best.kernel):
            yield _Rewritten(prefetch(self.best.kernel))

    def _unrollings(self) -> Iterator[_Rewritten]:
        for factor in factors_to_unroll(self.best.kernel):
            if _is_at_its_limit(self.best.rough_cost):
                return
            yield (candidate := _Rewritten(unroll(self.best.kernel, factor)))
            if self._fits(candidate):
                return


def _interleavings(kernel: CalledKernel, factors: Sequence[int], plain: _Rewritten) -> Iterator[_Rewritten]:
    """Yields a coarsening with interleaved steps, if the plain one waits much and this is faster."""
    if _share(plain.rough_cost, "latency") > _LARGE_SHARE:
        new = _Rewritten(coarsen(kernel, factors, interleaves=_INTERLEAVED))
        if new.rewrite.change != plain.rewrite.change and _is_faster(new.rough_cost, plain.rough_cost):
            yield new


def _cost(called: CalledKernel, layouts: bool) -> KernelCost:
    """Returns the cost of one call, as `cost-annotate` finds it without the values of the operands."""
    site, i32 = called.site, ir.IntegerType.get_signless(32)
    operands, results = (
        None if shapes is None else [ir.RankedTensorType.get(list(shape), i32) for shape in shapes]
        for shapes in (site.operands, site.results)
    )
    try:
        return annotate_kernel(
            read_kernel(called.module, called.chip, layouts),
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


def _is_faster(new: KernelCost, old: KernelCost) -> bool:
    return new.seconds < (1 - _LEAST_GAIN) * old.seconds


def _share(cost: KernelCost, unit: str) -> float:
    return cost.unit_seconds.get(unit, 0.0) / cost.seconds if cost.seconds else 0.0


def _neighbours(at: int, cost: KernelCost) -> list[int]:
    """Returns the positions in a chain of factors that may be better than this one, which has this cost."""
    if _is_at_its_limit(cost):
        return []
    has_overhead = cost.bound == "HBM" or _share(cost, "grid overhead") > 2 * _LEAST_GAIN
    return [at + 1, at - 1] if has_overhead else [at - 1]


def _is_at_its_limit(cost: KernelCost) -> bool:
    """Returns whether the kernel takes hardly longer than its copies or its matmuls do."""
    return _NEAR_LIMIT * cost.seconds < max(cost.unit_seconds.get(unit, 0.0) for unit in ("HBM", "matrix"))


def _is_lowerable(cost: KernelCost) -> bool:
    return not any(NATIVE_LAYOUTS in note for note in cost.notes)
