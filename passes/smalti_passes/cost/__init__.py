"""`cost-annotate`: counts, time and memory of a StableHLO program or a Mosaic kernel, written on its ops."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir

from smalti.cost import Estimate, write_estimate
from smalti.framework import PassError, TargetPass, register_pipeline, walk, warning
from smalti.framework.garbage import collecting_later
from smalti.framework.kernels import kernel_of
from smalti.targets import TARGETS, Target
from smalti_passes.cost.findings import Findings, SuppliedTrips
from smalti_passes.kernel_cost import annotate_kernel, warn_about_vmem

# All that only programs need is imported on use, so that costing a kernel starts quickly.
if TYPE_CHECKING:
    from smalti_passes.cost.machines import Machine

__all__ = ["CostAnnotate"]


class CostAnnotate(TargetPass):
    """Annotates each op of a StableHLO program or Mosaic kernel with its cost, and the module with the total.

    For a StableHLO program the target may be a GPU.
    """

    name = "cost-annotate"
    trips: tuple[str, ...] = ()
    """Trip counts that the IR does not give: FILE:LINE=COUNT for one loop, or COUNT for all such loops."""
    entry: str | None = None
    """The function that is the program. By default `main`, or else the first public one."""
    only: str | None = None
    """Counts nothing but the program's last call of this function."""
    annotate_ops: bool = True
    """If false, only the module is annotated."""
    layouts: bool = True
    """If false, kernels are costed without choosing vector layouts, which is quicker and leaves out relayouts."""

    def __post_init__(self) -> None:
        SuppliedTrips(self.trips)
        _ = self.tpu

    @functools.cached_property
    def tpu(self) -> Target | None:
        """None for a GPU."""
        if self.target is None or isinstance(self.target, Target) or self.target in TARGETS:
            return super().chip
        return self._machine(self.target).chip

    @functools.cached_property
    def chip(self) -> Target:
        if self.tpu is None:
            raise AttributeError(f"{self.target} is not a TPU")
        return self.tpu

    def run(self, op: ir.Operation) -> None:
        findings = Findings(SuppliedTrips(self.trips))
        kernel = kernel_of(op) if _is_mosaic(op) else None
        estimate = (
            self._estimate_program(op, findings) if kernel is None else self._estimate_kernel(op, kernel, findings)
        )
        for key in sorted(findings.trips.unused):
            warning(op, f"a trip count was given for {key}, but no loop with an unknown trip count is there")
        found = {"unknowns": tuple(findings.unknowns.values()), "notes": tuple(findings.notes)}
        write_estimate(op, dataclasses.replace(estimate, **found))  # type: ignore[arg-type]

    @staticmethod
    def _machine(target: Any) -> "Machine":
        from smalti_passes.cost.machines import machine_for

        return machine_for(target)

    def _estimate_program(self, module: ir.Operation, findings: Findings) -> Estimate:
        from smalti_passes.cost.program import estimate_program

        machine = self._machine(self.tpu or self.target)
        with collecting_later():
            return estimate_program(module, machine, findings, self.entry, self.only, self.annotate_ops, self.layouts)

    def _estimate_kernel(self, module: ir.Operation, function: ir.Operation, findings: Findings) -> Estimate:
        if self.tpu is None:
            gpu = self._machine(self.target).name
            raise PassError(function, f"a Mosaic kernel needs a TPU target, and {gpu} is a GPU")
        name = module.attributes["sym_name"].value if "sym_name" in module.attributes else ""
        cost = annotate_kernel(
            module, self.chip, name=name, trips=findings.trips, annotate_ops=self.annotate_ops, layouts=self.layouts
        )
        warn_about_vmem(function, cost)
        findings.kernel(function.location, cost)
        details = {"name": cost.name, "target": cost.target, "kernels": (cost,), "lines": cost.lines}
        return Estimate.of(cost, unfused_bytes=cost.bytes_accessed, **details)


def _is_mosaic(module: ir.Operation) -> bool:
    """A kernel works on memrefs, and a program on tensors."""
    functions = [op for op in module.regions[0].blocks[0] if op.operation.name == "func.func"]
    types = [kind for op in functions for kind in ir.FunctionType(op.attributes["function_type"].value).inputs]
    if any(isinstance(kind, ir.MemRefType | ir.RankedTensorType) for kind in types):
        return not any(isinstance(kind, ir.RankedTensorType) for kind in types)
    return any(op.name.startswith(("tpu.", "vector.", "memref.")) for op in walk(module))


def _cost_pipeline(
    target: str | None = None, trips: tuple[str, ...] = (), entry: str | None = None, annotate_ops: bool = True
) -> CostAnnotate:
    return CostAnnotate(target=target, trips=trips, entry=entry, annotate_ops=annotate_ops)


register_pipeline("cost-pipeline", "Costs a StableHLO program or a Mosaic kernel, at any stage.", _cost_pipeline)
