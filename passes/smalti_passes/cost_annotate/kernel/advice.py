"""Changes to a kernel. The gain of each is the predicted time less that of the schedule as it would then be."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from smalti.cost import Advice, KernelCost
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.ops import DMA
from smalti.mosaic.refs import VIEWS, buffer_of
from smalti_passes.cost_annotate.assumptions import line_of
from smalti_passes.cost_annotate.kernel.counts import LOADS, PRODUCTS
from smalti_passes.cost_annotate.kernel.layouts import Relayout
from smalti_passes.cost_annotate.kernel.matrix import passes_of
from smalti_passes.cost_annotate.kernel.profile import Profile
from smalti_passes.cost_annotate.kernel.timing import Moves, Schedule, Timing, predict
from smalti_passes.cost_annotate.kernel.tracing import Starting, Waiting
from smalti_passes.cost_annotate.kernel.units import unit_cycles
from smalti_passes.cost_annotate.kernel.work import Work

_WORTHWHILE = 0.05
"""The share of the time that a change must save."""
_MOVING = "extract_strided_slice", "shape_cast", "reshape", "concatenate", "transpose"
_LINES = 4
"""Of each kind, only so many of the dearest are tried."""


def advice_for(cost: KernelCost, profile: Profile, timing: Timing) -> tuple[Advice, ...]:
    """The greatest gain comes first."""
    kinds = _prefetching, _second_buffers, _larger_blocks, _relayouts, _narrower_products
    found = (advice for kind in kinds for advice in kind(cost, profile, timing))
    return tuple(
        sorted((one for one in found if one.seconds > _WORTHWHILE * cost.seconds), key=lambda one: -one.seconds)
    )


def _advice(kind: str, message: str, where: tuple[str, int], cost: KernelCost, changed: Schedule) -> Advice:
    return Advice(
        kind=kind, message=message, file=where[0], line=where[1], seconds=cost.seconds - predict(changed).seconds
    )


def _dearest_lines(shares: Iterable[tuple[Op, float]]) -> Iterator[tuple[tuple[str, int], list[Op]]]:
    lines, totals = collections.defaultdict(list), collections.defaultdict[tuple[str, int], float](float)
    for op, share in shares:
        lines[where := line_of(op.ir)[:2]].append(op)
        totals[where] += share
    yield from (
        (where, lines[where]) for where in sorted(totals, key=lambda where: -totals[where])[:_LINES] if totals[where]
    )


def _prefetching(cost: KernelCost, profile: Profile, timing: Timing) -> Iterator[Advice]:
    """With a second buffer, each wait is for the copy that was started one run earlier."""
    schedule, repeated = profile.schedule, (op for op in timing.waits if profile.runs[op.scope.number] > 1)
    for where, waits in _dearest_lines((op, timing.waits[op] * profile.runs[op.scope.number]) for op in repeated):
        earlier, events, is_fetch = dict[Op, Waiting](), list(schedule.trace), False
        for at, event in enumerate(schedule.trace):
            if isinstance(event, Waiting) and event.op in waits:
                events[at], earlier[event.op] = earlier.get(event.op, Waiting(event.op, ())), event
                starts = (schedule.trace[need] for need in event.needs)
                is_fetch |= any(isinstance(start, Starting) and _fetches(start.op) for start in starts)
        if is_fetch:
            message = "Prefetch this DMA: start each copy one trip ahead, into a second buffer, and then wait."
        else:
            message = "Wait for this DMA one trip later, and use a second buffer meanwhile."
        yield _advice("prefetch", message, where, cost, dataclasses.replace(schedule, trace=events))


def _fetches(dma: Op) -> bool:
    return dma.name == DMA and dma.operands[0].type.in_hbm


def _second_buffers(cost: KernelCost, profile: Profile, timing: Timing) -> Iterator[Advice]:
    schedule = profile.schedule
    names = [
        entry.operand.name
        for entry in profile.traffic
        if entry.operand.block_spec.is_synchronous and np.count_nonzero(entry.moved) > 1
    ]
    if names and cost.vmem_bytes + sum(one.bytes for one in cost.vmem if one.name in names) <= cost.vmem_limit_bytes:
        both, none = (
            Moves(*figures) for figures in (np.add(schedule.streamed, schedule.awaited), 0 * np.array(schedule.awaited))
        )
        message = (
            f"Give {', '.join(names)} a second buffer, in place of pl.Buffered(1), so that copies overlap the work."
        )
        yield _advice(
            "buffers", message, (cost.file, cost.line), cost, dataclasses.replace(schedule, streamed=both, awaited=none)
        )


def _larger_blocks(cost: KernelCost, profile: Profile, timing: Timing) -> Iterator[Advice]:
    """Several steps become one, which has one step's bookkeeping and latencies. All its buffers are taken to grow."""
    schedule, longest = profile.schedule, max(cost.grid, default=1)
    if schedule.trace or not profile.traffic or not len(schedule.weights):
        return
    slowest = schedule.blocks[(np.array(profile.runs)[schedule.blocks] * timing.stretches).argmax()]
    if np.ptp(schedule.runs[:, slowest]):  # Steps skip work, as under a mask, and larger ones would skip less.
        return

    def grown(moves: Moves, factor: int) -> Moves:
        return Moves(moves.bytes * factor, moves.pieces * factor, moves.copies, moves.written * factor)

    def with_blocks(factor: int) -> Advice:
        moves: dict[str, Any] = {
            name: grown(getattr(schedule, name), factor) for name in ("streamed", "awaited", "exposed")
        }
        changed = dataclasses.replace(
            schedule, weights=schedule.weights / factor, cycles=schedule.cycles * factor, **moves
        )
        message = (
            f"Make the blocks {factor} times as large: {math.prod(cost.grid):,} grid steps spend too much on starting."
        )
        return _advice("blocks", f"{message} 'smalti tune' ranks sizes.", (cost.file, cost.line), cost, changed)

    factors = (2 << shift for shift in range(10))
    options = [
        with_blocks(one) for one in factors if longest % one == 0 and cost.vmem_bytes * one <= cost.vmem_limit_bytes
    ]
    least = cost.seconds - max((option.seconds for option in options), default=0)
    yield from [option for option in options if cost.seconds - option.seconds <= (1 + _WORTHWHILE / 2) * least][:1]


