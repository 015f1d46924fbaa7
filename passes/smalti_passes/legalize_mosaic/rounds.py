"""Rewrites a kernel in rounds, until no op is left outside the subset.

Each round follows the kernel as Mosaic 0.8.1's passes would, and takes one step for each op that they reject: to 32
bits, to plain layouts, to an aligned access, and last to single tiles. The next round judges what came of it.

The aim is what those passes accept, and not the wider subset of today's compiler. A step depends on the layouts of its
operands, and only theirs are known.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from jaxlib.mlir import ir

from smalti.framework import CompileError, Diagnostic, PassError, Pipeline, count, walk
from smalti.framework.analyses import Analyses
from smalti.framework.garbage import collecting_later
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.additions import erase_marks
from smalti.mosaic.cores import sparse_core_functions, tensor_core_part
from smalti.mosaic.graph import Op
from smalti.mosaic.kernel import functions_of, location_of
from smalti.mosaic.operand_types import retype_refs
from smalti.targets import Target
from smalti_passes.canonicalize_mosaic.legalizing import Legalizer
from smalti_passes.legalize_mosaic.rewrites import MOVEMENTS, STEPS, emulated
from smalti_passes.legalize_mosaic.tiles import make_in_tiles
from smalti_passes.portable.evidence import fact_for
from smalti_passes.portable.findings import TIDY, Found, ops_outside
from smalti_passes.portable.subset import LIMITS
from smalti_passes.portable.survey import Survey
from smalti_passes.vector_layout.annotations import LaidOut

_MOST_ROUNDS = 24
_IN_TILES = *MOVEMENTS, "arith.constant", "tpu.dynamic_gather"
_PURE = {*_IN_TILES, *ops_with(Trait.ELEMENTWISE)}


@collecting_later()
def rewritten(kernel: ir.Operation, chip: Target) -> tuple[ir.Operation, list[Found]]:
    """Returns a rewritten copy of the kernel's TensorCore part, and what is still outside the subset in it.

    Raises CompileError if a rewrite fails. The failure may be at an op that today's compiler accepts, so there is a
    second try that leaves all such ops alone.
    """
    first = _Rewriter(chip, keeps_newer_forms=False)
    try:
        return first.run(kernel)
    except CompileError:
        if not first.saw_newer_form:
            raise
    return _Rewriter(chip, keeps_newer_forms=True).run(kernel)


@contextlib.contextmanager
def failing_at(location: ir.Location) -> Iterator[None]:
    """Turns any failure into a CompileError, so that the hook can go on without the rewrite."""
    try:
        yield
    except CompileError:
        raise
    except PassError as error:
        raise CompileError([error.diagnostic]) from None
    except Exception as error:
        raise CompileError([Diagnostic("error", f"legalize-mosaic raised {error!r}", location)]) from error


@dataclasses.dataclass
class _Rewriter:
    chip: Target
    keeps_newer_forms: bool
    saw_newer_form: bool = False

    def run(self, kernel: ir.Operation) -> tuple[ir.Operation, list[Found]]:
        part = tensor_core_part(kernel)
        assert part is not None
        erase_marks(part)
        if not sparse_core_functions(kernel):  # The cores share their operands, so those must keep their types.
            retype_refs(part)
        with failing_at(location_of(kernel)):
            self.rounds(part)
            return part, ops_outside(part, self.chip)

    def rounds(self, module: ir.Operation) -> None:
        """Folding can undo a step that is half done, so it waits until no step is left. It may then reveal more."""
        tidy, sweep, is_tidy = Pipeline.parse(TIDY), Pipeline.parse("cse"), True
        tidy.run(module, verify_each=False)
        for _ in range(_MOST_ROUNDS):
            with Analyses(module).serving():
                steps = sum(self.round(LaidOut(function, self.chip)) for function in functions_of(module).values())
            if not steps and is_tidy:
                return
            _erase_unused(module)
            (sweep if steps else tidy).run(module, verify_each=False)
            is_tidy = not steps

    def round(self, function: LaidOut) -> int:
        """Takes a step at each op that needs one, and counts them. Tiles come last, to plan a chain of moves as one."""
        survey, tiled, steps = Survey(function.graph, self.chip), [], 0
        ops = self.ops_to_rewrite(survey)
        done: set[Op] = set()
        for op in sorted(ops | _narrow_chains(ops), key=lambda op: op.order):
            if self.step(op, survey, done):
                steps += 1
            elif op not in ops:
                continue
            elif op.name in _IN_TILES and op.result.shape is not None and op.result.element in ("f32", "i32"):
                tiled.append(op)
            else:
                steps += self.step_at_sources(op, survey, done)
        if tiled and not steps:
            make_in_tiles(function, tiled)
            count("ops made in tiles", len(tiled))
        return steps or len(tiled)

    def ops_to_rewrite(self, survey: Survey) -> set[Op]:
        ops = set(filter(_carries_masks, survey.graph.ops))
        for departure in survey.departures:
            fact = fact_for(departure, survey)
            self.saw_newer_form |= fact is not None
            is_kept = fact is not None and (self.keeps_newer_forms or fact.keeps_layouts)
            if LIMITS[departure.limit].has_rewrite and not is_kept:
                ops.add(departure.op)
        return ops

    def step(self, op: Op, survey: Survey, done: set[Op]) -> bool:
        """Replaces the op by something simpler, and returns whether there was any such thing."""
        if op in done:
            return True
        b = Legalizer(op.ir, dataclasses.replace(self.chip, packed_ops=(), packed_masks=False))
        with op.ir.location, failing_at(op.ir.location):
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

    def step_at_sources(self, op: Op, survey: Survey, done: set[Op]) -> bool:
        """An op that has no simpler form may owe its trouble to the narrow layout of an operand."""
        narrow = [value for value in op.operands if value.shape is not None and survey[value].bits < 32]
        sources = [value.producer for value in narrow if value.producer and not value.producer.regions]
        stepped = [self.step(one, survey, done) or self.step_at_sources(one, survey, done) for one in sources]
        return any(stepped)


def _erase_unused(module: ir.Operation) -> None:
    """`cse` takes only the last op of an unused chain."""
    for op in reversed(list(walk(module))):
        if op.name in _PURE and not any(True for result in op.results for _ in result.uses):
            op.erase()


def _carries_masks(op: Op) -> bool:
    """Mosaic 0.8.1's passes fail on some such loops, by no rule that is known."""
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
