"""`check-mosaic`: all the reasons why a TPU's compiler refuses a module's kernels, or may."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import CompileError, Diagnostic, PassError, Pipeline, TargetPass, source_line
from smalti.framework.diagnostics import pass_on
from smalti.layout import LOWERED
from smalti.mosaic.additions import refusals_in
from smalti.mosaic.custom_call import is_sparse_core, kernel_calls, kernel_in
from smalti.mosaic.graph import Graph
from smalti.mosaic.kernel import Kernel, functions_of, kernels_of
from smalti.mosaic.verdicts import Finding, Verdict, write_verdict
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.call import Operand, operands_of
from smalti_passes.cost_annotate.kernel.spills import pressures
from smalti_passes.cost_annotate.kernel.vmem import buffers_in, parts, spills
from smalti_passes.portable import arithmetic, memory, movement  # noqa: F401
from smalti_passes.portable.subset import LIMITS
from smalti_passes.portable.survey import Departure, Survey

TIDY = 'canonicalize{disable-patterns="(anonymous namespace)::SIToFPOfExtUI"},cse'
"""Google's compiler starts with these too. Its open passes lack the one pattern, whose result they refuse."""
_LONGEST_TILE = 1024


class Found(NamedTuple):
    location: ir.Location
    limit: str
    detail: str = ""
    op: str = ""

    @classmethod
    def of(cls, departure: Departure) -> "Found":
        return cls(departure.op.ir.location, departure.limit, departure.detail, departure.op.name)

    @property
    def reason(self) -> str:
        text = LIMITS[self.limit].reason + (f" ({self.detail})" if self.detail else "")
        return f"'{self.op}': {text}" if self.op else text

    def finding(self, kernel: str) -> Finding:
        limit, (file, line, _) = LIMITS[self.limit], source_line(self.location) or ("", 0, 0)
        severity = "error" if limit.is_certain else "risk"
        words = {
            "reason": self.reason,
            "evidence": limit.evidence.format(op=self.op),
            "advice": limit.advice,
            "op": self.op,
        }
        return Finding(
            severity=severity, kind=self.limit, is_mended=limit.is_mended, kernel=kernel, file=file, line=line, **words
        )


class Call(NamedTuple):
    """What a kernel's call adds to it. Without one, the sizes of its arrays are not known."""

    operand_types: Sequence[ir.Type] | None = None
    result_types: Sequence[ir.Type] | None = None
    vmem_limit_bytes: int | None = None


class CheckMosaic(TargetPass):
    """Reports what a TPU's compiler refuses in a kernel, or in those of a StableHLO program, and what it may."""

    name = "check-mosaic"
    preserves = "all"

    strict: bool = False
    """Risks fail the pass, as errors do."""
    risks: bool = True
    """If not, only errors are looked for, which is quicker."""
    signature: str | None = None
    """The type of a lone kernel's call, such as "(tensor<4096xf32>) -> tensor<4096xf32>"."""
    vmem_limit_bytes: int | None = None
    """A lone kernel's limit, if it is not the chip's default."""
    annotate: bool = False
    """Writes the findings on the module, as `smalti.verdict`, and never fails."""

    def run(self, op: ir.Operation) -> None:
        names, found = [], list[tuple[Found, Finding]]()
        for name, kernel, call in self.kernels(op):
            names.append(name)
            each = findings_in(kernel, self.chip, call, self.risks)
            found += [(one, one.finding(name)) for one in each if self.risks or LIMITS[one.limit].is_certain]
        if self.annotate:
            return write_verdict(op, Verdict.of(self.chip.name, names, (finding for _, finding in found)))
        diagnostics = [self.diagnostic(*pair) for pair in {finding: (one, finding) for one, finding in found}.values()]
        if any(diagnostic.severity == "error" for diagnostic in diagnostics):
            raise CompileError(diagnostics)
        pass_on(diagnostics)

    def diagnostic(self, found: Found, finding: Finding) -> Diagnostic:
        message = f"{finding.reason}; evidence: {finding.evidence}; to do: {finding.remedy} [{finding.kind}]"
        return Diagnostic("error" if self.strict or finding.severity == "error" else "warning", message, found.location)

    def kernels(self, module: ir.Operation) -> Iterator[tuple[str, ir.Operation, Call]]:
        calls = kernel_calls(module)
        for call in {(call.attributes["backend_config"], *_types(call.operands)): call for call in calls}.values():
            kernel = kernel_in(call)
            given = Call(_types(call.operands), _types(call.results), kernel.vmem_limit_bytes)
            yield kernel.name, kernel.module.operation, given
        if not calls and (kernels := kernels_of(module)):
            name = module.attributes.get("sym_name", kernels[0].attributes["sym_name"]).value
            yield name, module, Call(*self.types(module), self.vmem_limit_bytes)

    def types(self, module: ir.Operation) -> tuple[Sequence[ir.Type] | None, Sequence[ir.Type] | None]:
        if self.signature is None:
            return None, None
        with contextlib.suppress(ir.MLIRError, ValueError):
            signature = ir.FunctionType(ir.Type.parse(self.signature))
            return [*map(ir.ShapedType, signature.inputs)], [*map(ir.ShapedType, signature.results)]
        raise PassError(module, f"the signature must be a function type over tensors, not '{self.signature}'")


