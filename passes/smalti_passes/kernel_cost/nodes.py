"""A kernel's ops as Python values, since each question put to MLIR's bindings costs microseconds."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from jaxlib.mlir import ir

from smalti.targets import Target
from smalti_passes.kernel_cost.shapes import bitwidth, vregs

Result = TypeVar("Result")
_TYPES_TELL_ALL = "arith.", "math.", "scf.", "vector.load", "vector.broadcast", "vector.shape_cast", "tpu.vector_store"


class Node(NamedTuple):
    """One op. Its values are numbers, which index `Body.vregs` and `Body.bits`.

    Attributes:
        signature: Equal for ops that do the same arithmetic on the same types.
        blocks: The positions in `Body.blocks` of the blocks directly inside it.
    """

    op: ir.Operation
    name: str
    operands: list[int]
    results: list[int]
    signature: Hashable
    blocks: list[int]


class Body:
    """A function's blocks, outer ones first.

    Attributes:
        vregs: For each value, the registers that it takes in the native layout; 0 unless it is a vector.
        arguments: For each block, its arguments.
    """

    def __init__(self, function: ir.Operation, chip: Target) -> None:
        self.blocks: list[list[Node]] = []
        self.arguments: list[list[int]] = []
        self.vregs: list[int] = []
        self.bits: list[int] = []
        self._chip = chip
        self._numbers: dict[ir.Value, int] = {}
        self._types: dict[ir.Type, tuple[int, int, int]] = {}
        self._type_of: list[int] = []
        self._read(function.regions[0].blocks[0])

    def _define(self, values: Sequence[ir.Value]) -> list[int]:
        first = len(self.vregs)
        for value in values:
            if (facts := self._types.get(kind := value.type)) is None:
                size = vregs(kind.shape, bitwidth(kind), self._chip) if isinstance(kind, ir.VectorType) else 0
                facts = self._types[kind] = len(self._types), size, bitwidth(kind)
            self._numbers[value] = len(self.vregs)
            self._type_of.append(facts[0])
            self.vregs.append(facts[1])
            self.bits.append(facts[2])
        return list(range(first, len(self.vregs)))

    def _read(self, block: ir.Block) -> int:
        position, nodes = len(self.blocks), list[Node]()
        self.blocks.append(nodes)
        self.arguments.append(self._define(block.arguments))
        for view in block:
            op = view.operation
            name, operands = op.name, [self._numbers[value] for value in op.operands]
            inner = [self._read(child) for region in op.regions for child in region.blocks]
            results = self._define(op.results)
            signature = name, *(self._type_of[value] for value in operands + results)
            if not name.startswith(_TYPES_TELL_ALL):
                signature += tuple(op.attributes[index].attr for index in range(len(op.attributes)))
            nodes.append(Node(op, name, operands, results, signature, inner))
        return position


def by_signature(function: Callable[[ir.Operation], Result]) -> Callable[[Node], Result]:
    """Calls a function of ops once for each signature."""
    known: dict[Hashable, Result] = {}

    def call(node: Node) -> Result:
        if node.signature not in known:
            known[node.signature] = function(node.op)
        return known[node.signature]

    return call
