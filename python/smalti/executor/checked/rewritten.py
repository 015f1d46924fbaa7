"""The checks on a kernel after its pipeline: that no pass has added a race, or a store that is out of bounds.

A store is judged at once, by the elements that its mask enables. A load cannot be: rewrites and the lowering load whole
vregs and windows, and discard a part. So a first run only records the loads that race with a write. If there are any, a
second run marks the bits in question as undefined, and reports those that have an effect.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.arrays import Array, unsigned
from smalti.executor.buffers import Buffer
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.checked.races import Access, History
from smalti.executor.checked.shadows import SHADOW, Cause
from smalti.executor.checked.synchronization import SynchronizedMachine, describe_conflict
from smalti.executor.errors import KernelError, Note
from smalti.executor.meanings.memory import STORES
from smalti.executor.program import Op
from smalti.executor.refs import Region

RacingLoads = dict[tuple[int, int], list[tuple[Access, Access]]]
"""Pairs of a load and a write that races with it, by the load's core and its place among that core's accesses."""

_ADDED = "the kernel as written is free of this fault, which the pipeline added"


def _is_load(access: Access) -> bool:
    return not access.writes and access.op.name != "tpu.enqueue_dma"


class RewrittenMachine(SynchronizedMachine):
    """Makes the first run, and fills `racing`."""

    def __init__(self, *arguments: Any, racing: RacingLoads, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.racing = racing
        guards = (self.kernel.guards or {}).values()
        self.may_stick_out = {guard.root.buffer.name for guard in guards if guard.axes and guard.access.name in STORES}
        """The buffers with a masked store that may stick out as written. Its guard checks it."""

    def fault(
        self, kind: str, message: str, at: ir.Location, buffer: Buffer | None = None, notes: Iterable[Note] = ()
    ) -> KernelError:
        return super().fault(kind, f"{_ADDED}: {message}", at, buffer, notes)

    def admit(self, op: Op, region: Region, writes: bool) -> bool:
        """Without bounds checks, a store is left to `access`, which knows its mask."""
        if op.name != "tpu.enqueue_dma" and not self.kernel.signature.checks_bounds:
            return not op.in_bounds and bool(region.doubts())
        return super().admit(op, region, writes)

    def access(self, op: Op, region: Region, writes: bool, mask: Array = None) -> bool:
        clip = super().access(op, region, writes, mask)
        if clip and writes and region.buffer.name not in self.may_stick_out:
            self.must_store_inside(op, region, mask)
        return clip

    def must_store_inside(self, op: Op, region: Region, mask: Array) -> None:
        """The padding of a buffer's last tile counts as inside, since nothing else can lie there."""
        buffer = region.buffer
        padded = dataclasses.replace(buffer, overrun=buffer.type.space != "smem")
        outside = region.read(SHADOW, np.zeros(padded.stored_shape, unsigned(buffer.bits)), clip=True)
        if (outside if mask is None else outside & mask).any():
            message = f"'{op.name}' is out of bounds in {buffer.name}: {region.doubts()[0]}"
            self.flag(self.fault("out-of-bounds", message, op.location, buffer))

    def must_be_ordered(self, access: Access, history: History) -> None:
        for other in history.conflicts(access, self.clock):
            load, write = (other, access) if _is_load(other) else (access, other)
            if _is_load(load):
                self.racing.setdefault((load.core, load.serial), []).append((load, write))
            else:
                self.flag(self.conflict(access, other))


class RacingLoadsMachine(RewrittenMachine, CheckedMachine):
    """Makes the second run, which takes the same course as the first."""

    def must_be_ordered(self, access: Access, history: History) -> None:
        pass

    def load(self, op: Op, operands: list[Any]) -> Any:
        buffer, races = operands[0].buffer, self.racing.get((self.number, self.accesses + 1), [])
        shadow = self.shadows[buffer]
        for load, write in races:
            kind, what = describe_conflict(load, write)
            if self.follows(cause := Cause(kind, op, what, buffer)):
                self.shadows[buffer], self.causes[buffer] = self.shadows[buffer] | write.footprint, cause
        value = super().load(op, operands)
        self.shadows[buffer] = shadow
        self.causes.pop(buffer, None)
        return value
