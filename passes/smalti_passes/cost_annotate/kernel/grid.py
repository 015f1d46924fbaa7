"""Walks a kernel's grid, to find how often each scope runs in each step and which blocks are copied."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from smalti.framework import analysis
from smalti.framework.values import INTEGER_TESTS
from smalti.mosaic.analysis import Ranges
from smalti.mosaic.graph import Graph, Op, Value
from smalti.mosaic.kernel import Kernel
from smalti.mosaic.ops import DMA
from smalti.mosaic.types import padded_bytes
from smalti.targets import Target
from smalti_passes.cost_annotate.assumptions import Assumptions, Extreme
from smalti_passes.cost_annotate.kernel.bounds import limits_of
from smalti_passes.cost_annotate.kernel.call import Operand
from smalti_passes.cost_annotate.kernel.control_slice import ControlSlice
from smalti_passes.cost_annotate.kernel.dma import pieces_of
from smalti_passes.cost_annotate.kernel.evaluator import Evaluator, Tally
from smalti_passes.cost_annotate.kernel.recording import Recording
from smalti_passes.cost_annotate.kernel.sampling import sample_alike, sample_grid, stratified
from smalti_passes.cost_annotate.kernel.scalar_buffers import ScalarBuffer
from smalti_passes.cost_annotate.kernel.scalars import Scalar

Contents = Callable[[int], np.ndarray | None]
"""Returns the value of the call's operand at a position, or None if it is unknown."""


@dataclasses.dataclass(frozen=True)
class BlockTraffic:
    """The copies of one operand's blocks between HBM and the core.

    Attributes:
        moved: For each visited step, the bytes that are fetched for it or written back after it, with padding.
        logical_bytes: The bytes over the whole grid, without padding.
    """

    operand: Operand
    moved: np.ndarray
    logical_bytes: int
    pieces_per_byte: float

    @property
    def exposed(self) -> float:
        """The bytes that are copied before the first step or after the last, and so overlap no work."""
        if self.operand.block_spec.is_synchronous:
            return 0.0
        return float(self.moved[-1] if self.operand.is_output else self.moved[0])

    def started(self) -> np.ndarray:
        """Returns the bytes that each step starts to copy: with two buffers, the next input or its own output."""
        if self.operand.block_spec.is_synchronous:
            return self.moved
        return np.append(self.moved[:-1] if self.operand.is_output else self.moved[1:], 0)


