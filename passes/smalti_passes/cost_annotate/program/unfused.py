"""Traffic and buffers if each op read its operands from HBM and wrote its results there.

This is the view that JAX's roofline takes of a jaxpr. There arithmetic broadcasts by itself, so broadcasts are free.
"""

from collections.abc import Callable

from smalti_passes.cost_annotate.program.counts import Counts, Kind
from smalti_passes.cost_annotate.program.fusion import Fusion, Schedule, share_of
from smalti_passes.cost_annotate.program.graph import Block, Node, Value
from smalti_passes.cost_annotate.program.rules import BROADCASTS


def schedule(block: Block, counts: Callable[[Node], Counts]) -> Schedule:
    buffers: dict[Value, Value] = {}
    steps = []
    for node in block.nodes:
        facts = counts(node)
        operands = [buffers.get(operand, operand) for operand in node.operands]
        if facts.kind is Kind.ALIAS or (node.name in BROADCASTS and node.results[0] not in block.results):
            for index, result in enumerate(node.results if operands else ()):
                buffers[result] = operands[index if len(operands) == len(node.results) else 0]
            continue
        step = Fusion([node], {facts.kind}, overwrites=tuple(operands[index] for index in facts.overwrites))
        for index, (operand, buffer) in enumerate(zip(node.operands, operands, strict=True)):
            elements = facts.reads.get(index, node.results[0].type.size if facts.kind is Kind.VIEW else None)
            is_initial_value = facts.kind is Kind.REDUCTION and not operand.type.shape
            size = 0 if is_initial_value else min(share_of(operand, elements), buffer.bytes)
            step.reads[buffer] = step.reads.get(buffer, 0) + size
        for value in node.captures() if node.regions else ():
            step.reads.setdefault(buffers.get(value, value), 0)
        if operands:
            step.written = sum(share_of(result, facts.writes) for result in node.results)
        if operands or facts.kind is not Kind.VIEW:
            steps.append(step)
    return Schedule(steps, [buffers.get(result, result) for result in block.results])
