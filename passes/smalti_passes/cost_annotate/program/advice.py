"""Suggests changes to a program. The gain of each is the difference to the time of a copy with that change."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping

from smalti.cost import Advice
from smalti_passes.cost_annotate.program.breakdown import argument_of
from smalti_passes.cost_annotate.program.collective_matmuls import as_ring
from smalti_passes.cost_annotate.program.fusion import Fusion
from smalti_passes.cost_annotate.program.fusion_costs import ProgramStep
from smalti_passes.cost_annotate.program.graph import HloBlock, HloValue
from smalti_passes.cost_annotate.program.sources import OpSources
from smalti_passes.cost_annotate.program.timelines import describe
from smalti_passes.cost_annotate.program.timing import ProgramTiming, Steps

_WORTHWHILE = 0.02
"""The share of the time, or of the peak memory, that a change must save."""
_LEAST_BYTES = 64 << 20
_MOST = 8
"""The most pieces of advice for one program."""
_MOST_WAITS = 3
"""How many source lines that wait for transfers are tried. Each takes another schedule of the program."""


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
    copied = {
        value for fusion in program.fused(program.main).fusions for value in fusion.copies if value in program.held
    }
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
            seconds = _gain_of_donating(timing, given) if not copied.isdisjoint(given) else 0.0
            reason = "XLA copies it before it is updated" if seconds else "a result could take its place"
            message = f"Donate {name} with donate_argnums, if the caller has no more use for it: {reason}."
            file, line, _ = sources(node)
            yield Advice(kind="donate", message=message, file=file, line=line, seconds=seconds, bytes=saved)


def _gain_of_donating(timing: ProgramTiming, donated: Collection[HloValue]) -> float:
    """Returns the gain from no longer copying these arguments."""
    main = timing.program.main
    fusions = [
        dataclasses.replace(fusion, copies=tuple(value for value in fusion.copies if value not in donated))
        for fusion in timing.program.fused(main).fusions
    ]
    return _gain(timing, {main: _steps_with(timing, main, fusions)})


def _waits(timing: ProgramTiming, sources: OpSources) -> Iterator[Advice]:
    """Suggests a remedy for each of the source lines whose transfers the core waits for longest."""
    stalls = collections.defaultdict[tuple[str, str, int], float](float)
    transfers = collections.defaultdict[tuple[str, str, int], dict[HloBlock, list[Fusion]]](dict)
    for block, order in timing.orders.items():
        for event in order.events:
            if event.stall and (root := event.step.fusion.root).counts.transfer:
                key = describe(root), *sources(root)[:2]
                stalls[key] += event.stall * timing.tally[block]
                transfers[key].setdefault(block, []).append(event.step.fusion)
    for key in sorted(stalls, key=lambda key: -stalls[key])[:_MOST_WAITS]:
        if stalls[key] <= _WORTHWHILE * timing.seconds:
            return
        name, file, line = key
        if (gain := _gain_of_rings(timing, transfers[key])) > stalls[key] / 4:
            how = "write the two as a collective matmul, which passes shards on with ppermute as it multiplies"
            kind, message = "overlap", f"Overlap the {name} with its matmul: {how}."
        else:
            kind, message = "exposed", _remedy(timing, transfers[key])
            gain = _gain(timing, {block: _hidden(timing.steps.of(block), own) for block, own in transfers[key].items()})
        yield Advice(kind=kind, message=message, file=file, line=line, seconds=gain)


def _gain_of_rings(timing: ProgramTiming, collectives: Mapping[HloBlock, list[Fusion]]) -> float:
    """Returns the gain from making collective matmuls of those of the collectives that belong to a matmul."""
    changed = {}
    for block, own in collectives.items() if not timing.program.compiled else ():
        old = fusions = timing.program.fused(block).fusions
        for collective in own:
            fusions = as_ring(fusions, collective) or fusions
        if fusions is not old:
            changed[block] = _steps_with(timing, block, fusions)
    return _gain(timing, changed) if changed else 0.0


def _steps_with(timing: ProgramTiming, block: HloBlock, fusions: list[Fusion]) -> list[ProgramStep]:
    """Returns the steps that a block would have with other fusions."""
    program, fused = copy.copy(timing.program), dataclasses.replace(timing.program.fused(block), fusions=fusions)
    program.fused = functools.cache(lambda _: fused)
    return Steps(program, timing.steps.machine).of(block)


def _hidden(steps: list[ProgramStep], transfers: list[Fusion]) -> list[ProgramStep]:
    """Returns the steps, with these transfers taking no time on the links."""
    chosen = set(map(id, transfers))
    return [dataclasses.replace(one, transfer_seconds=0.0) if id(one.fusion) in chosen else one for one in steps]


def _remedy(timing: ProgramTiming, transfers: Mapping[HloBlock, list[Fusion]]) -> str:
    block, (fusion, *_) = next(iter(transfers.items()))
    transfer = fusion.root.counts.transfer
    what = f"The {describe(fusion.root)}" if transfer.axes else f"The copy {transfer.kind}"
    if not transfer.axes:
        advice = "Offload less."
    elif block is not timing.program.main and transfer.kind == "gather":
        advice = "Start it one iteration ahead, or shard so that less is sent."
    else:
        advice = "Shard so that less is sent."
    return f"{what} is exposed: the core has nothing else to do. {advice} The gain is for not waiting at all."


def _gain(timing: ProgramTiming, changed: Mapping[HloBlock, list[ProgramStep]]) -> float:
    """Returns how much shorter the program's schedule is with other steps in some of its blocks."""
    steps = copy.copy(timing.steps)
    steps.of = functools.cache(lambda block: changed[block] if block in changed else timing.steps.of(block))
    return timing.seconds - ProgramTiming(steps, timing.tally).seconds
