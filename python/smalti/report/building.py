"""Gathers what a report shows."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir

import smalti
from smalti.compat.custom_call import kernel_calls, read_kernel
from smalti.cost import CostWarning, Estimate
from smalti.report.lowering import Lowering, trace_lowering
from smalti.report.records import Report
from smalti.targets import DEFAULT_TARGET


def report(
    program: Callable[..., Any] | ir.Module,
    /,
    *args: Any,
    target: str | Sequence[str] = DEFAULT_TARGET,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Costs a function or a module as `smalti.estimate` does, for one target or several, and lowers its kernels."""
    targets = [target] if isinstance(target, str) else list(dict.fromkeys(target))
    if not targets:
        raise ValueError("a report needs at least one target")
    if not callable(program) and not isinstance(program, ir.Module):
        raise TypeError(f"expected a function or an ir.Module, not {type(program).__name__}; parse_module reads files")
    if callable(program) and not hasattr(program, "trace"):
        import jax

        program = jax.jit(program, keep_unused=True)  # Once, so that JAX lowers it once for each target.
    estimates, lowerings = [], {}
    for name in targets:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CostWarning)  # The report says the same.
            estimate = smalti.estimate(program, *args, target=name, trips=trips, costs=costs, **kwargs)
        estimates.append(estimate)
        if estimate.kernels:
            module = smalti.lower(program, *args, target=name, **kwargs).module if callable(program) else program
            lowerings[estimate.target] = _lowerings(module, estimate)
    return Report(estimates[0].name.removeprefix("jit_"), tuple(estimates), lowerings)


def _lowerings(module: ir.Module, estimate: Estimate) -> tuple[Lowering, ...]:
    calls = kernel_calls(module)
    if not calls:
        return (trace_lowering(module, estimate.target),)
    bodies = [call.attributes["backend_config"] for call in calls]

    @functools.cache
    def trace(position: int) -> Lowering:
        return trace_lowering(read_kernel(calls[position]).module, estimate.target)

    return tuple(trace(bodies.index(bodies[kernel.position])) for kernel in estimate.kernels)
