"""Runs the checked mode, and finds the source of the undefined bits behind a fault."""

import functools
from collections.abc import Callable, Collection, Sequence

from smalti.executor.arrays import Array
from smalti.executor.checked.definedness import Undefined
from smalti.executor.checked.options import CheckOptions
from smalti.executor.checked.outputs import CheckedMachine
from smalti.executor.checked.rewritten import RacingLoadsMachine, RewrittenMachine
from smalti.executor.checked.shadows import Source
from smalti.executor.checked.subcores import SubcoreMachine
from smalti.executor.checked.synchronization import SynchronizedMachine
from smalti.executor.devices import Cluster, Outcome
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
    "parallel-loop",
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
"""The kinds of fault that the checks can be told to ignore.

What fails without the checks still fails, except for a semaphore that is not zero.
"""


def run_checked(
    stages: Sequence[Runnable],
    operands: dict[int, Sequence[Array]],
    devices: int,
    nans: bool,
    waived: Collection[str],
    watch: Watch,
) -> Outcome:
    """Checks a kernel as it was written, and then each later stage of it. The results are those of the last.

    Raises `KernelError` at the first fault, unless the fault only affects one result.
    """

    def run(
        kernel: Runnable, machine: type[SynchronizedMachine], options: CheckOptions, prints: bool = False
    ) -> Outcome:
        make = functools.partial(machine, options=options)
        with Cluster(kernel, operands, make, devices, prints, watch) as cluster:
            return cluster.run()

    def check_rewritten(kernel: Runnable) -> Outcome:
        first = CheckOptions(waived)
        results = run(kernel, RewrittenMachine, first).results
        if not first.racing:
            return Outcome(results, {})
        ignored = {*waived, *(kind for kind in WAIVABLE if kind not in ("dma-in-flight", "race"))}

        def follow_loads(only: Source | None) -> Outcome:
            return run(kernel, RacingLoadsMachine, CheckOptions(ignored, only=only, racing=first.racing))

        return Outcome(results, _with_sources(follow_loads).faults)

    def check_written(only: Source | None) -> Outcome:
        is_first = only is None
        machine = SubcoreMachine if stages[0].uses_sparse_core else CheckedMachine
        return run(stages[0], machine, CheckOptions(waived, nans and is_first, only), prints=is_first)

    outcome = _with_sources(check_written)
    for kernel in stages[1:]:
        results, faults = check_rewritten(kernel)
        outcome = Outcome(results, faults | outcome.faults)
    return outcome


def _with_sources(run: Callable[[Source | None], Outcome]) -> Outcome:
    """Calls `run(None)`, and traces each undefined bit that has an effect back to its source.

    A shadow does not say where each of its bits came from. So if there are several suspects, the kernel runs again for
    each in turn, with only that one's undefined bits followed.
    """

    def traced_back(error: Exception, result: int = -1) -> Exception:
        if not isinstance(error, Undefined):
            return error
        if len(error.suspects) <= 1:
            return error.error
        for suspect in error.suspects:
            try:
                again = run(suspect).faults.get(result)
            except (Undefined, KernelError) as stopped:
                again = stopped
            if isinstance(again, Undefined):
                return again.error
        return error.error

    try:
        results, faults = run(None)
    except Undefined as error:
        raise traced_back(error) from None
    return Outcome(results, {result: traced_back(error, result) for result, error in faults.items()})
