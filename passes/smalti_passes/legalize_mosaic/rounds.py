"""Rewrites a kernel in rounds, until no op is left outside the subset.

Each round follows the kernel as Mosaic 0.8.1's passes would, and takes one step for each op that they reject: to 32
bits, to plain layouts, to an aligned access, and last to single tiles. The next round checks the result.

The aim is what those passes accept, and not the wider subset of today's compiler. A step depends on the layouts of its
operands, and only those passes' layouts are known.

For example, a reshape of bf16 from (10, 36) to (36, 10) takes two rounds. The first widens it to a reshape of i32, and
the second builds that from rotations, gathers and selects of (8, 128) tiles.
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
from smalti_passes.legalize_mosaic.rewrites import is_movement, step_for
from smalti_passes.legalize_mosaic.tiles import make_in_tiles
from smalti_passes.portable.analysis import SubsetAnalysis
from smalti_passes.portable.evidence import fact_for
from smalti_passes.portable.findings import TIDY, Found, ops_outside
from smalti_passes.portable.subset import LIMITS
from smalti_passes.vector_layout.annotations import LaidOut

_MOST_ROUNDS = 24
_SIDE_EFFECTS = ops_with(Trait.SIDE_EFFECT)
_ELEMENTWISE, _GATHERS = ops_with(Trait.ELEMENTWISE), ops_with(Trait.GATHER)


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
    """One try at rewriting a kernel. `keeps_newer_forms` leaves alone what today's compiler is known to accept."""

    chip: Target
    keeps_newer_forms: bool
    saw_newer_form: bool = False
    replaced: list[ir.Operation] = dataclasses.field(default_factory=list)
    """Ops with side effects, to erase once the round no longer reads their results."""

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
        """Runs rounds until nothing changes.

        Folding can undo a step that is half done, so it waits until no step is left. It can then reveal more.
        """
        tidy, sweep = Pipeline.parse(TIDY), Pipeline.parse("cse")
        is_tidy = True
        tidy.run(module, verify_each=False)
        for _ in range(_MOST_ROUNDS):
            with Analyses(module).serving():
                steps = sum(self.round(LaidOut(function, self.chip)) for function in functions_of(module).values())
            if not steps and is_tidy:
                return
            while self.replaced:
                self.replaced.pop().erase()
            _erase_unused(module)
            (sweep if steps else tidy).run(module, verify_each=False)
            is_tidy = not steps

    def round(self, function: LaidOut) -> int:
        """Takes a step at each op that needs one, and counts them. Tiles come last, to plan a chain of moves as one."""
        analysis = SubsetAnalysis(function.graph, self.chip)
        tiled = []
        steps = 0
        ops = self.ops_to_rewrite(analysis)
        done: set[Op] = set()
        for op in sorted(ops | _narrow_chains(ops), key=lambda op: op.order):
            if self.step(op, analysis, done):
                steps += 1
            elif op not in ops:
                continue
            elif _can_be_tiled(op.name) and op.result.shape is not None and op.result.element in ("f32", "i32"):
                tiled.append(op)
            else:
                steps += self.step_at_sources(op, analysis, done)
        if tiled and not steps:
            make_in_tiles(function, tiled)
            count("ops made in tiles", len(tiled))
        return steps or len(tiled)

    def ops_to_rewrite(self, analysis: SubsetAnalysis) -> set[Op]:
        """Returns the rejected ops for which there is a rewrite."""
        ops = set(filter(_carries_masks, analysis.graph.ops))
        for violation in analysis.violations:
            fact = fact_for(violation, analysis)
            self.saw_newer_form |= fact is not None
            is_kept = fact is not None and (self.keeps_newer_forms or fact.keeps_layouts)
            if LIMITS[violation.limit].has_rewrite and not is_kept:
                ops.add(violation.op)
        return ops

    def step(self, op: Op, analysis: SubsetAnalysis, done: set[Op]) -> bool:
        """Replaces the op by something simpler, and returns whether there was any such thing."""
        if op in done:
            return True
        b = Legalizer(op.ir, dataclasses.replace(self.chip, packed_ops=(), packed_masks=False))
        with op.ir.location, failing_at(op.ir.location):
            made = step_for(op.name)(b, op, analysis)
        if made is None:
            return False
        done.add(op)
        count(f"{op.name} rewritten")
        results = [made] if isinstance(made, ir.Value) else list(made)
        for old, new in zip(op.ir.results, results, strict=True):
            if old != new:
                old.replace_all_uses_with(new)
        if not op.results and not op.regions:
            op.ir.erase()
        elif op.name in _SIDE_EFFECTS and results != list(op.ir.results):
            self.replaced.append(op.ir)  # Any other op that is replaced is erased for being unused.
        return True

    def step_at_sources(self, op: Op, analysis: SubsetAnalysis, done: set[Op]) -> bool:
        """Rewrites the producers of the op's narrow operands, whose layouts can be why it is rejected."""
        narrow = [value for value in op.operands if value.shape is not None and analysis[value].bits < 32]
        sources = [value.producer for value in narrow if value.producer and not value.producer.regions]
        stepped = [self.step(one, analysis, done) or self.step_at_sources(one, analysis, done) for one in sources]
        return any(stepped)


def _can_be_tiled(name: str) -> bool:
    return is_movement(name) or name in _GATHERS or name == "arith.constant"


def _erase_unused(module: ir.Operation) -> None:
    """Erases whole chains of unused ops. `cse` erases only the last op of a chain."""
    for op in reversed(list(walk(module))):
        is_pure = op.name in _ELEMENTWISE or _can_be_tiled(op.name)
        if is_pure and not any(True for result in op.results for _ in result.uses):
            op.erase()


def _carries_masks(op: Op) -> bool:
    """Returns whether the op is a loop that carries masks. Mosaic 0.8.1 fails on some, by no known rule."""
    return op.name == "scf.for" and any(value.shape and value.element == "i1" for value in op.results)


def _narrow_chains(ops: set[Op]) -> set[Op]:
    """Returns the narrow movements that are linked to those among `ops`, so that each chain is planned as one."""

    def is_link(op: Op | None) -> bool:
        return bool(op and is_movement(op.name) and op.result.shape and op.result.type.bits < 32)

    chains, pending = set[Op](), list(filter(is_link, ops))
    while pending:
        if (op := pending.pop()) not in chains:
            chains.add(op)
            joined = *(value.producer for value in op.operands), *(user for user, _ in op.result.uses)
            pending += [other for other in joined if other and is_link(other)]
    return chains
