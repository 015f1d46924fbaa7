"""Checks that scratch memory carries nothing along a parallel axis, whose steps any core may take."""

from smalti.executor.arrays import Array
from smalti.executor.buffers import KernelBuffer
from smalti.executor.checked.aliases import AliasingMachine
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.shadows import Cause, ones
from smalti.executor.eager import CoreSetup


class CarryingMachine(AliasingMachine):
    """Marks scratch memory as undefined whenever the position on a parallel axis changes."""

    def __init__(self, setup: CoreSetup, options: CheckOptions) -> None:
        super().__init__(setup, options)
        kernel = self.kernel
        self.axes = [
            axis for axis, kind in enumerate(kernel.semantics) if kind == "parallel" and kernel.grid[axis] != 1
        ]
        outer = [axis for axis, size in enumerate(kernel.grid) if axis not in self.axes and size != 1]
        self.returns = bool(self.axes and outer) and outer[0] < self.axes[-1]
        """Whether the grid comes back to a position on the parallel axes."""
        self.scratch = [buffer for buffer in kernel.private if buffer in kernel.arguments and not buffer.is_semaphore]
        self.position: tuple[int, ...] | None = None
        """The position on the parallel axes of the last step."""
        self.saved_shadows: dict[tuple[tuple[int, ...] | None, KernelBuffer], Array] = {}

    def run_body(self) -> None:
        position = tuple(int(self.point[axis]) for axis in self.axes)
        if self.position not in (None, position):
            for buffer in self.scratch:
                self._move_to(position, buffer)
        self.position = position
        super().run_body()

    def _move_to(self, position: tuple[int, ...], buffer: KernelBuffer) -> None:
        """Marks what other positions left in a scratch buffer as undefined."""
        what = f"this reads what another step of a parallel axis left in {buffer.name}"
        cause = Cause("parallel-carry", buffer, what, buffer)
        if buffer not in self.shadows or not self.follows(cause):
            return
        if self.returns:
            self.saved_shadows[self.position, buffer] = self.shadows[buffer]
        else:
            self.origins[buffer] = {}
        own = self.saved_shadows.pop((position, buffer), None)
        self.shadows[buffer] = ones(buffer.stored_shape, buffer.bits) if own is None else own
        self.causes[buffer] = cause
