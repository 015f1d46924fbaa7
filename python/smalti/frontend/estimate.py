"""`smalti.estimate`: lowers a function, runs `cost-annotate`, and reads what it wrote."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir

from smalti.compat.arguments import module_arguments
from smalti.compat.as_chip.cudnn import answering_as
from smalti.compat.capture.host_callbacks import lower_with_stand_ins, without_runtime
from smalti.compat.interception import current, intercept
from smalti.compat.jit_options import compiler_options
from smalti.compat.whole_primitives import lower_whole
from smalti.cost.annotations import VALUE, argument_attributes, read_estimate, write_given_cost
from smalti.cost.records import CostWarning, Estimate
from smalti.cost.rules import OpInfo, apply_rule, rule_name
from smalti.framework import Pass, Pipeline, walk
from smalti.framework.registry import lookup
from smalti.frontend.lower import Lowered, lowering_for
from smalti.frontend.programs import module_of, traceable
from smalti.mosaic.custom_call import copy_module
from smalti.targets import DEFAULT_TARGET, System, Target, get_system
from smalti.targets.flags import environment_flags, system_with_flags
from smalti.targets.gpus import Device

# Larger arguments are only shapes. Tables that steer kernels are integers.
MAX_INTEGERS, MAX_FLOATS = 1 << 20, 1 << 12


def estimate(
    fn: Callable[..., Any] | Lowered | ir.Module | str | os.PathLike[str],
    /,
    *args: Any,
    target: str | Target | Device | System | None = None,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, Any] | None = None,
    pipeline: str | Pass | Pipeline | None = None,
    **kwargs: Any,
) -> Estimate:
    """The counts, predicted time and memory of `fn(*args, **kwargs)`, from shapes and small arrays alone.

    Args:
        fn: A function, or a StableHLO or Mosaic module: parsed, as text, as a path, or from `smalti.lower`.
        target: A TPU, a GPU or a `System`. By default the v5e, or what a module from `smalti.lower` was lowered for.
        trips: The trip counts that the result lists as unknown, by their keys, or one count for all of them.
        costs: By the name of an op, a custom call or a kernel: a `Cost`, a `pl.CostEstimate`, or a function from an
            `OpInfo` to either.
        pipeline: What lowers each kernel in place of `mosaic-pipeline`, or only the passes to run before that. By
            default, that of an enclosing `smalti.hook` for the same chip.
    """
    if target is None:
        target = fn.target if isinstance(fn, Lowered) else DEFAULT_TARGET
    system = system_with_flags(get_system(target), environment_flags() | compiler_options(fn))
    annotate = cost_pass(system, trips, pipeline=pipeline_for(target, pipeline))
    if isinstance(fn, jax.stages.Traced):
        raise TypeError("a Traced may have been made for another chip: pass the function and its arguments")
    if callable(fn):
        module, _ = lower_with_values(fn, args, kwargs, annotate.system.chip)
    elif args or kwargs:
        raise TypeError("only a function takes arguments, and this is a module")
    else:
        module = module_of(fn)
    return run(annotate, module, costs)


def estimate_cost(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A `pl.CostEstimate` of `fun(*args, **kwargs)`, as `pl.estimate_cost` takes them, for a `pallas_call` to declare.

    Its bytes are those of the arguments and the results, since a kernel keeps everything between them in VMEM.
    """
    from jax.experimental import pallas as pl

    annotate = dataclasses.replace(cost_pass(DEFAULT_TARGET), layouts=False)
    module, lowered = lower_with_values(lambda *args: fun(*args, **kwargs), args, {}, annotate.chip)
    cost = run(annotate, module)
    arrays = jax.tree.leaves((lowered.args_info, lowered.out_info))
    size = sum(int(np.prod(array.shape, dtype=object)) * array.dtype.itemsize for array in arrays)
    return pl.CostEstimate(flops=cost.flops, transcendentals=cost.transcendentals, bytes_accessed=size)


