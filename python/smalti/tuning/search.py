"""`smalti.tune`: estimates every configuration, drops those that cannot run, and ranks the rest."""

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import SupportsFloat

import rich.console
import rich.progress

from smalti.cost import CostWarning, Estimate
from smalti.cost.highlights import live_arrays, located
from smalti.cost.wording import size
from smalti.framework import Pass, Pipeline
from smalti.frontend.estimate import cost_pass, pipeline_for
from smalti.mosaic.verdicts import PortabilityError
from smalti.targets import DEFAULT_TARGET, System, Target, get_system, get_target
from smalti.targets.flags import environment_flags, system_with_flags
from smalti.targets.gpus import Device
from smalti.tuning.records import Candidate, Config, Ranking, Rejection, describe
from smalti.tuning.spaces import Space, configurations
from smalti.tuning.trials import CostJob, Problem, overflow
from smalti.tuning.workers import share


def tune(
    make_fn: Callable[..., object],
    space: Space,
    /,
    *args: object,
    target: str | Target | Device | System = DEFAULT_TARGET,
    per: str | Callable[..., float] | None = None,
    context: Callable[..., contextlib.AbstractContextManager[object]] | None = None,
    measure: Callable[..., float] | None = None,
    top: int = 3,
    vmem_limit_bytes: int | None = None,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, object] | None = None,
    pipeline: str | Pass | Pipeline | None = None,
    skew: float = 1,
    progress: bool | None = None,
    processes: int | None = None,
    executor: Executor | None = None,
) -> Ranking:
    """Ranks the configurations of `space` by the predicted time of `make_fn(**config)(*args)`.

    Args:
        make_fn: Returns the function. If the arguments depend on the configuration, it returns a tuple of the function
            and its arguments.
        space: Maps each parameter of `make_fn` to its candidates, or lists whole configurations.
        args: Arrays or shapes, as for `smalti.estimate`, which explains `trips`, `costs`, `pipeline` and `skew`.
        per: The parameter that counts the work, such as a batch size, or a function of the configuration that does.
            The ranking is then by the time per unit.
        context: `context(**config)` returns a context manager, such as `jax.set_mesh(mesh)`. The configuration's
            function is made, traced and measured inside it.
        measure: `measure(fn, *args)` returns the measured seconds of a function.
        top: How many of the best candidates are passed to `measure`.
        vmem_limit_bytes: Overrides each kernel's own limit, to find what raising it would gain.
        progress: Whether to show a bar on stderr. By default, if that is a terminal or this is a notebook.
        processes: How many processes trace the configurations, this one included. By default, as many as save time.
        executor: Estimates the configurations in place of those processes, such as a Dask or Ray cluster's.
    """
    system = system_with_flags(get_system(target), environment_flags())
    configs = configurations(space)
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}")
    if vmem_limit_bytes is not None and not 0 < vmem_limit_bytes <= (chip := get_target(system)).vmem_bytes:
        raise ValueError(f"vmem_limit_bytes must be from 1 to the {chip.vmem_bytes} that a {chip.name} has")
    if processes is not None and processes < 1:
        raise ValueError(f"processes must be at least 1, not {processes}")
    if executor is not None and (processes is not None or not hasattr(executor, "submit")):
        raise ValueError("executor must be a concurrent.futures.Executor, and takes the place of processes")
    _check_names("make_fn", make_fn, "a function", configs)
    if context is not None:
        _check_names("context", context, "a context manager", configs)
    units = [_units(per, config) for config in configs]
    passes = pipeline_for(system, pipeline)
    cost_pass(system, trips, pipeline=passes, skew=skew)  # Rejects bad options, and a pipeline for another chip.
    problem = Problem(args, system, trips, passes, costs, vmem_limit_bytes, skew)

    def job_for(config: Config) -> CostJob:
        own = contextlib.nullcontext if context is None else functools.partial(context, **config)
        return CostJob(problem, make_fn, config, own)

    ranking = Ranking()
    console = rich.console.Console(stderr=True)
    shown = (console.is_terminal or console.is_jupyter) if progress is None else progress
    with (
        rich.progress.Progress(console=console, disable=not shown) as bar,
        contextlib.closing(share(list(map(job_for, configs)), processes, _fingerprint, executor)) as found,
    ):
        for config, count in zip(bar.track(configs, description="estimating"), units, strict=True):
            outcome = _estimate_or_rejection(config, next(found), vmem_limit_bytes)
            if isinstance(outcome, Rejection):
                ranking.rejected.append(outcome)
            else:
                ranking.append(Candidate(config, outcome.with_advice_from(job_for(config).advised), units=count))
        ranking.sort(key=lambda candidate: (candidate.score, candidate.vmem_bytes))
        if measure is not None:
            _measure(ranking, top, lambda config: job_for(config).measure(measure), bar)
    if not ranking:
        warnings.warn(f"no configuration is left\n{ranking}", CostWarning, stacklevel=2)
    return ranking


