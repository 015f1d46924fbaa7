"""Shares a long list of jobs with other processes. Tracing holds Python's lock, and JAX does not survive a fork."""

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
"""The work that each process must have ahead of it to make up for starting."""

_MOST_PROCESSES = 8
_SAMPLE = 4
_POLL_SECONDS = 0.2


def share(
    jobs: Sequence[Callable[[], Result]],
    processes: int | None,
    fingerprint: Callable[[Result], Any],
    executor: Executor | None = None,
) -> Generator[Result, None, None]:
    """The result of each job, in order. An executor gets them all; otherwise this process works towards its helpers.

    The others lack this one's settings, so they count only if they can repeat a job and get the same fingerprint. A
    job that they cannot receive or finish, or whose result has no fingerprint, is done here.
    """
    sent: dict[int, Future[Any]] = {}
    durations: list[float] = []
    trial = expected = None
    taken_back = 0

    def received(number: int) -> Any:
        result = None if number not in sent or sent[number].exception() else sent[number].result()
        return None if result is None or fingerprint(result) is None else result

    with contextlib.ExitStack() as stack:
        for number, job in enumerate(jobs):
            if trial is not None and number in sent and (executor or not sent[number].cancel()):
                repeated, result = received(trial), received(number)
                if repeated is not None and result is not None and fingerprint(repeated) == expected:
                    yield result
                    continue
            start = time.perf_counter()
            result = job()
            durations.append(time.perf_counter() - start)
            if (
                trial is not None
                and executor
                and fingerprint(result) is not None
                and (taken_back := taken_back + 1) == 1
            ):
                error = sent[number].exception() if number in sent else "a function cannot be pickled, or is too large"
                reason = error or "its workers lack this process's settings or plugins"
                warnings.warn(f"the executor is passed over, since {reason}", CostWarning, stacklevel=3)
            if trial is None and fingerprint(result) is not None:
                later = range(number + 1, len(jobs))
                if executor or (count := _helpers(processes, durations, len(jobs))):
                    trial, expected = number, fingerprint(result)
                    pickles = pickled({at: jobs[at] for at in (number, *(later if executor else reversed(later)))})
                    sent = _send(stack, executor or _pool(stack, count), pickles) if pickles else {}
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


def _pool(stack: contextlib.ExitStack, count: int) -> Executor:
    environment = {"JAX_PLATFORMS": "cpu"}  # A chip serves one process at a time.
    pool = loky.ProcessPoolExecutor(count, env=environment, initializer=_end_with, initargs=(os.getpid(),))
    stack.callback(pool.shutdown, kill_workers=True)
    return cast(Executor, pool)


def _send(stack: contextlib.ExitStack, executor: Executor, pickles: dict[int, bytes]) -> dict[int, Future[Any]]:
    sent = {number: executor.submit(_run, job) for number, job in pickles.items()}
    if not isinstance(executor, loky.ProcessPoolExecutor):  # Ours is killed, with all its jobs.
        stack.callback(lambda: [future.cancel() for future in sent.values()])
    return sent


def _end_with(parent: int) -> None:
    """A parent that is killed cannot shut its workers down."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _run(job: bytes) -> Any:
    return pickle.loads(job)()
