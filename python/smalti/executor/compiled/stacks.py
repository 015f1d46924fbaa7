"""Runs a batch of ops as one op, on values that are held as rows of a larger array: a stack."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.executor.arrays import NUMPY, Array, is_known
from smalti.executor.compiled.arrays import JAX
from smalti.executor.compiled.batching import OpBatch
from smalti.executor.frames import LANES
from smalti.executor.kernel import apply_rule, unsupported_form
from smalti.executor.machine import BaseMachine
from smalti.executor.program import DecodedOp
from smalti.executor.refs import VregRows
from smalti.executor.semantics.memory import first_row
from smalti.executor.semantics.vregs import from_words, roll_stack, to_words


@dataclasses.dataclass(slots=True, eq=False)
class StackMember:
    """Stands for `stack[index]`, without tracing that slice until it is needed."""

    stack: Array
    index: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype


def members(stack: Array) -> list[StackMember]:
    """Returns the rows of a stack."""
    return [StackMember(stack, index) for index in range(len(stack))]


def alone(value: Array) -> Array:
    """Returns a value as an array of its own. A splat is made anew at each use, so that no loop has to carry it.

    A small one stays a constant, as a mask of sublanes must.
    """
    if type(value) is StackMember:
        return lax.index_in_dim(value.stack, value.index, keepdims=False)
    if type(value) is np.ndarray and value.size >= LANES and not any(value.strides):
        return lax.broadcast(value[(0,) * value.ndim], value.shape)
    return value


def stacked(values: Sequence[Array]) -> Array:
    """Returns the values as one stack, taking only the rows that it needs from the stacks that hold them."""
    pieces: dict[int, tuple[Array, dict[int, Array]]] = {}
    places = []
    for value in values:
        if type(value) is StackMember:
            source = value.stack
        elif is_known(value):
            source = None  # All constants go into one NumPy stack.
        else:
            source = value
        taken = pieces.setdefault(id(source), (value, {}))[1]
        key = value.index if type(value) is StackMember else id(value)
        taken[key] = value
        places.append((id(source), key))
    parts, positions = [], dict[tuple[int, int], int]()
    for source, (first, taken) in pieces.items():
        keys: Sequence[int] = list(taken)
        if type(first) is StackMember:
            keys = range(min(keys), max(keys) + 1) if len(pieces) == 1 else sorted(keys)
            parts.append(JAX.take(first.stack, np.array(keys, np.int32), 0))
        else:
            parts.append(alone(first)[None] if len(keys) == 1 else np.stack(list(taken.values())))
        positions |= {(source, key): position for position, key in enumerate(keys, len(positions))}
    pool = parts[0] if len(parts) == 1 else lax.concatenate(parts, 0)
    return JAX.take(pool, np.array([positions[place] for place in places], np.int32), 0)


def run_batch(machine: BaseMachine, batch: OpBatch) -> None:
    """Traces a batch, and records its results in the machine."""
    op, values = batch.ops[0], machine.values
    try:
        if not batch.addresses:
            results = _run_one(machine, op) if len(batch.ops) == 1 else _run_many(values, batch.ops)
        else:
            results = _load(machine, batch) if op.results else _store(machine, batch)
    except NotImplementedError as error:
        raise unsupported_form(op, error) from None
    for number, result in zip((number for op in batch.ops for number in op.results), results, strict=True):
        values[number] = result


def _run_one(machine: BaseMachine, op: DecodedOp) -> Sequence[Array]:
    operands = [machine.values[number] for number in op.operands]
    if op.name == "tpu.roll_vectors":
        return [roll_stack(JAX, op, stacked(operands))]
    if op.pure and len(op.results) == 1 and not op.type.shape and all(map(is_known, operands)):
        return [apply_rule(op, NUMPY, operands)]
    result = apply_rule(op, JAX if op.pure else machine, operands if op.blocks else list(map(alone, operands)))
    if len(op.results) < 2:
        return [result] if op.results else []
    return members(result) if op.name == "tpu.unroll_vectors" else result


def _run_many(values: list[Array], ops: Sequence[DecodedOp]) -> Sequence[Array]:
    first, columns = ops[0], list(zip(*(op.operands for op in ops), strict=True))
    if first.name == "tpu.gather" and any(op["indices"] != first["indices"] for op in ops):
        axis, stack = first["dimension"] + 1, stacked([values[number] for number in columns[0]])
        table = np.array([op["indices"] for op in ops], np.int32)
        if axis > 1:
            return members(jax.vmap(lambda x, indices: JAX.take(x, indices, axis - 1))(stack, table))
        rows = (table + np.arange(len(ops), dtype=np.int32)[:, None] * stack.shape[1]).ravel()
        return members(JAX.take(stack.reshape(-1, *stack.shape[2:]), rows, 0).reshape(len(ops), *first.type.shape))
    axes = [None if len(set(column)) == 1 else 0 for column in columns]
    operands = [
        alone(values[column[0]]) if axis is None else stacked([values[number] for number in column])
        for column, axis in zip(columns, axes, strict=True)
    ]
    if 0 not in axes:
        return [first.rule(JAX, first, *operands)] * len(ops)
    return members(jax.vmap(lambda *each: first.rule(JAX, first, *each), tuple(axes))(*operands))


def _rows(machine: BaseMachine, batch: OpBatch, offsets: np.ndarray) -> VregRows:
    ref, base = batch.addresses[0][:2]
    memref = machine.values[ref]
    indices = [0] * len(memref.axes) if base is None else [*[0] * (len(memref.axes) - 2), machine.values[base], 0]
    return VregRows(memref.buffer, first_row(memref, indices), offsets)


def _load(machine: BaseMachine, batch: OpBatch) -> Sequence[Array]:
    op = batch.ops[0]
    enabled = np.zeros((len(batch.ops), op.sublanes, 1), bool)
    table = np.full(enabled.shape[:2], min(address.rows.min(initial=1 << 30) for address in batch.addresses), np.int32)
    for index, address in enumerate(batch.addresses):
        enabled[index, address.enabled], table[index, address.enabled] = True, address.rows
    words = machine.read(op, _rows(machine, batch, table.ravel())).reshape(*table.shape, LANES)
    if not enabled.all():
        words = jnp.where(enabled, words, JAX.poison_bits((op.sublanes, LANES), 32))
    return members(from_words(JAX, words, op.type))


def _store(machine: BaseMachine, batch: OpBatch) -> Sequence[Array]:
    values, op = machine.values, batch.ops[0]
    chosen = np.concatenate([index * op.sublanes + address.enabled for index, address in enumerate(batch.addresses)])
    rows = np.concatenate([address.rows for address in batch.addresses])
    order = np.argsort(rows)

    def in_order(vregs: Sequence[Array]) -> Array:
        stack = stacked(vregs)
        return JAX.take(stack.reshape(-1, *stack.shape[2:]), chosen[order], 0)

    whole = np.broadcast_to(True, (op.sublanes, LANES))
    masks = [values[each.operands[-1]] if each.operand_types[-1].shape[1:] == (LANES,) else whole for each in batch.ops]
    mask = None if all(mask is whole for mask in masks) else jnp.where(in_order(masks), ~np.uint32(0), np.uint32(0))
    words = to_words(JAX, in_order([values[each.operands[0]] for each in batch.ops]))
    machine.write(op, _rows(machine, batch, rows[order]), words, mask)
    return ()
