"""Costing one configuration."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from smalti.cost import CostWarning, Estimate, KernelCost
from smalti.cost.estimating import cost_pass, lower_with_values, run
from smalti.framework import CompileError
from smalti.framework.garbage import collecting_later
from smalti.targets import Target

# Spills are the only part of a kernel's VMEM that is estimated. A candidate must fit with a margin for their error.
SPILL_MARGIN, SPARE_BYTES = 1.3, 1 << 19


class Problem(NamedTuple):
    """What all configurations have in common."""

    args: Sequence[Any]
    chip: Target
    trips: Mapping[str, int] | int | None

    @collecting_later()
    def cost(self, fn: Callable[..., Any], layouts: bool) -> Estimate | Exception:
        """Or the reason that the kernel gives for refusing. Without `layouts` it takes a fraction of the time."""
        try:
            module, _ = lower_with_values(fn, self.args, {}, self.chip)
        except Exception as error:
            return error
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CostWarning)
                return run(dataclasses.replace(cost_pass(self.chip, self.trips), layouts=layouts), module)
        except CompileError as error:
            if error.__cause__:
                raise
            return error


def overflow(kernel: KernelCost, limit: int) -> str | None:
    """Why the kernel is not sure to fit, if it is not."""
    spills = sum(buffer.bytes for buffer in kernel.vmem if buffer.kind == "spill")
    if kernel.vmem_bytes + (SPILL_MARGIN - 1) * spills + min(SPARE_BYTES, limit / 32) <= limit:
        return None
    relation = "over" if kernel.vmem_bytes > limit else "too close to"
    need = f"{kernel.vmem_bytes / 2**20:.1f} MiB of VMEM ({spills / 2**20:.1f} for spills)"
    return f"{kernel.name} needs about {need}, {relation} its limit of {limit / 2**20:.1f} MiB"