def _measure(ranking: Ranking, top: int, timer: Callable[[Config], float], bar: rich.progress.Progress) -> None:
    """Times the `top` best candidates, and moves them to the front in their measured order.

    A candidate whose timer raises is dropped, and the next one is timed. If the first few all raise, so does this.
    """
    measured: list[Candidate] = []
    failures = 0
    task = bar.add_task("measuring", total=min(top, len(ranking)))
    while ranking and len(measured) < top:
        candidate = ranking.pop(0)
        try:
            seconds = timer(candidate.config)
        except Exception as error:
            failures += 1
            if failures >= max(top, 2) and not measured:
                raise
            ranking.rejected.append(_rejection_for(candidate.config, "measure", error))
            continue
        measured.append(dataclasses.replace(candidate, measured_seconds=_duration(seconds)))
        bar.advance(task)
    ranking[:0] = sorted(measured, key=lambda candidate: (candidate.measured_seconds or 0) / candidate.units)


def _estimate_or_rejection(
    config: Config, cost: Estimate | Exception, vmem_limit_bytes: int | None
) -> Estimate | Rejection:
    """Returns the estimate if the configuration can run and its cost is known, and otherwise why not."""
    if isinstance(cost, Exception):
        return _rejection_for(config, "chip" if isinstance(cost, PortabilityError) else "kernel", cost)
    for kernel in cost.kernels:
        if reason := overflow(kernel, vmem_limit_bytes):
            return Rejection(config, "vmem", reason)
    if cost.peak_hbm_bytes > cost.limits.hbm_bytes:
        need = f"{size(cost.peak_hbm_bytes)} of HBM, over the {size(cost.limits.hbm_bytes)} of a device"
        most = f"the largest part is {size(cost.live[0].bytes)}: {live_arrays(cost.live[0])}"
        return Rejection(config, "hbm", f"it needs about {need}; {most}")
    for unknown in cost.unknowns:
        reason = located(unknown.file, unknown.line, f"{unknown.message}; supply it with {unknown.remedy}")
        return Rejection(config, "unknown", reason)
    return cost


def _rejection_for(config: Config, kind: str, error: Exception) -> Rejection:
    """Makes a rejection whose reason is the first paragraph of an exception."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    return Rejection(config, kind, type(error).__name__ + (f": {text}" if text else ""), error)


def _units(per: str | Callable[..., float] | None, config: Config) -> float:
    """Returns the amount of work in a configuration, as `per` counts it."""
    if isinstance(per, str) and per not in config:
        raise ValueError(f"per must name one of the space's parameters, which are {', '.join(config)}, not {per!r}")
    if per is None:
        return 1.0
    units = config[per] if isinstance(per, str) else per(**config)
    if not (isinstance(units, numbers.Real) and float(units) > 0):
        raise ValueError(f"per must count the work with a positive number, not {units!r}")
    return float(units)


def _fingerprint(cost: Estimate | Exception) -> tuple[float, ...] | None:
    """Returns the figures by which a worker's estimate is compared with this process's, or None for an error."""
    return (cost.seconds, cost.flops, cost.bytes_accessed, cost.vmem_bytes) if isinstance(cost, Estimate) else None


def _check_names(name: str, function: Callable[..., object], result: str, configs: Iterable[Config]) -> None:
    """Raises TypeError if a user's function does not take a configuration's names, so that a typo is not dropped."""
    if not callable(function) or isinstance(function, contextlib.AbstractContextManager):
        raise TypeError(f"{name} must be a function from a configuration to {result}, not {function!r}")
    try:
        signature = inspect.signature(function)
    except ValueError:
        return
    for config in configs:
        try:
            signature.bind(**config)
        except TypeError as error:
            raise TypeError(f"{name} cannot be called with {describe(config) or 'nothing'}: {error}") from None


def _duration(seconds: object) -> float:
    """Validates what `measure` returned."""
    if not isinstance(seconds, SupportsFloat) or math.isnan(seconds) or float(seconds) < 0:
        raise TypeError(f"measure must return a time in seconds, not {seconds!r}")
    return float(seconds)
