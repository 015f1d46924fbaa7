"""Makes a decoded kernel ready to run: binds it to its call's arrays, and gives each op its rule."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from smalti.executor import accesses
from smalti.executor.analysis import analyse
from smalti.executor.arrays import NUMPY, Array, Arrays, is_known
from smalti.executor.blocks import BlockedOperand
from smalti.executor.buffers import KernelBuffer
from smalti.executor.errors import Unsupported
from smalti.executor.forms import check_form
from smalti.executor.guards import GUARD, PADDED, UNKNOWN_BUFFER, Guard, argument_name, scoped_name
from smalti.executor.masks import Masks, is_removable
from smalti.executor.program import (
    DYNAMIC,
    NO_QUIRKS,
    USUAL_SUBLANES,
    ArrayType,
    DecodedBlock,
    DecodedKernel,
    DecodedOp,
    Numerics,
    Quirks,
)
from smalti.executor.subcores import CoreId, respell, with_xlas_bits
from smalti.executor.tables import EFFECTS, MEANINGS, Rule
from smalti.layout import OVERRUNS
from smalti.mosaic import Trait, ops_with, ops_with_any
from smalti.mosaic.cores import SHARED, CoreKind, sparse_core_functions
from smalti.mosaic.kernel import kernels_of
from smalti.mosaic.ops import WAITS

CHIP_SPECIFIC = ops_with_any(Trait.REDUCTION, Trait.MATMUL)
"""The ops whose results can depend on `Quirks`. They are not folded, so that the checked mode sees them."""

_IN_PLACE = ("any", "hbm", "host", "semaphore_mem")
_FOLDED_SIZE = 8 * 128 * 8
_RECASTS = ops_with(Trait.REINTERPRETS)
_TRANSCENDENTALS = ops_with(Trait.TRANSCENDENTAL)
_DMA_SEMAPHORE = ArrayType(np.dtype(np.int32), (), "semaphore_mem", counts_bytes=True)
_ATOMICS = ops_with(Trait.ATOMIC)
_RANDOM = ops_with(Trait.RANDOM)
_READ_ONLY = ops_with_any(Trait.LOAD, Trait.LOG)


@dataclasses.dataclass(frozen=True)
class Signature:
    """Holds what a `tpu_custom_call` adds to a kernel's module."""

    operands: Sequence[ArrayType]
    """The dynamic grid bounds, scalar prefetch and inputs. One that has a memory space is there already."""
    results: Sequence[ArrayType]
    aliases: Sequence[tuple[int, int]] = ()
    """Pairs of an operand's index and a result's."""
    cores: int = 1
    """How many cores the device has."""
    checks_bounds: bool = True
    starts_together: bool = True
    """Whether all devices enter the kernel together, unless it has a barrier of its own."""
    checks_semaphores: bool = False
    """Whether a semaphore that is not zero when the kernel ends is a fault, as it is on a chip."""
    f32_sum_depth: int | None = None
    """The size of the matrix unit (MXU), if the chip sums integer matmuls in f32."""
    sublanes: int = USUAL_SUBLANES
    """How many sublanes the chip's vregs have."""


