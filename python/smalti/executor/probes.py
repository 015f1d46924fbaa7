"""Calls functions while a kernel runs on NumPy, just after chosen ops, so that they can look at its state."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

from smalti.executor.eager import EagerMachine
from smalti.executor.program import DecodedBlock, DecodedOp

Probe = Callable[[EagerMachine, DecodedOp], None]
"""Gets the machine and the op that has just run. The op's results are `machine.values[number]`."""

_Machine = TypeVar("_Machine", bound=EagerMachine)


def with_probes(machine: type[_Machine], probes: Mapping[DecodedOp, Probe]) -> type[_Machine]:
    """Returns a subclass of `machine` that calls each op's probe after every run of that op, on every core.

    This prints each scalar that a kernel loads:

        def show(machine, op):
            print(machine.device, machine.point, machine.values[op.results[0]])

        loads = {op: show for op in kernel.body.walk() if op.name == "memref.load"}
        Cluster(kernel, {0: operands}, with_probes(EagerMachine, loads)).run()

    The ops must come from `kernel.body`, which has neither dead ops nor those that give constants.
    """

    @functools.cache
    def pieces(block: DecodedBlock) -> list[list[DecodedOp]]:
        """Splits a block's ops after each one that has a probe."""
        ends = [index + 1 for index, op in enumerate(block.ops) if op in probes]
        return [block.ops[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]

    def execute(self: EagerMachine, block: DecodedBlock) -> None:
        *probed, rest = pieces(block)
        for ops in probed:
            self.apply(ops)
            probes[ops[-1]](self, ops[-1])
        self.apply(rest)

    return cast(type[_Machine], type(f"Probed{machine.__name__}", (machine,), {"execute": execute}))
