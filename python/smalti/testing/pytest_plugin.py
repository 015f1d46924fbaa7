"""`pytest --smalti-interpret=CHIP`: runs a suite that was written for a TPU, without one.

It also has the fixture `smalti_baseline`, which guards a program's predicted time and memory.

pytest loads this in every project, so nothing else is imported until the option or its variable is found to be set.
"""

import argparse
import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from smalti.frontend.environment import activate_from_environment, running_tests
from smalti.testing.expected_failures import ExpectedFailure, read_list

if TYPE_CHECKING:
    from xdist.workermanage import WorkerController

    from smalti.testing.baselines import BaselineCheck

_MARKER_OPTIONS = ("checks", "strict", "nans", "numerics", "waive", "lowered", "compiled", "devices")
_VARIABLES = ("interpret", "checks", "strict", "numerics", "devices", "waive", "lowered", "compiled")
_UNMATCHED_SHOWN = 10
_GIVEN = pytest.StashKey[dict[str, str]]()
_EXPECTED = pytest.StashKey[list[ExpectedFailure]]()
_MATCHED = pytest.StashKey[set[int]]()
"""The lines of the list of expected failures that match a test. It is set once tests have been collected."""
_KERNELS = pytest.StashKey[collections.Counter[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("smalti")

    def add(name: str, help: str, **options: Any) -> None:
        group.addoption(f"--smalti-{name}", help=help, **options)

    add("interpret", "run every Pallas TPU kernel in smalti's executor, as on this chip", metavar="TARGET")
    add("checks", "look for every kind of fault in kernels", action="store_const", const="1")
    add("strict", "raise an error for a kernel that the chip's compiler rejects", action="store_const", const="1")
    add("waive", "kinds of fault that the checks ignore, with commas between", metavar="KINDS")
    add("numerics", "round as a chip does (the default), or not", choices=["chip", "exact"])
    add("devices", "how many devices the tests see", metavar="N")
    add("no-lowering", "run kernels as Pallas made them", action="store_const", const="0", dest="smalti_lowered")
    add("compiled", "1 to compile kernels with XLA, 0 to run them on NumPy; by default the faster", choices=["0", "1"])
    add("xfail", "a list of the tests that are expected to fail, each with its reason after a '#'", metavar="FILE")
    add("update-baselines", "store the estimates of the smalti_baseline fixture anew", action="store_true")


@pytest.fixture
def smalti_baseline(request: pytest.FixtureRequest) -> "BaselineCheck":
    """A function that fails the test if a program is over its budget, or slower than its stored baseline."""
    from smalti.testing.baselines import BaselineCheck

    return BaselineCheck(request.node, request.config.getoption("smalti_update_baselines"))


def _export(config: pytest.Config, options: argparse.Namespace) -> dict[str, str]:
    """Sets the variables until the run ends. JAX reads them as it starts, here and in processes that tests start."""
    values = {f"SMALTI_{name.upper()}": getattr(options, f"smalti_{name}", None) for name in _VARIABLES}
    given = {variable: value for variable, value in values.items() if value}
    if config.stash.get(_GIVEN, None) != given:
        config.stash[_GIVEN] = given
        stack = contextlib.ExitStack()
        stack.enter_context(running_tests(given))
        config.add_cleanup(stack.close)
    return given


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Sets the variables before any conftest.py is imported, since one may ask for the devices."""
    _export(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"smalti({', '.join(f'{name}=' for name in _MARKER_OPTIONS)}): options under --smalti-interpret"
    )
    given = _export(config, config.option)
    path = config.getoption("smalti_xfail")
    if (given or path) and not os.environ.get("SMALTI_INTERPRET"):
        raise pytest.UsageError("smalti: its options need --smalti-interpret=TARGET")
    config.stash[_EXPECTED] = read_list(Path(path)) if path else []
    config.stash[_KERNELS] = collections.Counter()


def pytest_collection(session: pytest.Session) -> None:
    """Activates the interpreter after the first conftest.py files, which may set up JAX, and before any test."""
    try:
        activate_from_environment()
    except Exception as error:
        raise pytest.UsageError(f"smalti: {error}") from None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Marks the expected failures. This comes before `-k` and `-m`, so that deselected tests match too."""
    matched = config.stash.setdefault(_MATCHED, set())
    for item in items:
        if entries := [entry for entry in config.stash[_EXPECTED] if entry.matches(item)]:
            item.add_marker(pytest.mark.xfail(reason=entries[0].reason))
            matched.update(entry.line for entry in entries)


@pytest.fixture(autouse=True)
def _smalti_marker(request: pytest.FixtureRequest) -> Iterator[None]:
    """Applies a test's `smalti` markers while it runs. For each option, the closest marker wins."""
    markers = list(request.node.iter_markers("smalti"))
    if not markers or not os.environ.get("SMALTI_INTERPRET"):
        yield
        return
    import jax

    from smalti.compat.emulation.device_counts import show_devices
    from smalti.compat.interception import current, intercept_everything

    options = {name: value for marker in reversed(markers) for name, value in marker.kwargs.items()}
    if any(marker.args for marker in markers) or not set(options) <= set(_MARKER_OPTIONS):
        pytest.fail(f"the smalti marker takes these keywords: {', '.join(_MARKER_OPTIONS)}", pytrace=False)
    if "waive" in options:
        options["waive"] = frozenset([options["waive"]] if isinstance(options["waive"], str) else options["waive"])
    wanted = options.pop("devices", None) or jax.device_count()
    outer = current()
    assert outer is not None
    jax.devices()  # The backends choose what is shown as they start.
    intercept_everything(dataclasses.replace(outer, **options))
    shown = show_devices(wanted)
    try:
        if jax.device_count() < wanted:
            pytest.fail(f"the test needs {wanted} devices: run with --smalti-devices={wanted}", pytrace=False)
        yield
    finally:
        show_devices(shown)
        intercept_everything(outer)


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Counts the kernels that ran. A worker of pytest-xdist hands its counts to the controller."""
    if os.environ.get("SMALTI_INTERPRET"):
        from smalti.executor.watch import KERNELS_RUN

        stash = session.config.stash
        stash[_KERNELS].update(KERNELS_RUN)
        KERNELS_RUN.clear()  # This process may run pytest again.
        output = getattr(session.config, "workeroutput", {})
        output.update(smalti_kernels=dict(stash[_KERNELS]), smalti_matched=list(stash.get(_MATCHED, set())))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: "WorkerController") -> None:
    """Takes over the counts of a worker of pytest-xdist that has ended."""
    output = getattr(node, "workeroutput", {})
    if "smalti_kernels" in output:
        node.config.stash[_KERNELS].update(output["smalti_kernels"])
        node.config.stash.setdefault(_MATCHED, set()).update(output["smalti_matched"])


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    if target := os.environ.get("SMALTI_INTERPRET"):
        for message in _unmatched_lines(config):
            terminalreporter.write_line(f"smalti: warning: {message}", yellow=True)
        kernels = config.stash[_KERNELS]
        modes = "; ".join(f"{count} {mode}" for mode, count in kernels.most_common())
        count = "1 kernel" if kernels.total() == 1 else f"{kernels.total()} kernels"
        summary = f"smalti: {count} ran in the executor, as on a {target}"
        terminalreporter.write_line(f"{summary} ({modes})" if modes else summary)


def _unmatched_lines(config: pytest.Config) -> list[str]:
    """Returns a message for each line of the expected failures that matches no test."""
    if _MATCHED not in config.stash:
        return []
    path = config.getoption("smalti_xfail")
    unmatched = [entry for entry in config.stash[_EXPECTED] if entry.line not in config.stash[_MATCHED]]
    messages = [f"{path}:{entry.line}: no collected test matches {entry.name!r}" for entry in unmatched]
    if len(messages) > _UNMATCHED_SHOWN and config.getoption("verbose") <= 0:
        rest = len(messages) - _UNMATCHED_SHOWN
        return [*messages[:_UNMATCHED_SHOWN], f"{path} has {rest} more such lines, which -v shows"]
    return messages
