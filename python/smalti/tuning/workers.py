"""Shares a long list of jobs with worker processes.

Threads would not help, since tracing holds the GIL. Workers are spawned, since JAX does not survive a fork.
"""

import contextlib
import multiprocessing
import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, TypeVar, cast

import loky

from smalti.cost import CostWarning
from smalti.tuning.pickling import pickled

Result = TypeVar("Result")

WORTHWHILE_SECONDS = 4.0
"""The least work per process that makes up for the time to start it."""

_MAX_PROCESSES = 8
_SAMPLE = 4
_POLL_SECONDS = 0.2


def share(
    jobs: Sequence[Callable[[], Result]],
    processes: int | None,
    fingerprint: Callable[[Result], object],
    executor: Executor | None = None,
) -> Generator[Result, None, None]:
    """Yields the result of each job, in order, with the help of worker processes or of an executor.

    This process works from the first job, and its workers from the last, until they meet. An executor gets all jobs.

    Workers may lack this process's settings. So they first repeat a job that was done here, the probe, and their
    results count only if its fingerprint is the same. A job runs here if a worker cannot receive or finish it, or if
    the fingerprint of its result is None.
    """
    sent: dict[int, Future[Result]] = {}
    durations: list[float] = []
    probe: int | None = None
    probe_fingerprint = None
    has_warned = False

    def received(number: int) -> Result | None:
        if number not in sent or sent[number].exception():
            return None
        result = sent[number].result()
        return None if result is None or fingerprint(result) is None else result

    with contextlib.ExitStack() as stack:
        for number, job in enumerate(jobs):
            # Cancelling succeeds if no worker has started the job, and then it is quicker to do it here.
            if probe is not None and number in sent and (executor or not sent[number].cancel()):
                repeated, remote = received(probe), received(number)
                if repeated is not None and remote is not None and fingerprint(repeated) == probe_fingerprint:
                    yield remote
                    continue
            start = time.perf_counter()
            result = job()
            durations.append(time.perf_counter() - start)
            is_comparable = fingerprint(result) is not None
            if is_comparable and probe is not None and executor and not has_warned:
                has_warned = True
                reason = _why_unused(sent.get(number))
                warnings.warn(f"the executor is not used, since {reason}", CostWarning, stacklevel=3)
            if is_comparable and probe is None:
                count = 0 if executor else _worker_count(processes, durations, len(jobs))
                if executor or count:
                    probe, probe_fingerprint = number, fingerprint(result)
                    later = range(number + 1, len(jobs))
                    order = later if executor else reversed(later)
                    if pickles := pickled({at: jobs[at] for at in (probe, *order)}):
                        sent = _send(stack, executor or _pool(stack, count), pickles)
            yield result


def _why_unused(future: Future[Result] | None) -> str:
    """Says why an executor's result for a job could not be used."""
    if future is None:
        return "a function cannot be pickled, or is too large"
    return str(future.exception() or "its workers lack this process's settings or plugins")


def _worker_count(processes: int | None, durations: list[float], jobs: int) -> int:
    """Returns how many workers to start now. The first job's time includes imports, so it is ignored."""
    left = jobs - len(durations)
    if multiprocessing.current_process().daemon:  # A daemon cannot start processes.
        return 0
    if processes is not None:
        return min(processes - 1, left)
    if len(durations) <= _SAMPLE:
        return 0
    wanted = int(sum(durations[1:]) / len(durations[1:]) * left / WORTHWHILE_SECONDS)
    return min(wanted, int(loky.cpu_count()), _MAX_PROCESSES) - 1 if wanted > 1 else 0


def _pool(stack: contextlib.ExitStack, count: int) -> Executor:
    environment = {"JAX_PLATFORMS": "cpu"}  # A chip serves one process at a time.
    pool = loky.ProcessPoolExecutor(count, env=environment, initializer=_end_with, initargs=(os.getpid(),))
    stack.callback(pool.shutdown, kill_workers=True)
    return cast(Executor, pool)


def _send(stack: contextlib.ExitStack, executor: Executor, pickles: dict[int, bytes]) -> dict[int, Future[Any]]:
    """Submits the pickled jobs, and arranges to cancel them when the search ends."""
    sent = {number: executor.submit(_run, job) for number, job in pickles.items()}
    if not isinstance(executor, loky.ProcessPoolExecutor):  # Ours is killed, with all its jobs.
        stack.callback(lambda: [future.cancel() for future in sent.values()])
    return sent


def _end_with(parent: int) -> None:
    """Makes this worker exit when its parent does, since a parent that is killed cannot shut it down."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _run(job: bytes) -> object:
    return pickle.loads(job)()
