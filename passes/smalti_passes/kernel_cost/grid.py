"""Walks a kernel's grid: how often each block of its body runs in each step, and which windows move."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jaxlib.mlir import ir

from smalti.framework import walk
from smalti.targets import Target
from smalti_passes.ir_values import memory_space, producer
from smalti_passes.kernel_cost.control import Evaluator, Tally
from smalti_passes.kernel_cost.findings import Findings
from smalti_passes.kernel_cost.kernel import Kernel, Window
from smalti_passes.kernel_cost.memory import Memory
from smalti_passes.kernel_cost.nodes import Body
from smalti_passes.kernel_cost.sampling import sample_grid
from smalti_passes.kernel_cost.scalars import Value
from smalti_passes.kernel_cost.shapes import bitwidth, padded_bytes, shape_of

Operands = Callable[[int], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Traffic:
    """What is copied for one window. `moved` has the bytes, with padding, that each visited step needs or leaves."""

    window: Window
    moved: np.ndarray
    logical_bytes: int


class Grid:
    """The steps of one call. A value for each step is a number, or an array that broadcasts to `shape`.

    Attributes:
        sizes: The grid.
        shape: The steps that are visited, which are all unless there are millions.
        weights: How many steps each visited one stands for.
    """

    def __init__(self, kernel: Kernel, chip: Target, name: str, operand: Operands, findings: Findings) -> None:
        self.kernel, self.chip, self.operand, self.findings = kernel, chip, operand, findings
        self.sizes = tuple(self._size(axis, name) for axis in range(len(kernel.bounds)))
        samples = sample_grid(self.sizes)
        self.shape = tuple(len(points.indices) for points in samples)
        self._indices = list(np.ix_(*(points.indices for points in samples)))
        self.weights = np.ones(self.shape) * math.prod(np.ix_(*(points.weights for points in samples)))
        if self.shape != self.sizes:
            findings.note(kernel.function, "the steps of the grid were sampled")

    def total(self, value: Value) -> float:
        """The sum over all steps."""
        if self.shape == self.sizes or not np.ndim(value):
            return float(np.sum(value, dtype=float)) * (math.prod(self.sizes) // max(np.size(value), 1))
        return float(np.sum(self.weights * value))

    def tally(self, body: Evaluator) -> Tally:
        """For each step, how often each block runs."""
        arguments = [*self._indices, *(self._memory(argument, body) for argument in self._buffers)]
        tally: Tally = {}
        if not self.weights.size:
            return tally
        if body.steering.has_state:
            return self._tally_in_order(body, arguments)
        body(arguments, tally)
        return tally

    def traffic(self, window: Window) -> Traffic:
        """An input block is fetched, and an output block written back, once for each run of steps that share it."""
        block, bits = shape_of(window.argument), bitwidth(window.argument.type)
        origin, depends_on = self._origin(window)
        is_new = np.zeros(self.weights.size, bool)
        is_new[:1] = True
        for value in depends_on:
            if np.ndim(value):
                flat = np.broadcast_to(value, self.shape).ravel()
                is_new[1:] |= flat[1:] != flat[:-1]
        extents: Sequence[Value] = block
        if window.array_shape is not None and len(window.array_shape) == len(block):
            extents = [
                np.clip(limit - (0 if start is None else start), 0, size)
                for start, size, limit in zip(origin, block, window.array_shape, strict=True)
            ]
        elements = math.prod(extent * 1.0 for extent in extents)
        logical = self.total(is_new.reshape(self.shape) * elements) * bits / 8
        moves = np.roll(is_new, -1) if window.is_output else is_new
        padded = elements * padded_bytes(block, bits, self.chip) / max(math.prod(block), 1)
        return Traffic(window, (moves.reshape(self.shape) * padded).ravel(), round(logical))

    @property
    def _buffers(self) -> list[ir.BlockArgument]:
        return list(self.kernel.body.arguments)[len(self.sizes) :]

    def _size(self, axis: int, name: str) -> int:
        if (bound := self.kernel.bounds[axis]) is not None:
            return bound
        if (given := self.operand(self.kernel.dynamic_axes.index(axis))) is not None:
            return max(int(given.item()), 0)
        key = f"{name}.grid[{axis}]"
        if key in self.findings.trips:
            return self.findings.trips[key]
        size = min(self._tables_indexed_by(axis), default=1)
        assumed = f"{size}, the length of a table that it indexes" if size > 1 else "1"
        message = f"axis {axis} of the grid of {name} has an unknown size, and counts as {assumed}"
        self.findings.unknown(self.kernel.function, "trip count", key, message)
        return size

    def _tables_indexed_by(self, axis: int) -> list[int]:
        functions = [self.kernel.function, *(w.index_map for w in self.kernel.windows if w.index_map is not None)]
        lengths = []
        for function in functions:
            step = function.regions[0].blocks[0].arguments[axis]
            for load in (op for op in walk(function) if op.name == "memref.load"):
                table, *indices = load.operands
                for index, size in zip(indices, shape_of(table), strict=True):
                    if (cast := producer(index)) is not None and list(cast.operands) == [step]:
                        lengths.append(size)
        return lengths

    def _table(self, position: int, argument: ir.Value, origin: Sequence[Value] = ()) -> Memory:
        shape, contents = shape_of(argument), self.operand(position)
        if contents is not None and contents.size == math.prod(shape):
            return Memory(shape, contents.reshape(shape))
        is_known = contents is not None and contents.ndim == len(shape) and all(start is not None for start in origin)
        return Memory(shape, contents, origin) if is_known else Memory(shape)

    def _memory(self, argument: ir.BlockArgument, user: Evaluator) -> Memory | None:
        """What is in a buffer at the start, if it steers."""
        if argument not in user.steering.values or not isinstance(argument.type, ir.MemRefType):
            return None
        if (index := argument.arg_number - len(self.sizes)) < len(self.kernel.prefetched):
            return self._table(len(self.kernel.dynamic_axes) + index, argument)
        for window in self.kernel.windows:
            if window.argument == argument and not window.is_output and memory_space(argument.type) == "smem":
                return self._table(window.position, argument, self._origin(window)[0])
        return Memory(shape_of(argument))

    def _origin(self, window: Window) -> tuple[list[Value], list[Value]]:
        """Where the window's block begins, and the values of which one must change for it to move."""
        block = shape_of(window.argument)
        if window.index_map is None:
            return [0] * len(block), []
        index_map = Evaluator(Body(window.index_map, self.chip), self.sizes, self.findings)
        parameters = list(index_map.body.native[0].arguments)
        tables = [self._memory(parameter, index_map) for parameter in parameters[len(self.sizes) :]]
        indices = index_map([*self._indices, *tables], {})
        depends_on = [index for index in indices if index is not None]
        if len(depends_on) < len(indices):
            text = "a block's index is unknown, and counts as changing whenever a grid index that it depends on does"
            self.findings.note(self.kernel.function, text)
            used = index_map.steering.values
            depends_on += [index for index, value in zip(self._indices, parameters, strict=False) if value in used]
        if window.element_indexed or len(indices) != len(block):
            return [None] * len(block), depends_on
        return [None if i is None else i * size for i, size in zip(indices, block, strict=True)], depends_on

    def _tally_in_order(self, body: Evaluator, arguments: list[Value]) -> Tally:
        """One step at a time, since each leaves state for the next."""
        memories = [(memory, memory.origin) for memory in arguments if isinstance(memory, Memory)]
        steps: list[Tally] = []

        def at(value: Value, point: tuple[int, ...]) -> Value:
            return np.broadcast_to(value, self.shape).item(point) if isinstance(value, np.ndarray) else value

        for point in np.ndindex(self.shape):
            if body.fuel < 0 and len(steps) > 1:
                self.findings.note(self.kernel.function, "the first steps of a long grid stand for the rest")
                break
            for memory, origin in memories:
                memory.origin = [at(start, point) for start in origin]
            body.fuel -= 10 * len(arguments)
            steps.append({})
            body([at(argument, point) for argument in arguments], steps[-1])

        # What is repeated is whole sweeps of the inner axes, and not the first, in which a kernel sets up.
        sweeps = (math.prod(self.shape[axis:]) for axis in range(len(self.shape) + 1))
        sweep = next((size for size in sweeps if 2 * size <= len(steps)), 1)
        seen = len(steps) // sweep * sweep

        def spread(key: Hashable) -> np.ndarray:
            counts = np.array([step.get(key, 0) for step in steps[:seen]], float)
            return np.concatenate([counts, np.resize(counts[sweep:], self.weights.size - seen)]).reshape(self.shape)

        return {key: spread(key) for key in {key for step in steps for key in step}}
