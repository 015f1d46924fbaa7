"""Random whole calls: grids, windows, aliases, scratch, scalar prefetch and DMAs, each fixed by a seed.

    PYTHONPATH=test python -m workloads.calls 0:5000

A plan is plain data. `kernels` makes a `pallas_call` of it, and `reference` carries it out in NumPy, as Pallas's docs
describe the pipeline. Only plans that have exactly one right answer on a chip are kept.

`stores` is a second family of calls, with DMAs in flight beside a store.
"""

import itertools

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

import smalti
from smalti.frontend.lower import as_chip
from workloads.calls.kernels import function_of
from workloads.calls.plans import draw
from workloads.calls.reference import Undefined, results_of

MODES = {"default": {}, "unlowered": {"lowered": False}, "numpy": {"compiled": False}, "checked": {"checks": True}}
COMPILED = {"compiled": {"compiled": True}, "compiled-unlowered": {"compiled": True, "lowered": False}}


def generate(seed):
    """A plan, and its results."""
    for attempt in itertools.count():
        plan = draw(np.random.default_rng([seed, attempt]))
        try:
            return plan, results_of(plan)
        except Undefined:
            continue


def traced_once(plan, function_of=function_of):
    """As `function_of`, for running in several modes."""
    fn, arguments = function_of(plan)
    with as_chip(plan.chip):
        return jaxpr_as_fun(jax.make_jaxpr(fn)(*arguments)), jax.tree.leaves(arguments)


def check(plan, expected, call=None, **options):
    fn, arguments = call or function_of(plan)
    for got, want in zip(smalti.interpret(fn, plan.chip, **options)(*arguments), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(got).astype(np.float32), want)
