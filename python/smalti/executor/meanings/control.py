"""Control flow, a kernel's place in the grid, and prints."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from smalti.executor.arrays import Array
from smalti.executor.meanings.table import EFFECTS
from smalti.executor.program import Op
from smalti.executor.refs import Ref

if TYPE_CHECKING:
    from smalti.executor.machine import Machine

IGNORED = ("tpu.trace_start", "tpu.trace_stop", "tpu.trace_value", "tpu.delay", "tpu.request_p_state")


def _results(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else values


@EFFECTS.register(*IGNORED)
def ignore(machine: "Machine", op: Op, *operands: Any) -> None:
    pass


@EFFECTS.register("tpu.region", "tpu.trace", "scf.execute_region", "func.call")
def region(machine: "Machine", op: Op, *arguments: Any) -> Any:
    return _results(machine.run(op.blocks[0], arguments))


@EFFECTS.register("scf.if")
def branch(machine: "Machine", op: Op, condition: Array) -> Any:
    otherwise = op.blocks[1] if len(op.blocks) > 1 else None
    return _results(machine.switch(op, condition.astype(np.int32), [otherwise, op.blocks[0]]))


@EFFECTS.register("scf.index_switch")
def index_switch(machine: "Machine", op: Op, index: Array) -> Any:
    """The default is the first region."""
    chosen = sum(((index == case).astype(np.int32) * (k + 1) for k, case in enumerate(op["cases"])), np.int32(0))
    return _results(machine.switch(op, chosen, op.blocks))


@EFFECTS.register("scf.for")
def for_loop(machine: "Machine", op: Op, start: Array, stop: Array, step: Array, *initial: Array) -> Any:
    machine.expect(step > 0, "deadlock", op.location, None, "the loop's step is {}, and must be positive".format, step)
    return _results(machine.count_loop(op, start, stop, step, initial))


@EFFECTS.register("scf.while")
def while_loop(machine: "Machine", op: Op, *initial: Array) -> Any:
    return _results(machine.while_loop(op, initial))


@EFFECTS.register("tpu.iteration_bound")
def iteration_bound(machine: "Machine", op: Op) -> Array:
    return machine.grid[op["dim"]]


@EFFECTS.register("tpu.device_id")
def device_id(machine: "Machine", op: Op) -> Array:
    return machine.device


@EFFECTS.register("tpu.core_id")
def core_id(machine: "Machine", op: Op) -> Array:
    return machine.core


@EFFECTS.register("tpu.assume_multiple")
def assume_multiple(machine: "Machine", op: Op, value: Array) -> Array:
    machine.assume_multiple(op, value)
    return value


@EFFECTS.register("cf.assert")
def check(machine: "Machine", op: Op, condition: Array) -> None:
    machine.require(op, condition)


@EFFECTS.register("tpu.log")
def log(machine: "Machine", op: Op, *values: Array) -> None:
    """A formatted tag refers to its inputs as `$s0`, `$u1` or `$f2`: signed, unsigned or float."""

    def text(*known: np.ndarray) -> str:
        def field(match: re.Match[str]) -> str:
            value = np.asarray(known[int(match[2])])
            return str(value.view(np.uint32) if match[1] == "u" else value)

        if op.get("formatted"):
            return re.sub(r"\$([suf]?)(\d+)", field, op["tag"])
        return " ".join([op["tag"], *map(str, known)])

    machine.print(text, values)


@EFFECTS.register("tpu.log_buffer")
def log_buffer(machine: "Machine", op: Op, ref: Ref) -> None:
    part = ref.part([0] * len(ref.axes), op["shape"])
    value = machine.xp.from_bits(machine.read(op, part), op.operand_types[0].dtype)
    machine.print(lambda known: f"{op['tag']}{np.asarray(known)}", [value])
