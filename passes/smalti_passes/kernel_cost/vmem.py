"""How much VMEM a kernel takes."""

import itertools
import math
from collections.abc import Iterable

from jaxlib.mlir import ir

from smalti.cost.records import Buffer, KernelCost
from smalti.framework import warning
from smalti.targets import Target
from smalti_passes.ir_values import memory_space
from smalti_passes.kernel_cost.kernel import Kernel
from smalti_passes.kernel_cost.nodes import Node
from smalti_passes.kernel_cost.profile import Profile
from smalti_passes.kernel_cost.shapes import buffer_bytes
from smalti_passes.kernel_cost.spills import FREE_REGISTERS

_ALLOCATIONS = "memref.alloca", "tpu.alloca_union"
WARNING_SHARE = 0.9
RUN_AHEAD = 0.9
"""The share of `Pressure.ahead` that is taken to be held. `benchmarks/vmem.py` checks it, given libtpu."""


def vmem_buffers(kernel: Kernel, profile: Profile, chip: Target) -> tuple[Buffer, ...]:
    def buffer(name: str, kind: str, value: ir.Value, copies: int = 1) -> list[Buffer]:
        memref = value.type
        if not isinstance(memref, ir.MemRefType) or memory_space(memref) != "vmem":
            return []
        size, shape, dtype = copies * buffer_bytes(memref, chip), tuple(memref.shape), str(memref.element_type)
        return [Buffer(name=name, kind=kind, shape=shape, dtype=dtype, copies=copies, bytes=size)]

    buffers = []
    for window in kernel.windows:
        kind = "output" if window.is_output else "input"
        copies = 1 if window.synchronous or window.index_map is None or math.prod(profile.grid) == 1 else 2
        buffers += buffer(f"{kind} {window.position}", kind, window.argument, copies)
    for number, argument in enumerate(kernel.scratch):
        buffers += buffer(f"scratch {number}", "scratch", argument)
    for number, allocation in enumerate(_scoped(profile.nodes, 0, chip)):
        buffers += buffer(f"scoped {number}", "scratch", allocation)
    held = max(pressure.peak + RUN_AHEAD * pressure.ahead for pressure in profile.pressures)
    if (spilled := round(held - FREE_REGISTERS)) > 0:
        buffers.append(Buffer(name="spills", kind="spill", bytes=spilled * chip.vreg_bytes))
    return tuple(buffers)


def _scoped(blocks: list[list[Node]], block: int, chip: Target) -> list[ir.Value]:
    """The allocations that live together when they take the most.

    Scopes that follow one another share memory, and so do the groups of a union.
    """

    def largest(groups: Iterable[list[ir.Value]]) -> list[ir.Value]:
        in_vmem = ([value for value in group if memory_space(value.type) == "vmem"] for group in groups)
        return max(in_vmem, key=lambda values: sum(buffer_bytes(value.type, chip) for value in values), default=[])

    own = [value for node in blocks[block] if node.name in _ALLOCATIONS for value in largest(_groups(node.op))]
    return own + largest(_scoped(blocks, child, chip) for node in blocks[block] for child in node.blocks)


def _groups(allocation: ir.Operation) -> list[list[ir.Value]]:
    results = iter(allocation.results)
    return [list(itertools.islice(results, size)) for size in allocation.attributes.get("group_sizes", [1])]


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
