"""About how long each executor takes over a kernel. It is enough to choose between them, and to know when to poll.

NumPy's time grows with the ops that run, and XLA's compile time with the ops that are written.
"""

from typing import NamedTuple

from smalti.executor.meanings.matmuls import matmul_flops
from smalti.executor.program import Block, Op

UNKNOWN_TRIPS = 8
"""What is taken for a grid or a loop whose length comes from data. Where several nest, they share that."""


class Work(NamedTuple):
    """Of one run of a block."""

    ops: float = 0
    elements: float = 0
    flops: float = 0


class Durations:
    def __init__(self) -> None:
        self._work: dict[tuple[Block, bool], Work] = {}

    def work(self, block: Block, is_nested: bool = False) -> Work:
        """`is_nested` in a loop of unknown length."""
        if (block, is_nested) not in self._work:
            parts = (self._of(op, is_nested) for op in block.ops)
            self._work[block, is_nested] = Work(*map(sum, zip(Work(), *parts, strict=True)))
        return self._work[block, is_nested]

    def _of(self, op: Op, is_nested: bool) -> Work:
        if op.blocks:
            is_unknown = op.name == "scf.while" or (op.name == "scf.for" and not op.trips)
            runs = 0.5 if op.name in ("scf.if", "scf.index_switch") else op.trips or 1
            runs = (1.5 if is_nested else UNKNOWN_TRIPS) if is_unknown else runs
            inner = (self.work(block, is_nested or is_unknown) for block in op.blocks)
            return Work(*(runs * sum(parts) for parts in zip(Work(1), *inner, strict=True)))
        moves = op.name == "tpu.enqueue_dma"
        size = max((abs(type.size) for type in (*op.types, *op.operand_types) if bool(type.space) == moves), default=1)
        return Work(1, size, matmul_flops(op) if op.name in ("tpu.matmul", "tpu.conv") else 0)

    def compiled(self, block: Block) -> float:
        """Seconds for one run."""
        work = self.work(block)
        return work.ops * 2e-8 + work.elements * 2e-10 + work.flops * 2e-11

    def on_numpy(self, block: Block, is_nested: bool) -> float:
        work = self.work(block, is_nested)
        return work.ops * 1.2e-5 + work.elements * 4e-9 + work.flops * 1e-10
