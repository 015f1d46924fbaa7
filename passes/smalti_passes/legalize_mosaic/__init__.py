"""Defines `legalize-mosaic`, which rewrites what is outside the portable subset into it, on whole vectors."""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.framework import CompileError, Diagnostic, Pipeline, TargetPass
from smalti.framework.diagnostics import pass_on
from smalti.layout import LOWERED
from smalti.mosaic.additions import erase_marks, rejections_in
from smalti.mosaic.cores import replace_tensor_core_part, tensor_core_part
from smalti.mosaic.kernel import functions_of, location_of
from smalti_passes.legalize_mosaic.rewrites import STEPS
from smalti_passes.legalize_mosaic.rounds import failing_at, rewritten
from smalti_passes.portable.findings import TIDY, Call, Found, findings_in, ops_outside
from smalti_passes.portable.subset import LIMITS

__all__ = ["STEPS", "LegalizeMosaic"]

_LEFT = "it is left to Google's compiler"


class LegalizeMosaic(TargetPass):
    """Rewrites a kernel into the subset that a TPU's compiler is known to accept. One inside it is left alone."""

    name = "legalize-mosaic"

    lenient: bool = True
    """Whether an op that cannot be rewritten gives only a warning, unless the compiler is certain to reject it."""

    def run(self, op: ir.Operation) -> None:
        is_lowered = any(LOWERED in function.attributes for function in functions_of(op).values())
        if is_lowered or (copy := tensor_core_part(op)) is None:
            return
        try:
            with failing_at(location_of(op)):
                Pipeline.parse(TIDY).run(copy, verify_each=False)
                left = ops_outside(copy, self.chip)
            if any(found.has_rewrite for found in left) or rejections_in(op):
                part, left = rewritten(op, self.chip)
                replace_tensor_core_part(op, part)
        except CompileError as error:
            if not self.lenient or self.is_rejected(op):
                raise
            cause = error.diagnostics[0]
            message = f"the kernel cannot be rewritten, so {_LEFT} as it is: {cause.message}"
            pass_on([Diagnostic("warning", message, cause.location)])
            left = []
        erase_marks(op)
        self.report(left)

    def is_rejected(self, kernel: ir.Operation) -> bool:
        """Returns whether the compiler is certain to reject the kernel as it is, at any limit on VMEM."""
        try:
            with failing_at(kernel.location):
                found = findings_in(kernel, self.chip, Call(vmem_limit_bytes=self.chip.vmem_bytes), with_spills=False)
        except CompileError:
            return False
        return any(one.is_certain for one in found)

    def report(self, left: Sequence[Found]) -> None:
        """Fails at each op that is certain to be rejected. The others share one warning."""
        errors = [found for found in left if found.is_certain or not self.lenient]
        if errors:
            raise CompileError(_diagnostic(found, "and it cannot be rewritten") for found in errors)
        if left:
            first, *others = dict.fromkeys(_diagnostic(found, f"so {_LEFT}") for found in left)
            notes = tuple(dataclasses.replace(other, severity="note") for other in others)
            pass_on([dataclasses.replace(first, severity="warning", notes=notes)])


def _diagnostic(found: Found, outcome: str) -> Diagnostic:
    return Diagnostic("error", f"{found.reason}, {outcome}; {LIMITS[found.limit].advice}", found.location)