class Runnable:
    """A decoded kernel that is bound to the arrays of its call, with a rule for each op.

    Nothing here changes while it runs, so one kernel can run many times at once.

    Attributes:
        operands, results: The buffer for each of the call's arrays. Dynamic grid bounds have none.
        arguments: The buffer of each memref argument.
        roots: The buffers that each memref may be a view of.
        guards: What each guard checks, and in which buffer.
        is_guarded: Whether guards check every access that the lowering made, so that vreg accesses need no check.
        parts: The kernel's functions, one for each kind of core, with this one first. They share their arguments.
        fence: On a SparseCore, the semaphore that stands in for a DMA's if it names none. A wait takes all from it.
        constants: The value of each op that needs no input, by its number. Such ops are taken out of their blocks.
    """

    def __init__(
        self,
        program: DecodedKernel,
        signature: Signature,
        numerics: Numerics = Numerics.EXACT,
        is_guarded: bool = False,
        first: "Runnable | None" = None,
    ) -> None:
        self.name, self.location = program.kernel.name, program.entry.location
        self.body, self.grid, self.prefetched = program.body, program.grid, program.prefetched
        self.signature, self.numerics, self.is_guarded = signature, numerics, is_guarded
        self.quirks = NO_QUIRKS if program.is_exact else Quirks(True, signature.f32_sum_depth)
        self.overruns = any(OVERRUNS in graph.function.attributes for graph in program.decoder.graphs.values())
        self.semantics = program.kernel.semantics
        self.core_axis = self.semantics.index("core_parallel") if "core_parallel" in self.semantics else None
        self.subcore_axis = self.semantics.index("subcore_parallel") if "subcore_parallel" in self.semantics else None
        self.kind, self.uses_sparse_core = program.core_kind, bool(sparse_core_functions(program.entry.parent))
        self.parts: list[Runnable] = first.parts if first else []
        self.parts.append(self)
        fence = KernelBuffer("the fence", _DMA_SEMAPHORE, self.location, written=True)
        self.fence = None if self.kind is CoreKind.TENSOR else fence.ref
        state = ArrayType(np.dtype(np.uint32), (2,), "smem")
        self.generator = KernelBuffer("the random generator", state, self.location, written=True)
        self.barrier: KernelBuffer | None = None
        self.communicates, self.has_remote_ops, self.is_lowered = self.uses_sparse_core, False, False
        self.guards: dict[DecodedOp, tuple[Guard, str]] = {}
        self.operands: list[KernelBuffer] = []
        self.results: list[KernelBuffer] = []
        self.arguments: list[KernelBuffer] = []
        self.blocked_operands: list[BlockedOperand] = []
        if first:
            self.operands, self.results, self.arguments = first.operands, first.results, first.arguments
        else:
            self._bind(program)
        if self.uses_sparse_core:
            self._share_between_cores(program)
        self._buffers = list(dict.fromkeys(self.arguments))
        self._names = {argument_name(k): buffer.name for k, buffer in enumerate(self.arguments, len(self.grid))}
        marks = (graph.function.attributes.get(PADDED, ()) for graph in program.decoder.graphs.values())
        self._padded = {self._names.get(name.value, name.value) for names in marks for name in names}
        self._rules: dict[str, tuple[bool, Rule | None]] = {}
        self.types = program.decoder.types
        self.constants: list[Array] = [None] * len(self.types)
        self.blocks = [self.body, *(blocked.index_map for blocked in self.blocked_operands if blocked.index_map)]
        self.roots: dict[int, tuple[KernelBuffer, ...]] = {}
        for block in self.blocks:
            self.roots.update(zip(block.arguments[len(self.grid) :], zip(self.arguments), strict=False))
        with np.errstate(all="ignore"):
            for block in self.blocks:
                _drop_dead_ops(block, set())
                self._prepare(block)
        self.parts[0].has_remote_ops |= self.has_remote_ops
        if not self.uses_sparse_core:  # What one function's analysis proves need not hold beside the other cores.
            self.analysis = analyse(self, program.decoder)
        elif not first:
            module = program.entry.parent
            for entry in kernels_of(module):
                if entry != program.entry:
                    Runnable(DecodedKernel(module, entry), signature, numerics, first=self)

    def _share_between_cores(self, program: DecodedKernel) -> None:
        """Marks the arguments that several cores of a SparseCore kernel reach, and gives its ops their usual names."""
        for buffer, type in zip(self.arguments, program.types, strict=True):
            is_array = buffer in self.operands or buffer in self.results
            is_scalars = (type.owner or self.kind) is CoreKind.SCALAR
            buffer.per_sparse_core |= not is_array and (type.space == SHARED or (is_scalars and type.space == "smem"))
            buffer.remote |= buffer.per_sparse_core or (buffer in self.results)
        if self.kind is not CoreKind.TENSOR:
            for op in self.body.walk():
                respell(op)

    def mark_masked_loads(self, program: DecodedKernel) -> None:
        """Sets the `mask` of each vector load that has one, if the mask is computed before the load runs."""
        if self.kind is not CoreKind.TENSOR:
            return
        decoder = program.decoder
        masks = Masks(decoder.graphs[self.body])
        for op in self.body.walk():
            if op.name in accesses.LOADS and op.type.shape and (mask := masks.of(decoder.ops[op])):
                number = decoder.numbers[mask.value]
                if number < op.results[0] or self.constants[number] is not None:
                    op.mask = number

    def _bind(self, program: DecodedKernel) -> None:
        """Makes a buffer for each of the kernel's arguments, and one for each array that it sees through blocks."""
        bounds = self.grid.count(DYNAMIC)
        arrays = [*self.signature.operands[bounds:], *self.signature.results]
        inputs = len(self.signature.operands) - bounds
        if len(arrays) != program.operand_count:
            message = f"the kernel has {program.operand_count} inputs and outputs, but its call has {len(arrays)}"
            raise Unsupported(self.location, message)
        counts = {
            "scalar prefetch": self.prefetched,
            "input": inputs - self.prefetched,
            "output": len(arrays) - inputs,
            "scratch": len(program.refs) - len(arrays),
        }
        names = [f"{group} {k}" for group, count in counts.items() for k in range(count)]
        self.arguments = [
            KernelBuffer(name, type, self.location) for name, type in zip(names, program.types, strict=True)
        ]
        aliased = {inputs + result: operand - bounds for operand, result in self.signature.aliases}
        in_place = [k < self.prefetched or type.space in _IN_PLACE for k, type in enumerate(program.types)]
        if self.uses_sparse_core:  # Its cores have no pipeline of their own for an array that they see whole.
            for number, spec in enumerate(program.kernel.block_specs, self.prefetched):
                in_place[number] |= not spec.is_blocked
        for output, operand in aliased.items():
            spaces = {arrays[operand].space, program.types[output].space, program.types[operand].space}
            if len(spaces) == 1 and all(arrays[k].shape == program.types[k].shape for k in (output, operand)):
                in_place[output] = in_place[operand] = True
        homes = [self._home(program, number, array, in_place[number]) for number, array in enumerate(arrays)]
        for output, operand in aliased.items():
            homes[output] = homes[operand] = homes[output if in_place[output] else operand]
        for number, home in enumerate(homes):
            home.written |= number >= inputs
            if in_place[number]:
                self.arguments[number] = home
            else:
                self.blocked_operands.append(self._blocked(program, number, home, number >= inputs, number in aliased))
        self.operands, self.results = homes[:inputs], homes[inputs:]
        for buffer in self.arguments:
            self._check_static(buffer)

    def _home(self, program: DecodedKernel, number: int, array: ArrayType, in_place: bool) -> KernelBuffer:
        """Returns the buffer that holds the whole of one of the call's arrays."""
        buffer = self.arguments[number]
        is_blocked = not in_place and program.kernel.block_specs[number - self.prefetched].is_blocked
        fits = len(array.shape) == len(buffer.type.shape) if is_blocked else array.size == buffer.type.size
        if not fits or (array.bits != buffer.type.bits and not buffer.is_semaphore):
            raise Unsupported(self.location, f"{buffer.name} is {array}, which does not fit its ref, {buffer.type}")
        if in_place:
            return buffer
        shape = array.shape if is_blocked else buffer.type.shape
        return KernelBuffer(buffer.name, ArrayType(buffer.type.dtype, shape, "hbm"), self.location)

    def _blocked(
        self, program: DecodedKernel, number: int, home: KernelBuffer, is_output: bool, is_aliased: bool
    ) -> BlockedOperand:
        spec, buffer = program.kernel.block_specs[number - self.prefetched], self.arguments[number]
        index_map = spec.index_map and program.index_map(spec.index_map, len(buffer.type.shape))
        location = (spec.index_map or program.entry).location
        is_fetched = not is_output or spec.is_revisited or (is_aliased and buffer.type.shape == home.type.shape)
        return BlockedOperand(
            buffer, home, is_output, index_map, location, spec.padding, is_fetched, spec.is_synchronous
        )

    def _check_static(self, buffer: KernelBuffer) -> None:
        if DYNAMIC in buffer.type.shape:
            raise Unsupported(buffer.location, f"{buffer.name} has no static shape")

    def _prepare(self, block: DecodedBlock) -> None:
        """Gives each op its rule, follows the memrefs, and folds the ops that depend only on constants."""
        kept, constants = [], self.constants
        for op in block.ops:
            self._set_rule(op)
            check_form(op)
            known = [constants[operand] for operand in op.operands if constants[operand] is not None]
            op.has_constant = bool(known)
            if not op.pure or any(type.space for type in op.types):
                self._follow_memory(op, block)
            elif len(known) == len(op.operands) and _is_foldable(op):
                constants[op.results[0]] = apply_rule(op, NUMPY, known)
                continue
            kept.append(op)
        block.ops = kept

    def _set_rule(self, op: DecodedOp) -> None:
        if op.name == "tpu.log" and len(op.operands) % 3 == 0 and (guard := Guard.parse(op["tag"])):
            op.name = GUARD
            op.rule = _run_guard
            self.guards[op] = guard, self._names.get(guard.buffer, guard.buffer)
            return
        if op.name not in self._rules:
            is_pure = op.name in MEANINGS
            self._rules[op.name] = is_pure, (MEANINGS if is_pure else EFFECTS).get(op.name)
        op.pure, rule = self._rules[op.name]
        if rule is None:
            raise Unsupported(op.location, f"'{op.name}' cannot be executed: it has no execution rule")
        if self.kind is not CoreKind.TENSOR and op.name in _TRANSCENDENTALS:
            rule = with_xlas_bits(rule)
        op.rule, op.numerics, op.quirks, op.sublanes = rule, self.numerics, self.quirks, self.signature.sublanes

    def _follow_memory(self, op: DecodedOp, block: DecodedBlock) -> None:
        """Records which buffers the op's memrefs can be views of, and what the op does to them.

        A ref that passes through a loop or a branch may be any of those that enter or leave it.
        """
        reached = self.buffers(op.operands)
        for inner in op.blocks:
            for position, argument in enumerate(inner.arguments):
                if self.types[argument].space and op.name == "func.call":
                    self.roots[argument] = self.buffers([op.operands[position]])
                elif self.types[argument].space:
                    self.roots[argument] = tuple(self._buffers)
            self._prepare(inner)
            reached += self.buffers(inner.yields)
        if op.name in accesses.ALLOCATIONS:
            self._allocate(op, block)
            return
        for result, type in zip(op.results, op.types, strict=True):
            if type.space:
                self.roots[result] = reached
        self.is_lowered |= op.name in accesses.VREG_ACCESSES
        for buffer in reached:
            self._follow_use(op, buffer)
        for buffer in self.writes(op):
            buffer.written = True
        if accesses.is_remote(op) or op.name in _ATOMICS or self.kind_reached(op) is not self.kind:
            self._follow_remote(op)

    def _follow_use(self, op: DecodedOp, buffer: KernelBuffer) -> None:
        """Sets how the buffer has to be held for this op to use it."""
        is_recast = op.name in _RECASTS
        needs_addresses = op.name in accesses.VREG_ACCESSES or (is_recast and op.type.tiling is not None)
        if needs_addresses and buffer.type.tiling and not buffer.is_semaphore:
            self._make_physical(buffer, op)
        buffer.recast |= is_recast
        buffer.sublanes = self.signature.sublanes
        buffer.overrun |= op.name == "tpu.memref_pad"
        if op.name == "tpu.memref_slice":
            was_dynamic = buffer.name in self._padded or UNKNOWN_BUFFER in self._padded
            if was_dynamic or DYNAMIC in op.type.shape:
                buffer.overrun = op.attributes["reaches_padding"] = True

    def _follow_remote(self, op: DecodedOp) -> None:
        device, core = accesses.named(op, op.operands, "device", "core")
        self.communicates = True
        self.has_remote_ops |= device is not None
        if core is not None and self.core_axis is None and self.semantics[:1] == ("parallel",):
            self.core_axis = 0 if 0 < self.grid[0] <= self.signature.cores else None  # A mesh of cores.
        for buffer in self.writes(op):
            buffer.remote = True

    def _make_physical(self, buffer: KernelBuffer, op: DecodedOp) -> None:
        assert buffer.type.tiling
        try:
            if not buffer.physical:
                buffer.type.tiling.counts(buffer.type.shape)
        except (ValueError, ZeroDivisionError) as error:
            raise Unsupported(op.location, f"{buffer.name} cannot be laid out: {error}") from None
        buffer.physical = True

    def _allocate(self, op: DecodedOp, block: DecodedBlock) -> None:
        for result, type in zip(op.results, op.types, strict=True):
            if op.name == "tpu.sem_barrier":
                buffer = self.barrier = self.barrier or KernelBuffer("the barrier semaphore", type, op.location)
            else:
                buffer = KernelBuffer(scoped_name(type), type, op.location)
                if type.space == SHARED:  # It outlives its scope on one subcore, since the others may still use it.
                    buffer.per_sparse_core = buffer.remote = True
                else:
                    block.allocations.append(buffer)
            self._check_static(buffer)
            self._buffers.append(buffer)
            self.roots[result] = (buffer,)

    def buffers(self, values: Sequence[int | None]) -> tuple[KernelBuffer, ...]:
        """Returns the buffers that these values may be views of."""
        return tuple(buffer for value in values if value is not None for buffer in self.roots.get(value, ()))

    def writes(self, op: DecodedOp) -> tuple[KernelBuffer, ...]:
        """Returns the buffers that the op itself may change, with semaphores and the random generator's state."""
        if op.name in accesses.DMA_STARTS:
            return self.buffers(accesses.named(op, op.operands, "target", "source_semaphore", "target_semaphore"))
        if op.name in _RANDOM:
            return (self.generator,)
        if op.pure or op.blocks or op.name in _READ_ONLY or op.name == "tpu.sem_read":
            return ()
        return tuple(buffer for buffer in self.buffers(op.operands) if buffer.is_semaphore or op.name not in WAITS)

    def kind_reached(self, op: DecodedOp) -> CoreKind:
        """Returns the kind of core that a DMA or a signal is for, which its semaphore's type tells."""
        if op.name not in accesses.SIGNALS:
            return self.kind
        (semaphore,) = accesses.named(op, op.operand_types, "target_semaphore")
        return (semaphore and semaphore.owner) or self.kind

    def may_overrun(self, op: DecodedOp, buffer: KernelBuffer) -> bool:
        """Returns whether the op may leave the buffer without a fault of its own.

        Kernels read past the end of their tables in SMEM, and discard the value. Other accesses have guards.
        """
        if buffer.type.space == "smem":
            return op.name in accesses.LOADS
        return self.overruns and (op.name in accesses.ALL_LOADS or op.name in accesses.ALL_STORES)

    def bounds(self, operands: Sequence[Array]) -> list[Array]:
        """Returns the sizes of the grid for a call with these operands."""
        given = iter(operands)
        sizes = [next(given).reshape(()).astype(np.int32) if size == DYNAMIC else np.int32(size) for size in self.grid]
        return [size * (size > 0) for size in sizes]  # A maximum with zero, for NumPy and JAX alike.

    @functools.cached_property
    def core_ids(self) -> list[CoreId]:
        """The cores that run this function at once. Cores that do not communicate take turns instead."""
        axes = self.core_axis, self.subcore_axis
        cores, subcores = (self.grid[axis] if self.communicates and axis is not None else 1 for axis in axes)
        return [CoreId(self.kind, core, subcore) for core in range(cores) for subcore in range(subcores)]

    @functools.cached_property
    def cores(self) -> int:
        """How many cores of a device run the kernel at once."""
        return sum(len(part.core_ids) for part in self.parts)

    @property
    def shared_by_subcores(self) -> list[KernelBuffer]:
        """The buffers of which each SparseCore has one copy."""
        return [buffer for buffer in self._buffers if buffer.per_sparse_core]

    @property
    def takes_turns(self) -> bool:
        """Whether a device's cores divide a parallel axis between them, and run one after the other."""
        divides = self.signature.cores > 1 and self.semantics[:1] == ("parallel",) and not self.uses_sparse_core
        return not self.communicates if self.core_axis is not None else divides

    def turns(self, grid: Sequence[Array]) -> Array:
        """Returns how many cores run one after the other."""
        if not self.takes_turns:
            return np.int32(1)
        return np.int32(self.signature.cores) if self.core_axis is None else grid[self.core_axis]

    def share_of(
        self, xp: Arrays, core: Array, subcore: Array, grid: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Returns the first point and the sizes of a core's part of the grid."""
        origin, sizes = [np.int32(0)] * len(grid), list(grid)
        if self.subcore_axis is not None:
            origin[self.subcore_axis], sizes[self.subcore_axis] = subcore, np.int32(1)
        if self.core_axis is not None:
            origin[self.core_axis], sizes[self.core_axis] = core, np.int32(1)
        elif self.takes_turns:
            cores = np.int32(self.signature.cores)
            each, _ = xp.divide_whole(grid[0] + cores - 1, cores)
            divides_evenly = is_known(each) and each * cores == grid[0]
            origin[0], sizes[0] = core * each, each if divides_evenly else xp.clip(grid[0] - core * each, 0, each)
        return origin, sizes

    @property
    def private(self) -> list[KernelBuffer]:
        """The buffers that each core has its own copy of, apart from blocks and scalar prefetch."""
        scratch = self.arguments[len(self.operands) + len(self.results) :]
        return [self.generator, *(buffer for buffer in scratch if not buffer.remote)]

    @functools.cached_property
    def own_semaphores(self) -> list[KernelBuffer]:
        """The semaphores that are checked when the kernel ends. A scoped one is, if another core can signal it."""
        scratch = self.arguments[len(self.operands) + len(self.results) :]
        scoped = [buffer for op in self.body.walk() for block in op.blocks for buffer in block.allocations]
        shared = [buffer for buffer in (*self.body.allocations, *scoped) if buffer.remote]
        return [buffer for buffer in (*scratch, *shared, self.barrier) if buffer and buffer.is_semaphore]

    @property
    def own_prefetch(self) -> list[KernelBuffer]:
        """The scalar prefetch that the kernel changes. Each core has a copy."""
        return [buffer for buffer in self.arguments[: self.prefetched] if buffer.written and buffer not in self.results]

    @property
    def steps(self) -> int | None:
        """The number of grid steps, or None if the grid is dynamic."""
        return None if DYNAMIC in self.grid else math.prod(self.grid)


class _ChecksGuards(Protocol):
    def check_guard(self, op: DecodedOp, operands: Sequence[Array]) -> None: ...


def _run_guard(machine: _ChecksGuards, op: DecodedOp, *operands: Array) -> None:
    machine.check_guard(op, operands)


def _is_foldable(op: DecodedOp) -> bool:
    if len(op.results) != 1 or op.name in CHIP_SPECIFIC:
        return False
    return op.name == "arith.constant" or op.type.size <= _FOLDED_SIZE


def _drop_dead_ops(block: DecodedBlock, used: set[int]) -> None:
    """Removes the ops whose results nothing uses, such as the load that Pallas puts before each store."""
    kept = []
    used.update(block.yields)
    for op in reversed(block.ops):
        if used.isdisjoint(op.results) and op.results and is_removable(op.name):
            continue
        used.update(op.operands)
        for inner in op.blocks:
            _drop_dead_ops(inner, used)
        kept.append(op)
    block.ops = kept[::-1]


def apply_rule(op: DecodedOp, context: object, operands: Sequence[Array]) -> Array:
    """Applies the op's rule. A rule rejects a form of its op by raising NotImplementedError."""
    try:
        return op.rule(context, op, *operands)
    except NotImplementedError as error:
        raise unsupported_form(op, error) from None


def unsupported_form(op: DecodedOp, reason: object) -> Unsupported:
    """Returns the error for an op that cannot be executed in the form that it has."""
    return Unsupported(op.location, f"'{op.name}' cannot be executed with {reason}")
