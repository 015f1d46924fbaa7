"""Models how XLA uses the VMEM that fusions leave free: it keeps small arrays there, and prefetches arguments."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from smalti_passes.cost_annotate.program.count_rules import KERNEL
from smalti_passes.cost_annotate.program.fusion import Fused
from smalti_passes.cost_annotate.program.fusion_costs import ProgramStep
from smalti_passes.cost_annotate.program.graph import HloValue
from smalti_passes.cost_annotate.program.machines import LAUNCH, REREADING, MachineRates
from smalti_passes.cost_annotate.program.ordering import BlockSchedule


def resident_arrays(fused: Fused, capacity: float, is_entry: bool) -> set[HloValue]:
    """Returns the buffers of a block that stay in VMEM. Each gets room if there is some when it is made.

    The program's arguments and results are in HBM, and so are a kernel's, whose time includes their copies. A loop can
    keep what it carries, and what it reads whole in every iteration.
    """
    fusions = fused.fusions
    last_use = {value: at for at, fusion in enumerate(fusions) for value in fusion.reads}
    made = {value for fusion in fusions for value in fusion.writes}
    in_hbm = set(fused.results) if is_entry else set()
    for fusion in fusions:
        if fusion.root.name == KERNEL:
            in_hbm.update(fusion.reads, fusion.writes)
        elif fusion.root.is_control_flow:
            in_hbm.update(fusion.writes)
        in_hbm.update(value for value, size in fusion.reads.items() if size < value.bytes and value not in made)
    resident: set[HloValue] = set()
    freed = collections.Counter[int]()

    def place(values: Iterable[HloValue], free: float) -> float:
        for value in values:
            if 0 < value.bytes <= free and value not in in_hbm:
                resident.add(value)
                free -= value.bytes
                freed[last_use.get(value, -1) if value in made else -1] += value.bytes
        return free

    from_outside: Sequence[HloValue] = [] if is_entry else [value for value in last_use if value not in made]
    free = place(sorted(from_outside, key=lambda value: value.bytes), capacity)
    for at, fusion in enumerate(fusions):
        if resident.issuperset(fusion.overwrites):
            free = place(fusion.writes, free)
        free += freed[at]
    return resident


def with_prefetching(steps: Sequence[ProgramStep], order: BlockSchedule, machine: MachineRates) -> list[ProgramStep]:
    """Returns the steps, shortened by fetching their arguments while HBM is idle earlier in the schedule.

    HBM is idle while the core computes, launches a fusion or waits for a collective. It runs ahead by at most the VMEM
    that XLA has for prefetches.
    """
    most = machine.spare_vmem_bytes * machine.constants.prefetch_share / machine.hbm_rate
    ahead = 0.0
    shortened: dict[int, ProgramStep] = {}
    for event in order.events:
        ahead = min(ahead + event.stall, most)
        step = event.step
        if (load := step.load) is None:
            continue
        seconds = step.seconds - step.copy_seconds
        if taken := min(ahead, load.prefetchable):
            dmas = load.remaining_dmas if taken == load.prefetchable else load.dmas
            seconds = machine.seconds(load.busy, dmas, taken)
            shortened[id(step)] = _retimed(step, seconds, machine.launch(dmas))
        ahead += seconds - load.busy.get("HBM", 0.0) - load.busy.get(REREADING, 0.0)
    return [shortened.get(id(step), step) for step in steps]


def _retimed(step: ProgramStep, seconds: float, launch: float) -> ProgramStep:
    """Returns a step whose fusion takes this time. The copies that go before it keep theirs."""
    scale = seconds / (step.seconds - step.copy_seconds)
    own, copies = (step.op_costs[:-1], step.op_costs[-1:]) if step.copy_seconds else (step.op_costs, [])
    own = [dataclasses.replace(cost, seconds=cost.seconds * scale) if cost.seconds else cost for cost in own]
    own[0] = dataclasses.replace(own[0], unit_seconds={**own[0].unit_seconds, LAUNCH: launch})
    return dataclasses.replace(step, op_costs=own + copies, seconds=seconds + step.copy_seconds)
