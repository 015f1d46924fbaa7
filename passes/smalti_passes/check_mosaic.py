"""Defines `check-mosaic`, which lists every reason why a TPU's compiler rejects a module's kernels, or may."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

from jaxlib.mlir import ir

from smalti.framework import CompileError, Diagnostic, PassError, TargetPass
from smalti.framework.diagnostics import pass_on
from smalti.mosaic import Graph
from smalti.mosaic.cores import SparseOptions
from smalti.mosaic.custom_call import kernel_calls, kernel_in
from smalti.mosaic.kernel import kernels_of
from smalti.mosaic.verdicts import Finding, Verdict, write_verdict
from smalti.targets import Target
from smalti.targets.flags import with_flags
from smalti_passes.portable.findings import Call, Found, findings_in


class CheckMosaic(TargetPass):
    """Reports what a TPU's compiler rejects in a kernel, or in those of a StableHLO program, and what it may."""

    name = "check-mosaic"
    preserves = "all"

    strict: bool = False
    """Whether risks fail the pass, as errors do."""
    risks: bool = True
    """Whether to look for risks too. Looking only for errors is quicker."""
    try_fixes: bool = True
    """Runs `legalize-mosaic` on a copy, to learn which findings it fixes. Otherwise their kind decides."""
    signature: str | None = None
    """The type of a lone kernel's call, such as "(tensor<4096xf32>) -> tensor<4096xf32>"."""
    vmem_limit_bytes: int | None = None
    """A lone kernel's limit, if it is not the chip's default."""
    layout_passes: bool | None = None
    """Whether a lone SparseCore kernel has `needs_layout_passes`. By default, what depends on it is not checked."""
    tc_tiling: bool | None = None
    """The same for its `use_tc_tiling_on_sc`."""
    annotate: bool = False
    """Writes the findings on the module, as `smalti.verdict`, and never fails."""

    def run(self, op: ir.Operation) -> None:
        names = []
        found: dict[Finding, ir.Location] = {}
        for name, kernel, chip, call in self.kernels(op):
            names.append(name)
            each = findings_in(kernel, chip, call, self.risks, functools.partial(self.analysis, Graph))
            each = [one for one in each if self.risks or one.is_certain]
            fixed = _fixed(kernel, chip, each) if self.try_fixes else [one for one in each if one.has_rewrite]
            found |= {dataclasses.replace(one.finding(name), is_mended=one in fixed): one.location for one in each}
        if self.annotate:
            write_verdict(op, Verdict.of(self.chip.name, names, found, self.chip.is_checked))
            return
        diagnostics = [self.diagnostic(finding, location) for finding, location in found.items()]
        if any(diagnostic.severity == "error" for diagnostic in diagnostics):
            raise CompileError(diagnostics)
        pass_on(diagnostics)

    def diagnostic(self, finding: Finding, location: ir.Location) -> Diagnostic:
        message = f"{finding.reason}; evidence: {finding.evidence}; to do: {finding.remedy} [{finding.kind}]"
        return Diagnostic("error" if self.strict or finding.severity == "error" else "warning", message, location)

    def kernels(self, module: ir.Operation) -> Iterator[tuple[str, ir.Operation, Target, Call]]:
        """Yields each distinct kernel with its name, the chip under the kernel's own flags, and its call."""
        calls = kernel_calls(module)
        distinct = {(call.attributes["backend_config"], *_types(call.operands)): call for call in calls}
        for call in distinct.values():
            kernel = kernel_in(call)
            given = Call(
                _types(call.operands), _types(call.results), kernel.vmem_limit_bytes, SparseOptions.of(kernel.config)
            )
            yield kernel.name, kernel.module.operation, with_flags(self.chip, kernel.flags), given
        if not calls and (kernels := kernels_of(module)):
            name = module.attributes.get("sym_name", kernels[0].attributes["sym_name"]).value
            sparse = SparseOptions(self.layout_passes, self.tc_tiling)
            yield name, module, self.chip, Call(*self.types(module), self.vmem_limit_bytes, sparse)

    def types(self, module: ir.Operation) -> tuple[Sequence[ir.Type] | None, Sequence[ir.Type] | None]:
        """Returns the operand and result types of the `signature` option, if it is given."""
        if self.signature is None:
            return None, None
        with contextlib.suppress(ir.MLIRError, ValueError):
            signature = ir.FunctionType(ir.Type.parse(self.signature))
            return [*map(ir.ShapedType, signature.inputs)], [*map(ir.ShapedType, signature.results)]
        raise PassError(module, f"the signature must be a function type over tensors, not '{self.signature}'")


def _types(values: Iterable[ir.Value]) -> list[ir.Type]:
    return [value.type for value in values]


def _fixed(kernel: ir.Operation, chip: Target, found: Sequence[Found]) -> list[Found]:
    """Returns the findings that the hook's rewrite removes, by trying it on a copy of the kernel."""
    if not (candidates := [one for one in found if one.has_rewrite]):
        return []
    from smalti_passes.legalize_mosaic.rounds import rewritten  # It loads the whole lowering.

    try:
        _, left = rewritten(kernel, chip)
    except CompileError:
        return []
    return [one for one in candidates if not any(other.remains_of(one) for other in left)]
