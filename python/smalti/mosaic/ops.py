"""Holds one record for each op, with the traits that passes ask for in place of lists of names.

ops_with(Trait.LOOP)                                     # {"scf.for", "scf.while"}
ops_with(Trait.LOAD, without=(Trait.BY_SUBLANES,))       # Loads of whole vectors and of scalars.
ops_with_any(Trait.DMA_START, Trait.DMA_WAIT)
"""

import enum
import functools
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import PassError, PluginError
from smalti.framework.dialects import declare
from smalti.framework.values import shape_of

ERASE_LAYOUT = "tpu.erase_memref_layout"
DMA = "tpu.enqueue_dma"


class Trait(enum.StrEnum):
    """A property of an op that passes can ask for."""

    # Arithmetic.
    ELEMENTWISE = enum.auto()
    """Computes each element of its result from the same element of its operands, which counts as one flop."""
    TRANSCENDENTAL = enum.auto()
    """Is elementwise, and counts as a transcendental in place of a flop."""
    CONVERSION = enum.auto()
    """Is elementwise, and gives another element type."""
    TEST = enum.auto()
    """Is elementwise, and gives a mask."""
    EMULATED = enum.auto()
    """Is on no chip, so it is lowered only if a rewrite builds it from other ops."""
    BITWISE = enum.auto()
    """Is `and`, `or` or `xor`."""
    SHIFT = enum.auto()
    """Shifts the bits of its first operand."""
    INTEGER_DIVISION = enum.auto()
    """Gives the quotient or the remainder of two integers."""
    FLOAT_SUM = enum.auto()
    """Adds or subtracts two floats."""
    FLOAT_PRODUCT = enum.auto()
    """Multiplies or divides two floats."""
    INDEX_CAST = enum.auto()
    """Converts between an integer and an index."""
    REDUCTION = enum.auto()
    """Combines the elements along some axes."""
    MATMUL = "product"
    """Runs on the matrix units (MXU). Its last operand is the accumulator."""
    PRODUCT = "product"
    """The same trait as `MATMUL`."""
    EXPLICIT_MXU = enum.auto()
    """Is one step of a matmul that the kernel drives itself: it pushes weights, streams rows or pops results."""
    STREAMS_ROWS = enum.auto()
    """Is the step of an explicit matmul that multiplies."""
    GENERATOR = enum.auto()
    """Makes its result from its attributes alone, as a constant or an iota does."""

    SORT = enum.auto()
    """Compares the lanes of a SparseCore's vector with each other, to sort them or to count the equal ones."""

    # Data movement.
    MOVEMENT = enum.auto()
    """Copies each element of its result from an element of its data operands, as a transpose does."""
    INDEX_MAP = enum.auto()
    """Is a movement that a `MovementOp` defines, so that `source_indices` tells where each element comes from."""
    RESHAPE = enum.auto()
    """Is a movement that keeps the elements in their row-major order."""
    TRANSPOSE = enum.auto()
    """Is a movement that permutes axes."""
    EXTRACT = enum.auto()
    """Is a movement that takes one part of a vector."""
    ROTATION = enum.auto()
    """Is a movement that rotates along one axis."""
    GATHER = enum.auto()
    """Is a movement that picks elements by their indices."""
    BITCAST = enum.auto()
    """Gives the bits of its operand another type."""
    PACKING = enum.auto()
    """Packs narrow elements into words, or unpacks them."""
    ALIAS = enum.auto()
    """Usually needs no instruction, since its results are the registers of its operands."""
    VREG_LEVEL = enum.auto()
    """Appears only in lowered kernels, where it works on single vregs or converts to and from them."""

    # Memory.
    ALLOCATION = enum.auto()
    """Makes a new buffer or semaphore."""
    VIEW = enum.auto()
    """Gives a memref on the memory of its `ref`."""
    SAME_INDICES = enum.auto()
    """Is a view in which each index names the same element as before."""
    REINTERPRETS = enum.auto()
    """Is a view that reads the same memory with another shape or element type."""
    RETILES = enum.auto()
    """Is a view whose own type says where its elements lie."""
    LOAD = enum.auto()
    """Reads its `ref`, at the indices that follow that operand."""
    STORE = enum.auto()
    """Writes its first operand to its `ref`, or its last operand if the ref comes first."""
    SCALAR_ACCESS = enum.auto()
    """Loads or stores one scalar."""
    STRIDED = enum.auto()
    """Loads or stores with a stride along each axis."""
    BY_SUBLANES = enum.auto()
    """Loads or stores one vreg, with a mask of sublanes."""
    INDEXED = enum.auto()
    """Is a load, a store, a DMA or a wait whose addresses come from a vector of indices or from a mask."""
    ATOMIC = enum.auto()
    """Adds to a scalar on another core, and gives what it held."""
    QUERY = enum.auto()
    """Gives a fact about a memref, the grid or the device, and touches no memory."""

    # DMAs and semaphores.
    DMA_START = enum.auto()
    """Starts a DMA."""
    DMA_WAIT = enum.auto()
    """Waits for a DMA."""
    SEMAPHORE = enum.auto()
    """Signals, waits for or reads a semaphore. DMAs and their waits do."""
    SIGNAL = enum.auto()
    """Signals a semaphore, which can be on another core or device."""
    BARRIER = enum.auto()
    """Waits until every vector subcore of its SparseCore has reached it."""

    # Control flow and other effects.
    CONTROL_FLOW = enum.auto()
    """Runs the ops in its regions."""
    LOOP = enum.auto()
    """Runs its regions any number of times."""
    BRANCH = enum.auto()
    """Runs at most one of its regions, chosen by its first operand."""
    TERMINATOR = enum.auto()
    """Ends a block, and passes its operands on."""
    SIDE_EFFECT = enum.auto()
    """Must run even if nothing uses its results. For control flow, that depends on the ops inside."""
    RANDOM = enum.auto()
    """Seeds or advances the random number generator."""
    LOG = enum.auto()
    """Prints values or a buffer."""
    HINT = enum.auto()
    """Only concerns the profiler or the chip's timing, and changes no value."""


