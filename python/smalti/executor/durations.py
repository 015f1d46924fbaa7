"""About how long each executor takes over a kernel. It is enough to choose between them, and to know when to poll.

NumPy's time grows with the ops that run, and XLA's compile time with the ops that are written.
"""

from typing import NamedTuple

from smalti.executor.meanings.products import matmul_flops
from smalti.executor.program import Block, Op

UNKNOWN_TRIPS = 8
"""What is taken for a loop or a grid whose length comes from data."""


class Work(NamedTuple):
    """Of one run of a block."""

    ops: float = 0
    elements: float = 0
    flops: float = 0


class Durations:
    def __init__(self) -> None:
        self._work: dict[Block, Work] = {}

    def work(self, block: Block) -> Work:
        if block not in self._work:
            self._work[block] = Work(*map(sum, zip(Work(), *map(self._of, block.ops), strict=True)))
        return self._work[block]

    def _of(self, op: Op) -> Work:
        if op.blocks:
            is_loop, is_branch = op.name in ("scf.for", "scf.while"), op.name in ("scf.if", "scf.index_switch")
            trips = (op.trips or UNKNOWN_TRIPS) if is_loop else 0.5 if is_branch else 1
            return Work(*(trips * sum(parts) for parts in zip(Work(1), *map(self.work, op.blocks), strict=True)))
        moves = op.name == "tpu.enqueue_dma"
        size = max((abs(type.size) for type in (*op.types, *op.operand_types) if bool(type.space) == moves), default=1)
        return Work(1, size, matmul_flops(op) if op.name in ("tpu.matmul", "tpu.conv") else 0)

    def compiled(self, block: Block) -> float:
        """Seconds for one run."""
        work = self.work(block)
        return work.ops * 2e-8 + work.elements * 2e-10 + work.flops * 2e-11

    def on_numpy(self, block: Block) -> float:
        work = self.work(block)
        return work.ops * 1.2e-5 + work.elements * 4e-9 + work.flops * 1e-10
