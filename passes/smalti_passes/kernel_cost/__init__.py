"""The cost of one Mosaic kernel, read from its IR. `cost-annotate` calls this for each kernel."""

from smalti_passes.kernel_cost.annotate import annotate_kernel
from smalti_passes.kernel_cost.vmem import warn_about_vmem

__all__ = ["annotate_kernel", "warn_about_vmem"]
