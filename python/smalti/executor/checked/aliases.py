"""Checks that no input block is read while its aliased output may still be being written back."""

from typing import NamedTuple

import numpy as np

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.blocks import BlockedOperand, Index
from smalti.executor.buffers import KernelBuffer
from smalti.executor.checked.definedness import ShadowingMachine
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.shadows import Cause, whole_elements
from smalti.executor.eager import CoreSetup

_STALE_STEPS = 2
"""A block is fetched as the step before it begins, when the output of the step before that is still on its way."""


class _WriteBack(NamedTuple):
    """An output block that was written back at a step, with flags for the elements that it changed."""

    step: int
    array: KernelBuffer
    spans: list[tuple[int, int]]
    changed: Array


class AliasingMachine(ShadowingMachine):
    """Marks the elements of an input block that a recent write-back has changed as undefined."""

    def __init__(self, setup: CoreSetup, options: CheckOptions) -> None:
        super().__init__(setup, options)
        self.step = 0
        self.recent: list[_WriteBack] = []
        self.fetched_arrays = {blocked.array for blocked in self.kernel.blocked_operands if not blocked.is_output}

    def run_body(self) -> None:
        super().run_body()
        self.step += 1

    def leave(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        if blocked.array not in self.fetched_arrays:
            return super().leave(blocked, index, when)
        part, _ = self.block_in_array(blocked, index)
        before = part.read(NUMPY, self.memory[blocked.array]).copy()
        super().leave(blocked, index, when)
        changed = part.read(NUMPY, self.memory[blocked.array]) != before
        self.recent = [write for write in self.recent if self.step - write.step < _STALE_STEPS]
        self.recent.append(_WriteBack(self.step, blocked.array, part.spans(), changed))

    def enter(self, blocked: BlockedOperand, index: Index, when: Array) -> None:
        super().enter(blocked, index, when)
        writes = [w for w in self.recent if w.array is blocked.array and self.step - w.step < _STALE_STEPS]
        if blocked.is_output or not writes:
            return
        buffer, starts, stale = blocked.buffer, blocked.starts(list(map(int, index))), np.zeros(blocked.shape, bool)
        for write in writes:
            here, there = [], []
            for (low, high), start, size in zip(write.spans, starts, blocked.shape, strict=True):
                first, count = max(low, start), max(min(high, start + size) - max(low, start), 0)
                here.append(slice(first - start, first - start + count))
                there.append(slice(first - low, first - low + count))
            stale[*here] |= write.changed[*there]
        what = f"this reads a block of {buffer.name} that is fetched before its aliased output is written back"
        if stale.any() and self.follows(cause := Cause("stale-block", blocked, what, buffer)):
            self.shadows[buffer] = self.shadows[buffer] | buffer.store(NUMPY, whole_elements(stale, buffer.type))
            self.causes[buffer] = cause
