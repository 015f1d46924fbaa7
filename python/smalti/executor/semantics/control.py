"""Defines control flow, the queries for a kernel's position in the grid, and prints."""

import re
from collections.abc import Sequence

import numpy as np

from smalti.executor.arrays import Array
from smalti.executor.machine import BaseMachine
from smalti.executor.program import DecodedOp
from smalti.executor.refs import RefView
from smalti.executor.tables import EFFECTS
from smalti.mosaic import Trait, ops_with


def _results(values: Sequence[Array]) -> Array | Sequence[Array]:
    return values[0] if len(values) == 1 else values


@EFFECTS.register(*ops_with(Trait.HINT))
def ignore(machine: BaseMachine, op: DecodedOp, *operands: Array) -> None:
    pass


@EFFECTS.register("tpu.region", "tpu.trace", "scf.execute_region", "func.call")
def region(machine: BaseMachine, op: DecodedOp, *arguments: Array) -> Array | Sequence[Array]:
    return _results(machine.run(op.blocks[0], arguments))


@EFFECTS.register("scf.if")
def branch(machine: BaseMachine, op: DecodedOp, condition: Array) -> Array | Sequence[Array]:
    otherwise = op.blocks[1] if len(op.blocks) > 1 else None
    return _results(machine.switch(op, condition.astype(np.int32), [otherwise, op.blocks[0]]))


@EFFECTS.register("scf.index_switch")
def index_switch(machine: BaseMachine, op: DecodedOp, index: Array) -> Array | Sequence[Array]:
    """Runs the region of the case that matches, or else the default, which is the first region."""
    chosen = sum(((index == case).astype(np.int32) * (k + 1) for k, case in enumerate(op["cases"])), np.int32(0))
    return _results(machine.switch(op, chosen, op.blocks))


@EFFECTS.register("scf.for")
def for_loop(
    machine: BaseMachine, op: DecodedOp, start: Array, stop: Array, step: Array, *initial: Array
) -> Array | Sequence[Array]:
    machine.expect(step > 0, "deadlock", op.location, None, "the loop's step is {}, and must be positive".format, step)
    return _results(machine.count_loop(op, start, stop, step, initial))


@EFFECTS.register("scf.while")
def while_loop(machine: BaseMachine, op: DecodedOp, *initial: Array) -> Array | Sequence[Array]:
    return _results(machine.while_loop(op, initial))


@EFFECTS.register("tpu.iteration_bound")
def iteration_bound(machine: BaseMachine, op: DecodedOp) -> Array:
    return machine.grid[op["dim"]]


@EFFECTS.register("tpu.device_id")
def device_id(machine: BaseMachine, op: DecodedOp) -> Array:
    return machine.device


@EFFECTS.register("tpu.core_id")
def core_id(machine: BaseMachine, op: DecodedOp) -> Array:
    return machine.core


@EFFECTS.register("tpu.assume_multiple")
def assume_multiple(machine: BaseMachine, op: DecodedOp, value: Array) -> Array:
    machine.assume_multiple(op, value)
    return value


@EFFECTS.register("cf.assert")
def check(machine: BaseMachine, op: DecodedOp, condition: Array) -> None:
    machine.require(op, condition)


@EFFECTS.register("tpu.log")
def log(machine: BaseMachine, op: DecodedOp, *values: Array) -> None:
    """Prints values. A formatted tag refers to them as `$s0`, `$u1` or `$f2`: signed, unsigned or float."""

    def text(*known: np.ndarray) -> str:
        def field(match: re.Match[str]) -> str:
            value = np.asarray(known[int(match[2])])
            return str(value.view(np.uint32) if match[1] == "u" else value)

        if op.get("formatted"):
            return re.sub(r"\$([suf]?)(\d+)", field, op["tag"])
        return " ".join([op["tag"], *map(str, known)])

    machine.print(text, values)


@EFFECTS.register("tpu.log_buffer")
def log_buffer(machine: BaseMachine, op: DecodedOp, ref: RefView) -> None:
    part = ref.part([0] * len(ref.axes), op["shape"])
    value = machine.xp.from_bits(machine.read(op, part), op.operand_types[0].dtype)
    machine.print(lambda known: f"{op['tag']}{np.asarray(known)}", [value])
