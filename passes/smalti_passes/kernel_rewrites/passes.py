"""Offers each rewrite as a pass. A kernel that it cannot change safely is left alone, with a remark."""

from jaxlib.mlir import ir

from smalti.framework import count, remark
from smalti.mosaic.call_site import CallPass, CallSite
from smalti.mosaic.cores import replace_tensor_core_part
from smalti.targets import Target
from smalti_passes.kernel_rewrites.buffering import add_second_buffers, prefetch
from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable, Rewrite
from smalti_passes.kernel_rewrites.coarsening import coarsen
from smalti_passes.kernel_rewrites.reordering import reorder
from smalti_passes.kernel_rewrites.residence import keep_resident
from smalti_passes.kernel_rewrites.unrolling import unroll


class _RewritePass(CallPass):
    """A pass that applies one rewrite, whatever it costs."""

    def rewrite(self, called: CalledKernel) -> Rewrite:
        raise NotImplementedError

    def run_on_kernel(self, module: ir.Operation, site: CallSite, chip: Target) -> bool:
        try:
            rewrite = self.rewrite(CalledKernel(module, site, chip))
        except NotApplicable as obstacle:
            remark(obstacle.location, f"{self.name} leaves the kernel alone: {obstacle}")
            return False
        replace_tensor_core_part(module, rewrite.kernel.module)
        count("kernels")
        return True


class CoarsenGrid(_RewritePass):
    """Makes one grid step of several, with larger blocks."""

    name = "coarsen-grid"
    factors: tuple[int, ...] = (2,)
    """How many steps become one along each axis. They count from the last axis, so 4 is the same as 1,1,4."""
    widen: bool = True
    """Whether to widen the body's ops where that is possible, in place of running it in a loop."""
    interleave: int = 1
    """The most independent steps that one iteration of such a loop does, with their ops interleaved."""

    def __post_init__(self) -> None:
        CallPass.__post_init__(self)
        if min(self.factors, default=0) < 1 or self.interleave < 1:
            raise ValueError("the factors must be 1 or more, and so must interleave")

    def rewrite(self, called: CalledKernel) -> Rewrite:
        factors = (1,) * (len(called.grid) - len(self.factors)) + self.factors
        return coarsen(called, factors, self.widen, self.interleave)


class KeepResident(_RewritePass):
    """Makes a block as large as its array where its index map keeps the grid from being coarsened."""

    name = "keep-resident"

    def rewrite(self, called: CalledKernel) -> Rewrite:
        if rewrite := keep_resident(called):
            return rewrite
        raise NotApplicable(called.function, "no index map keeps the grid from being coarsened")


class ReorderGrid(_RewritePass):
    """Changes the order of a grid's independent axes."""

    name = "reorder-grid"
    order: tuple[int, ...] = (1, 0)
    """The old axes in their new order. Any later axes stay where they are."""

    def rewrite(self, called: CalledKernel) -> Rewrite:
        return reorder(called, (*self.order, *range(len(self.order), len(called.grid))))


class DoubleBufferBlocks(_RewritePass):
    """Gives each block that has one buffer a second, so that its copies overlap the work."""

    name = "double-buffer-blocks"

    def rewrite(self, called: CalledKernel) -> Rewrite:
        return add_second_buffers(called)


class PrefetchDmas(_RewritePass):
    """Starts a loop's DMAs from HBM one iteration ahead, into a second buffer."""

    name = "prefetch-dmas"

    def rewrite(self, called: CalledKernel) -> Rewrite:
        return prefetch(called)


class UnrollLoops(_RewritePass):
    """Unrolls innermost loops, so that independent iterations can be interleaved."""

    name = "unroll-loops"
    factor: int = 4
    """How many iterations become one."""

    def __post_init__(self) -> None:
        CallPass.__post_init__(self)
        if self.factor < 2:
            raise ValueError("the factor must be 2 or more")

    def rewrite(self, called: CalledKernel) -> Rewrite:
        return unroll(called, self.factor)
