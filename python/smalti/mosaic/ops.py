"""One record for each op. Passes ask for traits, and keep no lists of names."""

import enum
import functools
from collections.abc import Set
from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import PassError, PluginError
from smalti.framework.dialects import declare
from smalti.framework.values import shape_of

ERASE_LAYOUT = "tpu.erase_memref_layout"
DMA, WAITS = "tpu.enqueue_dma", ("tpu.wait_dma", "tpu.wait_dma2")


class Trait(enum.StrEnum):
    ELEMENTWISE = enum.auto()
    """Each element of its result comes from the same element of its operands. It counts as one flop for each."""
    TRANSCENDENTAL = enum.auto()
    """It counts as a transcendental instead."""
    CONVERSION = enum.auto()
    """Its result has another element type."""
    TEST = enum.auto()
    """Its result is a mask."""
    EMULATED = enum.auto()
    """No chip has it, so it is lowered only if a rewrite spells it out."""
    VIEW = enum.auto()
    """Its result is a memref on the memory of its `ref`."""
    SAME_INDICES = enum.auto()
    """A view in which each index names the element that it named before."""
    RETILES = enum.auto()
    """A view whose own type says where its elements lie."""
    ALLOCATION = enum.auto()
    LOAD = enum.auto()
    """It reads its `ref`, at the indices that follow that."""
    STORE = enum.auto()
    """It writes its first operand to its `ref`, or its last if the ref comes first."""
    BY_SUBLANES = enum.auto()
    """An access to one vreg, with a mask of sublanes."""
    ALIAS = enum.auto()
    """Its results are, as a rule, the registers of its operands."""
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    """It runs on the matrix units, and its last operand is the sum that it adds to."""


class OpRecord(NamedTuple):
    """`ref` is the position of the memref that it views or accesses. `groups` names the segments of its operands."""

    name: str
    traits: frozenset[Trait] = frozenset()
    ref: int = 0
    groups: tuple[str, ...] = ()


OPS: dict[str, OpRecord] = {}
_selections: dict[tuple[frozenset[Trait], frozenset[Trait]], set[str]] = {}


def ops_with(*traits: Trait | str, without: tuple[Trait | str, ...] = ()) -> Set[str]:
    """The names of the ops that have all these traits. The set takes in the ops that are declared later."""
    wanted, unwanted = frozenset(map(Trait, traits)), frozenset(map(Trait, without))
    if (wanted, unwanted) not in _selections:
        _selections[wanted, unwanted] = {name for name, record in OPS.items() if _fits(record, wanted, unwanted)}
    return _selections[wanted, unwanted]


def declare_op(name: str, *traits: Trait | str, operands: int | None = None, ref: int = 0) -> OpRecord:
    """Adds an op, which modules may then hold in MLIR's generic form. It is verified to have so many `operands`.

    An elementwise op gets a layout rule, and its narrow operands are widened: it needs only a meaning and a price.
    """
    if "." not in name.strip("."):
        raise PluginError(f"an op's name starts with its dialect, as 'my.softplus' does, unlike {name!r}")
    if unknown := [trait for trait in traits if trait not in list(Trait)]:
        raise PluginError(f"{unknown[0]!r} is not a trait; the traits are {', '.join(Trait)}")
    record = OpRecord(name, frozenset(map(Trait, traits)), ref)
    if record.traits & {Trait.TRANSCENDENTAL, Trait.CONVERSION, Trait.TEST}:
        record = record._replace(traits=record.traits | {Trait.ELEMENTWISE})
    if OPS.setdefault(name, record) != record:
        raise PluginError(f"'{name}' is declared already, with other traits")
    for selection, names in _selections.items():
        if _fits(record, *selection):
            names.add(name)
    declare(name, functools.partial(_verify, record, operands))
    return record


def _fits(record: OpRecord, wanted: frozenset[Trait], unwanted: frozenset[Trait]) -> bool:
    return wanted <= record.traits and record.traits.isdisjoint(unwanted)


