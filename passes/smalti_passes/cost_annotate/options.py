"""How kernels are to be costed."""

from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Pipeline
from smalti.framework.analyses import Analyses
from smalti.framework.diagnostics import pass_on
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel import read_kernel
from smalti_passes.cost_annotate.kernel.profile import Statics


class KernelOptions(NamedTuple):
    chip: Target
    layouts: bool
    passes: Pipeline
    """To run on each kernel first."""

    def read(self, module: ir.Operation) -> Statics:
        if not self.passes.steps:
            return read_kernel(module, self.chip, self.layouts)
        pass_on(self.passes.run(module))
        with Analyses(module).serving():  # Those from before no longer hold.
            return read_kernel(module, self.chip, self.layouts)
