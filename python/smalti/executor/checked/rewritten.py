"""Checks a kernel after its pipeline, for a race or an out-of-bounds store that a pass has added.

A store is checked at once, on the elements that its mask enables. A load cannot be: rewrites and the lowering load
whole vregs and tiles, and discard a part. So a first run only records the loads that race with a write. If there are
any, a second run marks the bits in question as undefined, and reports those that have an effect.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jaxlib.mlir import ir

from smalti.executor.accesses import STORES
from smalti.executor.arrays import Array, unsigned
from smalti.executor.buffers import KernelBuffer
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.checked.races import AccessHistory, MemoryAccess
from smalti.executor.checked.shadows import SHADOW, Cause, Shadowed, plain
from smalti.executor.checked.synchronization import SynchronizedMachine, describe_conflict
from smalti.executor.eager import CoreSetup
from smalti.executor.errors import KernelError, Note
from smalti.executor.guards import UNKNOWN_BUFFER
from smalti.executor.program import DecodedOp
from smalti.executor.refs import MemoryRegion
from smalti.mosaic.ops import DMA

_ADDED = "the kernel as written is free of this fault, which the pipeline added"


def _is_load(access: MemoryAccess) -> bool:
    return not access.writes and access.op.name != DMA


class RewrittenMachine(SynchronizedMachine):
    """Makes the first run, which checks the stores and records the loads that race."""

    def __init__(self, setup: CoreSetup, options: CheckOptions) -> None:
        super().__init__(setup, options)
        self.racing = options.racing
        guards = self.kernel.guards.values()
        self.may_overrun = {buffer for guard, buffer in guards if guard.is_masked and guard.op_name in STORES}
        """The names of the buffers with a masked store that may leave them as written. Its guard checks it."""

    def fault(
        self,
        kind: str,
        message: str,
        at: ir.Location,
        buffer: KernelBuffer | str | None = None,
        notes: Iterable[Note] = (),
    ) -> KernelError:
        return super().fault(kind, f"{_ADDED}: {message}", at, buffer, notes)

    def check_access(self, op: DecodedOp, region: MemoryRegion, writes: bool) -> bool:
        """Leaves a store to `access`, which knows its mask, if the kernel has no bounds checks."""
        if op.name != DMA and not self.kernel.signature.checks_bounds:
            return not op.in_bounds and bool(region.unproven_ranges())
        return super().check_access(op, region, writes)

    def access(self, op: DecodedOp, region: MemoryRegion, writes: bool, mask: Array = None) -> bool:
        clip = super().access(op, region, writes, mask)
        if clip and writes and self.may_overrun.isdisjoint((region.buffer.name, UNKNOWN_BUFFER)):
            self.must_store_inside(op, region, mask)
        return clip

    def must_store_inside(self, op: DecodedOp, region: MemoryRegion, mask: Array) -> None:
        """Fails if an enabled element is outside its buffer. The padding of the last tile counts as inside."""
        buffer = region.buffer
        padded = dataclasses.replace(buffer, overrun=buffer.type.space != "smem")
        outside = region.read(SHADOW, np.zeros(padded.stored_shape, unsigned(buffer.bits)), clip=True)
        if (outside if mask is None else outside & mask).any():
            message = f"'{op.name}' is out of bounds in {buffer.name}: {region.unproven_ranges()[0]}"
            self.flag(self.fault("out-of-bounds", message, op.location, buffer))

    def must_be_ordered(self, access: MemoryAccess, history: AccessHistory) -> None:
        for other in history.conflicts(access, self.clock):
            load, write = (other, access) if _is_load(other) else (access, other)
            if _is_load(load):
                self.racing.setdefault((load.core, load.serial), []).append((load, write))
            else:
                self.flag(self.conflict(access, other))


class RacingLoadsMachine(RewrittenMachine, CheckedMachine):
    """Makes the second run, in which the bits that a load races on are undefined."""

    def must_be_ordered(self, access: MemoryAccess, history: AccessHistory) -> None:
        pass

    def load(self, op: DecodedOp, operands: list[Shadowed]) -> Shadowed:
        buffer, races = plain(operands[0]).buffer, self.racing.get((self.number, self.accesses + 1), [])
        shadow = self.shadows[buffer]
        for load, write in races:
            kind, what = describe_conflict(load, write)
            if self.follows(cause := Cause(kind, op, what, buffer)):
                self.shadows[buffer], self.causes[buffer] = self.shadows[buffer] | write.footprint, cause
        value = super().load(op, operands)
        self.shadows[buffer] = shadow
        self.causes.pop(buffer, None)
        return value
