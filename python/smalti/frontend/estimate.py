"""`smalti.estimate`: lowers a function, runs `cost-annotate`, and reads what it wrote."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from numpy.typing import ArrayLike

from smalti.compat.arguments import module_arguments
from smalti.compat.capture.host_callbacks import lower_with_stand_ins
from smalti.compat.compiling import compile_module
from smalti.compat.interception import current
from smalti.compat.jit_options import compiler_options
from smalti.compat.whole_primitives import lower_whole
from smalti.cost.annotations import read_estimate, write_given_cost
from smalti.cost.records import CostWarning, Estimate
from smalti.cost.rules import OpInfo, apply_rule, rule_name
from smalti.cost.runs import RunInputs
from smalti.framework import Pass, Pipeline, walk
from smalti.framework.garbage import collecting_later
from smalti.framework.registry import lookup
from smalti.frontend.argument_values import argument_arrays, module_with_values
from smalti.frontend.lower import Lowered, as_chip
from smalti.frontend.programs import is_function, jitted_call, lower_for, module_of
from smalti.mosaic.custom_call import copy_module
from smalti.mosaic.pipelines import has_legalizing, with_legalizing
from smalti.targets import DEFAULT_TARGET, System, Target, get_system
from smalti.targets.flags import environment_flags, system_with_flags
from smalti.targets.gpus import Device

_Hardware = str | Target | Device | System


def estimate(
    fn: Callable[..., object] | Lowered | ir.Module | str | os.PathLike[str],
    /,
    *args: object,
    target: str | Target | Device | System | None = None,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, object] | None = None,
    pipeline: str | Pass | Pipeline | None = None,
    run: bool = False,
    skew: float = 1,
    **kwargs: object,
) -> Estimate:
    """Estimates the counts, time and memory of `fn(*args, **kwargs)`, from shapes and small arrays alone.

    Args:
        fn: A function; a StableHLO or Mosaic module: parsed, as text, as a path, or from `smalti.lower`; or XLA's HLO,
            before or after optimisation: as text, as a path, or as a `jax.stages.Compiled`.
        target: A TPU, a GPU or a `System`. By default the v5e, or what a module from `smalti.lower` was lowered for.
        trips: The trip counts that the result lists as unknown, by their keys, or one count for all of them.
        costs: By the name of an op, a custom call or a kernel: a `Cost`, a `pl.CostEstimate`, or a function from an
            `OpInfo` to either.
        pipeline: The passes to run on each kernel first; smalti adds the rest of the lowering. By default, those of
            an enclosing `smalti.hook` for the same chip.
        run: Execute the program once, and cost the trips, branches and sizes of that run. Arguments that are given as
            shapes get seeded values.
        skew: How many times its share of the rows the busiest group of a router gets, where its choices are not known.
    """
    if target is None:
        target = fn.target if isinstance(fn, Lowered) else DEFAULT_TARGET
    system = system_with_flags(get_system(target), environment_flags() | compiler_options(fn))
    annotate = cost_pass(system, trips, pipeline=pipeline_for(target, pipeline), skew=skew)
    if isinstance(fn, jax.stages.Traced):
        raise TypeError("a Traced may have been made for another chip: pass the function and its arguments")
    arrays: Mapping[int, ArrayLike] = {}
    if is_function(fn):
        module, _, arrays = _lower(fn, args, kwargs, annotate.system.chip)
    elif args or kwargs:
        raise TypeError("only a function takes arguments, and this is a module")
    else:
        module = module_of(fn)
    if run:
        annotate = dataclasses.replace(annotate, execute=RunInputs(arrays, compile_module))
    return _with_advice(annotate, module, costs)


def _with_advice(annotate: Any, module: ir.Module, costs: Mapping[str, object] | None) -> Estimate:
    """Costs a module. Its kernels' advice is computed when it is first read, unless that would take a second run."""
    advising = dataclasses.replace(annotate, advise=True)
    if annotate.execute:
        return run(advising, module, costs, stacklevel=3)
    # A pipeline changes a lone kernel in place.
    result = run(annotate, copy_module(module) if annotate.pipeline else module, costs, stacklevel=3)

    def advised() -> Estimate:
        with warnings.catch_warnings(action="ignore", category=CostWarning):  # The first run has given them.
            return run(advising, module, costs)

    return result.with_advice_from(advised)


