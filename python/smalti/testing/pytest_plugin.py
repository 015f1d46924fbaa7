"""`pytest --smalti-interpret=CHIP`: a suite that was written for a TPU, run with none.

pytest loads this in every project, so nothing else is imported until the switch is found to be on.
"""

import collections
import dataclasses
import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from smalti.frontend.switches import expect_tests, switch_on

_MARKER_OPTIONS = ("checks", "strict", "nans", "numerics", "waive", "lowered", "compiled", "devices")
_VARIABLES = ("interpret", "checks", "strict", "numerics", "devices", "waive", "lowered", "compiled")
_EXPECTED = pytest.StashKey[list[tuple[str, str]]]()
_KERNELS = pytest.StashKey[collections.Counter[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("smalti")

    def add(name: str, help: str, **options: Any) -> None:
        group.addoption(f"--smalti-{name}", help=help, **options)

    add("interpret", "run every Pallas TPU kernel in smalti's executor, as on this chip", metavar="TARGET")
    add("checks", "look for every kind of fault in kernels", action="store_const", const="1")
    add("strict", "raise an error for a kernel that the chip's compiler refuses", action="store_const", const="1")
    add("waive", "kinds of fault that the checks are to pass, with commas between", metavar="KINDS")
    add("numerics", "round as a chip does (the default), or not", choices=["chip", "exact"])
    add("devices", "how many devices the tests see", metavar="N")
    add("no-lowering", "run kernels as Pallas made them", action="store_const", const="0", dest="smalti_lowered")
    add("compiled", "1 to compile kernels with XLA, 0 to run them on NumPy; by default the sooner", choices=["0", "1"])
    add("xfail", "a list of the tests that are expected to fail, each with its reason after a '#'", metavar="FILE")


def _export(options: Any) -> dict[str, str]:
    """JAX reads the variables as it starts its backends, in this process and in those that tests start."""
    expect_tests()
    given = {name: value for name in _VARIABLES if (value := getattr(options, f"smalti_{name}", None))}
    os.environ.update({f"SMALTI_{name.upper()}": value for name, value in given.items()})
    return given


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may ask for the devices as it is imported."""
    _export(early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"smalti({', '.join(f'{name}=' for name in _MARKER_OPTIONS)}): options under --smalti-interpret"
    )
    given, path = _export(config.option), config.getoption("smalti_xfail")
    if (given or path) and not os.environ.get("SMALTI_INTERPRET"):
        raise pytest.UsageError("smalti: its options need --smalti-interpret=TARGET")
    config.stash[_EXPECTED], config.stash[_KERNELS] = _read_expected(Path(path)) if path else [], collections.Counter()


def _read_expected(path: Path) -> list[tuple[str, str]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise pytest.UsageError(f"smalti: cannot read {path} as UTF-8 text: {error}") from None
    entries = (f" {line}".replace("\t", " ").partition(" #") for line in lines)
    return [(name.strip(), reason.strip() or f"listed in {path.name}") for name, _, reason in entries if name.strip()]


def pytest_collection(session: pytest.Session) -> None:
    """After the first conftest.py files, which may have settings for JAX, and before any test module is imported."""
    try:
        switch_on()
    except Exception as error:
        raise pytest.UsageError(f"smalti: {error}") from None


def _is_listed(test: str, name: str) -> bool:
    """A name stands for the tests under it too, and may leave out leading folders. Only `*` is special."""
    pattern = name.replace("[", "[[]").replace("?", "[?]")
    return any(fnmatch.fnmatchcase(test, f"{a}{pattern}{b}") for a in ("", "*/", "*::") for b in ("", "::*", "[[]*"))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        for name, reason in config.stash[_EXPECTED]:
            if _is_listed(item.nodeid, name):
                item.add_marker(pytest.mark.xfail(reason=reason))
                break


@pytest.fixture(autouse=True)
def _smalti_marker(request: pytest.FixtureRequest) -> Iterator[None]:
    """The closest marker has the last word on each option."""
    markers = list(request.node.iter_markers("smalti"))
    if not markers or not os.environ.get("SMALTI_INTERPRET"):
        yield
        return
    import jax

    from smalti.compat.identity import show_devices
    from smalti.compat.interception import current, intercept_everything

    options = {name: value for marker in reversed(markers) for name, value in marker.kwargs.items()}
    if any(marker.args for marker in markers) or not set(options) <= set(_MARKER_OPTIONS):
        pytest.fail(f"the smalti marker takes these keywords: {', '.join(_MARKER_OPTIONS)}", pytrace=False)
    if "waive" in options:
        options["waive"] = frozenset([options["waive"]] if isinstance(options["waive"], str) else options["waive"])
    wanted, outer = options.pop("devices", None) or jax.device_count(), current()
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
    if os.environ.get("SMALTI_INTERPRET"):
        from smalti.executor.watch import KERNELS_RUN

        session.config.stash[_KERNELS].update(KERNELS_RUN)
        getattr(session.config, "workeroutput", {})["smalti_kernels"] = dict(KERNELS_RUN)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """A worker of pytest-xdist has ended."""
    node.config.stash[_KERNELS].update(getattr(node, "workeroutput", {}).get("smalti_kernels", {}))


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if target := os.environ.get("SMALTI_INTERPRET"):
        kernels = config.stash[_KERNELS]
        modes = "; ".join(f"{count} {mode}" for mode, count in kernels.most_common())
        count = f"{kernels.total()} kernel{'s' * (kernels.total() != 1)}"
        terminalreporter.write_line(f"smalti: {count} ran in the executor, as on a {target}{modes and f' ({modes})'}")
