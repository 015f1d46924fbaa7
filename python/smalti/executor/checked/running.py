"""A checked run, and the search for the buffer that is to blame for a fault."""

import functools
from collections.abc import Collection, Sequence

from smalti.executor.arrays import Array
from smalti.executor.checked.definedness import Undefined
from smalti.executor.checked.outputs import CheckedMachine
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
    "stale-block",
    "dma-in-flight",
    "semaphore-not-zero",
    "false-multiple",
    "gather-out-of-range",
    "division-by-zero",
    "race",
    "early-write",
)
"""The kinds of fault that the checks can be told to pass. What fails without the checks fails all the same."""


def run_checked(
    kernel: Runnable,
    operands: dict[int, Sequence[Array]],
    devices: int,
    nans: bool,
    waived: Collection[str],
    watch: Watch,
) -> Outcome:
    """Raises `KernelError` at the first fault, unless the fault only spoils a result."""

    def traced_back(error: Exception, result: int = -1) -> Exception:
        """A shadow does not say which buffer each of its bits came from. So if there are several suspects, the kernel
        runs again for each in turn, with only that one's undefined bits followed."""
        if not isinstance(error, Undefined):
            return error
        for suspect in error.suspects if len(error.suspects) > 1 else ():
            make = functools.partial(CheckedMachine, only=suspect, waived=waived)
            try:
                with Cluster(kernel, operands, make, devices, lambda text: None, watch) as cluster:
                    again = cluster.run().faults.get(result)
            except (Undefined, KernelError) as stopped:
                again = stopped
            if isinstance(again, Undefined):
                return again.error
        return error.error

    try:
        make = functools.partial(CheckedMachine, nans=nans, waived=waived)
        with Cluster(kernel, operands, make, devices, watch=watch) as cluster:
            results, faults = cluster.run()
    except Undefined as error:
        raise traced_back(error) from None
    return Outcome(results, {result: traced_back(error, result) for result, error in faults.items()})