# The broader trait that each of these brings with it.
_IMPLIED = {
    **dict.fromkeys([Trait.TRANSCENDENTAL, Trait.CONVERSION, Trait.TEST], Trait.ELEMENTWISE),
    **dict.fromkeys([Trait.BITWISE, Trait.SHIFT, Trait.INTEGER_DIVISION], Trait.ELEMENTWISE),
    **dict.fromkeys([Trait.FLOAT_SUM, Trait.FLOAT_PRODUCT], Trait.ELEMENTWISE),
    **dict.fromkeys([Trait.INDEX_MAP, Trait.RESHAPE, Trait.TRANSPOSE], Trait.MOVEMENT),
    **dict.fromkeys([Trait.EXTRACT, Trait.ROTATION, Trait.GATHER], Trait.MOVEMENT),
    **dict.fromkeys([Trait.DMA_START, Trait.DMA_WAIT, Trait.SIGNAL], Trait.SEMAPHORE),
    **dict.fromkeys([Trait.LOOP, Trait.BRANCH], Trait.CONTROL_FLOW),
    **dict.fromkeys([Trait.STORE, Trait.SEMAPHORE, Trait.EXPLICIT_MXU], Trait.SIDE_EFFECT),
    **dict.fromkeys([Trait.RANDOM, Trait.LOG, Trait.HINT, Trait.ATOMIC, Trait.BARRIER], Trait.SIDE_EFFECT),
    Trait.STREAMS_ROWS: Trait.EXPLICIT_MXU,
    Trait.BY_SUBLANES: Trait.VREG_LEVEL,
}


class OpRecord(NamedTuple):
    """Describes an op to every pass.

    Attributes:
        ref: The position of the memref that it views or accesses.
        groups: The names of the segments of its operands.
        data: How many of its first operands hold the data that it moves or repacks. None means all of them. The rest
            say where the data goes, as the indices of a gather do.
    """

    name: str
    traits: frozenset[Trait] = frozenset()
    ref: int = 0
    groups: tuple[str, ...] = ()
    data: int | None = 1


