"""A kernel, ready to run: its grid, its buffers and windows, and its body with a rule for each op."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from smalti.executor.arrays import NUMPY, Array, Arrays, is_known
from smalti.executor.buffers import Buffer
from smalti.executor.errors import Unsupported
from smalti.executor.forms import check_form
from smalti.executor.guards import Guard
from smalti.executor.meanings import EFFECTS, MEANINGS, memory, random
from smalti.executor.program import DYNAMIC, NO_QUIRKS, Block, Numerics, Op, Program, Quirks, Type
from smalti.executor.survey import Survey
from smalti.executor.windows import Window
from smalti.layout import OVERRUNS
from smalti.mosaic.ops import WAITS

GUARD = "smalti.guard"

QUIRKY = "tpu.reduce_index", "tpu.all_reduce", "tpu.matmul"
"""The ops whose results depend on `Quirks`. They are not folded, so that the checked mode sees them."""

_IN_PLACE = ("any", "hbm", "host", "semaphore_mem")
_FOLDED_SIZE = 8 * 128 * 8
_RECASTS = ("tpu.memref_reshape", "tpu.memref_bitcast", "tpu.reinterpret_cast")


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a `tpu_custom_call` adds to a kernel's module."""

    operands: Sequence[Type]
    """Dynamic grid bounds, scalar prefetch, inputs. One that has a memory space lives there already."""
    results: Sequence[Type]
    aliases: Sequence[tuple[int, int]] = ()
    """Pairs of an operand's index and a result's."""
    cores: int = 1
    """Of the device."""
    checks_bounds: bool = True
    starts_together: bool = True
    """No device enters the kernel before all have come to it, unless the kernel has a barrier of its own."""
    padded: frozenset[str] = frozenset()
    """The buffers whose slices had run-time sizes as the kernel was written, though passes may have folded them."""
    checks_semaphores: bool = False
    """A semaphore that is not zero when the kernel ends is a fault, as it is on a chip."""
    f32_sum_depth: int | None = None
    """The size of the matrix unit, if the chip sums integer matmuls in f32."""


