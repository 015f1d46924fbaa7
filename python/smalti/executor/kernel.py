"""A kernel, ready to run: its grid, its buffers and windows, and its body with a rule for each op."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import NUMPY
from smalti.executor.errors import Unsupported
from smalti.executor.forms import check_form
from smalti.executor.meanings import EFFECTS, MEANINGS, memory, random
from smalti.executor.outline import Outline
from smalti.executor.program import DYNAMIC, Block, Op, Type
from smalti.executor.refs import Buffer

_IN_PLACE = ("any", "hbm", "host", "semaphore_mem")
_FOLDED_SIZE = 8 * 128 * 8
_RECASTS = ("tpu.memref_reshape", "tpu.memref_bitcast", "tpu.reinterpret_cast")


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a `tpu_custom_call` adds to a kernel's module."""

    operands: Sequence[Type]
    """Dynamic grid bounds, scalar prefetch, inputs."""
    results: Sequence[Type]
    aliases: Sequence[tuple[int, int]] = ()
    """Pairs of an operand's index and a result's."""
    cores: int = 1
    """Of the device."""


@dataclasses.dataclass(eq=False)
class Window:
    """A buffer that holds one block of an array at a time."""

    buffer: Buffer
    array: Buffer
    is_output: bool
    index_map: Block | None
    location: ir.Location
    padding: tuple[Sequence[int], Sequence[int]] | None
    """Low and high, if the index map counts elements and not blocks."""
    revisitable: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.type.shape

    def starts(self, index: Sequence[Any]) -> list[Any]:
        if self.padding:
            return [at - low for at, low in zip(index, self.padding[0], strict=True)]
        return [at * size for at, size in zip(index, self.shape, strict=True)]


