"""A checked run, and the search for the buffer that is to blame for a fault."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from smalti.executor.arrays import Array
from smalti.executor.checked.definedness import Undefined
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.checked.rewritten import RacingLoads, RacingLoadsMachine, RewrittenMachine
from smalti.executor.checked.shadows import Source
from smalti.executor.devices import Cluster, MakeMachine, Outcome
from smalti.executor.errors import KernelError
from smalti.executor.kernel import Runnable
from smalti.executor.watch import Watch

WAIVABLE = (
    "out-of-bounds",
    "uninitialised",
    "padding",
    "unwritten",
    "revisit",
    "parallel-write",
    "parallel-carry",
    "stale-block",
    "dma-in-flight",
    "semaphore-not-zero",
    "false-multiple",
    "gather-out-of-range",
    "division-by-zero",
    "race",
    "early-write",
    "differs-from-jax",
)
"""The kinds of fault that the checks can be told to pass. What fails without the checks fails all the same, but for a
semaphore that is not zero."""


def run_checked(
    written: Runnable,
    final: Runnable,
    operands: dict[int, Sequence[Array]],
    devices: int,
    nans: bool,
    waived: Collection[str],
    watch: Watch,
) -> Outcome:
    """Checks a kernel as it was written, and then as its pipeline left it. The results are those of the latter.

    Raises `KernelError` at the first fault, unless the fault only spoils a result.
    """

    def run(kernel: Runnable, make: MakeMachine, **options: Any) -> Outcome:
        with Cluster(kernel, operands, make, devices, watch=watch, **options) as cluster:
            return cluster.run()

    quietly = functools.partial(run, show=lambda text: None)
    checked = functools.partial(CheckedMachine, waived=waived)
    first_run = functools.partial(run, written, functools.partial(checked, nans=nans))
    outcome = _with_culprits(first_run, lambda only: quietly(written, functools.partial(checked, only=only)))
    if final is written:
        return outcome
    racing: RacingLoads = {}
    results = quietly(final, functools.partial(RewrittenMachine, racing=racing, waived=waived)).results
    if not racing:
        return Outcome(results, outcome.faults)
    passed = {*waived, *(kind for kind in WAIVABLE if kind not in ("dma-in-flight", "race"))}

    def follow_loads(only: Source | None = None) -> Outcome:
        return quietly(final, functools.partial(RacingLoadsMachine, racing=racing, waived=passed, only=only))

    return Outcome(results, _with_culprits(follow_loads, follow_loads).faults | outcome.faults)


def _with_culprits(run: Callable[[], Outcome], run_following: Callable[[Source], Outcome]) -> Outcome:
    """Calls `run`, and traces each undefined bit that has an effect back to its source.

    A shadow does not say where each of its bits came from. So if there are several suspects, the kernel runs again for
    each in turn, with only that one's undefined bits followed.
    """

    def traced_back(error: Exception, result: int = -1) -> Exception:
        if not isinstance(error, Undefined):
            return error
        for suspect in error.suspects if len(error.suspects) > 1 else ():
            try:
                again = run_following(suspect).faults.get(result)
            except (Undefined, KernelError) as stopped:
                again = stopped
            if isinstance(again, Undefined):
                return again.error
        return error.error

    try:
        results, faults = run()
    except Undefined as error:
        raise traced_back(error) from None
    return Outcome(results, {result: traced_back(error, result) for result, error in faults.items()})
