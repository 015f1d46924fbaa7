"""`report`: estimates, lowers and checks a program for each target."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from jaxlib.mlir import ir

from smalti.cost import CostWarning, Estimate
from smalti.cost.highlights import title
from smalti.cost.records import positive
from smalti.framework import Pass, Pipeline
from smalti.mosaic.call_site import CallSite, for_call
from smalti.mosaic.custom_call import kernel_calls, read_kernel
from smalti.mosaic.pipelines import whole_lowering
from smalti.report.lowering import LoweringTrace, trace_lowering
from smalti.report.records import Report
from smalti.targets import DEFAULT_TARGET, System, Target, get_system, get_target
from smalti.targets.gpus import Device

_Hardware: TypeAlias = str | Target | Device | System
_Program: TypeAlias = Callable[..., object] | ir.Module


def report(
    program: Callable[..., object] | ir.Module | str | os.PathLike[str],
    /,
    *args: object,
    target: str | Target | Device | System | Sequence[str | Target | Device | System] = DEFAULT_TARGET,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, object] | None = None,
    pipeline: str | Pass | Pipeline | None = None,
    run: bool = False,
    skew: float = 1,
    tokens_per_step: float | None = None,
    chip_hour_price: float | Mapping[str, float] | None = None,
    **kwargs: object,
) -> Report:
    """Builds a report on a function or a module, for one target or several.

    It takes the same arguments as `smalti.estimate`, and also lowers and checks the program's kernels.

    Args:
        tokens_per_step: How many tokens all devices process in one run. The report then gives tokens a second.
        chip_hour_price: The price of one chip for an hour, or one for each chip by its name. The report then gives the
            price of a run, and of a million tokens.
    """
    targets = [target] if isinstance(target, _Hardware | os.PathLike) else list(dict.fromkeys(target))
    if not targets:
        raise ValueError("a report needs at least one target")
    if tokens_per_step is not None:
        tokens_per_step = positive("tokens_per_step", tokens_per_step)
    prices = _prices(chip_hour_price, targets)
    from smalti.frontend import estimate as estimating  # These load JAX.
    from smalti.frontend.check import check
    from smalti.frontend.lower import lower

    estimates: list[Estimate] = []
    lowerings = {}
    verdicts = {}
    with _jitted_once(program, args, kwargs) as (fn, arrays, keywords):
        for each in targets:
            passes = estimating.pipeline_for(each, pipeline)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CostWarning)  # The report says the same.
                estimate = estimating.estimate(
                    fn, *arrays, target=each, trips=trips, costs=costs, pipeline=passes, run=run, skew=skew, **keywords
                )
            if any(estimate.target == earlier.target for earlier in estimates):  # Two variants of one chip.
                estimate = dataclasses.replace(estimate, target=f"{estimate.target}-{len(estimates) + 1}")
            estimates.append(estimate)
            if estimate.kernels:
                chip = get_target(each)
                module = lower(fn, *arrays, target=chip, **keywords).module if callable(fn) else fn
                lowerings[estimate.target] = _lowerings(module, estimate, whole_lowering(passes, chip), chip)
                verdicts[estimate.target] = check(fn, *arrays, target=chip, **keywords)
    by_target = {estimate.target: price for estimate, price in zip(estimates, prices, strict=True) if price}
    return Report(title(estimates[0]), tuple(estimates), lowerings, verdicts, tokens_per_step, by_target)


@contextlib.contextmanager
def _jitted_once(
    program: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[tuple[_Program, Sequence[object], Mapping[str, object]]]:
    """Yields a module, or the call with its function jitted, so that one report traces it once for each target."""
    from smalti.frontend.programs import is_function, jitted_call, module_of
    from smalti.frontend.snapshots import new_traces

    if not is_function(program):
        yield module_of(program), args, kwargs
    elif hasattr(program, "trace"):
        yield program, args, kwargs
    else:
        with new_traces():
            yield jitted_call(program, args, kwargs)[:3]


def _prices(given: float | Mapping[str, float] | None, targets: Sequence[_Hardware]) -> list[float | None]:
    """Returns the price of a chip-hour on each target, or None where there is none."""
    if not isinstance(given, Mapping):
        return [None if given is None else positive("chip_hour_price", given)] * len(targets)
    chips = [get_system(target).chip.name for target in targets]
    by_chip = {}
    for name, price in given.items():
        by_chip[name if name in chips else get_system(name).chip.name] = positive("chip_hour_price", price)
    return [by_chip.get(chip) for chip in chips]


def _lowerings(module: ir.Module, estimate: Estimate, pipeline: Pipeline, chip: Target) -> tuple[LoweringTrace, ...]:
    """Traces the lowering of each of the estimate's kernels. Kernels with the same body are lowered once."""
    calls = kernel_calls(module)
    if not calls:
        return (trace_lowering(module, pipeline, chip),)
    bodies = [call.attributes["backend_config"] for call in calls]

    @functools.cache
    def trace(position: int) -> LoweringTrace:
        kernel = read_kernel(calls[position])
        return trace_lowering(kernel.module, for_call(pipeline, CallSite.of(kernel)), chip)

    return tuple(trace(bodies.index(bodies[kernel.position])) for kernel in estimate.kernels)
