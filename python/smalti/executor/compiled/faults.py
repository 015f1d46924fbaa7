"""Stops a compiled kernel at its first fault, or when it is interrupted.

A small record goes through every loop and branch. It says which check failed first, with what values and at which
point of the grid. The host hears of it once, as the kernel ends, and only if it is not empty.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.mlir import ir

from smalti.compat.callbacks import call_host
from smalti.executor.arrays import Array, is_known
from smalti.executor.buffers import KernelBuffer
from smalti.executor.errors import KernelError, send
from smalti.executor.machine import BaseMachine
from smalti.executor.program import ArrayType
from smalti.executor.watch import Watch

_POLL_SECONDS = 0.05
_INTERRUPTED = -1
_WORD = jax.ShapeDtypeStruct((), np.int32)


class _CheckSite(NamedTuple):
    """Describes one check in the traced program."""

    kind: str
    location: ir.Location
    buffer: str | None
    describe: Callable[..., str]
    values: list[int | None]
    """The numbers for its message, with None for each that is only known from the record."""


class FaultRecord:
    """Traces the checks of a kernel, and the record of the first that fails."""

    def __init__(self, machine: BaseMachine, watch: Callable[[], Watch], devices: int) -> None:
        kernel, self.machine, self.watch, self.devices = machine.kernel, machine, watch, devices
        self.width = max([3, *(len(blocked.shape) for blocked in kernel.blocked_operands)])
        self.record = KernelBuffer("the faults", ArrayType(np.dtype(np.int32)), kernel.location)
        """Holds the number of the failed check, counted from one, then its values, and then the grid point."""
        self.clock = KernelBuffer("the clock", ArrayType(np.dtype(np.float32)), kernel.location)
        """About how many seconds have passed since the last poll."""
        machine.memory[self.record] = np.zeros(1 + self.width + len(kernel.grid), np.int32)
        machine.memory[self.clock] = np.float32(0)
        self._sites: list[_CheckSite] = []
        self._pending: list[tuple[Array, list[Array]]] = []

    def expect(
        self,
        holds: Array,
        kind: str,
        at: ir.Location,
        buffer: str | None,
        describe: Callable[..., str],
        *values: Array,
    ) -> None:
        """Queues a check, as `BaseMachine.expect` describes it, unless it is known to hold."""
        if is_known(holds) and holds:
            return
        known = [int(value) if is_known(value) else None for value in values]
        self._sites.append(_CheckSite(kind, at, buffer, describe, known))
        traced = [value for value in values if not is_known(value)]
        unused = [None] * (self.width - len(traced))
        self._pending.append((holds, [np.int32(len(self._sites)), *traced, *unused, *self.machine.point]))

    def flush(self) -> None:
        """Enters the queued checks in the record. It must be called before a loop or a branch carries memory."""
        if not self._pending:
            return
        fields: list[Array] = [np.int32(0), *[None] * (len(self._pending[0][1]) - 1)]
        for holds, found in reversed(self._pending):
            for k, new in enumerate(found):
                if new is not None and new is not fields[k]:
                    new = lax.convert_element_type(new, np.int32) if new.dtype != np.int32 else new
                    fields[k] = new if fields[k] is None else lax.select(holds, fields[k], new)
        self._pending.clear()
        memory, fields = self.machine.memory, [np.int32(0) if field is None else field for field in fields]
        is_first = (fields[0] != 0) & self.are_none()
        memory[self.record] = lax.select(is_first, jnp.stack(fields), memory[self.record])

    def are_none(self) -> Array:
        """Returns whether no check has failed so far."""
        return self.machine.memory[self.record][0] == 0

    def poll(self, seconds: float) -> None:
        """Asks the host now and then whether to stop. A long loop calls it with the `seconds` of each iteration."""
        memory, watch = self.machine.memory, self.watch()
        watch.polls = watch.calls_host = True

        def ask(record: Array, clock: Array) -> tuple[Array, Array]:
            (stops,) = call_host(lambda: [np.int32(watch.interrupted)], [_WORD], has_side_effect=True)
            return lax.select(stops != 0, jnp.full_like(record, _INTERRUPTED), record), np.float32(0)

        clock = memory[self.clock] + np.float32(max(seconds, 1e-7))
        found = lax.cond(clock > _POLL_SECONDS, ask, lambda *same: same, memory[self.record], clock)
        memory[self.record], memory[self.clock] = found

    def report(self) -> None:
        """Traces the call that raises the recorded fault on the host, if there is one."""
        self.flush()
        if not self._sites:
            return
        sites, width, several, watch = self._sites, self.width, self.devices > 1, self.watch()
        watch.calls_host = True

        def fail(record: np.ndarray, device: np.ndarray) -> Sequence[np.ndarray]:
            number, *fields = record.tolist()
            site, found = sites[number - 1], iter(fields)
            message = site.describe(*(next(found) if value is None else value for value in site.values))
            error = KernelError(
                site.kind,
                message,
                site.location,
                buffer=site.buffer,
                grid_point=tuple(fields[width:]),
                device=int(device) if several else None,
            )
            watch.deliver(send(error))
            return [device]

        def call(record: Array, device: Array) -> Array:
            return call_host(fail, [_WORD], record, device, has_side_effect=True)[0]

        record = self.machine.memory[self.record]
        lax.cond(record[0] > 0, call, lambda record, device: device, record, self.machine.device)
