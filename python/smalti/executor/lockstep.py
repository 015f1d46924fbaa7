"""Runs all iterations of a SparseCore's inner loop at once, if that gives what running them in order gives.

A subcore's vectors are so short that NumPy's time goes to its calls. So each op runs once, with a leading axis for the
iterations on each value that differs between them. That needs a straight-line body whose accesses step evenly through
their refs, as in `out[pl.ds(i, 16)] = f(x[pl.ds(i, 16)])`. Nothing is stored until all of that is known to hold.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from smalti.executor.accesses import LOADS, STORES, accessed
from smalti.executor.arrays import NUMPY, Array
from smalti.executor.indexed import addresses
from smalti.executor.kernel import apply_rule
from smalti.executor.machine import BaseMachine
from smalti.executor.program import ArrayType, DecodedOp
from smalti.executor.refs import RefView
from smalti.mosaic import OPS, Trait, ops_with, ops_with_any

_TRIPS = range(3, 1 << 16)
"""The trip counts at which it saves time, and its arrays stay small."""
_ELEMENTWISE = ops_with_any(Trait.ELEMENTWISE, Trait.INDEX_CAST)
_MOVEMENTS, _BITCASTS = ops_with(Trait.MOVEMENT), ops_with(Trait.BITCAST)
_NEEDS_CHECKS = ops_with_any(Trait.INTEGER_DIVISION, Trait.GATHER)
"""The checked mode looks at their operands."""


class _NotApplicable(Exception):
    """The loop has to run in order."""


class _Access(NamedTuple):
    """What one load or store touches in all iterations. They line up along `axis`, or coincide if it is None."""

    op: DecodedOp
    region: RefView
    axis: int | None
    stored: Array = None


def run_in_lockstep(machine: BaseMachine, loop: DecodedOp, indices: range, is_defined: Callable[..., bool]) -> bool:
    """Runs an `scf.for` and returns True, or changes no memory and returns False.

    `is_defined` says whether the values that it is given, and all that the machine has read so far, are defined.
    """
    (body,) = loop.blocks
    if loop.results or len(indices) not in _TRIPS or not all(map(_is_supported, body.ops)):
        return False
    run = _Lockstep(machine, len(indices), body.arguments[0])
    machine.values[body.arguments[0]] = np.array(indices, loop.operand_types[0].dtype)
    try:
        for op in body.ops:
            operands = [machine.values[number] for number in op.operands]
            if not is_defined(*operands):
                return False
            run.apply(op, operands)
    except _NotApplicable:
        return False
    if not is_defined() or not _are_independent(run.accesses):
        return False
    for access in run.accesses:
        if access.stored is not None:
            machine.write(access.op, access.region, access.stored)
    return True


def _is_supported(op: DecodedOp) -> bool:
    if op.pure:
        return len(op.results) == 1 and op.name not in _NEEDS_CHECKS
    if op.name not in LOADS and op.name not in STORES:
        return False
    at = OPS[op.name].ref
    has_mask = len(op.operands) > at + 1 + len(op.operand_types[at].shape)
    return not has_mask and not op.get("add") and set(op.get("strides", ())) <= {1}


class _Lockstep:
    """Computes the values of a loop's body, and collects its accesses."""

    def __init__(self, machine: BaseMachine, trips: int, index: int) -> None:
        self.machine, self.trips, self.varying = machine, trips, {index}
        self.accesses: list[_Access] = []

    def apply(self, op: DecodedOp, operands: list[Array]) -> None:
        varies = [number in self.varying for number in op.operands]
        if op.name in STORES:
            return self._store(op, operands, varies)
        if op.name in LOADS:
            result = self._load(op, operands, varies)
        else:
            result = self._compute(op, operands, varies) if any(varies) else apply_rule(op, NUMPY, operands)
        self.machine.values[op.results[0]] = result
        if any(varies):
            self.varying.add(op.results[0])

    def _compute(self, op: DecodedOp, operands: list[Array], varies: Sequence[bool]) -> Array:
        type, source = op.type, op.operand_types[0]
        if type.space:
            raise _NotApplicable
        if op.name in _BITCASTS and (type.shape, type.bits) == (source.shape, source.bits):
            return NUMPY.from_bits(NUMPY.to_bits(operands[0]), type.dtype)
        if op.name in _ELEMENTWISE:  # A `select` of vectors can have a scalar condition.
            rank = len(type.shape) + 1
            aligned = [
                x.reshape(x.shape + (1,) * (rank - x.ndim)) if own else x
                for x, own in zip(operands, varies, strict=True)
            ]
            return np.broadcast_to(apply_rule(op, NUMPY, aligned), (self.trips, *type.shape))
        stacks = [
            x if own else np.broadcast_to(x, (self.trips, *np.shape(x)))
            for x, own in zip(operands, varies, strict=True)
        ]
        if op.name in _MOVEMENTS and len(operands[: OPS[op.name].data]) == len(operands):
            return np.concatenate([x.reshape(self.trips, -1) for x in stacks], 1)[:, _sources(op)]
        return np.stack([apply_rule(op, NUMPY, each) for each in zip(*stacks, strict=True)])

    def _access(self, op: DecodedOp, ref: RefView, indices: list[Array], varies: Sequence[bool]) -> _Access:
        """Returns the box that an access fills in all iterations, if each of them starts where the last one ends."""
        region = accessed(op, ref, [x[0] if own else x for x, own in zip(indices, varies, strict=True)])
        axis = varies.index(True) if any(varies) else None
        if axis is not None:
            if sum(varies) > 1 or (np.diff(indices[axis]) != region.shape[axis]).any():
                raise _NotApplicable
            region = region.narrowed(axis, 0, self.trips * region.shape[axis])
        if region.unproven_ranges():
            raise _NotApplicable
        return _Access(op, region, axis)

    def _load(self, op: DecodedOp, operands: list[Array], varies: Sequence[bool]) -> Array:
        access = self._access(op, operands[0], operands[1:], varies[1:])
        self.accesses.append(access)
        bits, shape = self.machine.read(op, access.region), op.type.shape
        if access.axis is not None:
            bits = np.moveaxis(bits.reshape(self._split(access)), access.axis, 0)
            shape = self.trips, *shape
        return NUMPY.from_bits(bits.reshape(shape), op.type.dtype)

    def _store(self, op: DecodedOp, operands: list[Array], varies: Sequence[bool]) -> None:
        x, ref, *indices = operands
        access = self._access(op, ref, indices, varies[2:])
        if access.axis is None:
            raise _NotApplicable
        each = self._split(access)
        del each[access.axis]
        bits = np.broadcast_to(NUMPY.to_bits(x).reshape(-1, *each), (self.trips, *each))
        self.accesses.append(access._replace(stored=np.moveaxis(bits, 0, access.axis).reshape(access.region.shape)))

    def _split(self, access: _Access) -> list[int]:
        """Returns the shape of an access's region, with an axis for the iterations before the one that they share."""
        shape = list(access.region.shape)
        assert access.axis is not None
        shape[access.axis : access.axis + 1] = self.trips, shape[access.axis] // self.trips
        return shape