class Grid:
    """The steps of one call. A value for each step is a number, or an array that broadcasts to `shape`.

    Attributes:
        sizes: The size of each axis of the grid.
        shape: How many steps are visited along each axis. That is all of them, unless they repeat or are millions.
        weights: How many steps each visited one represents.
    """

    def __init__(
        self,
        kernel: Kernel,
        graph: Graph,
        operands: Sequence[Operand],
        contents: Contents,
        chip: Target,
        name: str,
        assumptions: Assumptions,
        recording: Recording | None = None,
    ) -> None:
        self.kernel = kernel
        self.graph = graph
        self.operands = operands
        self.contents = contents
        self.chip = chip
        self.assumptions = assumptions
        self.control = ControlSlice(graph)
        self._recording = recording
        self._is_in_order = self.control.has_state or recording is not None
        self._index_maps = {
            own: analysis(Graph, own.block_spec.index_map) for own in operands if own.block_spec.index_map
        }
        self.sizes = tuple(self._size(axis, name) for axis in range(len(kernel.grid)))
        alike = [sample_alike(size, math.prod(self.sizes[axis + 1 :])) for axis, size in enumerate(self.sizes)]
        repeating = [len(alike[axis].indices) < size and self._repeats(axis) for axis, size in enumerate(self.sizes)]
        wanted = [len(alike[axis].indices) if repeating[axis] else size for axis, size in enumerate(self.sizes)]
        samples = [alike[axis] if repeating[axis] else points for axis, points in enumerate(sample_grid(wanted))]
        self.shape = tuple(len(points.indices) for points in samples)
        self._indices = list(np.ix_(*(points.indices for points in samples)))
        self.weights = np.ones(self.shape) * math.prod(np.ix_(*(points.weights for points in samples)))
        if any(len(points.indices) < size for points, size in zip(samples, wanted, strict=True)):
            assumptions.note("the steps of the grid were sampled", kernel.function)

    def total(self, value: Scalar) -> float:
        """Returns the sum of a value over all steps."""
        if self.shape == self.sizes or not np.ndim(value):
            return float(np.sum(value, dtype=float)) * (math.prod(self.sizes) // max(np.size(value), 1))
        return float(np.sum(self.weights * value))

    def tally(self, body: Evaluator) -> Tally:
        """Returns how often each scope runs in each step."""
        tally: Tally = {}
        if not self.weights.size:
            return tally
        if self._is_in_order:
            return self._tally_in_order(body)
        body(self._arguments(body), tally)
        return tally

    def traffic(self, operand: Operand) -> BlockTraffic:
        """Returns an operand's copies. A block is copied once for each run of consecutive steps that share it."""
        block, bits = operand.argument.type.shape, operand.argument.bits
        origin, depends_on = self._origin(operand)
        is_new = np.zeros(self.weights.size, bool)
        is_new[:1] = True
        for value in depends_on:
            if np.ndim(value):
                flat = np.broadcast_to(value, self.shape).ravel()
                is_new[1:] |= flat[1:] != flat[:-1]
        extents: Sequence[Scalar] = block
        if operand.array_shape is not None and len(operand.array_shape) == len(block):
            extents = [
                np.clip(limit - (0 if start is None else start), 0, size)
                for start, size, limit in zip(origin, block, operand.array_shape, strict=True)
            ]
        elements = math.prod(extent * 1.0 for extent in extents)
        logical = self.total(is_new.reshape(self.shape) * elements) * bits / 8
        moves = np.roll(is_new, -1) if operand.is_output else is_new  # An output is written after its last step.
        padded = elements * padded_bytes(block, bits, self.chip) / max(math.prod(block), 1)
        pieces = pieces_of(block, operand.array_shape, self.chip) / max(padded_bytes(block, bits, self.chip), 1)
        return BlockTraffic(operand, (moves.reshape(self.shape) * padded).ravel(), round(logical), pieces)

    def steps(self, body: Evaluator) -> Iterator[list[Scalar]]:
        """Returns the function's arguments for one visited step after another."""
        return map(self._stepper(body), range(self.weights.size))

    def _stepper(self, body: Evaluator) -> Callable[[int], list[Scalar]]:
        """Returns a function that prepares the step with some number, and returns the arguments for it."""
        arguments = self._arguments(body)
        memories = [(memory, memory.origin) for memory in arguments if isinstance(memory, ScalarBuffer)]

        def at(value: Scalar, number: int) -> Scalar:
            return np.broadcast_to(value, self.shape).item(number) if isinstance(value, np.ndarray) else value

        def arguments_at(number: int) -> list[Scalar]:
            for memory, origin in memories:
                memory.origin = [at(start, number) for start in origin]
            body.fuel -= 10 * len(arguments)
            step = [at(argument, number) for argument in arguments]
            if self._recording is not None:
                body.replay(self._recording.get(tuple(step[: len(self.sizes)]), {}))
            return step

        return arguments_at

    def _arguments(self, body: Evaluator) -> list[Scalar]:
        """Returns the function's arguments for all steps at once."""
        return [
            *self._indices,
            *(self._memory(buffer, body) for buffer in self.graph.body.arguments[len(self.sizes) :]),
        ]

    def _repeats(self, axis: int) -> bool:
        """Returns whether the inner steps of an axis are all alike.

        They are if the index maps only return the axis's index, and the body only compares it with the first or the
        last.
        """
        control, size = self.control, self.sizes[axis]
        is_indexed = any(own.argument in control.values and own in self._index_maps for own in self.operands)
        if self._is_in_order or is_indexed or any(op.name == DMA for op in self.graph.ops):
            return False
        uses = (user for graph in self._index_maps.values() for user, _ in graph.body.arguments[axis].uses)
        asking = (user for user, _ in self.graph.body.arguments[axis].uses if _affects_control(user, control))
        return all(user.name == "func.return" for user in uses) and all(_asks_for_an_end(user, size) for user in asking)

    def _size(self, axis: int, name: str) -> int:
        """Returns the size of an axis. A dynamic one comes from its operand, from the user, or from a guess."""
        if (bound := self.kernel.grid[axis]) is not None:
            return bound
        if (given := self.contents(self.kernel.dynamic_axes.index(axis))) is not None:
            return max(int(given.item()), 0)
        key = f"{name}.grid[{axis}]"
        if key in self.assumptions.trips:
            return self.assumptions.trips[key]
        graphs = self.graph, *self._index_maps.values()
        most = min((limit for graph in graphs for limit in limits_of(graph.body.arguments[axis])), default=None)
        size = most or 1
        assumed = f"{size}, the length of a table that it indexes" if size > 1 else "1"
        message = f"axis {axis} of the grid of {name} has an unknown size, and counts as {assumed}"
        self.assumptions.unknown_in_kernel(self.kernel.function, "trip count", key, message)
        return self.assumptions.bounded(size, lambda: most)

    def _table(self, position: int, argument: Value, origin: Sequence[Scalar] = ()) -> ScalarBuffer:
        """Returns the buffer for the call's operand at `position`, with its contents if they are known."""
        shape, contents = argument.type.shape, self.contents(position)
        if contents is not None and contents.size == math.prod(shape):
            return ScalarBuffer(shape, contents.reshape(shape))
        is_known = contents is not None and contents.ndim == len(shape) and all(start is not None for start in origin)
        return ScalarBuffer(shape, contents, origin) if is_known else ScalarBuffer(shape)

    def _memory(self, argument: Value, user: Evaluator) -> ScalarBuffer | None:
        """Returns a buffer with its initial contents, or None if it controls nothing or cannot be followed."""
        if argument not in user.control.values or not argument.type.space:
            return None
        if (index := argument.position - len(self.sizes)) < len(self.kernel.prefetched):
            return self._table(len(self.kernel.dynamic_axes) + index, argument)
        for operand in self.operands:
            if operand.argument is argument and not operand.is_output and argument not in user.control.opaque:
                is_followed = argument.type.space == "smem" or self.contents(operand.position) is not None
                return self._table(operand.position, argument, self._origin(operand)[0]) if is_followed else None
        return ScalarBuffer(argument.type.shape) if argument.type.space == "smem" else None

    def _origin(self, operand: Operand) -> tuple[list[Scalar], list[Scalar]]:
        """Returns where an operand's block starts in its array, and the values whose change moves the block."""
        block = operand.argument.type.shape
        if operand not in self._index_maps:
            return [0] * len(block), []
        index_map = Evaluator(self._index_maps[operand], self.sizes, self.assumptions)
        parameters = index_map.graph.body.arguments
        tables = [self._memory(parameter, index_map) for parameter in parameters[len(self.sizes) :]]
        indices = index_map([*self._indices, *tables], {})
        results = index_map.graph.body.ops[-1].operands
        if any(index is None for index in indices):
            ranges = Ranges(index_map.graph, self.sizes)
            pairs = zip(indices, results, strict=True)
            indices = [ranges[result].constant if index is None else index for index, result in pairs]
        if len(indices) == len(block) == len(operand.array_shape or ()):
            indices = list(map(_in_bounds, indices, _last_indices(operand)))
        depends_on = [index for index in indices if index is not None]
        if unknown := [result for index, result in zip(indices, results, strict=True) if index is None]:
            text = "a block's index is unknown, and counts as changing whenever what it depends on does"
            self.assumptions.guess(text, self.kernel.function)
            if self.assumptions.extreme is not Extreme.LEAST:
                depends_on += index_map.known_inputs(unknown)
        if operand.block_spec.padding is not None or len(indices) != len(block):
            return [None] * len(block), depends_on
        return [None if i is None else i * size for i, size in zip(indices, block, strict=True)], depends_on

    def _tally_in_order(self, body: Evaluator) -> Tally:
        """Evaluates one step at a time, for a kernel in which each step leaves state for the next."""
        if self._recording is not None:
            body.fuel = math.inf  # The executor has already taken far longer.
        arguments_at, total = self._stepper(body), self.weights.size
        tallies: list[Tally] = []

        def visit(start: int, count: int) -> np.ndarray:
            """Evaluates some consecutive steps, and returns their positions in `tallies`."""
            for step in range(start, start + count):
                tallies.append({})
                body(arguments_at(step), tallies[-1])
            return np.arange(len(tallies) - count, len(tallies))

        while len(tallies) < total and (body.fuel >= 0 or len(tallies) < 2):
            visit(len(tallies), 1)
        # Without fuel, whole sweeps of the inner axes are sampled, so that each has its first and its last step.
        sweeps = (math.prod(self.shape[axis:]) for axis in range(len(self.shape) + 1))
        sweep = next((size for size in sweeps if 2 * size <= len(tallies)), 1)
        visit(len(tallies), -len(tallies) % sweep)
        done = len(tallies) // sweep
        sources = [np.arange(len(tallies))]
        for number, weight in stratified(range(done, total // sweep), max(done // 2, 2)):
            sources.append(np.tile(visit(number * sweep, sweep), weight))
        if len(tallies) < total:
            text = "a long grid was extrapolated from its first steps and a sample of the rest"
            self.assumptions.note(text, self.kernel.function)
        source = np.concatenate(sources).reshape(self.shape)
        keys = {key for tally in tallies for key in tally}
        return {key: np.array([tally.get(key, 0) for tally in tallies], float)[source] for key in keys}


def _last_indices(operand: Operand) -> list[int]:
    """Returns the highest index that the operand's block can have along each axis of its array."""
    axes = list(zip(operand.argument.type.shape, operand.array_shape or (), strict=True))
    if operand.block_spec.padding is None:
        return [max(limit - 1, 0) // max(size, 1) for size, limit in axes]
    lows, highs = operand.block_spec.padding
    rooms = ((size, low + limit + high) for (size, limit), low, high in zip(axes, lows, highs, strict=True))
    return [0 if room <= size else room - 1 for size, room in rooms]


def _in_bounds(index: Scalar, last: int) -> Scalar:
    """Returns an index clamped to the array. Where there is only one block, even an unknown index is 0."""
    if last == 0:
        return 0
    return None if index is None else np.clip(index, 0, last)


def _affects_control(op: Op, control: ControlSlice) -> bool:
    """Returns whether an op can affect control. A scalar op that only feeds vectors or their addresses cannot."""
    return bool(op.regions) or not op.results or any(result in control.values for result in op.results)


def _asks_for_an_end(op: Op, size: int) -> bool:
    """Returns whether an op tests for the first or the last index of an axis."""
    is_test = op.name == "arith.cmpi" and INTEGER_TESTS[op.integer("predicate")] in ("eq", "ne")
    return is_test and any(operand.constant in (0, size - 1) for operand in op.operands)
