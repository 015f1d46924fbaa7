"""`smalti.tune`: costs every configuration cheaply, and those that might win in full."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import rich.console
import rich.progress

from smalti.cost import CostWarning, Estimate
from smalti.cost.wording import holding, place, size
from smalti.framework import Pass, Pipeline
from smalti.frontend.estimate import cost_pass, pipeline_for
from smalti.mosaic.verdicts import PortabilityError
from smalti.targets import DEFAULT_TARGET, System, Target, get_system, get_target
from smalti.targets.gpus import Device
from smalti.tuning.records import Candidate, Config, Ranking, Rejection, describe
from smalti.tuning.spaces import Space, configurations
from smalti.tuning.trials import Problem, Trial, overflow
from smalti.tuning.workers import share


def tune(
    make_fn: Callable[..., Any],
    space: Space,
    /,
    *args: Any,
    target: str | Target | Device | System = DEFAULT_TARGET,
    per: str | Callable[..., float] | None = None,
    measure: Callable[..., float] | None = None,
    top: int = 3,
    vmem_limit_bytes: int | None = None,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, Any] | None = None,
    pipeline: str | Pass | Pipeline | None = None,
    progress: bool | None = None,
    processes: int | None = None,
) -> Ranking:
    """Ranks the configurations of `space` by the predicted time of `make_fn(**config)(*args)`.

    Args:
        make_fn: It can return a tuple of the function and its arguments, if those depend on the configuration.
        space: Maps each parameter of `make_fn` to its candidates, or lists whole configurations.
        args: Arrays or shapes, as for `smalti.estimate`, which also explains `trips`, `costs` and `pipeline`.
        per: The parameter that counts the work, such as a batch size, or a function of the configuration that does.
            The ranking is then by the time for each unit.
        measure: `measure(fn, *args)` gives the seconds that a function really takes.
        top: How many of the best are costed in full and handed to `measure`.
        vmem_limit_bytes: Stands for each kernel's own limit, to find what raising it would gain.
        progress: Whether to show a bar on stderr. By default, if that is a terminal or this is a notebook.
        processes: How many trace the configurations, this one included. By default, as many as pay off.
    """
    system, configs = get_system(target), configurations(space)
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}")
    if vmem_limit_bytes is not None and not 0 < vmem_limit_bytes <= (chip := get_target(system)).vmem_bytes:
        raise ValueError(f"vmem_limit_bytes must be from 1 to the {chip.vmem_bytes} that a {chip.name} has")
    if processes is not None and processes < 1:
        raise ValueError(f"processes must be at least 1, not {processes}")
    _check_names(make_fn, configs)
    units = [_units(per, config) for config in configs]
    passes = pipeline_for(system, pipeline)
    cost_pass(system, trips, pipeline=passes)  # Refuses malformed trips, and a pipeline for another chip.
    search = _Search(Problem(args, system, trips, passes, costs), vmem_limit_bytes)
    console = rich.console.Console(stderr=True)
    shown = (console.is_terminal or console.is_jupyter) if progress is None else progress
    with rich.progress.Progress(console=console, disable=not shown) as bar:
        entries = search.bound(make_fn, configs, units, processes, bar)
        search.refine(entries, top)
        if measure is not None:
            search.measure(entries, top, measure, bar)
    ranking = Ranking((entry.candidate for entry in entries), search.rejected)
    if not ranking:
        warnings.warn(f"no configuration is left\n{ranking}", CostWarning, stacklevel=2)
    return ranking


@dataclasses.dataclass
class _Entry:
    candidate: Candidate
    trial: Trial


@dataclasses.dataclass
class _Search:
    problem: Problem
    vmem_limit_bytes: int | None
    rejected: list[Rejection] = dataclasses.field(default_factory=list)

    def bound(
        self, make_fn: Callable[..., Any], configs: list[Config], units: list[float], processes: int | None, bar: Any
    ) -> list[_Entry]:
        """Costs each configuration as if no value ever changed its layout."""
        trials, entries = [Trial(self.problem, make_fn, config) for config in configs], []
        with contextlib.closing(share(trials, processes, _fingerprint)) as costs:
            for trial, count in zip(bar.track(trials, description="costing"), units, strict=True):
                if estimate := self._accepted(trial.config, next(costs)):
                    entries.append(_Entry(Candidate(trial.config, estimate, units=count), trial))
        return entries

    def refine(self, entries: list[_Entry], top: int) -> None:
        """Sorts the entries, and costs them in full until the first `top` all have been."""
        while True:
            entries.sort(key=lambda entry: (entry.candidate.score, entry.candidate.vmem_bytes))
            if (entry := next((entry for entry in entries[:top] if not entry.candidate.refined), None)) is None:
                return
            if estimate := self._accepted(entry.candidate.config, entry.trial(layouts=True)):
                entry.candidate = dataclasses.replace(entry.candidate, estimate=estimate, refined=True)
            else:
                entries[:] = [other for other in entries if other is not entry]

    def measure(self, entries: list[_Entry], top: int, timer: Callable[..., float], bar: Any) -> None:
        """One that cannot be timed is dropped, and the next takes its turn, up to `top` times."""
        measured, failures, task = list[_Entry](), 0, bar.add_task("measuring", total=min(top, len(entries)))
        while entries and len(measured) < top:
            self.refine(entries, 1)
            if not entries:
                break
            entry = entries.pop(0)
            try:
                seconds = timer(entry.trial.fn, *entry.trial.args)
            except Exception as error:
                if (failures := failures + 1) >= max(top, 2) and not measured:
                    raise
                self._refuse(entry.candidate.config, "measure", error)
                continue
            entry.candidate = dataclasses.replace(entry.candidate, measured_seconds=_duration(seconds))
            measured.append(entry)
            bar.advance(task)
        entries[:0] = sorted(
            measured, key=lambda entry: (entry.candidate.measured_seconds or 0) / entry.candidate.units
        )

    def _accepted(self, config: Config, cost: Estimate | Exception) -> Estimate | None:
        if isinstance(cost, Exception):
            self._refuse(config, "chip" if isinstance(cost, PortabilityError) else "kernel", cost)
            return None
        for kernel in cost.kernels:
            if reason := overflow(kernel, self.vmem_limit_bytes or kernel.vmem_limit_bytes):
                self.rejected.append(Rejection(config, "vmem", reason))
                return None
        if cost.peak_hbm_bytes > cost.limits.hbm_bytes:
            need = f"{size(cost.peak_hbm_bytes)} of HBM, over the {size(cost.limits.hbm_bytes)} of a device"
            most = f"the largest part is {size(cost.live[0].bytes)}: {holding(cost.live[0])}"
            self.rejected.append(Rejection(config, "hbm", f"it needs about {need}; {most}"))
            return None
        for unknown in cost.unknowns:
            reason = f"{place(unknown.file, unknown.line)}: {unknown.message}; supply it with {unknown.remedy}"
            self.rejected.append(Rejection(config, "unknown", reason))
            return None
        return cost

    def _refuse(self, config: Config, kind: str, error: Exception) -> None:
        text = " ".join(str(error).strip().split("\n\n")[0].split())
        self.rejected.append(Rejection(config, kind, type(error).__name__ + (f": {text}" if text else ""), error))


def _units(per: str | Callable[..., float] | None, config: Config) -> float:
    if isinstance(per, str) and per not in config:
        raise ValueError(f"per must name one of the space's parameters, which are {', '.join(config)}, not {per!r}")
    units = 1 if per is None else config[per] if isinstance(per, str) else per(**config)
    if not (isinstance(units, numbers.Real) and float(units) > 0):
        raise ValueError(f"per must count the work with a positive number, not {units!r}")
    return float(units)


def _fingerprint(cost: Estimate | Exception) -> tuple[float, ...] | None:
    return (cost.seconds, cost.flops, cost.bytes_accessed, cost.vmem_bytes) if isinstance(cost, Estimate) else None


def _check_names(make_fn: Callable[..., Any], configs: Iterable[Config]) -> None:
    """A misspelt name is the caller's mistake, and no reason to drop a configuration."""
    if not callable(make_fn):
        raise TypeError(f"make_fn must be a function from a configuration to a function, not {make_fn!r}")
    try:
        signature = inspect.signature(make_fn)
    except ValueError:
        return
    for config in configs:
        try:
            signature.bind(**config)
        except TypeError as error:
            raise TypeError(f"make_fn cannot be called with {describe(config) or 'nothing'}: {error}") from None


def _duration(seconds: Any) -> float:
    if not hasattr(seconds, "__float__") or math.isnan(seconds) or seconds < 0:
        raise TypeError(f"measure must return a time in seconds, not {seconds!r}")
    return float(seconds)
