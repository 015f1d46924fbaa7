"""`smalti.diff`: costs, checks and runs two versions of a program."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jaxlib.mlir import ir

from smalti.cost import Estimate
from smalti.cost.wording import quantity, size
from smalti.diffs.budgets import Budget
from smalti.diffs.inputs import type_name
from smalti.diffs.modules import Input, module_as_function
from smalti.diffs.records import Diff
from smalti.diffs.stored import ReportError, StoredReport, load_report, read_report
from smalti.diffs.values import Passes, ValueCheck, compare_values
from smalti.diffs.versions import Version, cost_version
from smalti.frontend.lower import Lowered
from smalti.frontend.programs import is_function, module_of
from smalti.report import Report
from smalti.targets import DEFAULT_TARGET, System, Target, get_system
from smalti.targets.gpus import Device

_Function = Callable[..., object]
Program: TypeAlias = _Function | ir.Module | StoredReport

# Past these, values are not compared at the costed shapes: that would take minutes, or several GB of memory.
_MOST_FLOPS = 2e12
_MOST_BYTES = 512 << 20


class _NotRunnable(Exception):
    """Says why values are not compared."""


def diff(
    old: object,
    new: object,
    /,
    *args: object,
    target: str | Target | Device | System | None = None,
    values: bool | Sequence[object] = True,
    seed: int = 0,
    tolerance: float | None = None,
    budget: Budget | None = None,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, object] | None = None,
    run: bool = False,
    skew: float = 1,
    pipeline: Passes = None,
    new_pipeline: Passes = None,
    **kwargs: object,
) -> Diff:
    """Compares two versions of a program: their verdicts, their values, and their predicted time and memory.

    Args:
        old, new: Each a function, which is called with `args` and `kwargs`; a module, in any form that
            `smalti.estimate` takes, which needs no `args` to run; or a report: a `Report`, its JSON, or its path.
        target: By default that of a report or of a module from `smalti.lower`, and otherwise the v5e.
        values: Whether to compare values; or other arguments to compare them on, such as smaller shapes.
        seed: Seeds the values of arguments that are `jax.ShapeDtypeStruct`s.
        tolerance: The difference to allow, relative to a result's largest value. The default depends on its type.
        budget: Limits on the new version, which add to the result's `failures`.
        trips, costs, run, skew, pipeline: As for `smalti.estimate`.
        new_pipeline: The passes for the new version, in place of `pipeline`.
    """
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"the tolerance must be 0 or more, not {tolerance}")
    if not isinstance(values, bool | tuple | list):
        raise TypeError(f"values must be True, False or a tuple of arguments, not {type(values).__name__}")
    programs = _program(old, "the old report"), _program(new, "the new report")
    if kwargs and not any(map(callable, programs)):
        raise TypeError(f"neither version is a function, and diff has no option {next(iter(kwargs))!r}")
    if args and all(isinstance(program, StoredReport) for program in programs):
        raise TypeError("two reports take no arguments")
    system, others = _choose_target(target, programs, [each.target for each in (old, new) if isinstance(each, Lowered)])
    pipelines = pipeline, pipeline if new_pipeline is None else new_pipeline

    def version(program: Program, passes: Passes) -> Version:
        if isinstance(program, StoredReport):
            return program.on(str(system))
        given, keywords = (args, kwargs) if callable(program) else ((), {})
        return cost_version(
            program,
            given,
            get_system(system),
            pipeline=passes,
            trips=trips,
            costs=costs,
            run=run,
            skew=skew,
            **keywords,
        )

    before, after = map(version, programs, pipelines)
    if old is not new and _may_be_stale(*programs):
        before = before.without_code_of(after)
    try:
        functions, inputs = _runnable(programs, (before, after), args, values)
    except _NotRunnable as reason:
        checked = ValueCheck(None, str(reason))
    else:
        chip = get_system(system).chip
        checked = compare_values(
            *functions,
            inputs,
            kwargs,
            target=chip if isinstance(chip, Target) else DEFAULT_TARGET,
            seed=seed,
            tolerance=tolerance,
            pipelines=pipelines,
        )
    return Diff(before, after, checked, budget or Budget(), tuple(others))


def _program(given: object, name: str) -> Program:
    """Converts a version, in any of the forms that `diff` takes, to a function, a module or a report."""
    if isinstance(given, StoredReport) or is_function(given):
        return given
    if isinstance(given, Report | dict):
        return read_report(given.to_json() if isinstance(given, Report) else given, name)
    if isinstance(given, str | os.PathLike) and os.fspath(given).lower().endswith(".json"):
        return load_report(given)
    return module_of(given)


def _choose_target(
    given: str | Target | Device | System | None, programs: Sequence[Program], lowered_for: Sequence[Target]
) -> tuple[str | System, list[str]]:
    """Returns the target, and the others that reports have. Theirs are only names, which may be unknown here."""
    stored = [program for program in programs if isinstance(program, StoredReport)]
    common = [name for report in stored[:1] for name in report.versions if name in stored[-1].versions]
    if given is not None:
        return given if isinstance(given, str) and given in common else get_system(given), []
    if not stored:
        return get_system(lowered_for[0] if lowered_for else DEFAULT_TARGET), []
    if not common:
        targets = (f"{report.source} is for {', '.join(report.versions)}" for report in stored)
        raise ReportError(f"the reports have no target in common: {' and '.join(targets)}")
    return common[0], common[1:]


def _runnable(
    programs: Sequence[Program], versions: Sequence[Version], args: Sequence[object], values: bool | Sequence[object]
) -> tuple[tuple[_Function, _Function], Sequence[object]]:
    """Returns both versions as functions, and the arguments on which to compare their values."""
    if values is False:
        raise _NotRunnable("that was turned off")
    functions: list[_Function] = []
    signatures: list[list[Input]] = []
    for program, version in zip(programs, versions, strict=True):
        if isinstance(program, StoredReport):
            raise _NotRunnable("a report holds none")
        if version.estimate is None:
            raise _NotRunnable("a version is rejected")
        if values is True:
            _check_size(version.estimate)
        if callable(program):
            functions.append(program)
            continue
        try:
            function, signature = module_as_function(program)
        except ValueError as error:
            raise _NotRunnable(error) from None
        functions.append(function)
        signatures.append(signature)
    old, new = functions
    if not isinstance(values, bool):
        return (old, new), values
    if args or len(signatures) < 2:
        return (old, new), args
    old_types, new_types = (" ".join(map(type_name, signature)) for signature in signatures)
    if old_types != new_types:
        raise _NotRunnable(f"the old module takes {old_types}, and the new one {new_types}")
    return (old, new), signatures[0]


def _check_size(cost: Estimate) -> None:
    """Raises `_NotRunnable` if a program is too large to run at the shapes that were costed."""
    memory = cost.peak_hbm_bytes or cost.bytes_accessed  # A lone kernel has no peak.
    if cost.flops > _MOST_FLOPS or memory > _MOST_BYTES:
        work = f"{quantity(cost.flops, 'FLOP')} on {size(memory)}"
        raise _NotRunnable(f"{work} is too much to run by default, so give smaller shapes for the values")
    if cost.devices > jax.device_count():
        raise _NotRunnable(f"a version needs {cost.devices} devices, and JAX has {jax.device_count()}")


def _may_be_stale(old: Any, new: Any) -> bool:
    """Returns whether the old version's source may have been edited since: it is a module, or its file was reloaded."""
    if isinstance(old, ir.Module):
        return True
    before, after = (getattr(inspect.unwrap(getattr(each, "func", each)), "__globals__", {}) for each in (old, new))
    return before is not after and "__file__" in before and before["__file__"] == after.get("__file__")
