"""The options of `cost-annotate` that apply to each kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from jaxlib.mlir import ir

from smalti.cost import KernelCost
from smalti.framework import Pipeline
from smalti.framework.analyses import Analyses
from smalti.framework.diagnostics import pass_on
from smalti.mosaic.call_site import CallSite, for_call
from smalti.mosaic.custom_call import is_sparse_core
from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel import annotate_kernel, read_kernel
from smalti_passes.cost_annotate.kernel.call import operands_of
from smalti_passes.cost_annotate.kernel.evaluator import Evaluator
from smalti_passes.cost_annotate.kernel.grid import Contents, Grid
from smalti_passes.cost_annotate.kernel.profile import StaticCosts
from smalti_passes.cost_annotate.sparse_core.annotate import SparseKernel

ReadKernel: TypeAlias = StaticCosts | SparseKernel


class KernelOptions(NamedTuple):
    """How to prepare and cost a kernel.

    Attributes:
        layouts: Whether to choose vector layouts, so that relayouts are counted.
        passes: The passes to run on the kernel first.
        advise: Whether to look for advice.
    """

    chip: Target
    layouts: bool
    passes: Pipeline
    advise: bool = False

    def read(self, module: ir.Operation, site: CallSite | None = None, is_tiled: bool = True) -> ReadKernel:
        """Runs the passes on the kernel in `module`, and returns the costs that do not depend on its operands.

        `is_tiled` says whether a SparseCore kernel uses the TensorCore's tiling.
        """
        if is_sparse_core(module):
            return SparseKernel(module, self.chip, is_tiled)
        if not self.passes.steps:
            return read_kernel(module, self.chip, self.layouts)
        pass_on((self.passes if site is None else for_call(self.passes, site)).run(module))
        with Analyses(module).serving():  # The passes have made the cached analyses stale.
            return read_kernel(module, self.chip, self.layouts)

    def annotator(self, read: ReadKernel, **for_tensor_cores: Any) -> Callable[..., KernelCost]:
        """Returns `annotate_kernel` for a kernel, with the arguments that only apply to a TensorCore filled in."""
        if isinstance(read, SparseKernel):
            return read.annotate
        return functools.partial(annotate_kernel, read, self.chip, advise=self.advise, **for_tensor_cores)

    def needs_a_run(self, read: ReadKernel, contents: Contents, call: ir.Operation | None = None) -> bool:
        """Returns whether the evaluator has to guess or runs out of fuel, even with the operands' values."""
        operands = None if call is None else [value.type for value in call.operands]
        results = None if call is None else [value.type for value in call.results]
        assumptions = Assumptions()
        if isinstance(read, SparseKernel):
            cost = read.annotate(
                name="",
                trips={},
                contents=contents,
                operand_types=operands,
                result_types=results,
                annotate_function=False,
            )
            assumptions.add(read.function.location, cost)
            return cost.depends_on_data or assumptions.has_guesses
        blocks = operands_of(read.kernel, read.graph, operands, results)
        grid = Grid(read.kernel, read.graph, blocks, contents, self.chip, "", assumptions)
        body = Evaluator(read.graph, grid.sizes, assumptions, grid.control)
        grid.tally(body)
        return assumptions.has_guesses or body.fuel < 0
