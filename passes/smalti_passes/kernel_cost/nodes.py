"""A kernel's ops as Python values, since each question put to MLIR's bindings costs microseconds."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from jaxlib.mlir import ir

from smalti.framework import PassError
from smalti.targets import Target
from smalti_passes.kernel_cost.shapes import bitwidth, vregs

Result = TypeVar("Result")
_TYPES_TELL_ALL = (
    *("arith.", "math.", "scf.", "memref.", "vector.load", "vector.broadcast", "vector.shape_cast"),
    *("tpu.vector_load", "tpu.vector_store", "tpu.load", "tpu.store", "tpu.concatenate", "tpu.repeat"),
)
_HAVE_NO_BLOCKS = "arith.", "math.", "vector.", "memref."


class Node(NamedTuple):
    """One op, other than a scalar constant. Its vectors are numbers, which index `Body.vregs`.

    Attributes:
        operands: Those that are vectors, as are `results`.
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
        native: The blocks as MLIR has them.
        vregs: For each vector, the registers that it takes in the native layout.
        arguments: For each block, its arguments that are vectors.
    """

    def __init__(self, function: ir.Operation, chip: Target) -> None:
        self.blocks: list[list[Node]] = []
        self.native: list[ir.Block] = []
        self.arguments: list[list[int]] = []
        self.vregs: list[int] = []
        self._chip = chip
        self._numbers: dict[ir.Value, int] = {}
        self._types: dict[ir.Type, tuple[int, int]] = {}
        self._type_of: list[int] = []
        self._read(function.regions[0].blocks[0])

    def _define(self, values: Iterable[ir.Value]) -> list[int]:
        numbers = []
        for value in values:
            if isinstance(kind := value.type, ir.VectorType):
                if (facts := self._types.get(kind)) is None:
                    facts = self._types[kind] = len(self._types), vregs(kind.shape, bitwidth(kind), self._chip)
                numbers.append(self._numbers.setdefault(value, len(self.vregs)))
                self._type_of.append(facts[0])
                self.vregs.append(facts[1])
        return numbers

    def _read(self, block: ir.Block) -> int:
        position, nodes, number_of = len(self.blocks), list[Node](), self._numbers.get
        self.blocks.append(nodes)
        self.native.append(block)
        self.arguments.append(self._define(block.arguments))
        for view in block:
            op = view.operation
            name, inner = op.name, []
            if name == "arith.constant":
                if results := self._define([op.result]):
                    nodes.append(Node(op, name, [], results, name, []))
                continue
            operands = [number for number in map(number_of, op.operands) if number is not None]
            if not name.startswith(_HAVE_NO_BLOCKS):
                if len(op.successors):
                    raise PassError(op, "to cost a kernel, write its branches and loops with the scf dialect")
                inner = [self._read(child) for region in op.regions for child in region.blocks]
            results = self._define(op.results)
            signature = name, len(operands), *[self._type_of[value] for value in operands + results]
            if (operands or results) and not name.startswith(_TYPES_TELL_ALL):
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
