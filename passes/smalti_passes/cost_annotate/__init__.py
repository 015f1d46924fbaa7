"""`cost-annotate`: predicts the flops, time and memory of a StableHLO program or a Mosaic kernel.

The results are written on the IR as attributes. `program/` has the model of XLA, and `kernel/` the model of one
TensorCore. Both use the list scheduler of `scheduling.py`.
"""

import dataclasses
import functools
import math

import numpy as np
from jaxlib.mlir import ir

from smalti.cost import Estimate, write_estimate
from smalti.cost.runs import RunInputs
from smalti.framework import PassError, Pipeline, TargetPass, register_pipeline, walk, warning
from smalti.framework.garbage import collecting_later
from smalti.mosaic.kernel import kernel_of
from smalti.mosaic.pipelines import split_off_lowering
from smalti.targets import System, Target, get_system
from smalti_passes.cost_annotate.assumptions import Assumptions, SuppliedTrips
from smalti_passes.cost_annotate.kernel import warn_about_memory
from smalti_passes.cost_annotate.kernel.recording import run_alone
from smalti_passes.cost_annotate.options import KernelOptions

__all__ = ["CostAnnotate"]


class CostAnnotate(TargetPass):
    """Annotates each op of a StableHLO program or Mosaic kernel with its cost, and the module with the total.

    For a StableHLO program the target may be a GPU, or a system such as 4xv5e:16x16.
    """

    name = "cost-annotate"
    trips: tuple[str, ...] = ()
    """Trip counts that the IR does not give: FILE:LINE=COUNT for one loop, or COUNT for all such loops."""
    entry: str | None = None
    """The function that is the program. By default `main`, or else the first public one."""
    only: str | None = None
    """Costs only the program's last call of this function."""
    annotate_ops: bool = True
    """If false, only the module is annotated."""
    layouts: bool = True
    """If false, kernels are costed without choosing vector layouts, which is quicker and leaves out relayouts."""
    advise: bool = True
    """If false, kernels get no advice. It takes several times as long as their costs, and needs `layouts`."""
    pipeline: str | Pipeline | None = None
    """The pipeline that lowers each kernel in place of `mosaic-pipeline`. Kernels are costed as it leaves them."""
    skew: float = 1
    """How many times its share of the rows the busiest group of a router gets, where its choices are not known."""
    execute: bool | RunInputs = False
    """Runs the program once, and costs that run. Arguments without a `smalti.value` get seeded values."""

    def __post_init__(self) -> None:
        # Both raise on a bad option, so that it is reported before anything runs.
        SuppliedTrips(self.trips)
        _ = self._kernel_options
        if not 1 <= self.skew < math.inf:
            raise ValueError(f"the skew is a group's size over the mean, so it is 1 or more, not {self.skew}")

    @functools.cached_property
    def system(self) -> System:
        """The chips that run the program. A `System` of one chip if the target names no more."""
        given = None if self.target is None else get_system(self.target)
        if given and not isinstance(given.chip, Target):
            return given
        return System(super().chip, given.slices, given.topology) if given else System(super().chip)

    @functools.cached_property
    def tpu(self) -> Target | None:
        """The TPU to cost for, or None if the target is a GPU."""
        return self.system.chip if isinstance(self.system.chip, Target) else None

    @functools.cached_property
    def chip(self) -> Target:
        if self.tpu is None:
            raise AttributeError(f"{self.target} is not a TPU")
        return self.tpu

    @functools.cached_property
    def _kernel_options(self) -> KernelOptions | None:
        if self.tpu is None:
            return None
        passes = Pipeline() if self.pipeline is None else split_off_lowering(self.pipeline, self.tpu)[0]
        return KernelOptions(self.tpu, self.layouts, passes, self.advise and self.layouts)

    def run(self, op: ir.Operation) -> None:
        trips = SuppliedTrips(self.trips)
        inputs = RunInputs() if self.execute is True else self.execute or None
        assumptions = Assumptions(trips, self.skew, inputs)
        with collecting_later():
            if _is_mosaic(op) and kernel_of(op) is not None:
                estimate = self._estimate_kernel(op, assumptions)
            else:
                estimate = self._estimate_program(op, assumptions)
        assumptions.warn()
        for key in sorted(trips.unused):
            warning(op, f"a trip count was given for {key}, but no loop with an unknown trip count is there")
        write_estimate(op, dataclasses.replace(estimate, unknowns=assumptions.unknowns, notes=tuple(assumptions.notes)))

    def _estimate_program(self, module: ir.Operation, assumptions: Assumptions) -> Estimate:
        # These are imported on use, so that costing a kernel starts quickly.
        from smalti_passes.cost_annotate.program.estimate import estimate_program
        from smalti_passes.cost_annotate.program.machines import machine_for
        from smalti_passes.cost_annotate.program.reading import read_program

        program = read_program(module, self.entry, self.only, self.tpu)
        machine = machine_for(self.system)
        return estimate_program(module, program, machine, assumptions, self.annotate_ops, self._kernel_options)

    def _estimate_kernel(self, module: ir.Operation, assumptions: Assumptions) -> Estimate:
        if self._kernel_options is None:
            raise PassError(
                kernel_of(module), f"a Mosaic kernel needs a TPU target, and {self.system.chip.name} is a GPU"
            )
        name = module.attributes["sym_name"].value if "sym_name" in module.attributes else ""
        read = self._kernel_options.read(module)
        contents, recording = dict[int, np.ndarray](), None
        if assumptions.run and self._kernel_options.needs_a_run(read, contents.get):
            contents, recording = run_alone(read.graph, self.chip)
            assumptions.note("the costs are those of a run with seeded inputs, in which scalar prefetch is zero")
        annotate = self._kernel_options.annotator(read, annotate_ops=self.annotate_ops)
        cost = annotate(name=name, contents=contents.get, trips=assumptions.trips, recording=recording)
        warn_about_memory(read.graph.function, cost)
        assumptions.add(read.graph.function.location, cost)
        return Estimate.of_kernel(cost)


def _is_mosaic(module: ir.Operation) -> bool:
    """Returns whether the module is Mosaic: a kernel works on memrefs, and a StableHLO program on tensors."""
    functions = [op for op in module.regions[0].blocks[0] if op.operation.name == "func.func"]
    types = [kind for op in functions for kind in ir.FunctionType(op.attributes["function_type"].value).inputs]
    if any(isinstance(kind, ir.MemRefType | ir.RankedTensorType) for kind in types):
        return not any(isinstance(kind, ir.RankedTensorType) for kind in types)
    return any(op.name.startswith(("tpu.", "vector.", "memref.")) for op in walk(module))


def _cost_pipeline(
    target: str | None = None,
    trips: tuple[str, ...] = (),
    entry: str | None = None,
    annotate_ops: bool = True,
    skew: float = 1,
    execute: bool = False,
) -> CostAnnotate:
    return CostAnnotate(target=target, trips=trips, entry=entry, annotate_ops=annotate_ops, skew=skew, execute=execute)


register_pipeline("cost-pipeline", "Costs a StableHLO program or a Mosaic kernel, at any stage.", _cost_pipeline)
