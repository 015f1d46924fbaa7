"""Computes the HBM traffic and the peak memory of a program in which nothing is fused.

Each op reads its operands from HBM and writes its results there, as JAX's roofline assumes of a jaxpr. Arithmetic in a
jaxpr broadcasts implicitly, so broadcasts are free. It has no layouts, so padding and copies are too.
"""

from collections.abc import Callable
from typing import NamedTuple

from smalti_passes.cost_annotate.program.count_rules import BROADCASTS
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.graph import COPY, HloBlock, HloNode, HloValue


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
        is_free = node.name == COPY or (node.name in BROADCASTS and node.results[0] not in returned)
        if kind is FusionKind.ALIAS or is_free:
            for index, result in enumerate(node.results if operands else ()):
                buffers[result] = operands[index if len(operands) == len(node.results) else 0]
            continue
        if not operands and kind is FusionKind.VIEW:
            continue
        moved = 0
        needed = node.results[0].type.size if kind is FusionKind.VIEW else None
        for index, operand in enumerate(node.operands):
            if kind is not FusionKind.REDUCTION or operand.type.shape:
                moved += min(_share_of(operand, counts.reads.get(index, needed)), operands[index].unpadded_bytes)
        for result in node.results if operands else ():
            moved += _share_of(result, counts.writes)
        operands += [buffers.get(value, value) for value in node.captures()] if node.regions else ()
        steps.append((node, operands, moved))
    return Unfused(steps, [buffers.get(result, result) for result in block.results])


def _share_of(value: HloValue, elements: int | None) -> int:
    """Returns the bytes on one device of some of the value's elements, or of all, without padding."""
    return value.unpadded_bytes if elements is None else -(-value.unpadded_bytes * elements // max(1, value.type.size))


def unfused_peak(block: HloBlock, steps_of: Callable[[HloBlock], Unfused]) -> int:
    """Returns the most bytes that are live after any op, once the operands that it used last are freed."""
    steps, results = steps_of(block)
    last_use = {value: at for at, (_, reads, _) in enumerate(steps) for value in reads}
    last_use |= dict.fromkeys(results, len(steps))
    live = {argument for argument in block.arguments if argument in last_use}
    peak = held = sum(argument.unpadded_bytes for argument in live)
    for at, (node, reads, _) in enumerate(steps):
        dying = {value for value in reads if last_use[value] == at and value in live}
        if node.regions and node.is_control_flow:
            reused = sum(
                value.unpadded_bytes for value in dying.intersection(reads[index] for index in node.counts.overwrites)
            )
            peak = max(peak, held + max(unfused_peak(region, steps_of) for region in node.regions) - reused)
        for value in dying:
            held -= value.unpadded_bytes
        for value in node.results:
            if value in last_use:
                live.add(value)
                held += value.unpadded_bytes
        peak = max(peak, held)
    return peak