def _verify(record: OpRecord, operands: int | None, op: ir.Operation) -> None:
    if operands not in (None, len(op.operands)):
        raise PassError(op, f"it takes {operands} operand(s), not {len(op.operands)}")
    if Trait.ELEMENTWISE not in record.traits:
        return
    if len(op.results) != 1 or not len(op.operands) or len(op.regions):
        raise PassError(op, "an elementwise op has operands, one result and no regions")
    changes_type = record.traits & {Trait.CONVERSION, Trait.TEST}
    for operand in op.operands:
        if shape_of(operand) != shape_of(op.result) if changes_type else operand.type != op.result.type:
            raise PassError(op, f"it is elementwise, so a {operand.type} cannot give a {op.result.type}")


def _records(*traits: Trait, ref: int = 0, groups: str = "", **names_by_dialect: str) -> None:
    for dialect, names in names_by_dialect.items():
        for name in (f"{dialect}.{own}" for own in names.split()):
            OPS[name] = OpRecord(name, frozenset(traits), ref, tuple(groups.split()))


_records(
    Trait.ELEMENTWISE,
    arith="""addf subf mulf divf remf negf maximumf minimumf addi subi muli divsi divui remsi remui maxsi minsi
        andi ori xori shli shrsi shrui select""",
    math="absf absi ceil ctlz ctpop floor round roundeven trunc",
)
_records(Trait.ELEMENTWISE, Trait.TEST, arith="cmpi cmpf", tpu="weird")
_records(
    Trait.ELEMENTWISE,
    Trait.TRANSCENDENTAL,
    math="atan2 cos erf exp exp2 log log1p powf rsqrt sin sqrt tan tanh",
    tpu="reciprocal logistic",
)
_records(
    Trait.ELEMENTWISE,
    Trait.CONVERSION,
    arith="extf truncf extsi extui trunci",
    tpu="extf truncf sitofp uitofp fptosi fptoui stochastic_convert_elementwise",
)
_records(
    Trait.ELEMENTWISE,
    Trait.EMULATED,
    arith="maxnumf minnumf maxui minui floordivsi ceildivsi mulsi_extended mului_extended",
    math="copysign cttz fma",
    tpu="reduce_precision",
)
_records(
    Trait.ELEMENTWISE,
    Trait.EMULATED,
    Trait.TRANSCENDENTAL,
    math="acos acosh asin asinh atan atanh cbrt cosh erfc expm1 fpowi log10 log2 sinh",
)
_records(
    Trait.ELEMENTWISE, Trait.EMULATED, Trait.CONVERSION, arith="sitofp uitofp fptosi fptoui", tpu="stochastic_convert"
)

_records(Trait.VIEW, tpu="memref_slice memref_squeeze memref_reshape memref_bitcast")
_records(Trait.VIEW, Trait.SAME_INDICES, tpu="memref_pad annotate erase_memref_layout", memref="cast memory_space_cast")
_records(Trait.VIEW, Trait.RETILES, tpu="reinterpret_cast")
_records(Trait.ALLOCATION, memref="alloca alloc", tpu="sem_alloc sem_barrier internal_scratch alloca_union")
_records(Trait.LOAD, vector="load", memref="load", tpu="vector_load strided_load")
_records(Trait.STORE, ref=1, vector="store", memref="store", tpu="vector_store strided_store")
_records(Trait.STORE, vector="maskedstore")
_records(Trait.LOAD, Trait.BY_SUBLANES, tpu="load shuffled_load")
_records(Trait.STORE, Trait.BY_SUBLANES, ref=1, tpu="store shuffled_store")
_records(groups="source source_semaphore target target_semaphore device core", tpu="enqueue_dma wait_dma")
_records(groups="target_semaphore source target device core", tpu="wait_dma2")
_records(groups="target_semaphore amount device core", tpu="sem_signal")

_records(
    Trait.ALIAS,
    arith="bitcast",
    vector="shape_cast broadcast extract_strided_slice",
    tpu="reshape roll_vectors unroll_vectors bitcast bitcast_vreg concatenate repeat assume_layout",
)
_records(Trait.REDUCTION, vector="multi_reduction reduction", tpu="all_reduce reduce_index reduce scan")
_records(Trait.PRODUCT, tpu="matmul conv")
