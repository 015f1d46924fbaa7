"""The options of `cost-annotate` that apply to each kernel."""

from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Pipeline
from smalti.framework.analyses import Analyses
from smalti.framework.diagnostics import pass_on
from smalti.mosaic.call_site import CallSite, for_call
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel import read_kernel
from smalti_passes.cost_annotate.kernel.profile import StaticCosts


class KernelOptions(NamedTuple):
    """How to prepare a kernel for costing.

    Attributes:
        layouts: Whether to choose vector layouts, so that relayouts are counted.
        passes: The passes to run on the kernel first.
        advise: Whether to look for advice.
    """

    chip: Target
    layouts: bool
    passes: Pipeline
    advise: bool = False

    def read(self, module: ir.Operation, site: CallSite | None = None) -> StaticCosts:
        """Runs the passes on the kernel in `module`, and returns the costs that do not depend on its operands."""
        if not self.passes.steps:
            return read_kernel(module, self.chip, self.layouts)
        pass_on((self.passes if site is None else for_call(self.passes, site)).run(module))
        with Analyses(module).serving():  # The passes have made the cached analyses stale.
            return read_kernel(module, self.chip, self.layouts)