class _Selection(NamedTuple):
    """A question about traits."""

    all_of: frozenset[Trait] = frozenset()
    none_of: frozenset[Trait] = frozenset()
    any_of: frozenset[Trait] = frozenset()

    def matches(self, record: OpRecord) -> bool:
        if self.any_of and self.any_of.isdisjoint(record.traits):
            return False
        return self.all_of <= record.traits and self.none_of.isdisjoint(record.traits)


OPS: dict[str, OpRecord] = {}
_selections: dict[_Selection, set[str]] = {}


def ops_with(*traits: Trait | str, without: tuple[Trait | str, ...] = ()) -> Set[str]:
    """Returns the names of the ops that have all these traits. Ops that are declared later join the set."""
    return _select(_Selection(all_of=_as_traits(traits), none_of=_as_traits(without)))


def ops_with_any(*traits: Trait | str, without: tuple[Trait | str, ...] = ()) -> Set[str]:
    """Returns the names of the ops that have at least one of these traits. Ops that are declared later join the set."""
    return _select(_Selection(any_of=_as_traits(traits), none_of=_as_traits(without)))


def declare_op(
    name: str,
    *traits: Trait | str,
    operands: int | None = None,
    ref: int = 0,
    verify: Callable[[ir.Operation], object] | None = None,
) -> OpRecord:
    """Adds the record of an op, which modules may then hold in MLIR's generic form.

    Each use is verified to have this number of `operands`, and is then given to `verify`, which can raise PassError.
    `ElementwiseOp` and `MovementOp` call this function for you.
    """
    if not isinstance(name, str) or "." not in name.strip("."):
        raise PluginError(f"an op's name starts with its dialect, as 'my.softplus' does, unlike {name!r}")
    if unknown := [trait for trait in traits if trait not in list(Trait)]:
        raise PluginError(f"{unknown[0]!r} is not a trait; the traits are {', '.join(Trait)}")
    record = OpRecord(name, _with_implied(_as_traits(traits)), ref)
    if OPS.setdefault(name, record) != record:
        raise PluginError(f"'{name}' is declared already, with other traits")
    for selection, names in _selections.items():
        if selection.matches(record):
            names.add(name)
    declare(name, functools.partial(_verify, record, operands, verify))
    return record


def _as_traits(traits: Iterable[Trait | str]) -> frozenset[Trait]:
    return frozenset(map(Trait, traits))


def _with_implied(traits: frozenset[Trait]) -> frozenset[Trait]:
    more = traits.union(_IMPLIED[trait] for trait in traits if trait in _IMPLIED)
    return traits if more == traits else _with_implied(more)


def _select(selection: _Selection) -> Set[str]:
    if selection not in _selections:
        _selections[selection] = {name for name, record in OPS.items() if selection.matches(record)}
    return _selections[selection]


def _verify(
    record: OpRecord, operands: int | None, verify: Callable[[ir.Operation], object] | None, op: ir.Operation
) -> None:
    if operands not in (None, len(op.operands)):
        raise PassError(op, f"it takes {operands} operand(s), not {len(op.operands)}")
    if Trait.ELEMENTWISE in record.traits:
        _verify_elementwise(record, op)
    if verify:
        verify(op)


def _verify_elementwise(record: OpRecord, op: ir.Operation) -> None:
    if len(op.results) != 1 or not len(op.operands) or len(op.regions):
        raise PassError(op, "an elementwise op has operands, one result and no regions")
    changes_type = record.traits & {Trait.CONVERSION, Trait.TEST}
    for operand in op.operands:
        fits = shape_of(operand) == shape_of(op.result) if changes_type else operand.type == op.result.type
        if not fits:
            raise PassError(op, f"it is elementwise, so a {operand.type} cannot give a {op.result.type}")


def _records(*traits: Trait, ref: int = 0, groups: str = "", data: int | None = 1, **names_by_dialect: str) -> None:
    for dialect, names in names_by_dialect.items():
        for short_name in names.split():
            name = f"{dialect}.{short_name}"
            OPS[name] = OpRecord(name, _with_implied(frozenset(traits)), ref, tuple(groups.split()), data)


