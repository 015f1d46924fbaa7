"""Lists where a kernel leaves the portable subset, and which limits on memory it exceeds."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Pipeline, SourceLine, source_line
from smalti.layout import LOWERED
from smalti.mosaic.additions import has_marks, rejections_in
from smalti.mosaic.cores import SparseOptions, has_tensor_core_part, sparse_core_functions, tensor_core_part
from smalti.mosaic.graph import Graph
from smalti.mosaic.kernel import Kernel, functions_of, kernels_of, location_of
from smalti.mosaic.verdicts import Finding
from smalti.targets import Target
from smalti.targets.flags import vmem_remedy
from smalti_passes.cost_annotate.kernel.call import operands_of
from smalti_passes.cost_annotate.kernel.spills import pressures
from smalti_passes.cost_annotate.kernel.vmem import buffers_in, parts, spills
from smalti_passes.portable import arithmetic, memory, movement  # noqa: F401
from smalti_passes.portable.analysis import SubsetAnalysis
from smalti_passes.portable.evidence import fact_for
from smalti_passes.portable.sparse_core import rejections_of
from smalti_passes.portable.subset import LIMITS

TIDY = 'canonicalize{disable-patterns="(anonymous namespace)::SIToFPOfExtUI"},cse'
"""The passes that Google's compiler starts with. Mosaic 0.8.1 lacks the disabled pattern, and rejects its result."""


class Found(NamedTuple):
    """A finding with its location in the IR. `limit` is a key of `LIMITS`, and `advice` overrides that limit's."""

    location: ir.Location
    limit: str
    detail: str = ""
    op: str = ""
    advice: str = ""

    @property
    def is_certain(self) -> bool:
        return LIMITS[self.limit].is_certain

    @property
    def has_rewrite(self) -> bool:
        return LIMITS[self.limit].has_rewrite

    @property
    def line(self) -> SourceLine:
        return source_line(self.location) or SourceLine("", 0, 0)

    @property
    def reason(self) -> str:
        text = LIMITS[self.limit].reason + (f" ({self.detail})" if self.detail else "")
        return f"'{self.op}': {text}" if self.op else text

    def remains_of(self, earlier: "Found") -> bool:
        """Returns whether this finding, which the rewrite left, can be what became of one from before it."""
        return self.has_rewrite and (not self.line.file or self.line[:2] == earlier.line[:2])

    def finding(self, kernel: str) -> Finding:
        """Returns the finding as a verdict holds it."""
        limit = LIMITS[self.limit]
        return Finding(
            severity="error" if limit.is_certain else "risk",
            kind=self.limit,
            reason=self.reason,
            evidence=limit.evidence.format(op=self.op),
            advice=self.advice or limit.advice,
            kernel=kernel,
            op=self.op,
            file=self.line.file,
            line=self.line.line,
        )


class Call(NamedTuple):
    """The types and the limit on VMEM from a kernel's call. Without a call, the sizes of its arrays are not known."""

    operand_types: Sequence[ir.Type] | None = None
    result_types: Sequence[ir.Type] | None = None
    vmem_limit_bytes: int | None = None
    sparse: SparseOptions = SparseOptions()


def findings_in(
    module: ir.Operation, chip: Target, call: Call, with_spills: bool, graph_of: Callable[[ir.Operation], Graph] = Graph
) -> list[Found]:
    """Returns all the findings on one kernel, in the order of their lines. The kernel is left as it is."""
    if any(LOWERED in function.attributes for function in functions_of(module).values()):
        return [Found(location_of(module), "unchecked", "it is lowered already")]
    sparse = sparse_core_functions(module)
    found = [Found(*one) for function in sparse for one in rejections_of(graph_of(function), chip, call.sparse)]
    if not has_tensor_core_part(module):
        return _in_order(found, location_of(module))
    functions = [function for function in functions_of(module).values() if function not in sparse]
    graphs = [graph_of(function) for function in functions]
    rejections = [rejection for graph in graphs if has_marks(graph) for rejection in rejections_in(graph.function)]
    found += [Found(rejection.location, rejection.kind, rejection.reason) for rejection in rejections]
    # Memory is counted before any folding, since `cost-annotate` must come to the same sizes.
    kernels = kernels_of(module)
    for graph in graphs:
        if graph.function in kernels:
            found += _memory_findings(Kernel(graph.function), graph, chip, call, with_spills)
    copy = tensor_core_part(module)
    assert copy is not None
    Pipeline.parse(TIDY).run(copy, verify_each=False)
    added_by_smalti = {location for rejection in rejections for location in rejection.inner}
    found += [one for one in ops_outside(copy, chip) if one.location not in added_by_smalti]
    return _in_order(found, location_of(module))


def _in_order(found: Sequence[Found], fallback: ir.Location) -> list[Found]:
    """Returns the first of each set of equal findings on a line, sorted by line."""
    distinct = {(source_line(one.location) or one.location, one.limit, one.detail): one for one in reversed(found)}
    located = (one if one.line.file else one._replace(location=fallback) for one in distinct.values())
    return sorted(located, key=lambda one: one.line)


def ops_outside(module: ir.Operation, chip: Target) -> list[Found]:
    """Returns the ops that Mosaic 0.8.1 rejects, and that no newer compiler is known to accept. Run `TIDY` first."""
    found = []
    for function in functions_of(module).values():
        analysis = SubsetAnalysis(Graph(function), chip)
        unknown = (violation for violation in analysis.violations if not fact_for(violation, analysis))
        found += [Found(op.ir.location, limit, detail, op.name) for op, limit, detail in unknown]
    return found


def _memory_findings(kernel: Kernel, graph: Graph, chip: Target, call: Call, with_spills: bool) -> Iterator[Found]:
    """Yields the limits on VMEM and SMEM that the kernel exceeds."""
    location = kernel.function.location
    operands = operands_of(kernel, graph, call.operand_types, call.result_types)
    vmem, smem = (buffers_in(space, kernel, graph, operands, chip) for space in ("vmem", "smem"))
    limit = chip.vmem_limit(call.vmem_limit_bytes)
    spilled = spills(pressures(graph, chip), chip) if with_spills else []
    remedy = vmem_remedy(sum(buffer.bytes for buffer in vmem + spilled), chip.vmem_bytes)
    for name, buffers in ("vmem", vmem), ("spills", vmem + spilled):
        if (size := sum(buffer.bytes for buffer in buffers)) > limit:
            yield Found(location, name, f"{size:,} bytes of {limit:,}; {parts(buffers)}", advice=remedy)
            break
    if (size := sum(buffer.bytes for buffer in smem)) > chip.smem_bytes:
        yield Found(location, "smem", f"{size:,} bytes of {chip.smem_bytes:,}; {parts(smem)}")
