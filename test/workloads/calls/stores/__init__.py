"""Random calls with one narrow, masked, strided or unaligned store, and DMAs in flight as near to it as they can be.

    PYTHONPATH=test python -m workloads.calls --stores 0:3000

A pass that writes back memory around the store destroys the data of an incoming DMA, and races with an outgoing one.
"""

import numpy as np

import smalti
from smalti.framework import Pipeline
from smalti.targets import get_target
from workloads.calls.stores.kernels import function_of
from workloads.calls.stores.plans import draw
from workloads.calls.stores.reference import results_of

__all__ = ["MODES", "function_of", "generate", "ruling_on"]

_LEGALIZED = {"pipeline": "legalize-mosaic"}
MODES = {
    "legalized-numpy": _LEGALIZED | {"compiled": False},
    "legalized-compiled": _LEGALIZED | {"compiled": True},
    "legalized-checked": _LEGALIZED | {"checks": True},
    "numpy": {"compiled": False},
    "compiled": {"compiled": True},
    "checked": {"checks": True},
}


def generate(seed):
    """A plan, and its results."""
    plan = draw(np.random.default_rng(seed))
    return plan, results_of(plan)


def ruling_on(judge, plan):
    """What Mosaic 0.8.1's passes say to the legalized kernel."""
    (fn, arguments), chip = function_of(plan), get_target(plan.chip)
    module = smalti.lower(fn, *arguments, target=chip).kernels[0].module
    Pipeline.parse("legalize-mosaic").for_target(chip).run(module)
    return judge(module, chip)