# Arithmetic.
_records(
    Trait.ELEMENTWISE,
    arith="remf negf maximumf minimumf addi subi muli maxsi minsi select",
    math="absf absi ceil ctlz ctpop floor round roundeven trunc",
)
_records(Trait.FLOAT_SUM, arith="addf subf")
_records(Trait.FLOAT_PRODUCT, arith="mulf divf")
_records(Trait.BITWISE, arith="andi ori xori")
_records(Trait.SHIFT, arith="shli shrsi shrui")
_records(Trait.INTEGER_DIVISION, arith="divsi divui remsi remui")
_records(Trait.TEST, arith="cmpi cmpf", tpu="weird")
_records(
    Trait.TRANSCENDENTAL,
    math="atan2 cos erf exp exp2 log log1p powf rsqrt sin sqrt tan tanh",
    tpu="reciprocal logistic",
)
_records(
    Trait.CONVERSION,
    arith="extf truncf extsi extui trunci",
    tpu="extf truncf sitofp uitofp fptosi fptoui stochastic_convert_elementwise",
)
_records(
    Trait.EMULATED,
    Trait.ELEMENTWISE,
    arith="maxnumf minnumf maxui minui mulsi_extended mului_extended",
    math="copysign cttz fma",
    tpu="reduce_precision",
)
_records(Trait.EMULATED, Trait.INTEGER_DIVISION, arith="floordivsi ceildivsi")
_records(
    Trait.EMULATED,
    Trait.TRANSCENDENTAL,
    math="acos acosh asin asinh atan atanh cbrt cosh erfc expm1 fpowi log10 log2 sinh",
)
_records(Trait.EMULATED, Trait.CONVERSION, arith="sitofp uitofp fptosi fptoui", tpu="stochastic_convert")
_records(Trait.INDEX_CAST, arith="index_cast index_castui")
_records(Trait.REDUCTION, vector="multi_reduction reduction", tpu="all_reduce reduce_index reduce scan")
_records(Trait.SORT, tpu="sort scan_count")
_records(Trait.MATMUL, tpu="matmul conv")
_records(Trait.STREAMS_ROWS, tpu="matmul_acc_lhs matmul_lhs_fifo")
_records(Trait.EXPLICIT_MXU, tpu="matmul_push_rhs matmul_pop matmul_pop_fifo")
_records(Trait.GENERATOR, arith="constant", tpu="iota")
_records(Trait.GENERATOR, Trait.VREG_LEVEL, tpu="create_subelement_mask")
_records(Trait.VREG_LEVEL, tpu="create_mask")

# Data movement.
_records(Trait.RESHAPE, Trait.ALIAS, vector="shape_cast", tpu="reshape")
_records(Trait.TRANSPOSE, vector="transpose", tpu="transpose")
_records(Trait.EXTRACT, vector="extract")
_records(Trait.EXTRACT, Trait.ALIAS, vector="extract_strided_slice")
_records(Trait.ROTATION, tpu="dynamic_rotate")
_records(Trait.ROTATION, Trait.VREG_LEVEL, tpu="rotate")
_records(Trait.GATHER, tpu="gather dynamic_gather")
_records(Trait.MOVEMENT, vector="splat", tpu="relayout")
_records(Trait.MOVEMENT, data=2, vector="insert insert_strided_slice")
_records(Trait.MOVEMENT, data=None, vector="from_elements")
_records(Trait.MOVEMENT, Trait.ALIAS, vector="broadcast", tpu="repeat assume_layout")
_records(Trait.MOVEMENT, Trait.ALIAS, data=None, tpu="concatenate")
_records(Trait.MOVEMENT, Trait.VREG_LEVEL, tpu="broadcast_in_sublanes")
_records(Trait.MOVEMENT, Trait.VREG_LEVEL, data=None, tpu="sublane_shuffle")
_records(Trait.MOVEMENT, Trait.VREG_LEVEL, Trait.ALIAS, data=None, tpu="roll_vectors unroll_vectors")
_records(Trait.BITCAST, vector="bitcast")
_records(Trait.BITCAST, Trait.ALIAS, arith="bitcast", tpu="bitcast")
_records(Trait.BITCAST, Trait.VREG_LEVEL, Trait.ALIAS, tpu="bitcast_vreg")
_records(Trait.BITCAST, Trait.VREG_LEVEL, tpu="mask_cast")
_records(Trait.PACKING, data=None, tpu="pack_elementwise unpack_elementwise")
_records(Trait.PACKING, Trait.VREG_LEVEL, data=None, tpu="pack_subelements unpack_subelements pack_vmsk")

