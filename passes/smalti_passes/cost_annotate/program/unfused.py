"""Traffic and buffers if each op read its operands from HBM and wrote its results there.

This is the view that JAX's roofline takes of a jaxpr. There arithmetic broadcasts by itself, so broadcasts are free.
"""

from collections.abc import Callable
from typing import NamedTuple

from smalti_passes.cost_annotate.program.counts import Kind
from smalti_passes.cost_annotate.program.fusion import share_of
from smalti_passes.cost_annotate.program.graph import Block, Node, Value
from smalti_passes.cost_annotate.program.rules import BROADCASTS


class Unfused(NamedTuple):
    """Each step has an op, the buffers that it reads, and the bytes that it moves."""

    steps: list[tuple[Node, list[Value], int]]
    results: list[Value]


def unfused(block: Block) -> Unfused:
    buffers: dict[Value, Value] = {}
    steps, returned = [], set(block.results)
    for node in block.nodes:
        counts, kind = node.counts, node.counts.kind
        operands = [buffers.get(operand, operand) for operand in node.operands]
        if kind is Kind.ALIAS or (node.name in BROADCASTS and node.results[0] not in returned):
            for index, result in enumerate(node.results if operands else ()):
                buffers[result] = operands[index if len(operands) == len(node.results) else 0]
            continue
        if not operands and kind is Kind.VIEW:
            continue
        moved, needed = 0, node.results[0].type.size if kind is Kind.VIEW else None
        for index, operand in enumerate(node.operands):
            if kind is not Kind.REDUCTION or operand.type.shape:
                moved += min(share_of(operand, counts.reads.get(index, needed)), operands[index].bytes)
        for result in node.results if operands else ():
            moved += share_of(result, counts.writes)
        operands += [buffers.get(value, value) for value in node.captures()] if node.regions else ()
        steps.append((node, operands, moved))
    return Unfused(steps, [buffers.get(result, result) for result in block.results])


def unfused_peak(block: Block, steps_of: Callable[[Block], Unfused]) -> int:
    """The most that is live after an op, when the operands that it used last are gone."""
    steps, results = steps_of(block)
    last_use = {value: at for at, (_, reads, _) in enumerate(steps) for value in reads}
    last_use |= dict.fromkeys(results, len(steps))
    live = {argument for argument in block.arguments if argument in last_use}
    peak = held = sum(argument.bytes for argument in live)
    for at, (node, reads, _) in enumerate(steps):
        dying = {value for value in reads if last_use[value] == at and value in live}
        if node.regions and node.steers:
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
