"""What one call of a kernel does, before any fitted parameter is applied."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from smalti.targets import Target
from smalti_passes.ir_values import memory_space
from smalti_passes.kernel_cost.control import Evaluator
from smalti_passes.kernel_cost.dma import Copy, copy_of
from smalti_passes.kernel_cost.findings import Findings
from smalti_passes.kernel_cost.grid import Grid, Operands
from smalti_passes.kernel_cost.kernel import Kernel
from smalti_passes.kernel_cost.layouts import Relayout, chosen_work
from smalti_passes.kernel_cost.nodes import Body, Node
from smalti_passes.kernel_cost.spills import FREE_REGISTERS, Pressure, pressures
from smalti_passes.kernel_cost.steps import schedule_of
from smalti_passes.kernel_cost.timing import Schedule, unit_cycles
from smalti_passes.kernel_cost.work import Work, body_work


@dataclasses.dataclass(frozen=True)
class Profile:
    """The lists have an entry for each block of the kernel's body.

    Attributes:
        work: The instructions of one run of each op, with those that spill its results and load them again.
        runs: How often the block runs in the whole call.
        copied: For each DMA, the bytes that it reads from and writes to HBM in the whole call.
        sent: For each DMA to another chip, the bytes that it sends in the whole call.
        window_bytes: What the pipeline reads from and writes to HBM.
    """

    grid: tuple[int, ...]
    nodes: list[list[Node]]
    work: list[list[Work]]
    pressures: list[Pressure]
    relayouts: list[Relayout]
    runs: list[float]
    copied: Mapping[ir.Operation, int]
    sent: Mapping[ir.Operation, int]
    window_bytes: int
    schedule: Schedule


class Statics(NamedTuple):
    """What a kernel's IR tells whatever its operands are. The lists and arrays are by block, as in `Profile`."""

    body: Body
    work: list[list[Work]]
    pressures: list[Pressure]
    relayouts: list[Relayout]
    cycles: np.ndarray
    stages: np.ndarray
    copies: list[tuple[int, ir.Operation, Copy]]
    notes: dict[str, None]


def read_statics(kernel: Kernel, chip: Target, layouts: bool) -> Statics:
    """With `layouts`, they are chosen for a kernel that has none."""
    body, findings = Body(kernel.function, chip), Findings()
    ops, demands = [[node.op for node in block] for block in body.blocks], pressures(body, chip)
    chosen = chosen_work(kernel.function, body, chip, findings, layouts)
    work = list(map(_with_spills, ops, body_work(body, chip, chosen.work if chosen else None), demands))
    cycles = np.array([unit_cycles(_sum(block), chip) for block in work])
    stages = [pressure.stages / _unrolling(block) for pressure, block in zip(demands, body.native, strict=True)]
    copies = [
        (number, node.op, copy_of(node.op, ops[number][position + 1 :], chip))
        for number, block in enumerate(body.blocks)
        for position, node in enumerate(block)
        if node.name == "tpu.enqueue_dma"
    ]
    relayouts = chosen.relayouts if chosen else []
    return Statics(body, work, demands, relayouts, cycles, np.array(stages), copies, findings.notes)


def profile_kernel(
    kernel: Kernel, statics: Statics, chip: Target, name: str, operand: Operands, findings: Findings
) -> Profile:
    read, work, demands, relayouts, cycles, stages, copies, notes = statics
    findings.notes.update(notes)
    grid = Grid(kernel, chip, name, operand, findings)
    body = Evaluator(read, grid.sizes, findings)
    prices: dict[Hashable, float] = dict(enumerate(cycles.max(axis=1)))
    for number, _, copy in copies:
        prices[number] += copy.padded_bytes / chip.hbm_bytes_per_second * chip.clock_hz
    body.price = lambda key: prices.get(key, 0)
    tally = grid.tally(body)

    amounts = [(op, copy, tally.get(op, tally.get(number, 0))) for number, op, copy in copies]
    sizes = [(op, copy, copy.bytes * grid.total(amount)) for op, copy, amount in amounts]
    sent = {op: round(size) for op, copy, size in sizes if copy.remote}
    moving = (window for window in kernel.windows if memory_space(window.argument.type) in ("vmem", "smem"))
    traffic = [grid.traffic(window) for window in moving]
    return Profile(
        grid.sizes,
        read.blocks,
        work,
        demands,
        relayouts,
        runs=[grid.total(tally.get(number, 0)) for number in range(len(work))],
        copied={op: round(size * copy.hbm_ends) for op, copy, size in sizes},
        sent=sent,
        window_bytes=sum(entry.logical_bytes for entry in traffic),
        schedule=schedule_of(grid, chip, cycles, stages, tally, traffic, copies, sum(sent.values())),
    )


def _unrolling(block: ir.Block) -> int:
    """How many trips of a loop overlap, where Pallas has left unrolling it to the back end."""
    factor = block.owner.attributes.get("tpu.late_unroll")
    return max(factor.value, 1) if isinstance(factor, ir.IntegerAttr) else 1


def _with_spills(ops: list[ir.Operation], works: list[Work], pressure: Pressure) -> list[Work]:
    if pressure.peak <= FREE_REGISTERS:
        return works
    sizes = (pressure.held.get(op) for op in ops)
    return [(*work, ("store", size), ("load", size)) if size else work for work, size in zip(works, sizes, strict=True)]


def _sum(works: Iterable[Work]) -> Work:
    return tuple((unit, count * times) for work, times in Counter(works).items() for unit, count in work)