class Kernel:
    """Nothing here changes while it runs, so one kernel can run many times at once.

    Attributes:
        operands, results: The array for each of the call's. Dynamic grid bounds have none.
        arguments: The buffer of each memref argument.
        roots: The buffers that each memref may be a view of.
        constants: The value of each op that needs no input, by its number. Such ops are taken out of their blocks.
    """

    def __init__(self, outline: Outline, signature: Signature) -> None:
        function = outline.function
        self.name, self.location, self.body = function["sym_name"], function.location, outline.body
        self.grid, self.prefetched, self.signature = outline.grid, outline.prefetched, signature
        self.semantics = (*function.get("dimension_semantics", ()), *["arbitrary"] * len(self.grid))[: len(self.grid)]
        self.core_axis = self.semantics.index("core_parallel") if "core_parallel" in self.semantics else None
        self.generator = Buffer("the random generator", Type(np.dtype(np.uint32), (2,), "smem"), self.location)
        self.generator.written = True
        self.barrier: Buffer | None = None
        self.communicates = self.talks_to_devices = self.reads_semaphores = False
        self.operands: list[Buffer] = []
        self.results: list[Buffer] = []
        self.arguments: list[Buffer] = []
        self.windows: list[Window] = []
        self._bind(outline)
        self.types = outline.decoder.types
        self.constants: list[Any] = [None] * len(self.types)
        self.roots: dict[int, tuple[Buffer, ...]] = dict(zip(outline.refs, zip(self.arguments), strict=True))
        self.blocks = [self.body, *(window.index_map for window in self.windows if window.index_map)]
        for block in self.blocks[1:]:
            self.roots |= {
                ref: (own,) for ref, own in zip(block.arguments[len(self.grid) :], self.arguments, strict=False)
            }
        with np.errstate(all="ignore"):
            for block in self.blocks:
                self._prepare(block)

    def _bind(self, outline: Outline) -> None:
        bounds, signature = self.grid.count(DYNAMIC), self.signature
        arrays, inputs = [*signature.operands[bounds:], *signature.results], len(signature.operands) - bounds
        if len(arrays) != outline.operand_count:
            message = f"the kernel has {outline.operand_count} inputs and outputs, but its call has {len(arrays)}"
            raise Unsupported(self.location, message)
        aliased = {inputs + result: operand - bounds for operand, result in signature.aliases}
        groups = {"scalar prefetch": self.prefetched, "input": inputs - self.prefetched, "output": len(arrays) - inputs}
        names = [f"{group} {k}" for group, count in groups.items() for k in range(count)]
        names += [f"scratch {k}" for k in range(len(outline.refs) - len(arrays))]
        self.arguments = [Buffer(name, type, self.location) for name, type in zip(names, outline.types, strict=True)]
        homes, in_place = [], [k < self.prefetched or type.space in _IN_PLACE for k, type in enumerate(outline.types)]
        for number, (array, buffer) in enumerate(zip(arrays, self.arguments, strict=False)):
            windowed = "window_bounds" in outline.window_params[number] and not in_place[number]
            fits = len(array.shape) == len(buffer.type.shape) if windowed else array.size == buffer.type.size
            if not fits or (array.bits != buffer.type.bits and not buffer.is_semaphore):
                raise Unsupported(self.location, f"{buffer.name} is {array}, which does not fit its ref, {buffer.type}")
            whole = Type(buffer.type.dtype, array.shape if windowed else buffer.type.shape, "hbm")
            homes.append(buffer if in_place[number] else Buffer(buffer.name, whole, self.location))
        for output, operand in aliased.items():
            homes[output] = homes[operand] = homes[output if in_place[output] else operand]
        for number, home in enumerate(homes):
            home.written |= number >= inputs
            if in_place[number]:
                self.arguments[number] = home
                continue
            params, index_map = outline.window_params[number], outline.index_map(number)
            block, location = (index_map.blocks[0], index_map.location) if index_map else (None, self.location)
            kind, revisitable = params.get("window_kind"), params.get("revisit_mode") == "any"
            self.windows.append(
                Window(self.arguments[number], home, number >= inputs, block, location, kind, revisitable)
            )
        self.operands, self.results = homes[:inputs], homes[inputs:]
        for buffer in self.arguments:
            self._check_static(buffer)

    def _check_static(self, buffer: Buffer) -> None:
        if DYNAMIC in buffer.type.shape:
            raise Unsupported(buffer.location, f"{buffer.name} has no static shape")

    def _prepare(self, block: Block) -> None:
        kept, constants = [], self.constants
        for op in block.ops:
            op.pure = op.name in MEANINGS
            op.rule = (MEANINGS if op.pure else EFFECTS).get(op.name)
            if op.rule is None:
                raise Unsupported(op.location, f"'{op.name}' cannot be executed: it has no execution rule")
            check_form(op)
            if not op.pure or any(type.space for type in op.types):
                self._follow_memory(op, block)
            elif len(op.results) == 1 and (op.name == "arith.constant" or op.type.size <= _FOLDED_SIZE):
                operands = [constants[operand] for operand in op.operands]
                if all(operand is not None for operand in operands):
                    constants[op.results[0]] = attempt(op, NUMPY, operands)
                    continue
            kept.append(op)
        block.ops = kept

    def _follow_memory(self, op: Op, block: Block) -> None:
        """A ref that passes through a loop or a branch may be any of those that enter or leave it."""
        reached = self.buffers(op.operands)
        for inner in op.blocks:
            pairs = zip(inner.arguments, op.operands, strict=False)
            exact = {argument: self.buffers([operand]) for argument, operand in pairs if op.name == "func.call"}
            anything = tuple({buffer: None for roots in self.roots.values() for buffer in roots})
            self.roots |= {value: exact.get(value, anything) for value in inner.arguments if self.types[value].space}
            self._prepare(inner)
            reached += self.buffers(inner.yields)
        if op.name in memory.ALLOCATIONS:
            self._allocate(op, block)
            return
        self.roots |= {result: reached for result, type in zip(op.results, op.types, strict=True) if type.space}
        is_recast = op.name in _RECASTS and op.type.tiling is not None
        for buffer in reached:
            if buffer.type.tiling and not buffer.is_semaphore and (is_recast or op.name in memory.VREG_ACCESSES):
                self._make_physical(buffer, op)
            buffer.recast |= op.name in _RECASTS
            buffer.overrun |= op.name == "tpu.memref_pad" or (
                op.name == "tpu.memref_slice" and DYNAMIC in op.type.shape
            )
        for buffer in self.writes(op):
            buffer.written = True
        self.reads_semaphores |= op.name == "tpu.sem_read"
        if op.name in ("tpu.enqueue_dma", "tpu.sem_signal"):
            device, core = memory.named(op, op.operands, "device", "core")
            self.talks_to_devices |= device is not None
            if core is not None and self.core_axis is None and self.semantics[:1] == ("parallel",):
                self.core_axis = 0 if 0 < self.grid[0] <= self.signature.cores else None  # A mesh of cores.
            self.communicates |= device is not None or core is not None
            for buffer in self.writes(op):
                buffer.remote |= device is not None or core is not None

    def _make_physical(self, buffer: Buffer, op: Op) -> None:
        assert buffer.type.tiling
        try:
            if not buffer.physical:
                buffer.type.tiling.counts(buffer.type.shape)
        except (ValueError, ZeroDivisionError) as error:
            raise Unsupported(op.location, f"{buffer.name} cannot be laid out: {error}") from None
        buffer.physical = True

    def _allocate(self, op: Op, block: Block) -> None:
        for result, type in zip(op.results, op.types, strict=True):
            if op.name == "tpu.sem_barrier":
                buffer = self.barrier = self.barrier or Buffer("the barrier semaphore", type, op.location)
            else:
                buffer = Buffer(f"a scoped {type}", type, op.location)
                block.allocations.append(buffer)
            self._check_static(buffer)
            self.roots[result] = (buffer,)

    def buffers(self, values: Sequence[int | None]) -> tuple[Buffer, ...]:
        return tuple(buffer for value in values if value is not None for buffer in self.roots.get(value, ()))

    def writes(self, op: Op) -> tuple[Buffer, ...]:
        """The buffers that the op itself may change."""
        if op.name == "tpu.enqueue_dma":
            return self.buffers(memory.named(op, op.operands, "target", "source_semaphore", "target_semaphore"))
        if op.name in random.RANDOM:
            return (self.generator,)
        if op.pure or op.blocks or op.name in memory.READS:
            return ()
        return tuple(
            buffer for buffer in self.buffers(op.operands) if buffer.is_semaphore or op.name not in memory.WAITS
        )

    def bounds(self, operands: Sequence[Any]) -> list[Any]:
        """The grid of a call with these operands."""
        given = iter(operands)
        return [next(given).reshape(()).astype(np.int32) if size == DYNAMIC else np.int32(size) for size in self.grid]

    @property
    def cores(self) -> int:
        """How many run at once. Cores that do not communicate take turns, as steps of the grid."""
        return self.grid[self.core_axis] if self.communicates and self.core_axis is not None else 1

    def core_at(self, point: Sequence[Any], grid: Sequence[Any]) -> Any:
        """Which core takes a step. A device's cores divide the first axis between them, if it is parallel."""
        if self.core_axis is not None:
            return point[self.core_axis]
        cores = self.signature.cores if self.semantics[:1] == ("parallel",) else 1
        return point[0] // ((grid[0] + (cores - 1)) // cores) if cores > 1 else 0

    @property
    def own_prefetch(self) -> list[Buffer]:
        """Scalar prefetch that the kernel changes. Each core has a copy."""
        return [buffer for buffer in self.arguments[: self.prefetched] if buffer.written and buffer not in self.results]

    @property
    def steps(self) -> int | None:
        return None if DYNAMIC in self.grid else math.prod(self.grid)


def attempt(op: Op, context: Any, operands: Sequence[Any]) -> Any:
    """Applies the op's rule. A rule refuses a form of its op by raising NotImplementedError."""
    try:
        return op.rule(context, op, *operands)
    except NotImplementedError as error:
        raise refusal(op, error) from None


def refusal(op: Op, reason: object) -> Unsupported:
    return Unsupported(op.location, f"'{op.name}' cannot be executed with {reason}")
