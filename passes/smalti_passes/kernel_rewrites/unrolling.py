"""Unrolls loops. A compiler schedules one iteration at a time, so only then can it interleave independent ones."""

from jaxlib.mlir import ir

from smalti.framework import Builder
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.analysis import Loops, Ranges
from smalti.mosaic.graph import Op
from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable, Rewrite
from smalti_passes.kernel_rewrites.editing import add_loop, clone, terminator

_BRANCHES = ops_with(Trait.BRANCH)
_MOST_OPS = 2048
"""The most ops that an unrolled body may have."""


def loops_to_unroll(called: CalledKernel, factor: int) -> list[Op]:
    """Returns the innermost loops that have a constant step, can have `factor` iterations, and are small enough."""
    graph, found = called.graph, []
    for loop in graph.ops:
        if loop.name != "scf.for" or loop.has("unsignedCmp") or loop.has("tpu.late_unroll"):
            continue
        body, most = list(loop.regions[0].walk()), Loops.of(graph).max_trips(loop)
        is_innermost = not any(scope.is_loop for op in body for scope in op.regions)
        has_step = (Ranges.of(graph)[loop.operands[2]].constant or 0) > 0
        if is_innermost and has_step and (most is None or most >= factor) and len(body) * factor <= _MOST_OPS:
            found.append(loop)
    return found


def factors_to_unroll(called: CalledKernel) -> list[int]:
    """Returns the factors that are worth costing, the largest first. Nothing interleaves across a branch."""

    def has_branches(loop: Op) -> bool:
        return any(op.name in _BRANCHES for op in loop.walk())

    return [factor for factor in (8, 4, 2) if not all(map(has_branches, loops_to_unroll(called, factor)))]


def unroll(original: CalledKernel, factor: int) -> Rewrite:
    """Makes each innermost loop do `factor` iterations at a time. The ops keep their order."""
    called = original.copy()
    loops = loops_to_unroll(called, factor)
    if not loops:
        raise NotApplicable(called.function, f"no small innermost loop has a constant step and {factor} iterations")
    largest = max(loops, key=lambda loop: len(list(loop.walk()))).ir.location
    trips = [Loops.of(called.graph).trip_count(loop) for loop in loops]
    steps = [Ranges.of(called.graph)[loop.operands[2]].constant or 1 for loop in loops]
    for loop, count, step in zip(loops, trips, steps, strict=True):
        _unroll(loop, factor, count, step)
    which = "a loop" if len(loops) == 1 else f"{len(loops)} loops"
    recipe = f"give pl.loop or lax.fori_loop unroll={factor}, or write out {factor} iterations in its body"
    return Rewrite(called.edited(), f"unrolled {which} {factor} times", recipe, largest)


def _unroll(loop: Op, factor: int, trips: int | None, step: int) -> None:
    """Puts an unrolled loop before this one, which is left with the remaining iterations or else erased."""
    b, (start, stop, _, *initial) = Builder(loop.ir), loop.ir.operands
    stride = b.constant(start.type, step * factor)
    if trips is None:
        length = b("maxsi", b("subi", stop, start), 0)
        middle = b("addi", start, b("muli", b("divsi", length, stride), stride))
    else:
        middle = b("addi", start, trips // factor * factor * step)
    block = add_loop(b, start, middle, stride, *initial)
    end, (first, *carried) = terminator(block), block.arguments
    *body, old_end = loop.regions[0].ops
    for number in range(factor):
        counter = Builder(end)("addi", first, number * step) if number else first
        values: dict[ir.Value, ir.Value] = dict(zip(loop.regions[0].block.arguments, [counter, *carried], strict=True))
        clone(body, values, end)
        carried = [values.get(value, value) for value in old_end.ir.operands]
    for position, value in enumerate(carried):
        end.operands[position] = value
    results = list(block.owner.results)
    if trips is None or trips % factor:
        for position, value in ((0, middle), *enumerate(results, 3)):
            loop.ir.operands[position] = value
        return
    for old, new in zip(loop.ir.results, results, strict=True):
        old.replace_all_uses_with(new)
    loop.ir.erase()
