"""`report`: estimates, lowers and checks a program for each target."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.cost import CostWarning, Estimate
from smalti.cost.highlights import title
from smalti.framework import Pass, Pipeline
from smalti.mosaic.custom_call import kernel_calls, read_kernel
from smalti.mosaic.pipelines import whole_lowering
from smalti.report.lowering import LoweringTrace, trace_lowering
from smalti.report.records import Report
from smalti.targets import DEFAULT_TARGET, System, Target, get_target
from smalti.targets.gpus import Device


def report(
    program: Callable[..., object] | ir.Module,
    /,
    *args: object,
    target: str | Target | Device | System | Sequence[str | Target | Device | System] = DEFAULT_TARGET,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, object] | None = None,
    pipeline: str | Pass | Pipeline | None = None,
    **kwargs: object,
) -> Report:
    """Builds a report on a function or a module, for one target or several.

    It takes the same arguments as `smalti.estimate`, and also lowers and checks the program's kernels.
    """
    targets = [target] if isinstance(target, str | Target | Device | System) else list(dict.fromkeys(target))
    if not targets:
        raise ValueError("a report needs at least one target")
    if not callable(program) and not isinstance(program, ir.Module):
        raise TypeError(f"expected a function or an ir.Module, not {type(program).__name__}; parse_module reads files")
    if callable(program) and not hasattr(program, "trace"):
        import jax

        program = jax.jit(program, keep_unused=True)  # Once, so that JAX lowers it once for each target.
    from smalti.frontend import estimate as estimating  # These load JAX.
    from smalti.frontend.check import check
    from smalti.frontend.lower import lower

    estimates: list[Estimate] = []
    lowerings = {}
    verdicts = {}
    for each in targets:
        passes = estimating.pipeline_for(each, pipeline)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CostWarning)  # The report says the same.
            estimate = estimating.estimate(
                program, *args, target=each, trips=trips, costs=costs, pipeline=passes, **kwargs
            )
        if any(estimate.target == earlier.target for earlier in estimates):  # Two variants of one chip.
            estimate = dataclasses.replace(estimate, target=f"{estimate.target}-{len(estimates) + 1}")
        estimates.append(estimate)
        if estimate.kernels:
            chip = get_target(each)
            module = lower(program, *args, target=chip, **kwargs).module if callable(program) else program
            lowerings[estimate.target] = _lowerings(module, estimate, whole_lowering(passes, chip))
            verdicts[estimate.target] = check(program, *args, target=chip, **kwargs)
    return Report(title(estimates[0]), tuple(estimates), lowerings, verdicts)


def _lowerings(module: ir.Module, estimate: Estimate, pipeline: Pipeline) -> tuple[LoweringTrace, ...]:
    """Traces the lowering of each of the estimate's kernels. Kernels with the same body are lowered once."""
    calls = kernel_calls(module)
    if not calls:
        return (trace_lowering(module, pipeline),)
    bodies = [call.attributes["backend_config"] for call in calls]

    @functools.cache
    def trace(position: int) -> LoweringTrace:
        return trace_lowering(read_kernel(calls[position]).module, pipeline)

    return tuple(trace(bodies.index(bodies[kernel.position])) for kernel in estimate.kernels)
