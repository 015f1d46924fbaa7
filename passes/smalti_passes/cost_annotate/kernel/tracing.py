"""Steps through the first grid steps of a kernel with DMAs of its own, and records what it does in order.

The trace pairs each run of a wait with the runs of the DMAs that it needs. That takes the values of semaphore indices
and sizes, since a double-buffered loop waits for the copy of an earlier iteration.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.mosaic.ops import DMA, WAITS
from smalti.mosaic.refs import buffer_of, dynamic_sizes
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.control_slice import ControlSlice, semaphores_of
from smalti_passes.cost_annotate.kernel.dma import DmaSize, near_end
from smalti_passes.cost_annotate.kernel.evaluator import CompiledOp, CompiledScope, Evaluator, Tally
from smalti_passes.cost_annotate.kernel.grid import Grid
from smalti_passes.cost_annotate.kernel.scalars import Scalar
from smalti_passes.cost_annotate.kernel.straight_line import StraightLineRegion

_STEPS, _EVENTS = 64, 20_000


@dataclasses.dataclass(frozen=True, slots=True)
class Compute:
    """The core runs straight-line regions: how often each, by its index. An empty one starts each grid step."""

    runs: Mapping[int, float]


@dataclasses.dataclass(frozen=True, slots=True)
class DmaStart:
    """A DMA starts. `amount` is its dynamic sizes, multiplied together."""

    op: Op
    copy: DmaSize
    amount: float


@dataclasses.dataclass(frozen=True, slots=True)
class DmaWait:
    """The core waits for DMAs. `needs` has the indices of the events that started them."""

    op: Op
    needs: Sequence[int]


Event = Compute | DmaStart | DmaWait


@dataclasses.dataclass(slots=True)
class _InFlight:
    """A started DMA: the index of its event, and the bytes that no wait has consumed yet."""

    event: int
    bytes: float


_Semaphores = dict[Hashable, collections.deque[_InFlight]]
"""An array of semaphores: for each index, the DMAs that signal it, oldest first."""


def trace_of(
    grid: Grid,
    regions: Sequence[StraightLineRegion],
    copies: Mapping[Op, DmaSize],
    runs: Sequence[float],
    assumptions: Assumptions,
) -> list[Event]:
    """Returns the events of the first steps. An unknown branch takes the side that `runs` counts more often."""
    tracer = _Tracer(grid.graph, grid.sizes, regions, copies, runs, Assumptions(assumptions.trips))
    with contextlib.suppress(_TraceFullError):
        for arguments in itertools.islice(grid.steps(tracer), _STEPS):
            tracer.events.append(Compute({}))
            tracer(arguments, {})
    return tracer.events


class _TraceFullError(Exception):
    """Raised when the trace has reached its longest allowed length."""


class _Tracer(Evaluator):
    """An evaluator that steps through every scope with a DMA or a wait in it, and records events."""

    def __init__(
        self,
        graph: Graph,
        grid: Sequence[int],
        regions: Sequence[StraightLineRegion],
        copies: Mapping[Op, DmaSize],
        runs: Sequence[float],
        assumptions: Assumptions,
    ) -> None:
        self.events: list[Event] = []
        self._copies, self._runs = copies, runs
        self._traced = {scope.number for op in copies for scope in op.scope.visible}
        self._numbers = {region.follows or region.scope.number: at for at, region in enumerate(regions)}
        self._of_scope = collections.defaultdict[Hashable, list[int]](list)
        for at, region in enumerate(regions):
            self._of_scope[region.scope.number].append(at)
        self._flying = collections.defaultdict[Value, _Semaphores](dict)
        super().__init__(graph, grid, assumptions, ControlSlice(graph, with_semaphores=True))

    def _compile(self, scope: Scope) -> CompiledScope:
        code = super()._compile(scope)
        code.is_stepped = scope.number in self._traced
        return code

    def _run(self, code: CompiledScope, arguments: Sequence[Scalar], tally: Tally, active: Scalar) -> list[Scalar]:
        if code.is_stepped:
            if self.fuel < 0 or len(self.events) > _EVENTS:
                raise _TraceFullError
            self.events.append(Compute({self._numbers[code.key]: 1}))
        return super()._run(code, arguments, tally, active)

    def _control(self, op: Op, inner: list[CompiledScope]) -> CompiledOp:
        step = super()._control(op, inner)

        def traced(tally: Tally, active: Scalar) -> None:
            part: Tally = {}
            step(part, active)
            counted = {} if all(code.is_stepped for code in inner) else part
            runs = {
                at: float(np.mean(count))
                for key, count in counted.items()
                if key not in self._traced
                for at in self._of_scope[key]
            }
            self.events.append(Compute(runs | {self._numbers[op]: 1}))

        return traced if op.scope.number in self._traced else step

    def _branch(self, op: Op, sides: list[CompiledScope], operands: list, tally: Tally, active: Scalar) -> list[Scalar]:
        if operands[0] is None and any(code.is_stepped for code in sides):
            return self._run(max(sides, key=lambda code: self._runs[code.key]), (), tally, active)
        return super()._branch(op, sides, operands, tally, active)

    def _simple(self, op: Op, code: CompiledScope) -> CompiledOp | None:
        own = super()._simple(op, code)
        if op.name != DMA and op.name not in WAITS:
            return own
        amount = self._amount(op, dynamic_sizes(near_end(op)), code)
        copy = self._copies[op]
        semaphores = [(buffer_of(each), self._address(each, (), code)) for each in semaphores_of(op)]

        def step(tally: Tally, active: Scalar) -> None:
            if own:
                own(tally, active)
            times = amount()
            places = [(self._flying[buffer], tuple(index() or ())) for buffer, index in semaphores]
            if op.name == DMA:
                for flying, index in places:
                    flying.setdefault(index, collections.deque()).append(
                        _InFlight(len(self.events), copy.bytes * times)
                    )
                self.events.append(DmaStart(op, copy, times))
            else:
                self.events.append(DmaWait(op, [at for place in places for at in _taken(*place, copy.bytes * times)]))
            self.events.append(Compute({self._numbers[op]: 1}))

        return step


def _taken(flying: _Semaphores, index: Hashable, size: float) -> list[int]:
    """Consumes `size` bytes from the oldest DMAs on a semaphore, and returns their events.

    An unknown index is the empty tuple, and matches any semaphore of the array.
    """
    if index not in flying and (not index or () in flying):
        index = next(iter(flying), index)
    needs: list[int] = []
    while size > 0 and index in flying:
        oldest = flying[index][0]
        needs.append(oldest.event)
        size, oldest.bytes = size - oldest.bytes, oldest.bytes - size
        if oldest.bytes <= 0:
            flying[index].popleft()
        if not flying[index]:
            del flying[index]
    return needs
