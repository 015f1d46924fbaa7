"""The pytest plugin of suites.py: lets a checkout's tests be imported, samples them, and logs how each ends."""

import collections
import importlib.abc
import importlib.machinery
import json
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

SETTINGS = json.loads(os.environ["OUTSIDE_SUITE"])
CHECKOUT = Path(SETTINGS["checkout"])


class MockModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Provides mocks of the packages that tpu-inference's helpers import, and its kernels never use."""

    def find_spec(self, name, path, target=None):
        is_unused = name.partition(".")[0] in ("vllm", "torch", "torchax", "tokamax")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_unused else None

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(mock.MagicMock(), name)


def pytest_configure(config):
    if (CHECKOUT / "tpu_inference").is_dir():
        # tpu_inference/__init__.py asks a cloud's metadata server, so empty packages take their place.
        for name in ("tpu_inference", "tests"):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(CHECKOUT / name)]
        sys.meta_path.append(MockModules())
    else:
        import jax._src.pallas

        # Tests from another release than the one installed read this setting, which only concerns GPUs.
        vars(jax._src.config).setdefault("jax_pallas_use_mosaic_gpu", types.SimpleNamespace(value=False))
        # The wheel lacks some helpers of JAX's tests.
        for package in (jax._src, jax._src.pallas):
            package.__path__.append(str(CHECKOUT.joinpath(*package.__name__.split("."))))


def pytest_collection_modifyitems(items):
    """Samples each test's sets of parameters, and gives several devices to the tests that need them.

    Classes that set INTERPRET are dropped: they test JAX's interpreter, not a chip.
    """
    families = collections.defaultdict(list)
    for item in items:
        if not getattr(item.cls, "INTERPRET", False):
            method = getattr(item.cls, item.name, None)
            name = getattr(getattr(method, "__wrapped__", method), "__qualname__", re.sub(r"\[.*", "", item.name))
            families[item.parent, name].append(item)
        if re.search(
            "distributed|all_gather|sharded|collective|remote|shard_map|fused_moe", item.nodeid, re.IGNORECASE
        ):
            item.add_marker(pytest.mark.smalti(devices=SETTINGS["devices"]))
    items.clear()
    for family in families.values():
        count = min(SETTINGS["each"] or len(family), len(family))
        family.sort(key=lambda item: [int(part) for part in re.findall(r"\d+", item.name)])
        items += family[:count] if SETTINGS["first"] else [family[k * len(family) // count] for k in range(count)]


def pytest_collectreport(report):
    if not report.passed:
        log(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or (report.when != "teardown" and not report.passed):
        log(report)


def log(report):
    """Appends a test's result to the log, as a line of JSON. Only the main process writes."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    crash = getattr(report.longrepr, "reprcrash", None)
    entry = {"test": report.nodeid, "outcome": report.outcome, "xfail_reason": getattr(report, "wasxfail", None)}
    entry |= {
        "message": crash.message if crash else str(report.longrepr or ""),
        "seconds": getattr(report, "duration", 0),
    }
    with open(SETTINGS["log"], "a", encoding="utf-8") as file:
        print(json.dumps(entry), file=file)
