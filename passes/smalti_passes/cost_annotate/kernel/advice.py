"""Suggests changes to a kernel. The gain of each comes from predicting the time of a schedule with that change."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator

import numpy as np

from smalti.cost import Advice, KernelCost
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.ops import DMA, Trait, ops_with
from smalti.mosaic.refs import VIEWS, buffer_of
from smalti_passes.cost_annotate.assumptions import line_of
from smalti_passes.cost_annotate.kernel.counts import LOADS, MATMULS, TRANSPOSES
from smalti_passes.cost_annotate.kernel.layouts import Relayout
from smalti_passes.cost_annotate.kernel.mxu import passes_of
from smalti_passes.cost_annotate.kernel.profile import CallProfile
from smalti_passes.cost_annotate.kernel.steps import BlockCopies
from smalti_passes.cost_annotate.kernel.timing import CallSchedule, KernelTiming, predict
from smalti_passes.cost_annotate.kernel.tracing import DmaStart, DmaWait
from smalti_passes.cost_annotate.kernel.units import unit_cycles
from smalti_passes.cost_annotate.kernel.work import Work

_WORTHWHILE = 0.05
"""The share of the time that a change must save."""
_REARRANGING = {*ops_with(Trait.RESHAPE), *TRANSPOSES, *ops_with(Trait.EXTRACT, Trait.ALIAS), "tpu.concatenate"}
_LINES = 4
"""How many of the slowest source lines are tried, for each kind of advice."""


def advice_for(cost: KernelCost, profile: CallProfile, timing: KernelTiming) -> tuple[Advice, ...]:
    """Returns the changes that are worth making, with the largest gain first."""
    kinds = _prefetching, _second_buffers, _larger_blocks, _relayouts, _lower_precision, _narrower_inputs
    found = (advice for kind in kinds for advice in kind(cost, profile, timing))
    return tuple(
        sorted((one for one in found if one.seconds > _WORTHWHILE * cost.seconds), key=lambda one: -one.seconds)
    )


def _advice(kind: str, message: str, where: tuple[str, int], cost: KernelCost, changed: CallSchedule) -> Advice:
    return Advice(
        kind=kind, message=message, file=where[0], line=where[1], seconds=cost.seconds - predict(changed).seconds
    )


def _slowest_lines(shares: Iterable[tuple[Op, float]]) -> list[tuple[tuple[str, int], list[Op]]]:
    """Groups ops by source line, and returns the few lines with the largest total share, each with its ops."""
    lines = collections.defaultdict(list)
    totals = collections.defaultdict[tuple[str, int], float](float)
    for op, share in shares:
        where = line_of(op.ir)[:2]
        lines[where].append(op)
        totals[where] += share
    slowest = sorted(totals, key=lambda where: -totals[where])[:_LINES]
    return [(where, lines[where]) for where in slowest if totals[where]]


def _prefetching(cost: KernelCost, profile: CallProfile, timing: KernelTiming) -> Iterator[Advice]:
    """Suggests double buffering a manual DMA, so that each wait is for the copy that started one iteration earlier."""
    schedule = profile.schedule
    repeated = (op for op in timing.waits if profile.runs[op.scope.number] > 1)
    for where, waits in _slowest_lines((op, timing.waits[op] * profile.runs[op.scope.number]) for op in repeated):
        previous = {op: DmaWait(op, ()) for op in waits}
        events = list(schedule.trace)
        is_fetch = False
        for at, event in enumerate(schedule.trace):
            if isinstance(event, DmaWait) and event.op in previous:
                events[at] = previous[event.op]
                previous[event.op] = event
                starts = (schedule.trace[need] for need in event.needs)
                is_fetch = is_fetch or any(isinstance(start, DmaStart) and _fetches(start.op) for start in starts)
        if is_fetch:
            message = "Prefetch this DMA: start each copy one iteration ahead, into a second buffer, and then wait."
        else:
            message = "Wait for this DMA one iteration later, and use a second buffer meanwhile."
        yield _advice("prefetch", message, where, cost, dataclasses.replace(schedule, trace=events))


def _fetches(dma: Op) -> bool:
    return dma.name == DMA and dma.operands[0].type.in_hbm


def _second_buffers(cost: KernelCost, profile: CallProfile, timing: KernelTiming) -> Iterator[Advice]:
    """Suggests double buffering the blocks that have a single buffer, if VMEM allows."""
    schedule, steps = profile.schedule, profile.schedule.steps
    names = [
        entry.operand.name
        for entry in profile.traffic
        if entry.operand.block_spec.is_synchronous and np.count_nonzero(entry.moved) > 1
    ]
    if names and cost.vmem_bytes + sum(one.bytes for one in cost.vmem if one.name in names) <= cost.vmem_limit_bytes:
        both = BlockCopies(*np.add(steps.fetched, steps.awaited))
        none = BlockCopies(*np.zeros_like(steps.awaited))
        message = f"Give {_listed(names)} a second buffer, in place of pl.Buffered(1), so that copies overlap the work."
        yield _advice(
            "buffers",
            message,
            (cost.file, cost.line),
            cost,
            dataclasses.replace(schedule, steps=steps._replace(fetched=both, awaited=none)),
        )


def _larger_blocks(cost: KernelCost, profile: CallProfile, timing: KernelTiming) -> Iterator[Advice]:
    """Suggests the smallest larger block that gets nearly all of the possible gain.

    Several steps then become one, with one step's overhead and latencies. All buffers are assumed to grow.
    """
    schedule = profile.schedule
    if schedule.trace or not profile.traffic or not len(schedule.steps.weights):
        return
    slowest = schedule.scopes[(np.array(profile.runs)[schedule.scopes] * timing.regions).argmax()]
    if np.ptp(
        schedule.steps.runs[:, slowest]
    ):  # Some steps skip work, as under a mask, and larger ones would skip less.
        return

    def grown(copies: BlockCopies, factor: int) -> BlockCopies:
        return BlockCopies(copies.bytes * factor, copies.pieces * factor, copies.copies)

    def with_blocks(factor: int) -> Advice:
        changed = dataclasses.replace(
            schedule,
            cycles=schedule.cycles * factor,
            steps=schedule.steps._replace(
                weights=schedule.steps.weights / factor,
                **{
                    name: grown(getattr(schedule.steps, name), factor)
                    for name in ("fetched", "written", "awaited", "exposed")
                },
            ),
        )
        message = f"Make the blocks {factor} times as large: {math.prod(cost.grid):,} grid steps add too much overhead."
        return _advice("blocks", f"{message} 'smalti tune' ranks sizes.", (cost.file, cost.line), cost, changed)

    longest = max(cost.grid, default=1)
    factors = (2 << shift for shift in range(10))
    options = [
        with_blocks(one) for one in factors if longest % one == 0 and cost.vmem_bytes * one <= cost.vmem_limit_bytes
    ]
    least = cost.seconds - max((option.seconds for option in options), default=0)
    yield from [option for option in options if cost.seconds - option.seconds <= (1 + _WORTHWHILE / 2) * least][:1]


def _without(profile: CallProfile, saved: Iterable[tuple[Op, Work]]) -> CallSchedule:
    """Returns the schedule without some of the ops' instructions. Stalls shrink with the busiest unit."""
    cycles = profile.schedule.cycles.copy()
    for op, work in saved:
        cycles[profile.static.region_of[op]] -= unit_cycles(work, profile.schedule.chip)
    cycles = np.maximum(cycles, 0)
    shrinking = cycles.max(axis=1) / np.maximum(profile.schedule.cycles.max(axis=1), 1e-9)
    return dataclasses.replace(
        profile.schedule,
        cycles=cycles,
        stalls=profile.schedule.stalls * shrinking,
        chains=profile.schedule.chains * shrinking,
    )


