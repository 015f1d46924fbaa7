"""Computes the HBM traffic and the peak memory of a program in which nothing is fused.

Each op reads its operands from HBM and writes its results there, as JAX's roofline assumes of a jaxpr. Arithmetic in a
jaxpr broadcasts implicitly, so broadcasts are free.
"""

from collections.abc import Callable
from typing import NamedTuple

from smalti_passes.cost_annotate.program.count_rules import BROADCASTS
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.fusion import share_of
from smalti_passes.cost_annotate.program.graph import HloBlock, HloNode, HloValue


class Unfused(NamedTuple):
    """The steps of a block, each an op with the buffers that it reads and the bytes that it moves, and its results."""

    steps: list[tuple[HloNode, list[HloValue], int]]
    results: list[HloValue]


def unfused(block: HloBlock) -> Unfused:
    """Returns the steps of a block. Aliases and broadcasts get none."""
    buffers: dict[HloValue, HloValue] = {}
    steps, returned = [], set(block.results)
    for node in block.nodes:
        counts, kind = node.counts, node.counts.kind
        operands = [buffers.get(operand, operand) for operand in node.operands]
        if kind is FusionKind.ALIAS or (node.name in BROADCASTS and node.results[0] not in returned):
            for index, result in enumerate(node.results if operands else ()):
                buffers[result] = operands[index if len(operands) == len(node.results) else 0]
            continue
        if not operands and kind is FusionKind.VIEW:
            continue
        moved = 0
        needed = node.results[0].type.size if kind is FusionKind.VIEW else None
        for index, operand in enumerate(node.operands):
            if kind is not FusionKind.REDUCTION or operand.type.shape:
                moved += min(share_of(operand, counts.reads.get(index, needed)), operands[index].bytes)
        for result in node.results if operands else ():
            moved += share_of(result, counts.writes)
        operands += [buffers.get(value, value) for value in node.captures()] if node.regions else ()
        steps.append((node, operands, moved))
    return Unfused(steps, [buffers.get(result, result) for result in block.results])


def unfused_peak(block: HloBlock, steps_of: Callable[[HloBlock], Unfused]) -> int:
    """Returns the most bytes that are live after any op, once the operands that it used last are freed."""
    steps, results = steps_of(block)
    last_use = {value: at for at, (_, reads, _) in enumerate(steps) for value in reads}
    last_use |= dict.fromkeys(results, len(steps))
    live = {argument for argument in block.arguments if argument in last_use}
    peak = held = sum(argument.bytes for argument in live)
    for at, (node, reads, _) in enumerate(steps):
        dying = {value for value in reads if last_use[value] == at and value in live}
        if node.regions and node.is_control_flow:
            reused = sum(value.bytes for value in dying.intersection(reads[index] for index in node.counts.overwrites))
            peak = max(peak, held + max(unfused_peak(region, steps_of) for region in node.regions) - reused)
        for value in dying:
            held -= value.bytes
        for value in node.results:
            if value in last_use:
                live.add(value)
                held += value.bytes
        peak = max(peak, held)
    return peak
