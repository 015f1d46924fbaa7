"""Rewrites what lies outside the portable subset into it, at the level of whole vectors.

Each round surveys the kernel, and takes one step for each op that leaves the subset: to 32 bits, to plain layouts, to a
window of memory, and last to single tiles. The survey of the next round judges what came of it.
"""

import dataclasses

from jaxlib.mlir import ir

from smalti.framework import CompileError, Diagnostic, Pipeline, TargetPass, count, walk
from smalti.framework.analyses import Analyses
from smalti.framework.diagnostics import pass_on
from smalti.framework.garbage import collecting_later
from smalti.layout import LOWERED
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.additions import erase_marks, refusals_in
from smalti.mosaic.custom_call import is_sparse_core
from smalti.mosaic.graph import Graph, Op
from smalti.mosaic.kernel import functions_of
from smalti.mosaic.operand_types import retype_refs
from smalti_passes.canonicalize_mosaic.legalizing import Legalizer
from smalti_passes.legalize_mosaic.rewrites import MOVEMENTS, STEPS, emulated
from smalti_passes.legalize_mosaic.tiles import make_in_tiles
from smalti_passes.portable.checking import TIDY, Found
from smalti_passes.portable.subset import LIMITS
from smalti_passes.portable.survey import Departure, Survey
from smalti_passes.vector_layout.annotations import LaidOut

__all__ = ["STEPS", "LegalizeMosaic"]

_MOST_ROUNDS = 24
_IN_TILES = *MOVEMENTS, "arith.constant", "tpu.dynamic_gather"
_PURE = {*_IN_TILES, *ops_with(Trait.ELEMENTWISE)}


class LegalizeMosaic(TargetPass):
    """Rewrites a kernel into the subset that Google's layout passes are known to take. One inside it is left alone."""

    name = "legalize-mosaic"

    lenient: bool = False
    """An op that cannot be rewritten, but that a newer compiler may take, gets a warning and no error."""

    @collecting_later()
    def run(self, op: ir.Operation) -> None:
        if is_sparse_core(op) or any(LOWERED in function.attributes for function in functions_of(op).values()):
            return
        tidy, copy = Pipeline.parse(TIDY), op.clone(ip=False)
        tidy.run(copy, verify_each=False)
        left = self.departures(copy)
        is_outside = any(LIMITS[departure.limit].is_mended for departure in left) or refusals_in(op)
        erase_marks(op)
        if is_outside:
            retype_refs(op)
            tidy.run(op, verify_each=False)
            self.rewrite(op, tidy)
            left = self.departures(op)
        self.report(left)

    def departures(self, module: ir.Operation) -> list[Departure]:
        surveys = (Survey(Graph(function), self.chip) for function in functions_of(module).values())
        return [departure for survey in surveys for departure in survey.departures]

    def rewrite(self, module: ir.Operation, tidy: Pipeline) -> None:
        """Folding can undo a step that is half done, so it waits until no step is left. It may then reveal more."""
        sweep, is_tidy = Pipeline.parse("cse"), True
        for _ in range(_MOST_ROUNDS):
            with Analyses(module).serving():
                steps = sum(self.step(LaidOut(function, self.chip)) for function in functions_of(module).values())
            if not steps and is_tidy:
                return
            _erase_unused(module)
            (sweep if steps else tidy).run(module, verify_each=False)
            is_tidy = not steps

    def step(self, function: LaidOut) -> int:
        """Tiles come last, so that a chain of movements is planned as one."""
        survey, tiled, steps = Survey(function.graph, self.chip), [], 0
        ops = {departure.op for departure in survey.departures if LIMITS[departure.limit].is_mended}
        ops |= set(filter(_carries_masks, function.graph.ops))
        done: set[Op] = set()
        for op in sorted(ops | _narrow_chains(ops), key=lambda op: op.order):
            if self.mend(op, survey, done):
                steps += 1
            elif op not in ops:
                continue
            elif op.name in _IN_TILES and op.result.shape is not None and op.result.element in ("f32", "i32"):
                tiled.append(op)
            else:
                steps += self.mend_sources(op, survey, done)
        if tiled and not steps:
            make_in_tiles(function, tiled)
            count("ops made in tiles", len(tiled))
        return steps or len(tiled)

    def mend(self, op: Op, survey: Survey, done: set[Op]) -> bool:
        if op in done:
            return True
        b = Legalizer(op.ir, dataclasses.replace(self.chip, packed_ops=(), packed_masks=False))
        with op.ir.location:
            made = STEPS.get(op.name, emulated)(b, op, survey)
        if made is None:
            return False
        done.add(op)
        count(f"{op.name} rewritten")
        results = [made] if isinstance(made, ir.Value) else list(made)
        for old, new in zip(op.ir.results, results, strict=True):
            if old != new:
                old.replace_all_uses_with(new)
        if not op.results and not op.regions:  # Any other op that is replaced is left unused.
            op.ir.erase()
        return True

    def mend_sources(self, op: Op, survey: Survey, done: set[Op]) -> bool:
        """An op that has no simpler form may owe its trouble to the narrow layout of an operand."""
        narrow = [value for value in op.operands if value.shape is not None and survey[value].bits < 32]
        sources = [value.producer for value in narrow if value.producer and not value.producer.regions]
        return sum(self.mend(one, survey, done) or self.mend_sources(one, survey, done) for one in sources) > 0

    def report(self, departures: list[Departure]) -> None:
        diagnostics = []
        for found in map(Found.of, departures):
            limit = LIMITS[found.limit]
            is_error = limit.is_certain or not (self.lenient or limit.is_left)
            leave = "" if limit.is_certain or not is_error else ", or leave it to Google's compiler with lenient=true"
            message = f"{found.reason}, and it cannot be rewritten; {limit.advice}{leave}"
            diagnostics.append(Diagnostic("error" if is_error else "warning", message, found.location))
        if any(diagnostic.severity == "error" for diagnostic in diagnostics):
            raise CompileError(diagnostics)
        pass_on(diagnostics)


def _erase_unused(module: ir.Operation) -> None:
    """`cse` takes only the last op of an unused chain."""
    for op in reversed(list(walk(module))):
        if op.name in _PURE and not any(True for result in op.results for _ in result.uses):
            op.erase()


def _carries_masks(op: Op) -> bool:
    """The last open passes fail on some such loops, by no rule that is known."""
    return op.name == "scf.for" and any(value.shape and value.element == "i1" for value in op.results)


def _narrow_chains(ops: set[Op]) -> set[Op]:
    """The narrow movements that are joined to such ones among `ops`. In words, a chain can be planned as one."""

    def is_link(op: Op | None) -> bool:
        return bool(op and op.name in MOVEMENTS and op.result.shape and op.result.type.bits < 32)

    chains, pending = set[Op](), list(filter(is_link, ops))
    while pending:
        if (op := pending.pop()) not in chains:
            chains.add(op)
            joined = *(value.producer for value in op.operands), *(user for user, _ in op.result.uses)
            pending += [other for other in joined if other and is_link(other)]
    return chains
