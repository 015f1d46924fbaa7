"""Suggests changes to a program from its schedule and its memory use, each with its predicted gain."""

import collections
import math
from collections.abc import Iterator

from smalti.cost import Advice
from smalti_passes.cost_annotate.program.breakdown import argument_of
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.fusion_costs import ProgramStep
from smalti_passes.cost_annotate.program.graph import HloValue
from smalti_passes.cost_annotate.program.ordering import BlockSchedule
from smalti_passes.cost_annotate.program.sources import OpSources
from smalti_passes.cost_annotate.program.timelines import describe
from smalti_passes.cost_annotate.program.timing import ProgramTiming

_WORTHWHILE = 0.02
"""The share of the time, or of the peak memory, that a change must save."""
_LEAST_BYTES = 64 << 20
_MOST = 8
"""The most pieces of advice for one program."""


def advice_for(timing: ProgramTiming, sources: OpSources) -> tuple[Advice, ...]:
    """Returns the changes that are worth making, with the largest gain in time first."""
    peak = timing.usages[timing.program.main].peak
    found = (*_donations(timing, sources), *_waits(timing, sources))
    kept = (
        one
        for one in found
        if one.seconds > _WORTHWHILE * timing.seconds or one.bytes > max(_WORTHWHILE * peak, _LEAST_BYTES)
    )
    return tuple(sorted(kept, key=lambda one: (-one.seconds, -one.bytes))[:_MOST])


def _donations(timing: ProgramTiming, sources: OpSources) -> Iterator[Advice]:
    """Suggests donating each argument whose buffer could hold a result of the same type and sharding."""
    program = timing.program
    results = collections.defaultdict[object, list[HloValue]](list)
    for value in dict.fromkeys(program.fused(program.main).results):
        if value not in program.held:
            results[value.type, value.bytes].append(value)
    steps = timing.steps.of(program.main)
    copied = {value: step for step in steps for value in step.fusion.copies if value in program.held}
    donors = collections.defaultdict[str, dict[HloValue, HloValue]](dict)
    # Arguments that are donated already claim their results first, and then those that XLA has to copy.
    for value in sorted(program.main.arguments, key=lambda value: (value in program.held, value not in copied)):
        if alike := results[value.type, value.bytes]:
            result = alike.pop()
            reused = donors[argument_of(program.names[value])]
            if value in program.held:
                reused[value] = result
    for name, given in sorted(donors.items(), key=lambda item: -sum(value.bytes for value in item[1]))[:_MOST]:
        if given and (node := max(given.values(), key=lambda value: value.bytes).node):
            saved = timing.usages[program.main].peak - timing.peak_if_held(program.held - given.keys())
            seconds = sum(_copy_seconds(copied[value], value) for value in given if value in copied)
            reason = "XLA copies it before it is updated" if seconds else "a result could take its place"
            message = f"Donate {name} with donate_argnums, if the caller has no more use for it: {reason}."
            file, line, _ = sources(node)
            yield Advice(kind="donate", message=message, file=file, line=line, seconds=seconds, bytes=saved)


def _copy_seconds(step: ProgramStep, value: HloValue) -> float:
    """Returns the value's share of the time that the step spends on copies."""
    return step.copy_seconds * value.bytes / max(sum(copy.bytes for copy in step.fusion.copies), 1)


def _waits(timing: ProgramTiming, sources: OpSources) -> Iterator[Advice]:
    """Suggests a remedy for each transfer that the core waits for."""
    gains = collections.defaultdict[tuple[str, str, str, int], float](float)
    for block, order in timing.orders.items():
        waits = [event for event in order.events if event.stall]
        matmuls = _matmul_seconds(order) if waits else {}
        for event in waits:
            kind, message, gain = _remedy(event.step, event.stall, matmuls, block is not timing.program.main)
            gains[kind, message, *sources(event.step.fusion.root)[:2]] += gain * timing.tally[block]
    for (kind, message, file, line), seconds in gains.items():
        yield Advice(kind=kind, message=message, file=file, line=line, seconds=seconds)


def _matmul_seconds(order: BlockSchedule) -> dict[HloValue, float]:
    """Returns, for each array that a matmul reads or writes, the time of that matmul."""
    steps = (event.step for event in order.events if FusionKind.MATMUL in event.step.fusion.kinds)
    return {value: step.seconds for step in steps for value in (*step.fusion.reads, *step.fusion.writes)}


def _remedy(step: ProgramStep, stall: float, matmuls: dict[HloValue, float], in_loop: bool) -> tuple[str, str, float]:
    """Returns the kind, the message and the gain of the advice for one stall."""
    node = step.fusion.root
    transfer = node.counts.transfer
    # A gather can overlap the matmul that reads its result, and a sum the matmul that makes its operand.
    shared = {"gather": step.fusion.writes, "scatter": step.fusion.reads, "reduce": step.fusion.reads}
    matmul_seconds = max((matmuls.get(value, 0.0) for value in shared.get(transfer.kind, ())), default=0.0)
    hidden = min(stall, matmul_seconds * (1 - 1 / math.prod(extent for _, extent in transfer.extents)))
    if hidden > stall / 2:
        how = "write the two as a collective matmul, which passes shards on with ppermute as it multiplies"
        return "overlap", f"Overlap the {describe(node)} with its matmul: {how}.", hidden
    what = f"The {describe(node)}" if transfer.axes else f"The copy {transfer.kind}"
    if not transfer.axes:
        advice = "Offload less."
    elif in_loop and transfer.kind == "gather":
        advice = "Start it one iteration ahead, or shard so that less is sent."
    else:
        advice = "Shard so that less is sent."
    return "exposed", f"{what} is exposed: the core has nothing else to do. {advice}", stall