def _sources(op: DecodedOp) -> Array:
    """Returns where a movement takes each element from, counted through all its operands. It moves indices to see."""
    if op.sources is None:
        ends = np.cumsum([math.prod(type.shape) for type in op.operand_types])
        parts = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
        numbered = [part.reshape(type.shape) for part, type in zip(parts, op.operand_types, strict=True)]
        of_integers = dataclasses.replace(op, types=[ArrayType(np.dtype(np.int32), op.type.shape)])
        op.sources = np.asarray(apply_rule(of_integers, NUMPY, numbered))
    return op.sources.reshape(op.type.shape)


def _are_independent(accesses: Sequence[_Access]) -> bool:
    """Returns whether nothing else touches what a store writes, but for earlier loads of the same by each iteration."""
    written = {access.region.buffer for access in accesses if access.stored is not None}
    for buffer in written:
        taken = np.zeros(math.prod(buffer.stored_shape), bool)
        loads = list[tuple[_Access, Array]]()
        for access in (each for each in accesses if each.region.buffer is buffer):
            own = addresses(access.region)
            if taken[own].any():
                return False
            if access.stored is None:
                loads.append((access, own))
                continue
            taken[own] = True
            loads = [
                (load, read) for load, read in loads if not (_is_alike(load, access) and np.array_equal(read, own))
            ]
        if any(taken[read].any() for _, read in loads):
            return False
    return True


def _is_alike(a: _Access, b: _Access) -> bool:
    return (a.axis, a.region.shape) == (b.axis, b.region.shape)
