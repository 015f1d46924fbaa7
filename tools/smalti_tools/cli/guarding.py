"""The budget flags of `smalti report` and `smalti diff`, and the exit status for each kind of failure."""

import argparse
import sys
from collections.abc import Sequence

from smalti.diffs.budgets import Budget, Failure
from smalti.framework.locations import printable
from smalti_tools.console import UsageError

STATUSES = {"rejected": 3, "values": 4, "time": 5, "memory": 6, "regression": 7}
"""By kind of failure. 1 is for any other failure, and 2 for an environment variable that cannot take effect."""


def add_budget(parser: argparse.ArgumentParser, baseline: str) -> None:
    """Adds the flags that `read_budget` reads. `baseline` names what a regression is measured against."""
    add = parser.add_argument_group("budgets", "each fails the command, with the status in brackets").add_argument
    add("--max-time", metavar="TIME", help=f"the longest predicted time, such as 100us [{STATUSES['time']}]")
    add("--max-vmem", metavar="SIZE", help=f"the most VMEM for one kernel, such as 8MiB [{STATUSES['memory']}]")
    add("--max-hbm", metavar="SIZE", help=f"the most HBM in use at one time, such as 12GiB [{STATUSES['memory']}]")
    regression = f"how much slower than {baseline} it may be, such as 5%% [{STATUSES['regression']}]"
    add("--max-regression", metavar="PERCENT", help=regression)


def read_budget(arguments: argparse.Namespace) -> Budget:
    try:
        return Budget(
            time=arguments.max_time, vmem=arguments.max_vmem, hbm=arguments.max_hbm, regression=arguments.max_regression
        )
    except ValueError as error:
        raise UsageError(str(error)) from None


def report_failures(failures: Sequence[Failure]) -> int:
    """Prints every failure, and returns the lowest of their statuses, or 0."""
    sys.stdout.flush()
    for failure in failures:
        print(printable(f"smalti: error: {failure.message}"), file=sys.stderr)
    return min((STATUSES[failure.kind] for failure in failures), default=0)