class Runnable:
    """Nothing here changes while it runs, so one kernel can run many times at once.

    Attributes:
        operands, results: The array for each of the call's. Dynamic grid bounds have none.
        arguments: The buffer of each memref argument.
        roots: The buffers that each memref may be a view of.
        guards: What checks its loads and stores of vectors, by their markers' tags. None if each checks itself.
        constants: The value of each op that needs no input, by its number. Such ops are taken out of their blocks.
    """

    def __init__(
        self,
        program: Program,
        signature: Signature,
        numerics: Numerics = Numerics.EXACT,
        guards: Mapping[str, Guard] | None = None,
        runs: bool = True,
    ) -> None:
        """Unless it `runs`, it is only surveyed, and may have ops that a pass has yet to rewrite."""
        self.runs = runs
        self.quirks = NO_QUIRKS if program.is_exact else Quirks(True, signature.f32_sum_depth)
        self.numerics, self.guards, self.overruns = numerics, guards, OVERRUNS in program.entry.attributes
        self.name, self.location, self.body = program.kernel.name, program.entry.location, program.body
        self.grid, self.prefetched, self.signature = program.grid, program.prefetched, signature
        self.semantics = program.kernel.semantics
        self.core_axis = self.semantics.index("core_parallel") if "core_parallel" in self.semantics else None
        self.generator = Buffer("the random generator", Type(np.dtype(np.uint32), (2,), "smem"), self.location)
        self.generator.written = True
        self.barrier: Buffer | None = None
        self.communicates = self.talks_to_devices = False
        self.operands: list[Buffer] = []
        self.results: list[Buffer] = []
        self.arguments: list[Buffer] = []
        self.windows: list[Window] = []
        self._bind(program)
        self.types = program.decoder.types
        self.constants: list[Any] = [None] * len(self.types)
        self.roots: dict[int, tuple[Buffer, ...]] = dict(zip(program.refs, zip(self.arguments), strict=True))
        self.blocks = [self.body, *(window.index_map for window in self.windows if window.index_map)]
        for block in self.blocks[1:]:
            self.roots |= {
                ref: (own,) for ref, own in zip(block.arguments[len(self.grid) :], self.arguments, strict=False)
            }
        with np.errstate(all="ignore"):
            for block in self.blocks:
                _drop_dead_ops(block, set())
                self._prepare(block)
        self.is_lowered = any(op.name in memory.VREG_ACCESSES for op in self.body.walk())
        self.survey = Survey(self)

    def _bind(self, program: Program) -> None:
        bounds, signature = self.grid.count(DYNAMIC), self.signature
        arrays, inputs = [*signature.operands[bounds:], *signature.results], len(signature.operands) - bounds
        if len(arrays) != program.operand_count:
            message = f"the kernel has {program.operand_count} inputs and outputs, but its call has {len(arrays)}"
            raise Unsupported(self.location, message)
        aliased = {inputs + result: operand - bounds for operand, result in signature.aliases}
        groups = {"scalar prefetch": self.prefetched, "input": inputs - self.prefetched, "output": len(arrays) - inputs}
        names = [f"{group} {k}" for group, count in groups.items() for k in range(count)]
        names += [f"scratch {k}" for k in range(len(program.refs) - len(arrays))]
        self.arguments = [Buffer(name, type, self.location) for name, type in zip(names, program.types, strict=True)]
        homes, in_place = [], [k < self.prefetched or type.space in _IN_PLACE for k, type in enumerate(program.types)]
        for pair in aliased.items():
            spaces = {type.space for k in pair for type in (arrays[pair[1]], program.types[k])}
            if len(spaces) == 1 and all(arrays[k].shape == program.types[k].shape for k in pair):
                in_place[pair[0]] = in_place[pair[1]] = True
        for number, (array, buffer) in enumerate(zip(arrays, self.arguments, strict=False)):
            windowed = not in_place[number] and program.kernel.block_specs[number - self.prefetched].is_blocked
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
            given, buffer = program.kernel.block_specs[number - self.prefetched], self.arguments[number]
            block = given.index_map and program.index_map(given.index_map, len(buffer.type.shape))
            location, is_output = (given.index_map or program.entry).location, number >= inputs
            is_aliased_whole = number in aliased and buffer.type.shape == home.type.shape
            is_fetched = not is_output or is_aliased_whole or given.is_revisited
            self.windows.append(
                Window(buffer, home, is_output, block, location, given.padding, is_fetched, given.is_synchronous)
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
            op.pure, op.numerics, op.quirks = op.name in MEANINGS, self.numerics, self.quirks
            op.rule = (MEANINGS if op.pure else EFFECTS).get(op.name)
            if self.guards and op.name == "tpu.log" and op["tag"] in self.guards:
                op.name, op.rule = GUARD, self.guards[op["tag"]]
            if self.runs and op.rule is None:
                raise Unsupported(op.location, f"'{op.name}' cannot be executed: it has no execution rule")
            if self.runs:
                check_form(op)
            op.has_constant = any(constants[operand] is not None for operand in op.operands)
            if not op.pure or any(type.space for type in op.types):
                self._follow_memory(op, block)
            elif len(op.results) == 1 and (op.name == "arith.constant" or op.type.size <= _FOLDED_SIZE):
                operands = [constants[operand] for operand in op.operands]
                if all(operand is not None for operand in operands) and op.name not in QUIRKY:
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
            if op.name == "tpu.memref_slice" and (DYNAMIC in op.type.shape or buffer.name in self.signature.padded):
                buffer.overrun = op.attributes["reaches_padding"] = True
            buffer.overrun |= op.name == "tpu.memref_pad"
        for buffer in self.writes(op):
            buffer.written = True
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
        return tuple(buffer for buffer in self.buffers(op.operands) if buffer.is_semaphore or op.name not in WAITS)

    def reads(self, op: Op) -> tuple[Buffer, ...]:
        """The buffers whose data the op itself may read."""
        if op.name == "tpu.enqueue_dma":
            return self.buffers(memory.named(op, op.operands, "source"))
        return self.buffers(op.operands) if op.name in memory.READS or op.get("add") else ()

    def may_overrun(self, op: Op, buffer: Buffer) -> bool:
        """Whether it is no fault of the op's to stick out of the buffer. Kernels read past the end of their tables in
        SMEM, and discard the value."""
        if buffer.type.space == "smem":
            return op.name in memory.LOADS
        return self.overruns and op.name in (*memory.LOADS, *memory.STORES, *memory.VREG_ACCESSES)

    def bounds(self, operands: Sequence[Any]) -> list[Any]:
        """The grid of a call with these operands."""
        given = iter(operands)
        sizes = [next(given).reshape(()).astype(np.int32) if size == DYNAMIC else np.int32(size) for size in self.grid]
        return [size * (size > 0) for size in sizes]

    @property
    def cores(self) -> int:
        """How many run at once. Cores that do not communicate take turns."""
        return self.grid[self.core_axis] if self.communicates and self.core_axis is not None else 1

    @property
    def takes_turns(self) -> bool:
        """A device's cores divide the first axis between them, if it is parallel."""
        divides = self.signature.cores > 1 and self.semantics[:1] == ("parallel",)
        return not self.communicates if self.core_axis is not None else divides

    def turns(self, grid: Sequence[Array]) -> Array:
        if not self.takes_turns:
            return np.int32(1)
        return np.int32(self.signature.cores) if self.core_axis is None else grid[self.core_axis]

    def share_of(self, xp: Arrays, core: Array, grid: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The first point and the sizes of a core's part of the grid."""
        origin, sizes = [np.int32(0)] * len(grid), list(grid)
        if self.core_axis is not None:
            origin[self.core_axis], sizes[self.core_axis] = core, np.int32(1)
        elif self.takes_turns:
            cores = np.int32(self.signature.cores)
            each, _ = xp.divide_whole(grid[0] + cores - 1, cores)
            divides_evenly = is_known(each) and each * cores == grid[0]
            origin[0], sizes[0] = core * each, each if divides_evenly else xp.clip(grid[0] - core * each, 0, each)
        return origin, sizes

    @property
    def private(self) -> list[Buffer]:
        """What each core has of its own, but for windows and scalar prefetch."""
        scratch = self.arguments[len(self.operands) + len(self.results) :]
        return [self.generator, *(buffer for buffer in scratch if not buffer.remote)]

    @functools.cached_property
    def own_semaphores(self) -> list[Buffer]:
        """The semaphores that end with the kernel. A scoped one does if another core may be late to signal it."""
        scratch = self.arguments[len(self.operands) + len(self.results) :]
        scoped = [buffer for op in self.body.walk() for block in op.blocks for buffer in block.allocations]
        shared = [buffer for buffer in (*self.body.allocations, *scoped) if buffer.remote]
        return [buffer for buffer in (*scratch, *shared, self.barrier) if buffer and buffer.is_semaphore]

    @property
    def own_prefetch(self) -> list[Buffer]:
        """Scalar prefetch that the kernel changes. Each core has a copy."""
        return [buffer for buffer in self.arguments[: self.prefetched] if buffer.written and buffer not in self.results]

    @property
    def steps(self) -> int | None:
        return None if DYNAMIC in self.grid else math.prod(self.grid)


def _drop_dead_ops(block: Block, used: set[int]) -> None:
    """Pallas puts a load in front of each store, which nothing uses, and which is no access."""
    kept = []
    used.update(block.yields)
    for op in reversed(block.ops):
        if used.isdisjoint(op.results) and op.results and (op.name in MEANINGS or op.name in memory.LOADS):
            continue
        used.update(op.operands)
        for inner in op.blocks:
            _drop_dead_ops(inner, used)
        kept.append(op)
    block.ops = kept[::-1]


def attempt(op: Op, context: Any, operands: Sequence[Any]) -> Any:
    """Applies the op's rule. A rule refuses a form of its op by raising NotImplementedError."""
    try:
        return op.rule(context, op, *operands)
    except NotImplementedError as error:
        raise refusal(op, error) from None


def refusal(op: Op, reason: object) -> Unsupported:
    return Unsupported(op.location, f"'{op.name}' cannot be executed with {reason}")
