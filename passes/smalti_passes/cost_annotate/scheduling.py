"""One list scheduler, for the ops of a program and for those of a kernel."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """Something that has all of its resources to itself for a while. Times are in any one unit.

    Attributes:
        after: The tasks whose results it needs, by their numbers. They cannot wait for it in turn.
        priority: Of the tasks that could start at one time, that with the least does.
        latency: From when it frees its resources to when its result is there.
    """

    duration: float
    resources: tuple[str, ...]
    after: Sequence[int] = ()
    priority: float = 0.0
    latency: float = 0.0


class Timetable(NamedTuple):
    """`order` lists the tasks as they start. `awaited` has the last of the tasks that each needed, or -1."""

    starts: list[float]
    ends: list[float]
    order: list[int]
    awaited: list[int]

    @property
    def length(self) -> float:
        return max(self.ends, default=0.0)


class _Queue:
    """The tasks that want one set of resources and need nothing that has not started."""

    __slots__ = ("coming", "ready", "resources")

    def __init__(self, resources: tuple[str, ...]) -> None:
        self.resources = resources
        self.coming: list[tuple[float, int]] = []
        self.ready: list[tuple[float, int]] = []


def schedule(tasks: Sequence[Task]) -> Timetable:
    """No resource is idle while a task could use it."""
    count = len(tasks)
    starts, ends, order, awaited = [0.0] * count, [0.0] * count, list[int](), [-1] * count
    queues = {resources: _Queue(resources) for resources in {task.resources: None for task in tasks}}
    free = {resource: 0.0 for resources in queues for resource in resources}
    missing, users = [len(task.after) for task in tasks], [list[int]() for _ in tasks]
    for number, task in enumerate(tasks):
        for needed in task.after:
            users[needed].append(number)
        if not task.after:
            queues[task.resources].coming.append((0.0, number))
    now = 0.0
    for _ in range(count):
        first, chosen = (math.inf, 0.0), None
        for queue in queues.values():
            if queue.ready or queue.coming:
                rank, ready = (queue.ready[0][0], now) if queue.ready else (math.inf, queue.coming[0][0])
                if (time := max(now, ready, *map(free.__getitem__, queue.resources)), rank) < first:
                    first, chosen = (time, rank), queue
        if chosen is None:
            raise ValueError("the tasks wait for each other")
        now = time = first[0]
        while chosen.coming and chosen.coming[0][0] <= time:
            number = heapq.heappop(chosen.coming)[1]
            heapq.heappush(chosen.ready, (tasks[number].priority, number))
        task = tasks[number := heapq.heappop(chosen.ready)[1]]
        order.append(number)
        for resource in task.resources:
            free[resource] = time + task.duration
        starts[number], ends[number] = time, time + task.duration + task.latency
        for user in users[number]:
            if awaited[user] < 0 or ends[number] > ends[awaited[user]]:
                awaited[user] = number
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(queues[tasks[user].resources].coming, (ends[awaited[user]], user))
    return Timetable(starts, ends, order, awaited)
