"""Every workload in each mode. A slice runs by default, and the rest with `-m slow`.

test/corpus has the NumPy executor on lowered kernels.
"""

import contextlib
import importlib

import pytest

from smalti.mosaic.verdicts import PortabilityError
from workloads import SUITES, executor
from workloads.features import SPLIT_TILES

MODES = {
    "compiled": {"compiled": True, "lowered": False},
    "compiled-lowered": {"compiled": True},
    "checked": {"checks": True, "lowered": False},
    "checked-lowered": {"checks": True},
}
CASES = {suite: importlib.import_module(f"workloads.{suite}").CASES for suite in SUITES}
# One case in so many is quick, in the modes in turn.
QUICK = {"kernels": 7, "probes": 71, "reports": 7, "features": 7, "gaps": 19}


def cases():
    for suite, names in CASES.items():
        for number, name in enumerate(names):
            for turn, mode in enumerate(MODES):
                is_quick = suite in QUICK and number % QUICK[suite] == 0 and number % len(MODES) == turn
                yield pytest.param(suite, name, mode, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.filterwarnings("ignore::smalti.executor.ExecutorWarning")
@pytest.mark.parametrize(("suite", "name", "mode"), list(cases()))
def test_values(suite, name, mode):
    is_rejected = name in SPLIT_TILES and mode == "checked-lowered"
    with pytest.raises(PortabilityError, match="a DMA moves whole tiles") if is_rejected else contextlib.nullcontext():
        executor.check(CASES[suite][name](), "v5p", **MODES[mode])
