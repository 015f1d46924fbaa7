"""Adds up the VMEM and SMEM that a kernel needs. `check-mosaic` uses this too."""

import itertools
import math
from collections.abc import Iterable, Sequence

from jaxlib.mlir import ir

from smalti.cost.records import Buffer, KernelCost
from smalti.framework import warning
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Graph, Op, Scope, Value
from smalti.mosaic.kernel import Kernel
from smalti.targets import Target
from smalti_passes.cost_annotate.kernel.call import Operand
from smalti_passes.cost_annotate.kernel.spills import Pressure

_ALLOCATIONS = ops_with(Trait.ALLOCATION)
WARNING_SHARE = 0.9


def buffers_in(space: str, kernel: Kernel, graph: Graph, operands: Sequence[Operand], chip: Target) -> list[Buffer]:
    """Returns the buffers that a kernel declares in "vmem" or in "smem". Padding counts only in VMEM."""

    def buffer(name: str, kind: str, value: Value, copies: int = 1) -> list[Buffer]:
        if value.type.space != space:
            return []
        size = copies * _bytes(value, chip)
        return [Buffer(name=name, kind=kind, shape=value.type.shape, dtype=value.element, copies=copies, bytes=size)]

    arguments, buffers = graph.body.arguments, []
    for number, position in enumerate(kernel.prefetched):
        buffers += buffer(f"scalar prefetch {number}", "input", arguments[position])
    for operand in operands:
        copies = 2 if _moves(operand, kernel.grid) and not operand.block_spec.is_synchronous else 1
        buffers += buffer(operand.name, operand.kind, operand.argument, copies)
    for number, position in enumerate(kernel.scratch):
        buffers += buffer(f"scratch {number}", "scratch", arguments[position])
    for number, allocation in enumerate(_scoped(graph.body, space, chip)):
        buffers += buffer(f"scoped {number}", "scratch", allocation)
    return buffers


def spills(pressures: Sequence[Pressure], chip: Target) -> list[Buffer]:
    """Returns the VMEM for spilled registers, and for the temporaries of the op that needs the most."""
    spilled = max(pressure.peak + pressure.ahead for pressure in pressures) - chip.constants.free_registers
    sizes = {
        "spills": round(spilled * chip.constants.spill_padding),
        "temporaries": max(pressure.temporaries for pressure in pressures),
    }
    return [Buffer(name=name, kind="spill", bytes=size * chip.vreg_bytes) for name, size in sizes.items() if size > 0]


def _bytes(buffer: Value, chip: Target) -> int:
    kind = buffer.type
    return kind.stored_bytes(chip) if kind.space == "vmem" else abs(math.prod(kind.shape)) * kind.register_bits // 8


def _moves(operand: Operand, grid: Sequence[int | None]) -> bool:
    """Returns whether an operand's block can change between steps. If not, it needs no second buffer."""
    if (index_map := operand.block_spec.index_map) is None or operand.array_shape == operand.argument.type.shape:
        return False
    varying = (index for index, size in zip(index_map.regions[0].blocks[0].arguments, grid, strict=False) if size != 1)
    return any(True for index in varying for _ in index.uses)


def _scoped(scope: Scope, space: str, chip: Target) -> list[Value]:
    """Returns the largest set of allocations that are live together.

    Scopes that follow one another share memory, and so do the groups of a union.
    """

    def largest(groups: Iterable[list[Value]]) -> list[Value]:
        here = ([value for value in group if value.type.space == space] for group in groups)
        return max(here, key=lambda values: sum(_bytes(value, chip) for value in values), default=[])

    own = [value for op in scope.ops if op.name in _ALLOCATIONS for value in largest(_groups(op))]
    return own + largest(_scoped(inner, space, chip) for op in scope.ops for inner in op.regions)


def _groups(allocation: Op) -> list[list[Value]]:
    results = iter(allocation.results)
    return [list(itertools.islice(results, size)) for size in allocation.ir.attributes.get("group_sizes", [1])]


def warn_about_memory(culprit: ir.Operation, cost: KernelCost) -> None:
    """Warns if the kernel is predicted to exceed its limits, or to be within the model's error of them."""
    if cost.vmem_bytes > WARNING_SHARE * cost.vmem_limit_bytes:
        relation = "close to" if cost.vmem_bytes <= cost.vmem_limit_bytes else "over"
        need = f"{cost.name} needs about {_mib(cost.vmem_bytes)} of VMEM"
        message = f"{need}, {relation} its limit of {_mib(cost.vmem_limit_bytes)} on {cost.target}; {parts(cost.vmem)}"
        warning(culprit, f"{message}; {cost.vmem_remedy}" if relation == "over" else message)
    if cost.smem_bytes > cost.smem_limit_bytes:
        warning(culprit, f"{cost.name} needs {cost.smem_bytes:,} bytes of SMEM, and can have {cost.smem_limit_bytes:,}")


def parts(buffers: Iterable[Buffer]) -> str:
    """Returns a phrase that names the three largest buffers."""
    largest = sorted(buffers, key=lambda buffer: -buffer.bytes)[:3]
    return "the largest parts are " + ", ".join(f"{buffer.name} ({_mib(buffer.bytes)})" for buffer in largest)


def _mib(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB"
