"""Checks the bounds of loads and stores as they were written, in a kernel whose own ops cannot tell.

A lowered access touches whole vregs, and so more memory than it uses. An access under a mask touches less than it
names. So a marker is put in the IR for each access that may be out of bounds, with the scalars that place it. The
marker is a `tpu.log`, which every pass keeps, and the executor runs its guard in its place.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxlib.mlir import ir

from smalti.executor.buffers import Buffer
from smalti.executor.meanings import memory
from smalti.executor.program import DYNAMIC, Op, Program
from smalti.executor.refs import Ref
from smalti.framework import Builder
from smalti.framework.values import like
from smalti.layout import OVERRUNS
from smalti.mosaic import OPS

if TYPE_CHECKING:
    from smalti.executor.kernel import Runnable
    from smalti.executor.machine import Machine

_RESHAPES = ("vector.shape_cast", "tpu.reshape")


@dataclasses.dataclass
class Guard:
    """Its marker's operands are the `leaves`, then the first and last index that a mask enables on each of `axes`."""

    access: Op
    root: Ref
    views: list[Op]
    constants: dict[int, Any]
    leaves: list[int]
    axes: list[int]

    def __call__(self, machine: "Machine", marker: Op, *given: Any) -> None:
        values, ref = self.constants | dict(zip(self.leaves, given, strict=False)), self.root
        for view in self.views:
            ref = view.rule(machine.xp, view, ref, *(values[number] for number in view.operands[1:]))
        part = memory.accessed(self.access, ref, [values[number] for number in _indices(self.access)])
        ends = [end.astype("int32") for end in given[len(self.leaves) :]]
        for axis, first, last in zip(self.axes, ends[::2], ends[1::2], strict=True):
            part = part.narrowed(axis, first, (last >= first) * (last - first + 1))
        if not machine.forgives(self.access.name in memory.STORES):
            machine.check_bounds(self.access, part, part.doubts())


def _ref_of(access: Op) -> int:
    return OPS[access.name].ref


def _indices(access: Op) -> list[int]:
    return access.operands[_ref_of(access) + 1 :][: len(access.operand_types[_ref_of(access)].shape)]


class _Mask(NamedTuple):
    value: int
    before: ir.Operation
    """Where it is known."""


class _Masks:
    """Finds the mask of an access. Where the op takes none, Pallas spells it as a select."""

    def __init__(self, program: Program, kernel: "Runnable") -> None:
        self.decoder, self.name = program.decoder, kernel.survey.name
        self.makers = {number: op for op in kernel.body.walk() for number in op.results}
        self.users: dict[int, list[Op | None]] = collections.defaultdict(list)
        for op in kernel.body.walk():
            for number in op.operands:
                self.users[number].append(op)
            for number in (number for block in op.blocks for number in block.yields):
                self.users[number].append(None)
        self.kept: set[Op] = set()
        """The loads that only keep what a store's mask leaves."""

    def of(self, access: Op) -> _Mask | None:
        if rest := access.operands[_ref_of(access) + 1 + len(_indices(access)) :]:
            return _Mask(rest[0], self.decoder.operations[access])
        if access.name in memory.LOADS:
            select = self.only_user(access)
            if select and self.is_select(select) and self.origin(select.operands[1]) is access:
                return _Mask(select.operands[0], self.decoder.values[select.results[0]].owner.operation)
        elif (select := self.origin(access.operands[0])) and self.is_select(select):
            old = self.origin(select.operands[2])
            if old and old.name in memory.LOADS and self.place(old) == self.place(access):
                self.kept |= {old} if self.only_user(old) is select and self.only_user(select) is access else set()
                return _Mask(select.operands[0], self.decoder.operations[access])
        return None

    def place(self, access: Op) -> list[Any]:
        strides = [step for step in access.get("strides", ()) if step != 1]
        return [strides, *map(self.name, (access.operands[_ref_of(access)], *_indices(access)))]

    def is_select(self, op: Op) -> bool:
        return op.name == "arith.select" and bool(op.operand_types[0].shape) and len(set(op.operands)) == 3

    def keeps_axes(self, op: Op) -> bool:
        return op.name in _RESHAPES and _long(op.type.shape) == _long(op.operand_types[0].shape)

    def origin(self, value: int) -> Op | None:
        op = self.makers.get(value)
        return self.origin(op.operands[0]) if op and self.keeps_axes(op) else op

    def only_user(self, op: Op) -> Op | None:
        user, *others = self.users[op.results[0]] or [None]
        return None if others else self.only_user(user) if user and self.keeps_axes(user) else user


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def insert_guards(program: Program, kernel: "Runnable", lowers: bool, checks: bool) -> dict[str, Guard]:
    """Changes the module that `kernel` was read from, if it needs guards. Returns each by its marker's tag.

    Without `checks`, a kernel that has turned its bounds checks off needs none.
    """
    doubtful = {
        op: part for op, part in kernel.survey.doubtful.items() if op.operand_types[_ref_of(op)].space != "smem"
    }
    if not doubtful:
        return {}
    finder = _Masks(program, kernel)
    masks = {op: mask for op in doubtful if (mask := finder.of(op))}
    if not masks and not lowers:
        return {}
    is_unchecked = not kernel.signature.checks_bounds
    if masks or is_unchecked or any(reach.cannot_fit for part in doubtful.values() if part for reach in part.doubts()):
        program.entry.attributes[OVERRUNS] = ir.UnitAttr.get(program.entry.context)
    if is_unchecked and not checks:
        return {}
    guards, decoder = dict[str, Guard](), program.decoder
    for access, part in doubtful.items():
        if access in finder.kept or not (guard := _guard(kernel, access)):
            continue
        mask, tag = masks.get(access), f"smalti bounds {len(guards)}"
        with access.location.context, access.location:
            b = Builder(mask.before if mask else decoder.operations[access])
            operands = [decoder.values[number] for number in guard.leaves]
            for axis, mask_axis in _masked_axes(access, part, kernel.types[mask.value].shape) if mask else ():
                guard.axes.append(axis)
                operands += _enabled_range(b, decoder.values[mask.value], mask_axis)  # type: ignore[union-attr]
            b.create("tpu.log", [], operands, {"tag": ir.StringAttr.get(tag)})
        guards[tag] = guard
    return guards