# Memory.
_records(Trait.ALLOCATION, memref="alloca alloc", tpu="sem_alloc sem_barrier internal_scratch alloca_union")
_records(Trait.VIEW, tpu="memref_slice memref_squeeze shared_memref_slice")
_records(Trait.VIEW, Trait.SAME_INDICES, tpu="memref_pad annotate erase_memref_layout", memref="cast memory_space_cast")
_records(Trait.VIEW, Trait.REINTERPRETS, tpu="memref_reshape memref_bitcast")
_records(Trait.VIEW, Trait.REINTERPRETS, Trait.RETILES, tpu="reinterpret_cast")
_records(Trait.LOAD, vector="load", tpu="vector_load")
_records(Trait.LOAD, Trait.SCALAR_ACCESS, memref="load")
_records(Trait.LOAD, Trait.STRIDED, tpu="strided_load")
_records(Trait.LOAD, Trait.BY_SUBLANES, tpu="load shuffled_load")
_records(Trait.STORE, vector="maskedstore")
_records(Trait.STORE, ref=1, vector="store", tpu="vector_store")
_records(Trait.STORE, Trait.SCALAR_ACCESS, ref=1, memref="store")
_records(Trait.STORE, Trait.STRIDED, ref=1, tpu="strided_store")
_records(Trait.STORE, Trait.BY_SUBLANES, ref=1, tpu="store shuffled_store")
_records(Trait.LOAD, Trait.INDEXED, tpu="vector_load_idx vector_expand_load expand_load_vreg")
_records(Trait.STORE, Trait.INDEXED, ref=1, tpu="vector_store_idx vector_compress_store compress_store_vreg")
_records(Trait.ATOMIC, tpu="fetch_and_add_sync")
_records(Trait.QUERY, memref="dim", tpu="memref_memory_space_is iteration_bound core_id subcore_id device_id")

# DMAs and semaphores.
_DMA_OPERANDS = "source source_semaphore target target_semaphore device core subcore"
_records(Trait.DMA_START, Trait.SIGNAL, groups=_DMA_OPERANDS, tpu="enqueue_dma")
_records(Trait.DMA_WAIT, groups=_DMA_OPERANDS, tpu="wait_dma")
_records(Trait.DMA_WAIT, groups="target_semaphore source target device core", tpu="wait_dma2")
_records(Trait.SIGNAL, groups="target_semaphore amount device core subcore", tpu="sem_signal")
_records(
    Trait.DMA_START, Trait.INDEXED, groups="source target indices target_semaphore ignored", tpu="enqueue_indirect_dma"
)
_records(Trait.DMA_WAIT, Trait.INDEXED, groups="target_semaphore source target", tpu="wait_indirect_dma")
_records(Trait.BARRIER, tpu="barrier")
_records(Trait.SEMAPHORE, tpu="sem_wait sem_read")

# Control flow and other effects.
_records(Trait.LOOP, scf="for while")
_records(Trait.BRANCH, scf="if index_switch")
_records(Trait.CONTROL_FLOW, scf="execute_region", tpu="region trace")
_records(Trait.TERMINATOR, scf="yield condition", tpu="yield", func="return")
_records(Trait.SIDE_EFFECT, cf="assert", func="call")
_records(Trait.RANDOM, tpu="prng_set_seed_32 prng_random_bits")
_records(Trait.LOG, tpu="log log_buffer")
_records(Trait.HINT, tpu="trace_start trace_stop trace_value delay request_p_state")
_records(tpu="assume_multiple")

WAITS = ops_with(Trait.DMA_WAIT)
