"""Defines the passes that work on the Mosaic kernels inside a StableHLO module's `tpu_custom_call`s."""

from jaxlib.mlir import ir

from smalti.framework import Pass, PassError, Pipeline, TargetPass, warning
from smalti.framework.diagnostics import pass_on
from smalti.mosaic.call_site import CallSite, for_call
from smalti.mosaic.custom_call import StoredKernel, is_lowered, is_sparse_core, kernel_calls, kernel_in, write_kernel
from smalti.targets.flags import with_flags


class LowerKernels(TargetPass):
    """Lowers the kernel in each tpu_custom_call, in place, and turns Google's layout passes off for it."""

    name = "lower-kernels"
    pipeline: str | None = None
    """What to run on each kernel. By default, the `mosaic-pipeline` for the target."""

    def __post_init__(self) -> None:
        TargetPass.__post_init__(self)
        if self.pipeline is not None:
            Pipeline.parse(self.pipeline).for_target(self.chip)

    def run(self, op: ir.Operation) -> None:
        for kernel in _kernels(op):
            pipeline = for_call(Pipeline.parse(self.pipeline or "mosaic-pipeline"), CallSite.of(kernel))
            pipeline = pipeline.for_target(with_flags(self.chip, kernel.flags))
            if is_sparse_core(kernel.module):
                warning(kernel.call, f"{kernel.name} is a SparseCore kernel, which is left to Google's passes")
            elif not is_lowered(kernel.module):
                has_hlo = kernel.config["custom_call_config"].pop("needs_hlo_passes", False)
                pass_on(Pipeline.parse("hlo-to-mosaic" if has_hlo else "", pipeline).run(kernel.module))
                try:
                    write_kernel(kernel)
                except ValueError as error:
                    raise PassError(kernel.call, str(error)) from None


class ExtractKernels(Pass):
    """Replaces a StableHLO module by the kernel in its tpu_custom_call, or by a nested module for each of several."""

    name = "extract-kernels"
    kernel: str | None = None
    """Takes only the kernels of this name, or the one at this position, counting from 0."""

    def run(self, op: ir.Operation) -> None:
        kernels = _kernels(op)
        chosen = [kernel for index, kernel in enumerate(kernels) if self.kernel in (None, kernel.name, str(index))]
        if not chosen:
            names = ", ".join(kernel.name for kernel in kernels)
            raise PassError(op, f"there is no kernel '{self.kernel}'; the kernels are {names}")
        body = op.regions[0].blocks[0]
        for old in reversed(list(body)):
            old.erase()
        for attribute in list(op.attributes):
            del op.attributes[attribute]
        if len(chosen) == 1:
            _move(chosen[0].module, op, chosen[0].name)
            return
        for index, kernel in enumerate(chosen):
            nested = ir.Operation.create("builtin.module", regions=1, ip=ir.InsertionPoint(body))
            nested.regions[0].blocks.append()
            _move(kernel.module, nested, f"{kernel.name}.{index}")


def _kernels(module: ir.Operation) -> list[StoredKernel]:
    kernels = list(map(kernel_in, kernel_calls(module)))
    if not kernels:
        raise PassError(module, "the module has no tpu_custom_call")
    return kernels


def _move(source: ir.Module, destination: ir.Operation, name: str) -> None:
    """Moves a kernel's functions into another module, and names that."""
    for inner in list(source.body):
        destination.regions[0].blocks[0].append(inner)
    destination.attributes["sym_name"] = ir.StringAttr.get(name)
