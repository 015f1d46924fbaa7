"""How a compiled kernel stops: at its first fault, or when it is interrupted.

A small record goes through every loop and branch. It says which check failed first, with what values and at which
point of the grid. The host hears of it once, as the kernel ends, and only if it is not empty.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.mlir import ir

from smalti.compat.callbacks import call_host
from smalti.executor.arrays import Array, is_known
from smalti.executor.buffers import Buffer
from smalti.executor.errors import KernelError, send
from smalti.executor.program import Type
from smalti.executor.watch import Watch

if TYPE_CHECKING:
    from smalti.executor.compiled.machine import TracingMachine

_POLL_SECONDS = 0.05
_INTERRUPTED = -1
_WORD = jax.ShapeDtypeStruct((), np.int32)


class _Site(NamedTuple):
    kind: str
    location: ir.Location
    buffer: str | None
    describe: Callable[..., str]
    values: list[int | None]
    """None for each that is in the record."""


class Faults:
    def __init__(self, machine: "TracingMachine", watch: Callable[[], Watch], devices: int) -> None:
        kernel, self.machine, self.watch, self.devices = machine.kernel, machine, watch, devices
        self.width = max([3, *(len(window.shape) for window in kernel.windows)])
        self.record = Buffer("the faults", Type(np.dtype(np.int32)), kernel.location)
        """The number of the site, from one; its values; the grid point."""
        self.clock = Buffer("the clock", Type(np.dtype(np.float32)), kernel.location)
        """About how many seconds have passed since the last poll."""
        machine.memory[self.record] = np.zeros(1 + self.width + len(kernel.grid), np.int32)
        machine.memory[self.clock] = np.float32(0)
        self._sites: list[_Site] = []
        self._pending: list[tuple[Array, list[Any]]] = []

    def expect(
        self,
        holds: Array,
        kind: str,
        at: ir.Location,
        buffer: Buffer | None,
        describe: Callable[..., str],
        *values: Any,
    ) -> None:
        if is_known(holds) and holds:
            return
        known = [int(value) if is_known(value) else None for value in values]
        self._sites.append(_Site(kind, at, buffer.name if buffer else None, describe, known))
        traced = [value for value in values if not is_known(value)]
        unused = [None] * (self.width - len(traced))
        self._pending.append((holds, [np.int32(len(self._sites)), *traced, *unused, *self.machine.point]))

    def flush(self) -> None:
        """Enters the checks that have been made since the last time. To be called before memory is carried."""
        if not self._pending:
            return
        fields: list[Any] = [np.int32(0), *[None] * (len(self._pending[0][1]) - 1)]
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
        return self.machine.memory[self.record][0] == 0

    def poll(self, seconds: float) -> None:
        """Called on each trip of a loop that may run for long, with about how long a trip takes."""
        memory, watch = self.machine.memory, self.watch()
        watch.polls = watch.calls_host = True

        def ask(record: Array, clock: Array) -> tuple[Array, Array]:
            (stops,) = call_host(lambda: [np.int32(watch.interrupted)], [_WORD], has_side_effect=True)
            return lax.select(stops != 0, jnp.full_like(record, _INTERRUPTED), record), np.float32(0)

        clock = memory[self.clock] + np.float32(max(seconds, 1e-7))
        found = lax.cond(clock > _POLL_SECONDS, ask, lambda *same: same, memory[self.record], clock)
        memory[self.record], memory[self.clock] = found

    def report(self) -> None:
        self.flush()
        if not self._sites:
            return
        sites, width, several, watch = self._sites, self.width, self.devices > 1, self.watch()
        watch.calls_host = True

        def fail(record: np.ndarray, device: np.ndarray) -> Sequence[np.ndarray]:
            number, *fields = record.tolist()
            site, found = sites[number - 1], iter(fields)
            message = site.describe(*(next(found) if value is None else value for value in site.values))
            place: dict[str, Any] = {"grid_point": tuple(fields[width:]), "device": int(device) if several else None}
            watch.deliver(send(KernelError(site.kind, message, site.location, buffer=site.buffer, **place)))
            return [device]

        def call(record: Array, device: Array) -> Array:
            return call_host(fail, [_WORD], record, device, has_side_effect=True)[0]

        record = self.machine.memory[self.record]
        lax.cond(record[0] > 0, call, lambda record, device: device, record, self.machine.device)
