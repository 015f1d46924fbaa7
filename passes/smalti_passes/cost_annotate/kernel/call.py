"""Matches a kernel's blocks with the arrays of its call: which are outputs, and how large the arrays are."""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.mosaic.analysis import written_buffers
from smalti.mosaic.graph import Graph, Value
from smalti.mosaic.kernel import BlockSpec, Kernel


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """An input or an output of a kernel.

    Attributes:
        argument: The function's argument that holds its block.
        position: Its index among the call's operands for an input, and among the call's results for an output.
        array_shape: The shape of the whole array, or None if the call is not known.
    """

    block_spec: BlockSpec
    argument: Value
    is_output: bool
    position: int
    array_shape: tuple[int, ...] | None

    @property
    def kind(self) -> str:
        return "output" if self.is_output else "input"

    @property
    def name(self) -> str:
        return f"{self.kind} {self.position}"


def operands_of(
    kernel: Kernel, graph: Graph, operand_types: Sequence[ir.Type] | None, result_types: Sequence[ir.Type] | None
) -> list[Operand]:
    """Returns the inputs and outputs. Without the call's types, an output is a block that the kernel writes."""
    skipped = len(kernel.dynamic_axes) + len(kernel.prefetched)
    written = written_buffers(graph) if operand_types is None else set()
    operands: list[Operand] = []
    for index, (number, block_spec) in enumerate(zip(kernel.blocked, kernel.block_specs, strict=True)):
        argument = graph.body.arguments[number]
        is_output = argument in written if operand_types is None else skipped + index >= len(operand_types)
        position = sum(operand.is_output for operand in operands) if is_output else skipped + index
        types = result_types if is_output else operand_types
        if argument.type.space:
            shape = tuple(types[position].shape) if types and position < len(types) else None
            operands.append(Operand(block_spec, argument, is_output, position, shape))
    return operands