def estimate_cost(fun: Callable[..., object], /, *args: object, **kwargs: object) -> pl.CostEstimate:
    """Estimates `fun(*args, **kwargs)` for a `pallas_call` to declare, as `pl.estimate_cost` does.

    Its bytes are those of the arguments and the results, since a kernel keeps everything between them in VMEM.
    """
    annotate = dataclasses.replace(cost_pass(DEFAULT_TARGET), layouts=False)
    module, lowered = lower_with_values(lambda *args: fun(*args, **kwargs), args, {}, annotate.chip)
    cost = run(annotate, module)
    arrays = jax.tree.leaves((lowered.args_info, lowered.out_info))
    size = sum(int(np.prod(array.shape, dtype=object)) * array.dtype.itemsize for array in arrays)
    return pl.CostEstimate(flops=cost.flops, transcendentals=cost.transcendentals, bytes_accessed=size)


def pipeline_for(target: _Hardware, given: str | Pass | Pipeline | None) -> Pipeline | None:
    """Returns the passes to run on each kernel before it is costed.

    An enclosing hook for the same chip supplies the default. If that hook legalizes kernels, it would do so after the
    `given` passes too. So `estimate(pipeline="mine")` under `hook()` equals `estimate()` under `hook(pipeline="mine")`.
    """
    active, enclosing = current(), None
    if active is not None and active.chip.name == get_system(target).chip.name:
        enclosing = getattr(active, "pipeline", None)
    if given is None:
        return enclosing
    passes = Pipeline.parse(given)
    return with_legalizing(passes) if has_legalizing(enclosing) else passes


def cost_pass(
    target: _Hardware,
    trips: Mapping[str, int] | int | None = None,
    only: str | None = None,
    pipeline: Pipeline | None = None,
    skew: float = 1,
) -> Any:
    """Returns the pass `cost-annotate` with these options. It raises for malformed ones."""
    if isinstance(trips, Mapping):
        entries = tuple(f"{key}={count}" for key, count in trips.items())
    else:
        entries = () if trips is None else (str(trips),)
    registered = lookup("cost-annotate")
    if registered is None:
        raise RuntimeError("the pass cost-annotate is not installed")
    return registered.factory(
        target=target, trips=entries, only=only, annotate_ops=False, advise=False, pipeline=pipeline, skew=skew
    )


def lower_with_values(
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    chip: Target | Device,
    whole: bool = False,
) -> tuple[ir.Module, jax.stages.Lowered]:
    """Lowers a call. Returns its module, which has the values of small arguments on it, and JAX's `Lowered`.

    With `whole`, a function such as `lax.logistic` is one op, as in a jaxpr.
    """
    return _lower(fn, args, kwargs, chip, whole)[:2]


@collecting_later()
def _lower(
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    chip: Target | Device,
    whole: bool = False,
) -> tuple[ir.Module, jax.stages.Lowered, Mapping[int, ArrayLike]]:
    """Does the work of `lower_with_values`, and also returns the arrays that the arguments have, by position."""
    call = jitted_call(fn, args, kwargs)
    platform = "tpu" if isinstance(chip, Target) else "cuda"
    with as_chip(chip):
        traced = call.trace()
        lowered = lower_with_stand_ins(lambda: lower_whole(traced, platform)) if whole else lower_for(traced, platform)
    leaves = module_arguments(call.function, lowered, call.args, call.kwargs)
    return module_with_values(lowered, leaves), lowered, argument_arrays(lowered, leaves)


def run(annotate: Pass, module: ir.Module, costs: Mapping[str, object] | None = None, stacklevel: int = 2) -> Estimate:
    """Runs the pass from `cost_pass` on a module, and returns the estimate that it writes there."""
    if costs:
        _attach_costs(module, costs, stacklevel + 1)
    for diagnostic in Pipeline.parse(annotate).run(module, verify_each=False):
        if diagnostic.severity == "warning":
            warnings.warn(str(diagnostic), CostWarning, stacklevel=stacklevel + 1)
    return read_estimate(module)


def _attach_costs(module: ir.Module, costs: Mapping[str, object], stacklevel: int) -> None:
    """Writes the user's `costs` on the ops that they name."""
    unused = set(costs)
    for op in walk(module):
        names = (getattr(op.attributes.get("kernel_name"), "value", None), rule_name(op))
        if name := next((name for name in names if name in costs), None):
            write_given_cost(op, apply_rule(costs[name], OpInfo.of(op)))
            unused.discard(name)
    for name in sorted(unused):
        message = f"a cost was given for {name!r}, but the program has no such op"
        warnings.warn(message, CostWarning, stacklevel=stacklevel + 1)
