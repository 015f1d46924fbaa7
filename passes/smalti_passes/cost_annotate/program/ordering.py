"""Schedules the steps of one run of a block. Transfers overlap the core's work as far as dependencies allow."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from smalti.targets.constants import Constants
from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, FusionKind
from smalti_passes.cost_annotate.program.fusion_costs import ProgramStep, is_data_dependent
from smalti_passes.cost_annotate.program.graph import HloNode
from smalti_passes.cost_annotate.scheduling import Task, schedule

CORE = ("core",)


class CoreEvent(NamedTuple):
    """The core's turn at a step. A transfer has two events: one that starts it, and one when its data has arrived.

    Attributes:
        opens: Whether the step's results are allocated here.
        closes: Whether the step is done with its operands here.
        stall: How long the core has just waited for this step's transfer.
    """

    step: ProgramStep
    start: float
    seconds: float
    opens: bool = True
    closes: bool = True
    stall: float = 0.0


class BlockSchedule(NamedTuple):
    """The schedule of one run of a block."""

    events: list[CoreEvent]
    transfers: list[tuple[ProgramStep, float]]
    """Each transfer, with the time at which it starts."""
    seconds: float


def order_of(
    steps: Sequence[ProgramStep], nested: Mapping[HloNode, float], constants: Constants, repeats: bool = False
) -> BlockSchedule:
    """Schedules the steps of a block.

    Args:
        nested: The time of each loop, branch and kernel, which its step does not include.
        repeats: Whether the block is the body of a loop that runs more than once.
    """
    durations = [step.seconds + nested.get(step.fusion.root, 0.0) for step in steps]
    events = []
    free = 0.0
    if not any(step.resources for step in steps):
        for step, seconds in zip(steps, durations, strict=True):
            events.append(CoreEvent(step, free, seconds))
            free += seconds
        return BlockSchedule(events, [], free)

    makers = {value: at for at, step in enumerate(steps) for value in step.fusion.writes}
    needs = [list({makers[value] for value in step.fusion.reads if value in makers}) for step in steps]
    pipelined = _pipelined(steps, needs) if repeats else set[int]()
    tasks, owners = _tasks(steps, durations, needs, pipelined, math.ceil(constants.transfers_ahead))
    table = schedule(tasks)
    transfers = []
    for number in table.order:
        step, start = steps[owners[number]], table.starts[number]
        if tasks[number].resources != CORE:
            transfers.append((step, start))
            continue
        seconds = table.ends[number] - start
        closes = number < len(steps)
        opens = not (closes and step.resources) or number in pipelined
        events.append(CoreEvent(step, start, seconds, opens, closes, stall=start - free))
        free = start + seconds
    if table.length > free:
        last = steps[owners[table.ends.index(table.length)]]
        events.append(CoreEvent(last, table.length, 0.0, opens=False, closes=False, stall=table.length - free))
    return BlockSchedule(events, transfers, table.length)


def _tasks(
    steps: Sequence[ProgramStep],
    durations: Sequence[float],
    needs: Sequence[Sequence[int]],
    pipelined: Collection[int],
    ahead: int,
) -> tuple[list[Task], list[int]]:
    """Returns the scheduler's tasks, and the index of the step that each belongs to.

    Task i is the core's work for step i. After those come two more for each transfer: its start on the core, and its
    time on the links. A pipelined transfer has only the second, which depends on nothing in this iteration.
    """
    early = _early(steps, needs, ahead)
    on_core: list[Task] = []
    extra: list[Task] = []
    owners = list(range(len(steps)))
    for at, step in enumerate(steps):
        after, priority = ([*needs[at], *early[at]], -1) if at in early else (needs[at], at)
        if at in pipelined:
            extra.append(Task(step.transfer_seconds, step.resources, (), at))
            owners.append(at)
        elif step.resources:
            starting = len(steps) + len(extra)
            taken, priority = (step.resources + CORE, -2) if step.is_blocking else (step.resources, at)
            extra += [Task(0.0, CORE, after, -1), Task(step.transfer_seconds, taken, (starting,), priority)]
            owners += [at, at]
            after = [starting + 1]
        on_core.append(Task(durations[at], CORE, after, priority))
    return on_core + extra, owners


def _pipelined(steps: Sequence[ProgramStep], needs: Sequence[Sequence[int]]) -> set[int]:
    """Returns the host copies that XLA moves into the previous or the next iteration.

    These are copies from the host that depend on no heavy work of their iteration, and copies to the host that no heavy
    work depends on.
    """
    fed, feeding = set[int](), set[int]()
    for at, needed in enumerate(needs):
        if any(one in fed or not _is_light(steps[one]) for one in needed):
            fed.add(at)
    for at in reversed(range(len(steps))):
        if at in feeding or not _is_light(steps[at]):
            feeding.update(needs[at])
    kinds = {at: _kind_of(step) for at, step in enumerate(steps) if step.resources}
    return {
        at
        for at, kind in kinds.items()
        if (kind == FROM_HOST and at not in fed) or (kind == TO_HOST and at not in feeding)
    }


def _early(steps: Sequence[ProgramStep], needs: Sequence[Sequence[int]], ahead: int) -> dict[int, list[int]]:
    """Returns the steps that go first when they can: transfers, and the light steps that only prepare one.

    Each maps to the steps that it must still wait for, so that no more than `ahead` transfers run ahead.
    """
    users = [list[int]() for _ in steps]
    for at, needed in enumerate(needs):
        for one in needed:
            users[one].append(at)
    early, before = dict[int, list[int]](), dict[tuple[object, ...], list[int]]()
    for at, step in enumerate(steps):
        if step.resources:
            earlier = before.setdefault((_kind_of(step), *step.resources), [])
            gate = users[earlier[-ahead]][:1] if len(earlier) >= ahead else []
            pending = [at]
            while pending:
                member = pending.pop()
                early[member] = [one for one in gate if one < member]
                pending += [one for one in needs[member] if len(users[one]) == 1 and _is_light(steps[one])]
            earlier.append(at)
    return early


def _kind_of(step: ProgramStep) -> str | None:
    """Returns the kind of a transfer, or None for a kernel on the SparseCores."""
    transfer = step.fusion.root.counts.transfer
    return transfer.kind if transfer else None


def _is_light(step: ProgramStep) -> bool:
    """Returns whether the step is a plain fusion: no transfer, control flow, kernel or matmul."""
    root = step.fusion.root
    return not (
        step.resources or root.is_control_flow or is_data_dependent(root) or FusionKind.MATMUL in step.fusion.kinds
    )
