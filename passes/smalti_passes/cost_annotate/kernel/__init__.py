"""The cost of one Mosaic kernel, read from its IR. `cost-annotate` calls this for each kernel."""

from smalti_passes.cost_annotate.kernel.annotate import annotate_kernel, read_kernel
from smalti_passes.cost_annotate.kernel.vmem import warn_about_memory

__all__ = ["annotate_kernel", "read_kernel", "warn_about_memory"]
