"""The check on scratch memory: that nothing is carried in it along a parallel axis, whose steps any core may take."""

from typing import Any

from smalti.executor.arrays import Array
from smalti.executor.buffers import Buffer
from smalti.executor.checked.aliases import AliasingMachine
from smalti.executor.checked.shadows import Cause, ones


class CarryingMachine(AliasingMachine):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        kernel = self.kernel
        self.axes = [
            axis for axis, kind in enumerate(kernel.semantics) if kind == "parallel" and kernel.grid[axis] != 1
        ]
        outer = [axis for axis, size in enumerate(kernel.grid) if axis not in self.axes and size != 1]
        self.returns = bool(self.axes and outer) and outer[0] < self.axes[-1]
        """Whether the grid comes back to a place on the parallel axes."""
        self.scratch = [buffer for buffer in kernel.private if buffer in kernel.arguments and not buffer.is_semaphore]
        self.lane: tuple[int, ...] | None = None
        """That place."""
        self.put_aside: dict[tuple[Any, Buffer], Array] = {}

    def run_body(self) -> None:
        lane = tuple(int(self.point[axis]) for axis in self.axes)
        for buffer in self.scratch if self.lane not in (None, lane) else ():
            what = f"this reads what another step of a parallel axis left in {buffer.name}"
            if buffer in self.shadows and self.follows(cause := Cause("parallel-carry", buffer, what, buffer)):
                if self.returns:
                    self.put_aside[self.lane, buffer] = self.shadows[buffer]
                own = self.put_aside.pop((lane, buffer), None)
                self.shadows[buffer] = ones(buffer.stored_shape, buffer.bits) if own is None else own
                self.origins[buffer] = self.origins[buffer] if self.returns else {}
                self.causes[buffer] = cause
        self.lane = lane
        super().run_body()
