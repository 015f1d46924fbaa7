"""Checks that rewriting a kernel keeps its bits, on random calls with grids and on any other function.

    PYTHONPATH=test python -m workloads.grids 0:2000 --mosaic

A rewritten kernel is run with every check, as if a user had written it. That is stricter than
`interpret(checks=True, pipeline=...)`, which looks only for races and overruns after the pipeline.
"""

import jax
import numpy as np

import smalti
from smalti.executor import KernelError
from smalti.executor.checked import run_checked
from smalti.executor.kernel import Runnable, Signature
from smalti.executor.program import ArrayType, DecodedKernel, Numerics
from smalti.executor.watch import Watch
from smalti.framework import Pipeline
from smalti.mosaic.call_site import CallSite, for_call
from smalti.mosaic.custom_call import copy_module
from smalti.targets import get_target


class Original:
    """A random call, lowered once and run with every check. `results` is None if the checks find a fault."""

    def __init__(self, call):
        self.call, self.chip = call, get_target(call.chip)
        (self.kernel,) = smalti.lower(call.fn, *call.args, target=self.chip).kernels
        self.site = CallSite.of(self.kernel)
        self.waived = {"revisit"} & call.features  # The last write wins, so the order of the steps shows.
        try:
            self.results = self.run(self.kernel.module)
        except KernelError:
            self.results = None

    def run(self, module):
        operands = [np.array(arg) for arg in self.call.args]
        results = [ArrayType(self.call.dtype, shape) for shape in self.site.results]
        types = [ArrayType(operand.dtype, operand.shape) for operand in operands]
        signature = Signature(
            types, results, self.site.aliases, self.chip.cores, checks_semaphores=True, sublanes=self.chip.sublanes
        )
        kernel = Runnable(DecodedKernel(module.operation), signature, Numerics.CHIP)
        results, faults = run_checked([kernel], {0: operands}, 1, False, self.waived, Watch())
        for fault in faults.values():
            raise fault
        return [np.asarray(result).tobytes() for result in results[0]]

    def check(self, pipeline, mosaic=None):
        """Runs the passes, and returns whether they changed the kernel. Raises if that changed its results.

        With `mosaic`, it also raises if Mosaic 0.8.1's passes accept only the original.
        """
        module = copy_module(self.kernel.module)
        for_call(Pipeline.parse(pipeline), self.site).for_target(self.chip).run(module)
        if str(module) == str(self.kernel.module):
            return False
        if self.results is not None:
            assert self.run(module) == self.results, "the bits differ"
        if mosaic and (verdict := mosaic(module, self.chip)).status != "accepted":
            assert mosaic(self.kernel.module, self.chip).status != "accepted", verdict.reason
        return True


def forced_pipelines(call, seed):
    """Returns pipelines that apply the rewrites to a call whatever they cost, with random options."""
    random = np.random.default_rng(seed)
    factors = ",".join(str(random.integers(1, min(size, 4) + 1)) for size in call.grid)
    order = ",".join(map(str, random.permutation(len(call.grid))))
    looped = f"coarsen-grid{{factors={factors} widen=false interleave={1 + seed % 3}}}"
    looped = f"keep-resident,{looped},prefetch-dmas,unroll-loops{{factor={2 + seed % 2}}}"
    return [f"coarsen-grid{{factors={factors}}}", looped, f"reorder-grid{{order={order}}},double-buffer-blocks"]


def check_interpreted(fn, args, chip, pipeline="optimize-mosaic", **options):
    """Raises unless `interpret` gives the same bits with and without the pipeline."""
    old, new = (smalti.interpret(fn, chip, pipeline=passes, **options)(*args) for passes in (None, pipeline))
    for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
        assert np.asarray(before).tobytes() == np.asarray(after).tobytes(), "the bits differ"
