"""Random calls with one narrow, masked, strided or unaligned store, and DMAs in flight as near to it as they can be.

    PYTHONPATH=test python -m workloads.calls --stores 0:3000

A pass that writes back memory around the store destroys the data of an incoming DMA, and races with an outgoing one.
"""

import numpy as np

import smalti
from smalti.framework import Pipeline, walk
from smalti.mosaic.ops import DMA, WAITS
from smalti.targets import get_target
from workloads.calls.stores.kernels import function_of
from workloads.calls.stores.plans import draw
from workloads.calls.stores.reference import results_of

__all__ = ["MODES", "check_accepted", "function_of", "generate"]

_LEGALIZED = {"pipeline": "legalize-mosaic{lenient=false}", "lowered": False}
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


def check_accepted(mosaic, plan):
    """Asserts that Mosaic 0.8.1's passes accept the legalized kernel, and returns their result."""
    (fn, arguments), chip = function_of(plan), get_target(plan.chip)
    module = smalti.lower(fn, *arguments, target=chip).kernels[0].module
    Pipeline.parse(_LEGALIZED["pipeline"]).for_target(chip).run(module)
    for op in [op for op in walk(module.operation) if op.name in (DMA, *WAITS)]:
        op.erase()  # Those passes cannot read the waits of JAX 0.12, and reject a DMA of an operand that they pad.
    result = mosaic(module, chip)
    assert result.status == "accepted", result.reason
    return result
