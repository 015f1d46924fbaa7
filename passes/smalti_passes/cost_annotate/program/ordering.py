"""When each step of one run of a block starts. Transfers run beside the core, as far as dependencies allow."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from smalti_passes.cost_annotate.program.charges import Step, is_call
from smalti_passes.cost_annotate.program.counts import FROM_HOST, TO_HOST, Kind
from smalti_passes.cost_annotate.program.graph import Node
from smalti_passes.cost_annotate.scheduling import Task, schedule

CORE = ("core",)
_AHEAD = 2
"""A transfer waits until the one that is so many before it has been used. That is double buffering."""


class Event(NamedTuple):
    """The core turns to a step. It does so twice for a transfer: to start it, and when it has arrived."""

    step: Step
    start: float
    seconds: float
    opens: bool = True
    closes: bool = True
    stall: float = 0.0
    """How long the core has just waited for this step's transfer."""


class Order(NamedTuple):
    events: list[Event]
    transfers: list[tuple[Step, float]]
    """Each with its start."""
    seconds: float


def order_of(steps: Sequence[Step], further: Mapping[Node, float], repeats: bool = False) -> Order:
    """`further` has the time of each loop, branch and call. `repeats` is for the body of a loop."""
    durations = [step.seconds + further.get(step.fusion.root, 0.0) for step in steps]
    if not any(step.resources for step in steps):
        events, time = [], 0.0
        for step, seconds in zip(steps, durations, strict=True):
            events.append(Event(step, time, seconds))
            time += seconds
        return Order(events, [], time)
    makers = {value: at for at, step in enumerate(steps) for value in step.fusion.writes}
    needs = [list({makers[value] for value in step.fusion.reads if value in makers}) for step in steps]
    early, tasks, owners = _early(steps, needs), list[Task](), list(range(len(steps)))
    later, pipelined = list[Task](), _pipelined(steps, needs) if repeats else set[int]()
    for at, step in enumerate(steps):
        after, priority = ([*needs[at], *early[at]], -1) if at in early else (needs[at], at)
        if at in pipelined:
            later.append(Task(step.transfer_seconds, step.resources, (), at))
            owners.append(at)
        elif step.resources:
            first = len(steps) + len(later)
            taken, priority = (step.resources + CORE, -2) if step.blocks else (step.resources, at)
            later += [Task(0.0, CORE, after, -1), Task(step.transfer_seconds, taken, (first,), priority)]
            owners += at, at
            after = [first + 1]
        tasks.append(Task(durations[at], CORE, after, priority))
    table, events, transfers, free = schedule(tasks + later), [], [], 0.0
    for number in table.order:
        step, start = steps[owners[number]], table.starts[number]
        if number >= len(steps) and later[number - len(steps)].resources != CORE:
            transfers.append((step, start))
            continue
        seconds, closes = table.ends[number] - start, number < len(steps)
        opens = not (closes and step.resources) or number in pipelined
        events.append(Event(step, start, seconds, opens, closes, start - free))
        free = start + seconds
    if table.length > free:
        last = steps[owners[table.ends.index(table.length)]]
        events.append(Event(last, table.length, 0.0, False, False, table.length - free))
    return Order(events, transfers, table.length)


def _pipelined(steps: Sequence[Step], needs: Sequence[Sequence[int]]) -> set[int]:
    """The copies that XLA moves to the trip before or after: those from the host that no real work of this trip feeds,
    and those to the host that feed none."""
    fed, feeding = set[int](), set[int]()
    for at, needed in enumerate(needs):
        if any(one in fed or not _is_light(steps[one]) for one in needed):
            fed.add(at)
    for at in reversed(range(len(steps))):
        if at in feeding or not _is_light(steps[at]):
            feeding.update(needs[at])
    kinds = {at: step.fusion.root.counts.transfer.kind for at, step in enumerate(steps) if step.resources}
    return {
        at
        for at, kind in kinds.items()
        if (kind == FROM_HOST and at not in fed) or (kind == TO_HOST and at not in feeding)
    }


def _early(steps: Sequence[Step], needs: Sequence[Sequence[int]]) -> dict[int, list[int]]:
    """The transfers, and the light steps that only prepare one, which go first. Each has what it must wait for."""
    users = [list[int]() for _ in steps]
    for at, needed in enumerate(needs):
        for one in needed:
            users[one].append(at)
    early, before = dict[int, list[int]](), dict[tuple[object, ...], list[int]]()
    for at, step in enumerate(steps):
        if step.resources:
            earlier = before.setdefault((step.fusion.root.counts.transfer.kind, *step.resources), [])
            gate, pending = users[earlier[-_AHEAD]][:1] if len(earlier) >= _AHEAD else [], [at]
            while pending:
                member = pending.pop()
                early[member] = [one for one in gate if one < member]
                pending += [one for one in needs[member] if len(users[one]) == 1 and _is_light(steps[one])]
            earlier.append(at)
    return early


def _is_light(step: Step) -> bool:
    root = step.fusion.root
    return not (step.resources or root.steers or is_call(root) or Kind.PRODUCT in step.fusion.kinds)
