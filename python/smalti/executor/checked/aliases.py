"""The check on aliased blocks: that none is read while the pipeline may still be writing it back."""

from typing import Any, NamedTuple

import numpy as np

from smalti.executor.arrays import NUMPY, Array
from smalti.executor.buffers import Buffer
from smalti.executor.checked.definedness import ShadowingMachine
from smalti.executor.checked.shadows import Cause, smear
from smalti.executor.windows import Index, Window

_STEPS_IN_DOUBT = 2
"""A block is fetched as the step before it begins, when the output of the step before that is still on its way."""


class _WriteBack(NamedTuple):
    step: int
    array: Buffer
    spans: list[tuple[int, int]]
    changed: Array


class AliasingMachine(ShadowingMachine):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.step = 0
        self.recent: list[_WriteBack] = []
        self.fetched_arrays = {window.array for window in self.kernel.windows if not window.is_output}

    def run_body(self) -> None:
        super().run_body()
        self.step += 1

    def leave(self, window: Window, index: Index, when: Array) -> None:
        if window.array not in self.fetched_arrays:
            return super().leave(window, index, when)
        part, _ = self.overlap(window, index)
        before = part.read(NUMPY, self.memory[window.array]).copy()
        super().leave(window, index, when)
        changed = part.read(NUMPY, self.memory[window.array]) != before
        self.recent = [write for write in self.recent if self.step - write.step < _STEPS_IN_DOUBT]
        self.recent.append(_WriteBack(self.step, window.array, part.spans(), changed))

    def enter(self, window: Window, index: Index, when: Array) -> None:
        super().enter(window, index, when)
        writes = [w for w in self.recent if w.array is window.array and self.step - w.step < _STEPS_IN_DOUBT]
        if window.is_output or not writes:
            return
        buffer, starts, stale = window.buffer, window.starts(list(map(int, index))), np.zeros(window.shape, bool)
        for write in writes:
            here, there = [], []
            for (low, high), start, size in zip(write.spans, starts, window.shape, strict=True):
                first, count = max(low, start), max(min(high, start + size) - max(low, start), 0)
                here.append(slice(first - start, first - start + count))
                there.append(slice(first - low, first - low + count))
            stale[*here] |= write.changed[*there]
        what = f"this reads a block of {buffer.name} that is fetched before its aliased output is written back"
        if stale.any() and self.follows(cause := Cause("stale-block", window, what, buffer)):
            self.shadows[buffer] = self.shadows[buffer] | buffer.store(NUMPY, smear(stale, buffer.type))
            self.causes[buffer] = cause
