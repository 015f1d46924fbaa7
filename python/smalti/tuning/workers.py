"""Shares a long list of jobs with other processes. Tracing holds Python's lock, and JAX does not survive a fork."""

import contextlib
import multiprocessing
import pickle
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import loky

from smalti.tuning.pickling import pickled

Result = TypeVar("Result")

WORTHWHILE_SECONDS = 4.0
"""The work that each process must have ahead of it to make up for starting."""

_MOST_PROCESSES = 8
_SAMPLE = 4


def share(
    jobs: Sequence[Callable[[], Result]], processes: int | None, fingerprint: Callable[[Result], Any]
) -> Generator[Result, None, None]:
    """The result of each job, in order. This process works from the first job, and the others from the last.

    The others lack this one's settings, so they count only if they can repeat a job and get the same fingerprint. A
    job that they cannot receive or finish, or whose result has no fingerprint, is done here.
    """
    sent: dict[int, Future[Any]] = {}
    durations: list[float] = []
    trial = expected = None

    def received(number: int) -> Any:
        result = None if number not in sent or sent[number].exception() else sent[number].result()
        return None if result is None or fingerprint(result) is None else result

    with contextlib.ExitStack() as stack:
        for number, job in enumerate(jobs):
            if trial is not None and number in sent and not sent[number].cancel():
                repeated, result = received(trial), received(number)
                if repeated is not None and result is not None and fingerprint(repeated) == expected:
                    yield result
                    continue
            start = time.perf_counter()
            result = job()
            durations.append(time.perf_counter() - start)
            if (
                trial is None
                and fingerprint(result) is not None
                and (count := _helpers(processes, durations, len(jobs)))
            ):
                trial, expected = number, fingerprint(result)
                sent = _send(stack, count, {at: jobs[at] for at in (number, *range(len(jobs) - 1, number, -1))})
            yield result


def _helpers(processes: int | None, durations: list[float], jobs: int) -> int:
    """How many other processes to start now. The first job pays for imports, and says little about the rest."""
    left = jobs - len(durations)
    if multiprocessing.current_process().daemon:  # It may have no children.
        return 0
    if processes is not None:
        return min(processes - 1, left)
    if len(durations) <= _SAMPLE:
        return 0
    wanted = int(sum(durations[1:]) / len(durations[1:]) * left / WORTHWHILE_SECONDS)
    return min(wanted, int(loky.cpu_count()), _MOST_PROCESSES) - 1 if wanted > 1 else 0


def _send(stack: contextlib.ExitStack, count: int, jobs: dict[int, Callable[[], Any]]) -> dict[int, Future[Any]]:
    pickles = pickled(jobs)
    if not pickles:
        return {}
    pool = loky.ProcessPoolExecutor(count, env={"JAX_PLATFORMS": "cpu"})  # A chip serves one process at a time.
    stack.callback(pool.shutdown, kill_workers=True)
    return {number: pool.submit(_run, job) for number, job in pickles.items()}


def _run(job: bytes) -> Any:
    return pickle.loads(job)()
