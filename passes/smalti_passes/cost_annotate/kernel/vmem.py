"""How much VMEM a kernel takes."""

import itertools
import math
from collections.abc import Iterable, Sequence

from jaxlib.mlir import ir

from smalti.cost.records import Buffer, KernelCost
from smalti.framework import warning
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op, Scope, Value
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.call import Operand
from smalti_passes.cost_annotate.kernel.profile import Profile
from smalti_passes.cost_annotate.kernel.spills import FREE_REGISTERS

_ALLOCATIONS = ops_with(Trait.ALLOCATION)
WARNING_SHARE = 0.9
RUN_AHEAD = 0.9
"""The share of `Pressure.ahead` that is taken to be held."""


def vmem_buffers(profile: Profile, operands: Sequence[Operand], chip: Target) -> tuple[Buffer, ...]:
    def buffer(name: str, kind: str, value: Value, copies: int = 1) -> list[Buffer]:
        if value.type.space != "vmem":
            return []
        size = copies * value.type.stored_bytes(chip)
        return [Buffer(name=name, kind=kind, shape=value.type.shape, dtype=value.element, copies=copies, bytes=size)]

    statics, buffers = profile.statics, []
    for operand in operands:
        kind, window = "output" if operand.is_output else "input", operand.window
        copies = 1 if window.is_synchronous or window.index_map is None or math.prod(profile.grid) == 1 else 2
        buffers += buffer(f"{kind} {operand.position}", kind, operand.argument, copies)
    for number, position in enumerate(statics.kernel.scratch):
        buffers += buffer(f"scratch {number}", "scratch", statics.graph.body.arguments[position])
    for number, allocation in enumerate(_scoped(statics.graph.body, chip)):
        buffers += buffer(f"scoped {number}", "scratch", allocation)
    held = max(pressure.peak + RUN_AHEAD * pressure.ahead for pressure in statics.pressures)
    if (spilled := round(held - FREE_REGISTERS)) > 0:
        buffers.append(Buffer(name="spills", kind="spill", bytes=spilled * chip.vreg_bytes))
    return tuple(buffers)


def _scoped(scope: Scope, chip: Target) -> list[Value]:
    """The allocations that live together when they take the most.

    Scopes that follow one another share memory, and so do the groups of a union.
    """

    def largest(groups: Iterable[list[Value]]) -> list[Value]:
        in_vmem = ([value for value in group if value.type.space == "vmem"] for group in groups)
        return max(in_vmem, key=lambda values: sum(value.type.stored_bytes(chip) for value in values), default=[])

    own = [value for op in scope.ops if op.name in _ALLOCATIONS for value in largest(_groups(op))]
    return own + largest(_scoped(inner, chip) for op in scope.ops for inner in op.regions)


def _groups(allocation: Op) -> list[list[Value]]:
    results = iter(allocation.results)
    return [list(itertools.islice(results, size)) for size in allocation.ir.attributes.get("group_sizes", [1])]


def warn_about_vmem(culprit: ir.Operation, cost: KernelCost) -> None:
    """Warns if the kernel is predicted to pass its limit, or to come closer than the prediction's error."""
    if cost.vmem_bytes > WARNING_SHARE * cost.vmem_limit_bytes:
        warning(culprit, _describe(cost))


def _describe(cost: KernelCost) -> str:
    largest = sorted(cost.vmem, key=lambda buffer: -buffer.bytes)[:3]
    parts = ", ".join(f"{buffer.name} ({_mib(buffer.bytes)})" for buffer in largest)
    return (
        f"{cost.name} needs about {_mib(cost.vmem_bytes)} of VMEM, {'close to' if cost.fits else 'over'} its limit of "
        f"{_mib(cost.vmem_limit_bytes)} on {cost.target}; the largest parts are {parts}"
    )


def _mib(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB"