def _relayouts(cost: KernelCost, profile: CallProfile, timing: KernelTiming) -> Iterator[Advice]:
    """Suggests avoiding the slowest relayouts. An op that only moves elements counts as one too."""
    static = profile.static
    moving = [op for op in static.graph.vector_ops() if op.name in _REARRANGING]
    relayouts = [one for one in static.relayouts if one.op.name not in _REARRANGING]
    relayouts += [Relayout(op, op.name.partition(".")[2], collections.Counter(dict(static.work[op]))) for op in moving]
    remedy = "keep reduced axes with keepdims, slice at multiples of 8 and 128, and leave the last two axes as they are"
    for where, ops in _slowest_lines((op, work.total() * profile.runs[op.scope.number]) for op, _, work in relayouts):
        on_line = set(ops)
        own = [one for one in relayouts if one.op in on_line]
        change = max(own, key=lambda one: one.work.total()).change
        saved = ((one.op, tuple(one.work.items())) for one in own)
        yield _advice("relayout", f"Avoid this relayout ({change}): {remedy}.", where, cost, _without(profile, saved))


def _lower_precision(cost: KernelCost, profile: CallProfile, timing: KernelTiming) -> Iterator[Advice]:
    """Suggests the default precision for matmuls that take several passes."""
    work = profile.static.work
    precise = (op for op in profile.static.graph.vector_ops() if op.name in MATMULS and passes_of(op) > 1)
    shares = ((op, dict(work[op]).get("matrix", 0) * profile.runs[op.scope.number]) for op in precise)
    for where, ops in _slowest_lines(shares):
        saved = (
            (op, tuple((unit, count - count // passes_of(op)) for unit, count in work[op] if unit != "load"))
            for op in ops
        )
        passes = passes_of(ops[0])
        message = f"This matmul could be bf16: its precision takes {passes} passes, and the default takes one."
        yield _advice("precision", message, where, cost, _without(profile, saved))


def _narrower_inputs(cost: KernelCost, profile: CallProfile, timing: KernelTiming) -> Iterator[Advice]:
    """Suggests bf16 for the f32 inputs that only feed matmuls, which round them to bf16 anyway."""
    matmuls = (op for op in profile.static.graph.vector_ops() if op.name in MATMULS and passes_of(op) == 1)
    wide = {entry.operand.argument: entry for entry in profile.traffic if entry.operand.argument.element == "f32"}
    fed = {buffer: op for op in matmuls for buffer in _only_feeding(op) if buffer in wide}
    entries = [wide[buffer] for buffer in fed]
    entries = [one for one in entries if not (one.operand.is_output or one.operand.block_spec.is_synchronous)]
    if not entries:
        return
    steps = profile.schedule.steps
    fetched, exposed = steps.fetched, steps.exposed
    steps = steps._replace(
        fetched=fetched._replace(bytes=fetched.bytes - sum(one.beside()[steps.firsts] for one in entries) / 2),
        exposed=exposed._replace(bytes=exposed.bytes - sum(one.moved[0] for one in entries) / 2),
    )
    names = _listed([entry.operand.name for entry in entries])
    message = f"This matmul could be bf16: it rounds its operands to that anyway, so store {names} as bf16."
    yield _advice(
        "precision",
        message,
        line_of(fed[entries[0].operand.argument].ir)[:2],
        cost,
        dataclasses.replace(profile.schedule, steps=steps),
    )


def _listed(names: list[str]) -> str:
    """Returns "a, b and c"."""
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _only_feeding(matmul: Op) -> Iterator[Value]:
    """Yields the buffers behind a matmul's operands that are used for nothing but matmuls."""
    for operand in matmul.operands[:2]:
        if cast := operand.made_by("vector.shape_cast"):
            operand = cast.operands[0]
        if (load := operand.producer) and load.name in LOADS and _ends_in_matmuls(buffer := buffer_of(load.ref)):
            yield buffer


def _ends_in_matmuls(value: Value) -> bool:
    users = [user for user, _ in value.uses if user.name not in MATMULS]
    passing = all(user.name in LOADS or user.name in VIEWS or user.name == "vector.shape_cast" for user in users)
    return passing and all(_ends_in_matmuls(user.result) for user in users)
