"""Evaluates the scalar ops of a function, to count how often each of its scopes runs.

Only the values that control the function are computed, and for all grid steps at once, as NumPy arrays. Take this
kernel on a grid of (3, 3):

    @pl.when(pl.program_id(1) <= pl.program_id(0))
    def _():
        lax.fori_loop(0, 4, body, None)

The program ids are a column and a row of [0, 1, 2], so the condition is a 3 by 3 mask. The branch is evaluated once.
Its loop has a constant trip count, so the loop's body is evaluated once too, and its count is multiplied by 4 and by
the mask:

    the branch:  1 0 0      the loop's body:  4 0 0
                 1 1 0                        4 4 0
                 1 1 1                        4 4 4

If a loop's index controls something, its iterations become one more array axis. Only a loop that carries controlling
state is stepped through, one iteration at a time. That uses up fuel, and when none is left the remaining
iterations are sampled, with whatever state the last visited one left.

With a recording of a real run, every scope that reads a recorded scalar is stepped through, and nothing is unknown.

In the methods, `active` is the mask of the grid steps that reach the op.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.mosaic.ops import DMA
from smalti.mosaic.refs import address, buffer_of, dma_ends, dynamic_sizes, extents
from smalti_passes.cost_annotate.assumptions import Assumptions, Extreme
from smalti_passes.cost_annotate.kernel.bounds import most_trips
from smalti_passes.cost_annotate.kernel.control_slice import ControlSlice, share_of_trips
from smalti_passes.cost_annotate.kernel.dma import near_end
from smalti_passes.cost_annotate.kernel.recording import RecordedStep, is_recorded
from smalti_passes.cost_annotate.kernel.sampling import MAX_POINTS, sample, stratified
from smalti_passes.cost_annotate.kernel.scalar_buffers import ScalarBuffer
from smalti_passes.cost_annotate.kernel.scalars import Scalar, anywhere, semantics_of, where

FUEL = 600_000  # In scalar ops: about half a second.
_ELEMENTS_PER_FUEL = 100
_FEWEST_STEPS, _MOST_SAMPLES = 4, 256
_UNKNOWN = 1
"""The slot that stays unknown. Slot 0 takes every value that controls nothing."""

Tally = dict[Hashable, Scalar]
"""How often each scope runs, by its number. A DMA with dynamic sizes has the sum, over its runs, of their product."""
CompiledOp = Callable[[Tally, Scalar], None]


@dataclasses.dataclass
class CompiledScope:
    """A scope, compiled to closures. Its values are indices into the evaluator's slots.

    Attributes:
        key: The scope's number.
        reads, writes: The slots that are read and the buffers that are written, here and in nested scopes.
        is_stepped: Whether its iterations must run one by one, even if they carry no state.
    """

    key: int
    arguments: list[int]
    results: list[int]
    steps: list[CompiledOp] = dataclasses.field(default_factory=list)
    reads: set[int] = dataclasses.field(default_factory=set)
    writes: set[int] = dataclasses.field(default_factory=set)
    is_stepped: bool = False


class Evaluator:
    """A function, compiled to closures over one list of slots. A call runs it, and adds to a tally.

    Attributes:
        scope_cost: Returns the cost of one run of a scope, by which the slower side of an unknown branch is chosen.
        fuel: How many more scalar ops may be stepped through.
    """

    def __init__(
        self, graph: Graph, grid: Sequence[int], assumptions: Assumptions, control: ControlSlice | None = None
    ) -> None:
        self.graph = graph
        self.control = control or ControlSlice(graph)
        self.grid = grid
        self.assumptions = assumptions
        self.scope_cost: Callable[[Hashable], float] = lambda key: 1.0
        self.fuel: float = FUEL
        self._rank = 0
        self._recorded: dict[Op, Iterator[Scalar]] | None = None
        self._slots = {value: slot for slot, value in enumerate(self.control.values, 2)}
        self._env: list[Scalar] = [None] * (len(self._slots) + 2)
        for value, slot in self._slots.items():
            if (op := value.made_by("arith.constant")) and (constant := semantics_of(op)):
                self._env[slot] = constant()

    @functools.cached_property
    def _code(self) -> CompiledScope:
        """The compiled function. That waits for the first call, by which it is known whether there is a recording."""
        return self._compile(self.graph.body)

    def __call__(self, arguments: Sequence[Scalar], tally: Tally) -> list[Scalar]:
        self._rank = len(self.grid) if arguments and _is_array(arguments[0]) else 0
        return self._run(self._code, arguments, tally, True)

    def replay(self, step: RecordedStep) -> None:
        """Makes the next call take the results of the recorded ops from one step of a run."""
        self._recorded = {op: iter(results) for op, results in step.items()}

    def known_inputs(self, unknown: Sequence[Value]) -> list[Scalar]:
        """Returns the known scalars that some unknown ones were computed from in the last call.

        For `table[i // 8]` with an unknown table, that is `i // 8`.
        """
        found: list[Scalar] = []
        pending, seen = list(unknown), set[Value]()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            op, (known,) = value.producer, self._get(self._from([value]))
            if known is not None and not value.type.space:
                found.append(known)
            elif op and op.regions:
                pending += self.graph.body.arguments
            elif op:
                pending += op.operands
        return found

    def _from(self, values: Sequence[Value]) -> list[int]:
        """Returns the slots to read these values from."""
        return [self._slots.get(value, _UNKNOWN) for value in values]

    def _to(self, values: Sequence[Value]) -> list[int]:
        """Returns the slots to write these values to."""
        return [self._slots.get(value, 0) for value in values]

    def _set(self, slots: Sequence[int], values: Sequence[Scalar]) -> None:
        for slot, value in zip(slots, values, strict=False):
            self._env[slot] = value

    def _get(self, slots: Sequence[int]) -> list[Scalar]:
        return [self._env[slot] for slot in slots]

    def _run(self, code: CompiledScope, arguments: Sequence[Scalar], tally: Tally, active: Scalar) -> list[Scalar]:
        self._set(code.arguments, arguments)
        self.fuel -= len(code.steps) + 4
        tally[code.key] = tally.get(code.key, 0) + 1
        for step in code.steps:
            step(tally, active)
        return self._get(code.results)

    def _add(self, tally: Tally, part: Tally, times: Scalar) -> None:
        """Adds the counts of `part`, each multiplied by `times`."""
        for key, count in part.items():
            tally[key] = total = tally.get(key, 0) + count * times
            if isinstance(total, np.ndarray):
                self.fuel -= total.size / _ELEMENTS_PER_FUEL + 10

    def _forget(self, buffers: set[int]) -> None:
        """Marks the whole contents of these buffers as unknown."""
        for memory in self._get(list(buffers)):
            if memory is not None:
                memory.store(None, None)

    def _compile(self, scope: Scope) -> CompiledScope:
        code = CompiledScope(scope.number, self._to(scope.arguments), self._from(scope.ops[-1].operands))
        code.reads.update(code.results)
        for op in scope.ops:
            if self._recorded is not None and is_recorded(op) and op.result in self._slots:
                code.steps.append(_assignment(self._env, self._to(op.results), self._replayed(op), []))
                code.writes.add(_UNKNOWN)  # Reading the recording changes state, as a store does.
                continue
            if (op.has_vectors and not op.regions) or op.name == "arith.constant":
                continue
            inner = list(map(self._compile, op.regions))
            if step := self._control(op, inner) if inner else self._simple(op, code):
                code.steps.append(step)
                code.reads.update(self._from(op.operands), *(child.reads for child in inner))
                code.writes.update(*(child.writes for child in inner))
        return code

    def _replayed(self, op: Op) -> Callable[[], Scalar]:
        """Returns a function that gives the op's next recorded result."""
        return lambda: next((self._recorded or {}).get(op, iter(())), None)

    def _assume_trips(self, loop: Op) -> int:
        return self.assumptions.assume_trips(loop.ir, lambda: most_trips(loop, self.graph))

    def _simple(self, op: Op, code: CompiledScope) -> CompiledOp | None:
        """Compiles an op without regions. Returns None if it controls nothing."""
        env, name = self._env, op.name
        if name == DMA:
            return self._dma(op, code)
        if name == "memref.store" and (buffer := self._slots.get(buffer_of(op.ref))):
            code.writes.add(buffer)
            indices, (stored,) = self._address(op.ref, op.indices, code), self._from([op.operands[0]])
            return lambda tally, active: env[buffer] and env[buffer].store(indices(), env[stored])
        if not any(results := self._to(op.results)):
            return None
        operands = self._from(op.operands)
        function: Callable | None
        if name == "memref.load" and buffer_of(op.operands[0]) not in self.control.opaque:
            indices, operands = self._address(op.ref, op.indices, code), self._from([buffer_of(op.operands[0])])
            function = lambda memory: memory and memory.load(indices())  # noqa: E731
        elif name == "memref.alloca":
            shape = op.result.type.shape
            function = lambda: ScalarBuffer(shape)  # noqa: E731
        elif name == "tpu.iteration_bound":
            bound = self.grid[op.integer("dim")]
            function = lambda: bound  # noqa: E731
        else:
            function = semantics_of(op)
        return function and _assignment(env, results, function, operands)

    def _address(
        self, memref: Value, indices: Sequence[Value], code: CompiledScope
    ) -> Callable[[], list[Scalar] | None]:
        """Returns a function that gives the indices of an access in its buffer, or None if they are unknown."""
        terms = address(memref, indices)
        slots = [self._from(dimension) for dimension in terms or ()]
        code.reads.update(self._from([buffer_of(memref)]), *slots)

        def evaluate() -> list[Scalar] | None:
            parts = [self._get(dimension) for dimension in slots]
            unknown = terms is None or any(term is None for part in parts for term in part)
            self.fuel -= 5
            return None if unknown else [sum(part) for part in parts]

        return evaluate

    def _dma(self, op: Op, code: CompiledScope) -> CompiledOp | None:
        """Compiles a DMA, which adds its dynamic size to the tally and may copy a table into SMEM."""
        sizes = dynamic_sizes(near_end(op))
        ends = dma_ends(op)
        amount = self._amount(op, sizes, code)
        source, target = self._from([buffer_of(end) for end in ends])
        is_followed = target > _UNKNOWN and op in self.control.fetches.get(buffer_of(ends[1]), ())
        starts = [self._address(end, (), code) for end in ends] if is_followed else []
        if is_followed:
            code.writes.add(target)

        def step(tally: Tally, active: Scalar) -> None:
            if sizes:
                tally[op] = tally.get(op, 0) + amount()
            if is_followed and (memory := self._env[target]):
                table, shapes = self._env[source], [extents(end) for end in ends]
                memory.copy(starts[1](), shapes[1], table and table.read(starts[0](), shapes[0]))
                self.fuel -= 30

        return step if sizes or is_followed else None

    def _amount(self, op: Op, sizes: list[tuple[Value, int]], code: CompiledScope) -> Callable[[], Scalar]:
        """Returns a function that multiplies a DMA's dynamic sizes together."""
        slots = self._from([size for size, _ in sizes])
        code.reads.update(slots)

        def amount() -> Scalar:
            if any(value is None for value in (self._get(slots))):
                return self.assumptions.assume_size(op.ir, math.prod(limit for _, limit in sizes))
            return math.prod(self._get(slots))

        return amount

    def _control(self, op: Op, inner: list[CompiledScope]) -> CompiledOp:
        """Compiles an op with regions."""
        rules = {"scf.if": self._branch, "scf.for": self._for, "scf.while": self._while}
        rule = rules.get(op.name, self._once)
        operands, results = self._from(op.operands), self._to(op.results)
        return lambda tally, active: self._set(results, rule(op, inner, self._get(operands), tally, active))

    def _once(self, op: Op, inner: list[CompiledScope], operands: list, tally: Tally, active: Scalar) -> list[Scalar]:
        """Runs each region of an op that is neither a branch nor a loop, such as a `tpu.region`."""
        return [self._run(code, (), tally, active) for code in inner][-1]

    def _branch(self, op: Op, sides: list[CompiledScope], operands: list, tally: Tally, active: Scalar) -> list[Scalar]:
        """Runs each side of a branch for the steps that take it. If that is unknown, the slower side counts."""
        (condition,) = operands
        if condition is not None and not isinstance(condition, np.ndarray):
            side = 0 if condition else 1
            return self._run(sides[side], (), tally, active) if side < len(sides) else []
        parts: list[Tally] = [{}, {}]
        masks = (True, True) if condition is None else (condition, ~condition)
        results = [[None] * len(sides[0].results)] * 2
        for side, code in enumerate(sides):
            if anywhere(mask := active & masks[side]):
                results[side] = self._run(code, (), parts[side], mask)
                self._forget(code.writes)
        if condition is None:
            self.assumptions.guess(
                "a branch depends on values that are not known, and counts as its slower side", op.ir
            )
            first, second = (sum(count * self.scope_cost(key) for key, count in part.items()) for part in parts)
            takes_first = (first >= second) != (self.assumptions.extreme is Extreme.LEAST)
            for part, mask in zip(parts, (takes_first, takes_first ^ True), strict=True):
                if anywhere(mask):
                    self._add(tally, part, mask)
        elif not parts[0] or not parts[1]:
            self._add(tally, parts[0] or parts[1], masks[0 if parts[0] else 1])
            return results[0 if parts[0] else 1]
        else:
            self._add(tally, parts[0], masks[0])
            self._add(tally, parts[1], masks[1])
        return [where(condition, a, b) for a, b in zip(*results, strict=True)]

    def _for(self, op: Op, inner: list[CompiledScope], operands: list, tally: Tally, active: Scalar) -> list[Scalar]:
        """Runs an `scf.for`: step by step, along a new array axis, or once if all its iterations are alike."""
        (body,) = inner
        start, stop, stride, *carried = operands
        is_known = not (start is None or stop is None or stride is None)
        if is_known:
            trips = -((start - stop) // (stride + (stride == 0)))
        else:
            trips = share_of_trips(op, self._assume_trips(op))
        trips = trips * (trips > 0)
        if isinstance(trips, np.ndarray):
            trips = trips * active
        count = int(trips.max() if isinstance(trips, np.ndarray) else trips)

        def index(iteration: Scalar) -> Scalar:
            return None if start is None or stride is None else start + iteration * stride

        if count and (body.is_stepped or body.writes or any(body.arguments[1:])):
            carried = self._step_through(op, body, index, trips, count, carried, tally, active)
        elif count and body.arguments[0]:
            self._spread(op, body, index, trips, count, tally, active)
        elif count:
            part: Tally = {}
            self._run(body, (), part, active)
            self._add(tally, part, trips * 1.0)
        if not is_known:
            self._forget(body.writes)
        return carried if is_known else [None] * len(carried)

    def _spread(
        self, op: Op, body: CompiledScope, index: Callable, trips: Scalar, count: int, tally: Tally, active: Scalar
    ) -> None:
        """Runs all iterations at once, along a new first axis."""
        outer = [value for value in (index(0), trips, active, *self._get(list(body.reads))) if _is_array(value)]
        shapes = (value.shape for value in outer if value.ndim <= self._rank)
        room = max(MAX_POINTS // math.prod(_widest(shapes)), 1)
        points = sample(count, room)
        if len(points.indices) < count:
            self.assumptions.note("the iterations of a long loop were sampled", op.ir)
        self._rank += 1
        for first in range(0, len(points.indices), room):
            iteration, weight = (array[first : first + room].reshape(-1, *(1,) * (self._rank - 1)) for array in points)
            self._run(body, [index(iteration)], part := Tally(), active & (iteration < trips))
            weight = weight * (iteration < trips)
            for key, runs in part.items():
                part[key] = (runs * weight).sum(0) if np.ndim(runs) == self._rank else runs * weight.sum(0)
            self._add(tally, part, 1)
        self._rank -= 1

    def _step_through(
        self,
        op: Op,
        body: CompiledScope,
        index: Callable,
        trips: Scalar,
        count: int,
        carried: list[Scalar],
        tally: Tally,
        active: Scalar,
    ) -> list[Scalar]:
        """Runs one iteration at a time, and returns the carried values after the last."""
        done = 0
        while done < count and (self.fuel >= 0 or done < _FEWEST_STEPS):
            carried = self._iteration(body, [index(done), *carried], carried, done < trips, tally, active)
            done += 1
        picks = stratified(range(done, count), min(done, _MOST_SAMPLES))
        for iteration, weight in picks:
            part: Tally = {}
            carried = self._iteration(body, [index(iteration), *carried], carried, iteration < trips, part, active)
            self._add(tally, part, weight)
        if done + len(picks) == count:
            return carried
        self.assumptions.note("a long loop was extrapolated from its first iterations and a sample of the rest", op.ir)
        return [None] * len(carried)

    def _iteration(
        self, body: CompiledScope, arguments: list, old: list, alive: Scalar, tally: Tally, active: Scalar
    ) -> list[Scalar]:
        """Runs one iteration, for the steps in which the loop is still `alive`. The others keep `old`."""
        if not _is_array(alive):
            return self._run(body, arguments, tally, active)
        new = self._run(body, arguments, part := Tally(), active & alive)
        self._add(tally, part, alive)
        return [where(alive, a, b) for a, b in zip(new, old, strict=True)]

    def _while(self, op: Op, inner: list[CompiledScope], carried: list, tally: Tally, active: Scalar) -> list[Scalar]:
        """Steps through an `scf.while` until it ends, its condition is unknown, or the fuel runs out."""
        before, after = inner
        seen: Tally = {}
        trips = 0
        previous = carried
        alive = True
        results = [None] * len(before.results)
        while True:
            going, *passed = results = self._iteration(before, carried, results, alive, seen, active)
            if going is not None and not anywhere(active & (alive := alive & going)):
                self._add(tally, seen, 1)
                return passed
            if going is None or (self.fuel < 0 and trips >= _FEWEST_STEPS):
                break
            previous, carried = carried, self._iteration(after, passed, carried, alive, seen, active)
            trips += 1
        if going is not None and (left := self._trips_left(before, previous, carried)) is not None:
            self.assumptions.note("a long loop was extrapolated from its first iterations", op.ir)
            self._add(tally, seen, 1 + left / trips)
        else:
            self._add(tally, seen, 1)
            self._run(after, passed if going is not None else [None] * len(passed), part := Tally(), active)
            self._add(tally, part, alive * max(self._assume_trips(op) - trips, 0))
        self._forget(before.writes | after.writes)
        return [None] * len(passed)

    def _trips_left(self, test: CompiledScope, previous: list[Scalar], current: list[Scalar]) -> int | None:
        """Returns how many more iterations a loop runs if each carried value keeps its last step, by bisection."""

        def goes_on(trips: int) -> bool:
            state = [None if a is None or b is None else b + (b - a) * trips for a, b in zip(previous, current)]  # noqa: B905
            going = self._run(test, state, {}, True)[0]
            return going is None or anywhere(going)

        low, high = 0, 1
        while goes_on(high):
            if high > 1 << 32:
                return None
            low, high = high, 2 * high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if goes_on(middle) else (low, middle)
        return high


def _is_array(value: Scalar) -> bool:
    return isinstance(value, np.ndarray)


def _widest(shapes: collections.abc.Iterable[tuple[int, ...]]) -> list[int]:
    """Returns the longest size along each axis. Unlike broadcasting, it allows stale arrays of other lengths."""
    sizes: dict[int, int] = collections.defaultdict(int)
    for shape in shapes:
        for axis, size in enumerate(reversed(shape)):
            sizes[axis] = max(sizes[axis], size)
    return list(sizes.values())


def _assignment(env: list[Scalar], results: list[int], function: Callable, operands: list[int]) -> CompiledOp:
    """Returns a closure that applies `function` to some slots and stores its results in others."""

    def general(tally: Tally, active: Scalar) -> None:
        made = function(*[env[slot] for slot in operands])
        for slot, value in zip(results, made if len(results) > 1 else (made,), strict=True):
            env[slot] = value

    def binary(tally: Tally, active: Scalar) -> None:
        env[results[0]] = function(env[operands[0]], env[operands[1]])

    return binary if (len(operands), len(results)) == (2, 1) else general
