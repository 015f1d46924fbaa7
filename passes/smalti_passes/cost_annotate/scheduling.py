"""The list scheduler, which orders the steps of a program, the instructions of a kernel and its DMAs."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """A piece of work that occupies all of its resources for `duration`. Times may be in any one unit.

    Attributes:
        after: The indices of the tasks whose results it needs.
        priority: Among the tasks that can start at the same time, the lowest goes first.
        latency: The time from when it frees its resources until its result is ready.
    """

    duration: float
    resources: tuple[str, ...]
    after: Sequence[int] = ()
    priority: float = 0.0
    latency: float = 0.0


class Timetable(NamedTuple):
    """When each task runs.

    Attributes:
        starts, ends: For each task, when it starts and when its result is ready.
        order: The indices of the tasks, in the order in which they start.
        awaited: For each task, the one of its `after` that ended last, or -1.
    """

    starts: list[float]
    ends: list[float]
    order: list[int]
    awaited: list[int]

    @property
    def length(self) -> float:
        return max(self.ends, default=0.0)


class _Queue:
    """The tasks that use one set of resources, and whose predecessors have all started.

    Attributes:
        coming: A heap of tasks by the time at which their inputs are ready.
        ready: A heap of the tasks whose inputs are ready, by priority.
    """

    __slots__ = ("coming", "ready", "resources")

    def __init__(self, resources: tuple[str, ...]) -> None:
        self.resources = resources
        self.coming: list[tuple[float, int]] = []
        self.ready: list[tuple[float, int]] = []


def schedule(tasks: Sequence[Task]) -> Timetable:
    """Starts each task as soon as its inputs are ready and its resources are free.

    The scheduler is greedy: it never keeps a resource idle for a more urgent task that is not ready yet. For example:

        tasks = [
            Task(3, ("link",), latency=1),   # 0: fetch the weights
            Task(2, ("core",), after=[0]),   # 1: multiply by them
            Task(3, ("core",)),              # 2: other work
        ]

        time   0  1  2  3  4  5  6
        link   [   0    ]
        core   [   2    ]  [  1  ]

    Task 2 overtakes task 1, whose input arrives at 3 + 1. So `starts` is [0, 4, 0] and `length` is 6.

    Raises:
        ValueError: If the dependencies have a cycle.
    """
    count = len(tasks)
    table = Timetable(starts=[0.0] * count, ends=[0.0] * count, order=[], awaited=[-1] * count)
    starts, ends, order, awaited = table
    queues = {resources: _Queue(resources) for resources in {task.resources: None for task in tasks}}
    free_at = {resource: 0.0 for resources in queues for resource in resources}
    unstarted_inputs = [len(task.after) for task in tasks]
    users: list[list[int]] = [[] for _ in tasks]
    for number, task in enumerate(tasks):
        for needed in task.after:
            users[needed].append(number)
        if not task.after:
            queues[task.resources].coming.append((0.0, number))

    now = 0.0
    for _ in range(count):
        now, queue = _next_queue(queues.values(), free_at, now)
        while queue.coming and queue.coming[0][0] <= now:
            number = heapq.heappop(queue.coming)[1]
            heapq.heappush(queue.ready, (tasks[number].priority, number))
        number = heapq.heappop(queue.ready)[1]
        task = tasks[number]
        order.append(number)
        for resource in task.resources:
            free_at[resource] = now + task.duration
        starts[number] = now
        ends[number] = now + task.duration + task.latency
        for user in users[number]:
            if awaited[user] < 0 or ends[number] > ends[awaited[user]]:
                awaited[user] = number
            unstarted_inputs[user] -= 1
            if not unstarted_inputs[user]:
                heapq.heappush(queues[tasks[user].resources].coming, (ends[awaited[user]], user))
    return table


def _next_queue(queues: Iterable[_Queue], free_at: Mapping[str, float], now: float) -> tuple[float, _Queue]:
    """Returns the earliest time at which a task can start, and the queue that holds that task."""
    best_time, best_priority, best = math.inf, 0.0, None
    for queue in queues:
        if queue.ready:
            time, priority = now, queue.ready[0][0]
        elif queue.coming:
            time, priority = max(now, queue.coming[0][0]), math.inf
        else:
            continue
        for resource in queue.resources:
            if free_at[resource] > time:
                time = free_at[resource]
        if time < best_time or (time == best_time and priority < best_priority):
            best_time, best_priority, best = time, priority, queue
    if best is None:
        raise ValueError("the tasks wait for each other")
    return best_time, best
