"""Finds iterations of a `parallel_loop` that depend on each other through memory."""

import enum
import math
from typing import NamedTuple

import numpy as np

from smalti.executor.arrays import Array
from smalti.executor.buffers import KernelBuffer
from smalti.executor.program import DecodedOp


class Use(enum.StrEnum):
    """What an op does to memory. Two uses commute only if both read or both add."""

    READ = "reads"
    WRITE = "writes"
    ADD = "adds to"


class LoopAccess(NamedTuple):
    """An access in the iteration whose loop index is `iteration`."""

    op: DecodedOp
    use: Use
    iteration: int


class LoopHistory:
    """Holds the first read, write and add of each element in one run of a loop."""

    def __init__(self, loop: DecodedOp) -> None:
        self.loop = loop
        self._accesses: list[LoopAccess] = []
        self._firsts: dict[tuple[KernelBuffer, Use], Array] = {}
        """For each element, the position in `_accesses` of its first use, counted from 1."""
        self.iteration = self._earlier = 0
        self.has_started = False

    def start(self, iteration: int) -> None:
        """Starts the iteration that has this loop index."""
        self.iteration, self._earlier, self.has_started = iteration, len(self._accesses), True

    def add(self, op: DecodedOp, use: Use, buffer: KernelBuffer, elements: Array) -> LoopAccess | None:
        """Records an access. Returns one of an earlier iteration with which it does not commute, if there is one."""
        self._accesses.append(LoopAccess(op, use, self.iteration))
        if (buffer, use) not in self._firsts:
            self._firsts[buffer, use] = np.zeros(math.prod(buffer.stored_shape), np.int32)
        own = self._firsts[buffer, use]
        own[elements[own[elements] == 0]] = len(self._accesses)
        for other in Use:
            if (other is not use or use is Use.WRITE) and (buffer, other) in self._firsts:
                firsts = self._firsts[buffer, other][elements]
                if (earlier := firsts[(firsts > 0) & (firsts <= self._earlier)]).size:
                    return self._accesses[earlier[0] - 1]
        return None

    def forget(self, buffer: KernelBuffer) -> None:
        """Drops the uses of a buffer whose scope has ended."""
        for use in Use:
            self._firsts.pop((buffer, use), None)
