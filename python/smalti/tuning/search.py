"""`smalti.tune`: costs every configuration cheaply, and those that might win in full."""

import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import rich.console
import rich.progress
from jaxlib.mlir import ir

from smalti.cost import CostWarning, Estimate, KernelCost
from smalti.cost.estimating import cost_pass, lower_with_values, run
from smalti.framework import CompileError
from smalti.targets import DEFAULT_TARGET, Target, get_target
from smalti.tuning.records import Candidate, Config, Ranking, Rejection, describe
from smalti.tuning.spaces import Space, configurations

# Spills are the only part of a kernel's VMEM that is estimated. A candidate must fit with a margin for their error.
SPILL_MARGIN, SPARE_BYTES = 1.3, 1 << 19


def tune(
    make_fn: Callable[..., Callable[..., Any]],
    space: Space,
    /,
    *args: Any,
    target: str | Target = DEFAULT_TARGET,
    measure: Callable[..., float] | None = None,
    top: int = 3,
    vmem_limit_bytes: int | None = None,
    trips: Mapping[str, int] | int | None = None,
    progress: bool | None = None,
) -> Ranking:
    """Ranks the configurations of `space` by the predicted time of `make_fn(**config)(*args)`.

    Args:
        space: Maps each parameter of `make_fn` to its candidates, or lists whole configurations.
        args: Arrays or shapes, as for `smalti.estimate`, which also explains `trips`.
        measure: `measure(fn, *args)` gives the seconds that a function really takes.
        top: How many of the best are costed in full and handed to `measure`.
        vmem_limit_bytes: Stands for each kernel's own limit, to find what raising it would gain.
        progress: Whether to show a bar on stderr. By default, if that is a terminal or this is a notebook.
    """
    chip, configs = get_target(target), configurations(space)
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}")
    if vmem_limit_bytes is not None and not 0 < vmem_limit_bytes <= chip.vmem_bytes:
        raise ValueError(f"vmem_limit_bytes must be from 1 to the {chip.vmem_bytes} that a {chip.name} has")
    _check_names(make_fn, configs)
    search = _Search(make_fn, args, chip, vmem_limit_bytes, cost_pass(chip, trips))
    console = rich.console.Console(stderr=True)
    shown = (console.is_terminal or console.is_jupyter) if progress is None else progress
    with rich.progress.Progress(console=console, disable=not shown) as bar:
        entries = [entry for config in bar.track(configs, description="costing") if (entry := search.bound(config))]
        search.refine(entries, top)
        if measure is not None:
            search.measure(entries, top, measure, bar)
    ranking = Ranking((entry.candidate for entry in entries), search.rejected)
    if not ranking:
        warnings.warn(f"no configuration is left\n{ranking}", CostWarning, stacklevel=2)
    for unknown in ranking[0].estimate.unknowns if ranking else ():
        warnings.warn(f"the ranking rests on a guess: {unknown.message} ({unknown.key})", CostWarning, stacklevel=2)
    return ranking


@dataclasses.dataclass
class _Entry:
    candidate: Candidate
    fn: Callable[..., Any]
    module: ir.Module


@dataclasses.dataclass
class _Search:
    make_fn: Callable[..., Callable[..., Any]]
    args: Sequence[Any]
    chip: Target
    vmem_limit_bytes: int | None
    annotate: Any
    rejected: list[Rejection] = dataclasses.field(default_factory=list)

    def bound(self, config: Config) -> _Entry | None:
        """Costs the configuration as if no value ever changed its layout, which takes a fraction of the time."""
        try:
            fn = self.make_fn(**config)
            module, _ = lower_with_values(fn, self.args, {}, self.chip)
        except Exception as error:
            self._refuse(config, "kernel", error)
            return None
        estimate = self._estimate(config, module, dataclasses.replace(self.annotate, layouts=False))
        return _Entry(Candidate(config, estimate), fn, module) if estimate else None

    def refine(self, entries: list[_Entry], top: int) -> None:
        """Sorts the entries, and costs them in full until the first `top` all have been."""
        while True:
            entries.sort(key=lambda entry: (entry.candidate.seconds, entry.candidate.vmem_bytes))
            if (entry := next((entry for entry in entries[:top] if not entry.candidate.refined), None)) is None:
                return
            if estimate := self._estimate(entry.candidate.config, entry.module, self.annotate):
                entry.candidate = Candidate(entry.candidate.config, estimate, refined=True)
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
                seconds = timer(entry.fn, *self.args)
            except Exception as error:
                if (failures := failures + 1) >= max(top, 2) and not measured:
                    raise
                self._refuse(entry.candidate.config, "measure", error)
                continue
            entry.candidate = dataclasses.replace(entry.candidate, measured_seconds=_duration(seconds))
            measured.append(entry)
            bar.advance(task)
        entries[:0] = sorted(measured, key=lambda entry: entry.candidate.measured_seconds or 0)

    def _estimate(self, config: Config, module: ir.Module, annotate: Any) -> Estimate | None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CostWarning)
                estimate = run(annotate, module)
        except CompileError as error:
            if error.__cause__:
                raise
            self._refuse(config, "kernel", error)
            return None
        for kernel in estimate.kernels:
            if reason := _overflow(kernel, self.vmem_limit_bytes or kernel.vmem_limit_bytes):
                self.rejected.append(Rejection(config, "vmem", reason))
                return None
        return estimate

    def _refuse(self, config: Config, kind: str, error: Exception) -> None:
        text = " ".join(str(error).strip().split("\n\n")[0].split())
        self.rejected.append(Rejection(config, kind, type(error).__name__ + (f": {text}" if text else ""), error))


def _overflow(kernel: KernelCost, limit: int) -> str | None:
    spills = sum(buffer.bytes for buffer in kernel.vmem if buffer.kind == "spill")
    if kernel.vmem_bytes + (SPILL_MARGIN - 1) * spills + min(SPARE_BYTES, limit / 32) <= limit:
        return None
    relation = "over" if kernel.vmem_bytes > limit else "too close to"
    need = f"{kernel.vmem_bytes / 2**20:.1f} MiB of VMEM ({spills / 2**20:.1f} for spills)"
    return f"{kernel.name} needs about {need}, {relation} its limit of {limit / 2**20:.1f} MiB"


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