def _types(values: Iterable[ir.Value]) -> list[ir.Type]:
    return [value.type for value in values]


def findings_in(module: ir.Operation, chip: Target, call: Call, with_spills: bool) -> list[Found]:
    """Of one kernel, which is left as it is."""
    functions = list(functions_of(module).values())
    if is_sparse_core(module):
        return [Found(functions[0].location, "unchecked", "it is for the SparseCore")]
    if any(LOWERED in function.attributes for function in functions):
        return [Found(functions[0].location, "unchecked", "it is lowered already")]
    refusals = refusals_in(module)
    found = [Found(refusal.location, refusal.kind, refusal.reason) for refusal in refusals]
    added = {location for refusal in refusals for location in refusal.inner}
    copy = module.clone(ip=False)
    Pipeline.parse(TIDY).run(copy, verify_each=False)
    for function in functions_of(copy).values():
        graph = Graph(function)
        others = map(Found.of, Survey(graph, chip).departures)
        found += [one for one in others if one.location not in added]
    for function in kernels_of(module):  # As it is, since `cost-annotate` must come to the same sizes.
        found += _memory(Kernel(function), Graph(function), chip, call, with_spills)
    distinct = {(source_line(one.location) or one.location, one.limit, one.detail): one for one in reversed(found)}
    located = (
        one if source_line(one.location) else one._replace(location=functions[0].location) for one in distinct.values()
    )
    return sorted(located, key=lambda one: source_line(one.location) or ("", 0, 0))


def _memory(kernel: Kernel, graph: Graph, chip: Target, call: Call, with_spills: bool) -> Iterator[Found]:
    location, operands = kernel.function.location, operands_of(kernel, graph, *call[:2])
    vmem, smem = (buffers_in(space, kernel, graph, operands, chip) for space in ("vmem", "smem"))
    limit = min(call.vmem_limit_bytes or chip.scoped_vmem_bytes, chip.vmem_bytes)
    spilled = spills(pressures(graph, chip), chip) if with_spills else []
    for name, buffers in ("vmem", vmem), ("spills", vmem + spilled):
        if (size := sum(buffer.bytes for buffer in buffers)) > limit:
            yield Found(location, name, f"{size:,} bytes of {limit:,}; {parts(buffers)}")
            break
    if (size := sum(buffer.bytes for buffer in smem)) > chip.smem_bytes:
        yield Found(location, "smem", f"{size:,} bytes of {chip.smem_bytes:,}; {parts(smem)}")
    for operand in operands:
        if _splits_a_long_tile(operand):
            place = operand.window.index_map.location if operand.window.index_map else location
            sizes = f"{operand.argument.type.shape[0]} elements, in tiles of {_LONGEST_TILE}"
            yield Found(place if source_line(place) else location, "flat-block", sizes)
    if any(not value.type.shape and value.type.space == "smem" for value in graph.body.arguments):
        yield Found(location, "scalar-buffer")


def _splits_a_long_tile(operand: Operand) -> bool:
    """JAX's tests show that smaller blocks are taken from short arrays."""
    block, array = operand.argument.type, operand.array_shape
    if block.space != "vmem" or len(block.shape) != 1 or not array or len(array) != 1 or array == block.shape:
        return False
    return array[0] > 2 * _LONGEST_TILE and block.shape[0] % _LONGEST_TILE > 0