def pipeline_for(target: Any, given: str | Pass | Pipeline | None) -> Pipeline | None:
    if given is not None:
        return Pipeline.parse(given)
    active = current()
    is_for_target = active is not None and active.chip.name == get_system(target).chip.name
    return getattr(active, "pipeline", None) if is_for_target else None


def cost_pass(
    target: Any, trips: Mapping[str, int] | int | None = None, only: str | None = None, pipeline: Pipeline | None = None
) -> Any:
    if isinstance(trips, Mapping):
        entries = tuple(f"{key}={count}" for key, count in trips.items())
    else:
        entries = () if trips is None else (str(trips),)
    registered = lookup("cost-annotate")
    if registered is None:
        raise RuntimeError("the pass cost-annotate is not installed")
    return registered.factory(target=target, trips=entries, only=only, annotate_ops=False, pipeline=pipeline)


def lower_with_values(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], chip: Target | Device, whole: bool = False
) -> tuple[ir.Module, Any]:
    """The module, with the values of small arguments on it, and JAX's `Lowered`.

    With `whole`, a function such as `lax.logistic` is one op, as in a jaxpr.
    """
    jitted, shapes, named_shapes = traceable(fn, args, kwargs)
    with lowering_for(chip) if isinstance(chip, Target) else _lowering_for_gpu(chip):
        traced, platform = jitted.trace(*shapes, **named_shapes), "tpu" if isinstance(chip, Target) else "cuda"
        lowered = lower_with_stand_ins(
            lambda: lower_whole(traced, platform) if whole else traced.lower(lowering_platforms=(platform,))
        )
    module = copy_module(lowered.compiler_ir())
    _attach_values(ir.SymbolTable(module.operation)["main"], module_arguments(jitted, lowered, shapes, named_shapes))
    return module, lowered


@contextlib.contextmanager
def _lowering_for_gpu(device: Device) -> Iterator[None]:
    with intercept(None), without_runtime(), answering_as(device.capability):
        yield


def run(annotate: Any, module: ir.Module, costs: Mapping[str, Any] | None = None) -> Estimate:
    if costs:
        _attach_costs(module, costs)
    for diagnostic in Pipeline.parse(annotate).run(module, verify_each=False):
        if diagnostic.severity == "warning":
            warnings.warn(str(diagnostic), CostWarning, stacklevel=3)
    return read_estimate(module)


def _attach_values(function: Any, leaves: list[Any]) -> None:
    arguments = list(function.regions[0].blocks[0].arguments)
    with function.context, ir.Location.unknown():
        entries = argument_attributes(function)
        for leaf, argument, entry in zip(leaves[::-1], arguments[::-1], entries[::-1], strict=False):
            if (value := _small_value(leaf, argument.type)) is not None:
                entry[VALUE] = value
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in entries])


def _small_value(leaf: Any, kind: ir.Type) -> ir.Attribute | None:
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted() or not leaf.is_fully_addressable or not isinstance(leaf.dtype, np.dtype):
            return None
    elif not isinstance(leaf, np.ndarray | np.generic | int | float):
        return None
    dtype = jax.dtypes.result_type(leaf)
    if dtype.kind not in "iubf" or np.size(leaf) > (MAX_FLOATS if dtype.kind == "f" else MAX_INTEGERS):
        return None
    if not isinstance(kind, ir.RankedTensorType) or tuple(kind.shape) != np.shape(leaf) or not np.size(leaf):
        return None
    value = ir.DenseElementsAttr.get(np.array(leaf, dtype, order="C"), signless=dtype.kind != "u")
    return value if value.type == kind else None


def _attach_costs(module: ir.Module, costs: Mapping[str, Any]) -> None:
    unused = set(costs)
    for op in walk(module):
        names = (getattr(op.attributes.get("kernel_name"), "value", None), rule_name(op))
        if name := next((name for name in names if name in costs), None):
            write_given_cost(op, apply_rule(costs[name], OpInfo.of(op)))
            unused.discard(name)
    for name in sorted(unused):
        warnings.warn(f"a cost was given for {name!r}, but the program has no such op", CostWarning, stacklevel=4)
