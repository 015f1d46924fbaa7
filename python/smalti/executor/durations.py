"""Estimates how long each executor takes to run a block, well enough to choose one and to know when to poll."""

from typing import NamedTuple

from smalti.executor.program import DecodedBlock, DecodedOp
from smalti.executor.semantics.matmuls import MATMULS, matmul_flops
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.analysis import UNKNOWN_TRIPS
from smalti.mosaic.ops import DMA

_LOOPS, _BRANCHES = ops_with(Trait.LOOP), ops_with(Trait.BRANCH)
_NESTED_TRIPS = 1.5
"""The guess for a loop of unknown length inside another, since such loops usually divide one amount of work."""


class BlockWork(NamedTuple):
    """Counts the work in one run of a block."""

    ops: float = 0
    elements: float = 0
    flops: float = 0


class Durations:
    """Estimates the run times of one kernel's blocks, and remembers their work."""

    def __init__(self) -> None:
        self._work: dict[tuple[DecodedBlock, bool], BlockWork] = {}

    def work(self, block: DecodedBlock, is_nested: bool = False) -> BlockWork:
        """Returns the work of a block. `is_nested` says that it lies in a loop of unknown length."""
        if (block, is_nested) not in self._work:
            parts = (self._of(op, is_nested) for op in block.ops)
            self._work[block, is_nested] = BlockWork(*map(sum, zip(BlockWork(), *parts, strict=True)))
        return self._work[block, is_nested]

    def _of(self, op: DecodedOp, is_nested: bool) -> BlockWork:
        if not op.blocks:
            is_dma = op.name == DMA
            sizes = (abs(type.size) for type in (*op.types, *op.operand_types) if bool(type.space) == is_dma)
            return BlockWork(1, max(sizes, default=1), matmul_flops(op) if op.name in MATMULS else 0)
        is_unknown = op.name in _LOOPS and not op.trips
        if is_unknown:
            runs = _NESTED_TRIPS if is_nested else UNKNOWN_TRIPS
        else:
            runs = 0.5 if op.name in _BRANCHES else op.trips or 1
        inner = (self.work(block, is_nested or is_unknown) for block in op.blocks)
        return BlockWork(*(runs * sum(parts) for parts in zip(BlockWork(1), *inner, strict=True)))

    def compiled(self, block: DecodedBlock) -> float:
        """Returns the seconds for one compiled run."""
        work = self.work(block)
        return work.ops * 2e-8 + work.elements * 2e-10 + work.flops * 2e-11

    def on_numpy(self, block: DecodedBlock, is_nested: bool) -> float:
        """Returns the seconds for one run on NumPy."""
        work = self.work(block, is_nested)
        return work.ops * 1.2e-5 + work.elements * 4e-9 + work.flops * 1e-10