def mark_masked_loads(program: Program, kernel: "Runnable") -> None:
    """Sets the `mask` of each load of a vector that has one, if the mask is known by the time of the load."""
    finder = _Masks(program, kernel)
    for op in kernel.body.walk():
        if op.name in memory.LOADS and op.type.shape and (mask := finder.of(op)):
            is_known = mask.value < op.results[0] or kernel.constants[mask.value] is not None
            op.mask = mask.value if is_known else None


def _guard(kernel: "Runnable", access: Op) -> Guard | None:
    root, views, survey = access.operands[_ref_of(access)], list[Op](), kernel.survey
    while (op := survey.makers.get(root)) and op.pure and op.operand_types[0].space:
        root, views = op.operands[0], [op, *views]
    if DYNAMIC in kernel.types[root].shape:
        return None  # The lowering refuses it.
    ref = survey.fact(root) or Buffer(kernel.roots[root][0].name, kernel.types[root], access.location).ref
    needed = dict.fromkeys([*(number for view in views for number in view.operands[1:]), *_indices(access)])
    constants = {number: kernel.constants[number] for number in needed if kernel.constants[number] is not None}
    return Guard(access, ref, views, constants, [number for number in needed if number not in constants], [])


def _masked_axes(access: Op, part: Ref | None, mask: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of a ref's axis and the mask's: those along which it may stick out, and at least one."""
    rank, shape = len(_indices(access)), (access.types or access.operand_types)[0].shape
    own = [axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1]
    pairs = list(zip(own, (axis for axis, size in enumerate(mask) if size != 1), strict=True)) or [(rank - 1, 0)]
    doubted = {reach.axis for reach in part.doubts()} if part else None
    return [pair for pair in pairs if not part or part.axes[pair[0]] in (doubted or ())] or pairs[:1]


def _enabled_range(b: Builder, mask: ir.Value, axis: int) -> list[ir.Value]:
    """The first and the last index along the axis at which the mask holds. If it never does, the last comes first."""
    shape = mask.type.shape
    index, ends = b.iota(shape, axis), []
    for kind, absent in (("minsi", shape[axis]), ("maxsi", -1)):
        chosen, start = b.reshape(b.select(mask, index, absent), [1, *shape]), like(index, "i32", [1])
        ends.append(b.scalar(b.reduce(kind, chosen, b.constant(start, absent), range(1, len(shape) + 1))))
    return ends
