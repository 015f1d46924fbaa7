"""Steps through the start of a kernel that has DMAs of its own, to learn which wait needs which copy."""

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
from smalti_passes.cost_annotate.kernel.control import Code, Evaluator, Step, Tally
from smalti_passes.cost_annotate.kernel.dma import Copy, near_end
from smalti_passes.cost_annotate.kernel.grid import Grid
from smalti_passes.cost_annotate.kernel.scalars import Known
from smalti_passes.cost_annotate.kernel.steering import Steering, semaphores_of
from smalti_passes.cost_annotate.kernel.stretches import Stretch

_STEPS, _EVENTS = 64, 20_000


@dataclasses.dataclass(frozen=True, slots=True)
class Computing:
    """How often some stretches run, by their numbers. Each step of the grid starts with an empty one."""

    runs: Mapping[int, float]


@dataclasses.dataclass(frozen=True, slots=True)
class Starting:
    """`amount` is the product of its dynamic sizes."""

    op: Op
    copy: Copy
    amount: float


@dataclasses.dataclass(frozen=True, slots=True)
class Waiting:
    """`needs` are the numbers of the events that started its copies."""

    op: Op
    needs: Sequence[int]


Event = Computing | Starting | Waiting


def trace_of(
    grid: Grid, stretches: Sequence[Stretch], copies: Mapping[Op, Copy], runs: Sequence[float], assumptions: Assumptions
) -> list[Event]:
    """`runs` has how often each block runs, which tells the sides of a branch on unknown data apart."""
    tracer = _Tracer(grid.graph, grid.sizes, stretches, copies, runs, Assumptions(assumptions.trips))
    with contextlib.suppress(_EnoughError):
        for arguments in itertools.islice(grid.steps(tracer), _STEPS):
            tracer.events.append(Computing({}))
            tracer(arguments, {})
    return tracer.events


class _EnoughError(Exception):
    """The trace is as long as it may be."""


class _Tracer(Evaluator):
    def __init__(
        self,
        graph: Graph,
        grid: Sequence[int],
        stretches: Sequence[Stretch],
        copies: Mapping[Op, Copy],
        runs: Sequence[float],
        assumptions: Assumptions,
    ) -> None:
        self.events: list[Event] = []
        self._copies, self._runs = copies, runs
        self._traced = {scope.number for op in copies for scope in op.scope.visible}
        self._numbers = {stretch.follows or stretch.scope.number: at for at, stretch in enumerate(stretches)}
        self._of_block = collections.defaultdict[Hashable, list[int]](list)
        for at, stretch in enumerate(stretches):
            self._of_block[stretch.scope.number].append(at)
        # For each array of semaphores and each index: the copies in flight, with the bytes that nobody has waited for.
        self._flying = collections.defaultdict[Value, dict[Hashable, collections.deque[list]]](dict)
        super().__init__(graph, grid, assumptions, Steering(graph, with_semaphores=True))

    def _compile(self, scope: Scope) -> Code:
        code = super()._compile(scope)
        code.is_stepped = scope.number in self._traced
        return code

    def _run(self, code: Code, arguments: Sequence[Known], tally: Tally, active: Known) -> list[Known]:
        if code.is_stepped:
            if self.fuel < 0 or len(self.events) > _EVENTS:
                raise _EnoughError
            self.events.append(Computing({self._numbers[code.key]: 1}))
        return super()._run(code, arguments, tally, active)

    def _control(self, op: Op, inner: list[Code]) -> Step:
        step, is_traced = super()._control(op, inner), op.scope.number in self._traced

        def traced(tally: Tally, active: Known) -> None:
            step(part := Tally(), active)
            blocks = {} if all(code.is_stepped for code in inner) else part
            runs = {
                at: float(np.mean(count))
                for key, count in blocks.items()
                if key not in self._traced
                for at in self._of_block[key]
            }
            self.events.append(Computing(runs | {self._numbers[op]: 1}))

        return traced if is_traced else step

    def _branch(self, op: Op, sides: list[Code], operands: list, tally: Tally, active: Known) -> list[Known]:
        if operands[0] is None and any(code.is_stepped for code in sides):
            return self._run(max(sides, key=lambda code: self._runs[code.key]), (), tally, active)
        return super()._branch(op, sides, operands, tally, active)

    def _simple(self, op: Op, code: Code) -> Step | None:
        own = super()._simple(op, code)
        if op.name != DMA and op.name not in WAITS:
            return own
        amount, copy = self._amount(op, dynamic_sizes(near_end(op)), code), self._copies[op]
        semaphores = [(buffer_of(each), self._address(each, (), code)) for each in semaphores_of(op)]

        def step(tally: Tally, active: Known) -> None:
            if own:
                own(tally, active)
            times = amount()
            places = [(self._flying[buffer], tuple(index() or ())) for buffer, index in semaphores]
            if op.name == DMA:
                for flying, index in places:
                    flying.setdefault(index, collections.deque()).append([len(self.events), copy.bytes * times])
                self.events.append(Starting(op, copy, times))
            else:
                self.events.append(Waiting(op, [at for place in places for at in _taken(*place, copy.bytes * times)]))
            self.events.append(Computing({self._numbers[op]: 1}))

        return step


def _taken(flying: dict[Hashable, collections.deque[list]], index: Hashable, size: float) -> list[int]:
    """The oldest copies that signal so many bytes. Where the index is not known, those of any semaphore will do."""
    needs: list[int] = []
    index = index if index in flying or (index and () not in flying) else next(iter(flying), index)
    while size > 0 and index in flying:
        oldest = flying[index][0]
        needs.append(oldest[0])
        size, oldest[1] = size - oldest[1], oldest[1] - size
        if oldest[1] <= 0:
            flying[index].popleft()
        if not flying[index]:
            del flying[index]
    return needs
