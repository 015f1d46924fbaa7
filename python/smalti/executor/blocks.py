"""Describes the inputs and outputs that a kernel sees one block at a time."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from jaxlib.mlir import ir

from smalti.executor.arrays import Array, Integer
from smalti.executor.buffers import KernelBuffer
from smalti.executor.program import DecodedBlock

Index = Sequence[Array]


@dataclasses.dataclass(eq=False)
class BlockedOperand:
    """An input or an output of which the kernel sees one block at a time. `buffer` holds that block of `array`."""

    buffer: KernelBuffer
    array: KernelBuffer
    is_output: bool
    index_map: DecodedBlock | None
    location: ir.Location
    padding: tuple[Sequence[int], Sequence[int]] | None
    """The padding before and after each axis, if the index map counts elements and not blocks."""
    is_fetched: bool
    """Whether a new block is read from the array. If not, it starts as poison."""
    is_synchronous: bool
    """Whether it has only one buffer, so that nothing can be prefetched."""
    is_fixed: bool = False
    """Whether its index is proven to be the same in every step."""
    in_bounds: bool = False
    """Whether its indices are proven to need no check."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.type.shape

    @property
    def is_early(self) -> bool:
        """Whether the kernel can tell that its blocks are fetched a step ahead, since it changes their array."""
        return self.array.written and not (self.is_output or self.is_fixed or self.is_synchronous)

    @functools.cached_property
    def ahead(self) -> KernelBuffer:
        """The buffer in which the next block waits."""
        return dataclasses.replace(self.buffer)

    def starts(self, index: Sequence[Integer]) -> list[Integer]:
        """Returns where in the array the block with this index starts."""
        if self.padding:
            return [at - low for at, low in zip(index, self.padding[0], strict=True)]
        return [at * size for at, size in zip(index, self.shape, strict=True)]

    def limits(self) -> Iterator[tuple[int, int]]:
        """Yields each axis that has elements, with the number of indices whose blocks start in the padded array."""
        for axis, (size, block) in enumerate(zip(self.array.type.shape, self.shape, strict=True)):
            if size:
                yield axis, size + self.padding[0][axis] + self.padding[1][axis] if self.padding else -(-size // block)

    def describe_miss(self, axis: int, count: int, *index: int) -> str:
        """Returns the message for an index that is out of bounds on an axis."""
        if self.padding:
            extent = f"{self.array.type.shape[axis]} elements"
        else:
            extent = f"{count} blocks" if count > 1 else f"{count} block"
        return f"the index map of {self.buffer.name} gives {list(map(int, index))}, but axis {axis} has {extent}"