def _without(profile: Profile, saved: Iterable[tuple[Op, Work]]) -> Schedule:
    cycles = profile.schedule.cycles.copy()
    for op, work in saved:
        cycles[profile.statics.stretch_of[op]] -= unit_cycles(work, profile.schedule.chip)
    cycles = np.maximum(cycles, 0)
    shrinking = cycles.max(axis=1) / np.maximum(profile.schedule.cycles.max(axis=1), 1e-9)
    return dataclasses.replace(profile.schedule, cycles=cycles, stalls=profile.schedule.stalls * shrinking)


def _relayouts(cost: KernelCost, profile: Profile, timing: Timing) -> Iterator[Advice]:
    """With the ops that only move elements, whose work is a change of layout too."""
    statics = profile.statics
    moving = {op for op in statics.graph.vector_ops() if op.name.partition(".")[2] in _MOVING and op.name not in VIEWS}
    relayouts = [one for one in statics.relayouts if one.op not in moving]
    relayouts += [Relayout(op, op.name.partition(".")[2], collections.Counter(dict(statics.work[op]))) for op in moving]
    for where, ops in _dearest_lines((op, work.total() * profile.runs[op.scope.number]) for op, _, work in relayouts):
        own = [one for one in relayouts if one.op in ops]
        change, saved = (
            max(own, key=lambda one: one.work.total()).change,
            ((one.op, tuple(one.work.items())) for one in own),
        )
        remedy = (
            "keep reduced axes with keepdims, slice at multiples of 8 and 128, and leave the last two axes as they are"
        )
        yield _advice("relayout", f"Avoid this relayout ({change}): {remedy}.", where, cost, _without(profile, saved))


def _narrower_products(cost: KernelCost, profile: Profile, timing: Timing) -> Iterator[Advice]:
    work, products = profile.statics.work, [op for op in profile.statics.graph.vector_ops() if op.name in PRODUCTS]
    precise = (
        (op, dict(work[op]).get("matrix", 0) * profile.runs[op.scope.number]) for op in products if passes_of(op) > 1
    )
    for where, ops in _dearest_lines(precise):
        saved = (
            (op, tuple((unit, count - count // passes_of(op)) for unit, count in work[op] if unit != "load"))
            for op in ops
        )
        message = (
            f"This product could be bf16: its precision takes {passes_of(ops[0])} passes, and the default takes one."
        )
        yield _advice("precision", message, where, cost, _without(profile, saved))
    wide = {entry.operand.argument: entry for entry in profile.traffic if entry.operand.argument.element == "f32"}
    fed = {buffer: op for op in products if passes_of(op) == 1 for buffer in _only_feeding(op) if buffer in wide}
    if entries := [
        wide[buffer]
        for buffer in fed
        if not (wide[buffer].operand.is_output or wide[buffer].operand.block_spec.is_synchronous)
    ]:
        streamed, exposed = profile.schedule.streamed, profile.schedule.exposed
        changed = dataclasses.replace(
            profile.schedule,
            streamed=streamed._replace(bytes=streamed.bytes - sum(one.beside()[profile.firsts] for one in entries) / 2),
            exposed=exposed._replace(bytes=exposed.bytes - sum(one.moved[0] for one in entries) / 2),
        )
        names = " and ".join(entry.operand.name for entry in entries)
        message = f"This product could be bf16: it rounds its operands to that anyway, so store {names} as bf16."
        yield _advice("precision", message, line_of(fed[entries[0].operand.argument].ir)[:2], cost, changed)


def _only_feeding(product: Op) -> Iterator[Value]:
    """The buffers whose every access is a load for a product."""
    for operand in product.operands[:2]:
        operand = cast.operands[0] if (cast := operand.made_by("vector.shape_cast")) else operand
        if (load := operand.producer) and load.name in LOADS and _ends_in_products(buffer := buffer_of(load.ref)):
            yield buffer


def _ends_in_products(value: Value) -> bool:
    users = [user for user, _ in value.uses if user.name not in PRODUCTS]
    passing = all(user.name in LOADS or user.name in VIEWS or user.name == "vector.shape_cast" for user in users)
    return passing and all(_ends_in_products(user.result) for user in users)
