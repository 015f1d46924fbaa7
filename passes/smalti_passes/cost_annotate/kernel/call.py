"""A kernel, with what its call adds: which windows are outputs, and how large their arrays are."""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.mosaic.graph import Graph, Value
from smalti.mosaic.kernel import BlockSpec, Kernel
from smalti.mosaic.refs import written_buffers


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """An input or an output.

    Attributes:
        position: Among the call's operands for an input, and among its results for an output.
        array_shape: None where only the kernel is known, and not its call.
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
    """Without the call's types, a window counts as an output if the kernel writes to it."""
    skipped = len(kernel.dynamic_axes) + len(kernel.prefetched)
    written, operands = written_buffers(graph) if operand_types is None else set(), list[Operand]()
    for index, (number, block_spec) in enumerate(zip(kernel.blocked, kernel.block_specs, strict=True)):
        argument = graph.body.arguments[number]
        is_output = argument in written if operand_types is None else skipped + index >= len(operand_types)
        position = sum(operand.is_output for operand in operands) if is_output else skipped + index
        types = result_types if is_output else operand_types
        if argument.type.space:
            shape = tuple(types[position].shape) if types and position < len(types) else None
            operands.append(Operand(block_spec, argument, is_output, position, shape))
    return operands
