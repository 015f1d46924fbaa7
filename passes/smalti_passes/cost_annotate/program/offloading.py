"""Puts the kernels that need only the SparseCores beside the TensorCore's work. XLA runs them as it does transfers."""

import dataclasses
import re
from collections.abc import Sequence

from smalti.mosaic.cores import has_tensor_core_part
from smalti.mosaic.custom_call import kernel_in
from smalti_passes.cost_annotate.program.count_rules import KERNEL
from smalti_passes.cost_annotate.program.fusion_costs import ProgramStep
from smalti_passes.cost_annotate.program.graph import HloNode

SPARSE_CORES = "SparseCores"
_MAY_USE_THEM = re.compile(r"sparse_core_config|DEVICE_TYPE_SPARSECORE")


def is_offloaded(node: HloNode) -> bool:
    """Returns whether an op is a kernel that leaves the TensorCore free. Only a likely one is decoded."""
    if node.name != KERNEL or not _MAY_USE_THEM.search(getattr(node.attribute("backend_config"), "value", "")):
        return False
    return not has_tensor_core_part(kernel_in(node.op).module.operation)


def as_transfers(steps: Sequence[ProgramStep], seconds: dict[HloNode, float]) -> list[ProgramStep]:
    """Returns the steps, with each kernel that has an entry in `seconds` as a transfer on the SparseCores."""
    return [
        dataclasses.replace(step, resources=(SPARSE_CORES,), transfer_seconds=seconds[step.fusion.root])
        if step.fusion.root in seconds
        else step
        for step in steps
    ]
