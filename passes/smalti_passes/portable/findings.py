"""Lists where a kernel leaves the portable subset, and which limits on memory it passes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Pipeline, SourceLine, source_line
from smalti.layout import LOWERED
from smalti.mosaic.additions import rejections_in
from smalti.mosaic.cores import sparse_core_functions, tensor_core_part
from smalti.mosaic.graph import Graph
from smalti.mosaic.kernel import Kernel, functions_of, kernels_of, location_of
from smalti.mosaic.verdicts import Finding
from smalti.targets import Target
from smalti.targets.flags import vmem_remedy
from smalti_passes.cost_annotate.kernel.call import operands_of
from smalti_passes.cost_annotate.kernel.spills import pressures
from smalti_passes.cost_annotate.kernel.vmem import buffers_in, parts, spills
from smalti_passes.portable import arithmetic, memory, movement  # noqa: F401
from smalti_passes.portable.evidence import fact_for
from smalti_passes.portable.subset import LIMITS
from smalti_passes.portable.survey import Survey

TIDY = 'canonicalize{disable-patterns="(anonymous namespace)::SIToFPOfExtUI"},cse'
"""Google's compiler starts with these too. Mosaic 0.8.1 lacks the one pattern, and rejects its result."""


class Found(NamedTuple):
    """One way in which a kernel leaves the subset. `limit` is a key of `LIMITS`, whose advice `advice` replaces."""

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
        """Whether this finding, which the rewrite left, may be what became of one from before the rewrite."""
        return self.has_rewrite and (not self.line.file or self.line[:2] == earlier.line[:2])

    def finding(self, kernel: str) -> Finding:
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
    """What a kernel's call adds to it. Without one, the sizes of its arrays are not known."""

    operand_types: Sequence[ir.Type] | None = None
    result_types: Sequence[ir.Type] | None = None
    vmem_limit_bytes: int | None = None


def findings_in(module: ir.Operation, chip: Target, call: Call, with_spills: bool) -> list[Found]:
    """Returns all the findings on one kernel, in the order of their lines. The kernel is left as it is."""
    if any(LOWERED in function.attributes for function in functions_of(module).values()):
        return [Found(location_of(module), "unchecked", "it is lowered already")]
    found = [Found(each.location, "unchecked", "it is for the SparseCore") for each in sparse_core_functions(module)]
    if (copy := tensor_core_part(module)) is None:
        return found[:1]
    refusals = rejections_in(copy)
    added = {location for refusal in refusals for location in refusal.inner}
    found += [Found(refusal.location, refusal.kind, refusal.reason) for refusal in refusals]
    # Memory is counted before any folding, since `cost-annotate` must come to the same sizes.
    for function in kernels_of(copy):
        found += _memory(Kernel(function), Graph(function), chip, call, with_spills)
    Pipeline.parse(TIDY).run(copy, verify_each=False)
    found += [one for one in ops_outside(copy, chip) if one.location not in added]
    distinct = {(source_line(one.location) or one.location, one.limit, one.detail): one for one in reversed(found)}
    located = (one if one.line.file else one._replace(location=location_of(module)) for one in distinct.values())
    return sorted(located, key=lambda one: one.line)


def ops_outside(module: ir.Operation, chip: Target) -> list[Found]:
    """Returns the ops that Mosaic 0.8.1 rejects, and that no newer compiler is known to accept. Run `TIDY` first."""
    found = []
    for function in functions_of(module).values():
        survey = Survey(Graph(function), chip)
        unknown = (departure for departure in survey.departures if not fact_for(departure, survey))
        found += [Found(op.ir.location, limit, detail, op.name) for op, limit, detail in unknown]
    return found


def _memory(kernel: Kernel, graph: Graph, chip: Target, call: Call, with_spills: bool) -> Iterator[Found]:
    location, operands = kernel.function.location, operands_of(kernel, graph, *call[:2])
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
