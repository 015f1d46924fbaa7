"""Changes to a program that its schedule and its memory point to, each with what it would gain."""

import collections
import math
from collections.abc import Iterator

from smalti.cost import Advice
from smalti_passes.cost_annotate.program.breakdown import argument_of
from smalti_passes.cost_annotate.program.charges import Step
from smalti_passes.cost_annotate.program.counts import Kind
from smalti_passes.cost_annotate.program.graph import Value
from smalti_passes.cost_annotate.program.ordering import Order
from smalti_passes.cost_annotate.program.places import Places
from smalti_passes.cost_annotate.program.timelines import describe
from smalti_passes.cost_annotate.program.timing import Timing

_WORTHWHILE = 0.02
"""The share of the time, or of the peak memory, that a change must save."""
_LEAST_BYTES = 64 << 20
_MOST = 8


def advice_for(timing: Timing, places: Places) -> tuple[Advice, ...]:
    """The greatest gain in time comes first."""
    peak = timing.usages[timing.program.main].peak
    found = (*_donations(timing, places), *_waits(timing, places))
    kept = (
        one
        for one in found
        if one.seconds > _WORTHWHILE * timing.seconds or one.bytes > max(_WORTHWHILE * peak, _LEAST_BYTES)
    )
    return tuple(sorted(kept, key=lambda one: (-one.seconds, -one.bytes))[:_MOST])


def _donations(timing: Timing, places: Places) -> Iterator[Advice]:
    """An argument can give its room to a result of the same type and sharding, if no donated one does."""
    program, steps = timing.program, timing.steps.of(timing.program.main)
    results = collections.defaultdict[object, list[Value]](list)
    for value in dict.fromkeys(program.fused(program.main).results):
        results[value.type, value.bytes] += [value] * (value not in program.held)
    copied = {value: step for step in steps for value in step.fusion.copies if value in program.held}
    donors = collections.defaultdict[str, dict[Value, Value]](dict)
    for value in sorted(program.main.arguments, key=lambda value: (value in program.held, value not in copied)):
        if alike := results[value.type, value.bytes]:
            result = alike.pop()
            donors[argument_of(program.names[value])] |= {value: result} if value in program.held else {}
    for name, given in sorted(donors.items(), key=lambda item: -sum(value.bytes for value in item[1]))[:_MOST]:
        if given and (node := max(given.values(), key=lambda value: value.bytes).node):
            saved = timing.usages[program.main].peak - timing.peak_if_held(program.held - given.keys())
            seconds = sum(_copy_seconds(copied[value], value) for value in given if value in copied)
            reason = "XLA copies it before it is updated" if seconds else "a result could take its place"
            message = f"Donate {name} with donate_argnums, if the caller has no more use for it: {reason}."
            file, line, _ = places(node)
            yield Advice(kind="donate", message=message, file=file, line=line, seconds=seconds, bytes=saved)


def _copy_seconds(step: Step, value: Value) -> float:
    return step.copy_seconds * value.bytes / max(sum(copy.bytes for copy in step.fusion.copies), 1)


def _waits(timing: Timing, places: Places) -> Iterator[Advice]:
    gains = collections.defaultdict[tuple[str, str, str, int], float](float)
    for block, order in timing.orders.items():
        waits = [event for event in order.events if event.stall]
        products = _products(order) if waits else {}
        for event in waits:
            kind, message, gain = _remedy(event.step, event.stall, products, block is not timing.program.main)
            gains[kind, message, *places(event.step.fusion.root)[:2]] += gain * timing.tally[block]
    for (kind, message, file, line), seconds in gains.items():
        yield Advice(kind=kind, message=message, file=file, line=line, seconds=seconds)


def _products(order: Order) -> dict[Value, float]:
    """How long the product takes that reads or writes each array."""
    steps = (event.step for event in order.events if Kind.PRODUCT in event.step.fusion.kinds)
    return {value: step.seconds for step in steps for value in (*step.fusion.reads, *step.fusion.writes)}


def _remedy(step: Step, stall: float, products: dict[Value, float], repeats: bool) -> tuple[str, str, float]:
    node, transfer = step.fusion.root, step.fusion.root.counts.transfer
    beside = {"gather": step.fusion.writes, "scatter": step.fusion.reads, "reduce": step.fusion.reads}
    product = max((products.get(value, 0.0) for value in beside.get(transfer.kind, ())), default=0.0)
    hidden = min(stall, product * (1 - 1 / math.prod(extent for _, extent in transfer.extents)))
    if hidden > stall / 2:
        how = "write the two as a collective matmul, which passes shards round with ppermute as it multiplies"
        return "overlap", f"Overlap the {describe(node)} with its product: {how}.", hidden
    what = f"The {describe(node)}" if transfer.axes else f"The copy {transfer.kind}"
    how = "Start it a trip ahead, or shard" if repeats and transfer.kind == "gather" else "Shard"
    advice = f"{how} so that less is sent." if transfer.axes else "Offload less."
    return "exposed", f"{what} is exposed: the core has nothing else to do. {advice}", stall
