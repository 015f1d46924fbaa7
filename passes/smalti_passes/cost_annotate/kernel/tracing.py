"""Steps through the first grid steps of a kernel with DMAs of its own, and records what it does in order.

The trace pairs each run of a wait with the runs of the DMAs that it needs. That takes the values of semaphore indices
and sizes, since a double-buffered loop waits for the copy of an earlier iteration.

Every device runs the same kernel. So the trace follows one device, and what it sends stands for what it receives.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.mosaic.ops import DMA
from smalti.mosaic.refs import buffer_of, dynamic_sizes
from smalti_passes.cost_annotate.assumptions import Assumptions
from smalti_passes.cost_annotate.kernel.control_slice import ControlSlice, located
from smalti_passes.cost_annotate.kernel.dma import SIGNAL, SIGNAL_WAIT, DmaSize, near_end
from smalti_passes.cost_annotate.kernel.evaluator import CompiledOp, CompiledScope, Evaluator, Tally
from smalti_passes.cost_annotate.kernel.grid import Grid
from smalti_passes.cost_annotate.kernel.links import Ends
from smalti_passes.cost_annotate.kernel.scalars import Scalar
from smalti_passes.cost_annotate.kernel.straight_line import StraightLineRegion

_STEPS, _EVENTS = 64, 20_000
_DEVICE_ID = "tpu.device_id"
_BARRIER = "tpu.sem_barrier"


@dataclasses.dataclass(frozen=True, slots=True)
class Compute:
    """The core runs straight-line regions: how often each, by its index. An empty one starts each grid step."""

    runs: Mapping[int, float]


@dataclasses.dataclass(frozen=True, slots=True)
class DmaStart:
    """A DMA or a signal starts. `amount` is its dynamic sizes multiplied together, or what it signals."""

    op: Op
    copy: DmaSize
    amount: float
    ends: Ends | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class DmaWait:
    """The core waits for DMAs or signals. `needs` has the indices of the events that started them."""

    op: Op
    needs: Sequence[int]


Event = Compute | DmaStart | DmaWait


@dataclasses.dataclass(slots=True)
class _InFlight:
    """A started DMA: the index of its event, and the bytes that no wait has consumed yet."""

    event: int
    bytes: float
    is_remote: bool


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
    tracer = _Tracer(
        grid.graph, grid.sizes, regions, copies, runs, Assumptions(assumptions.trips, extreme=assumptions.extreme)
    )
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
        self._flying = collections.defaultdict[Hashable, _Semaphores](dict)
        self._own_ids = [op.result for op in graph.ops if op.name == _DEVICE_ID]
        traced = [value for op in copies for value in _traced_values(op)]
        super().__init__(graph, grid, assumptions, ControlSlice(graph, traced))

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
        if any(code.is_stepped for code in sides) and not isinstance(operands[0], np.ndarray):
            usual = max(sides, key=lambda code: self._runs[code.key])
            taken = sides[0] if operands[0] else sides[-1]
            if operands[0] is None or (self._own_ids and not self._runs[taken.key]):
                return self._run(usual, (), tally, active)
        return super()._branch(op, sides, operands, tally, active)

    def _simple(self, op: Op, code: CompiledScope) -> CompiledOp | None:
        if op.name == _DEVICE_ID:
            return lambda tally, active: self._set(self._to(op.results), [0])
        own = super()._simple(op, code)
        if (copy := self._copies.get(op)) is None:
            return own
        amount, ends = self._traced_amount(op, code), self._ends(op, code)
        semaphores = [(_array_of(each), self._address(each, (), code)) for each in _semaphores_of(op)]

        def step(tally: Tally, active: Scalar) -> None:
            if own:
                own(tally, active)
            times = amount()
            places = [(self._flying[array], tuple(index() or ())) for array, index in semaphores]
            if op.name in (DMA, SIGNAL):
                for flying, index in places:
                    started = _InFlight(len(self.events), copy.bytes * times, copy.remote)
                    flying.setdefault(index, collections.deque()).append(started)
                self.events.append(DmaStart(op, copy, times, ends() if copy.remote else None))
            else:
                self.events.append(DmaWait(op, [at for place in places for at in _taken(*place, copy.bytes * times)]))
            self.events.append(Compute({self._numbers[op]: 1}))

        return step

    def _traced_amount(self, op: Op, code: CompiledScope) -> Callable[[], Scalar]:
        """Returns a function that gives a DMA's dynamic sizes multiplied together, or the amount of a signal."""
        if op.name not in (SIGNAL, SIGNAL_WAIT):
            return self._amount(op, dynamic_sizes(near_end(op)), code)
        (slot,) = self._from(op.operands[1:2])
        code.reads.add(slot)
        return lambda: 1 if self._env[slot] is None else self._env[slot]

    def _ends(self, op: Op, code: CompiledScope) -> Callable[[], Ends | None]:
        """Returns a function that gives the traced device and the destination of a remote DMA or signal."""
        device = op.operand("device") if op.name in (DMA, SIGNAL) else None
        destination, own = self._from([device] if device else []), self._from(self._own_ids)
        code.reads.update(destination)

        def ends() -> Ends | None:
            (target,) = self._get(destination)
            source = next((value for value in self._get(own) if value is not None), 0)
            return None if target is None else (int(source), int(target))

        return ends


def _semaphores_of(op: Op) -> list[Value]:
    """Returns the semaphores that a DMA or a signal adds to, or the one that a wait is on."""
    if op.name in (DMA, SIGNAL, SIGNAL_WAIT):
        return [value for value in op.operands if value.type.is_semaphore]
    is_for_source = op.has("wait_target") and not op.integer("wait_target")
    return [value for value in (op.operand("source_semaphore" if is_for_source else "target_semaphore"),) if value]


def _array_of(semaphore: Value) -> Hashable:
    """Returns the array that a semaphore is in. Every request for the barrier semaphore gives the same one."""
    array = buffer_of(semaphore)
    return _BARRIER if array.made_by(_BARRIER) else array


def _traced_values(op: Op) -> list[Value]:
    """Returns the scalars that give an event's size, its semaphores and its destination."""
    values = [term for semaphore in _semaphores_of(op) for term in located(semaphore)[1:]]
    if op.name in (SIGNAL, SIGNAL_WAIT):
        return [*values, *op.operands[1:]]
    device = op.operand("device")
    return [*values, *(size for size, _ in dynamic_sizes(near_end(op))), *([device] if device else [])]


def _taken(flying: _Semaphores, index: Hashable, size: float) -> list[int]:
    """Consumes `size` bytes from the oldest DMAs on a semaphore, and returns their events.

    An unknown index is the empty tuple, and matches any semaphore of the array. So does that of a remote DMA, since
    another device may have sent its copy with another index.
    """
    if index not in flying:
        index = next((other for other, queue in flying.items() if not (index and other) or queue[0].is_remote), index)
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
