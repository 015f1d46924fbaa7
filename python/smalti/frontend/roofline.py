"""`smalti.roofline` and `smalti.roofline_and_grad`, with the arguments and the fields of JAX's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from smalti.cost.records import Estimate, RooflineResult
from smalti.frontend.estimate import cost_pass, lower_with_values, run
from smalti.frontend.lower import lowering_for
from smalti.targets import DEFAULT_TARGET, Target

_BACKWARD = "smalti_backward"


def roofline(
    f: Callable[..., Any],
    mesh: Any = None,
    in_specs: Any = None,
    out_specs: Any = None,
    *,
    pin_lhs_in_vmem: bool = False,
    pin_rhs_in_vmem: bool = False,
    vjp: bool = False,
    print_jaxpr: bool = False,
    target: str | Target = DEFAULT_TARGET,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, Any] | None = None,
) -> Callable[..., tuple[Any, RooflineResult]]:
    """Returns a function from the arguments of `f` to the shapes of its results and their `RooflineResult`.

    With a mesh and both specs, `f` is the body of a `shard_map`, and the figures are for one device. `vjp` costs the
    gradient: with a mesh the backward pass alone, and without one both passes, as in JAX. `target`, `trips` and
    `costs` are those of `smalti.estimate`.
    """
    is_mapped = mesh is not None and in_specs is not None and out_specs is not None
    annotate = cost_pass(target, trips, only=_BACKWARD if vjp and is_mapped else None)
    pinned = ("lhs", "result") * pin_lhs_in_vmem + ("rhs",) * pin_rhs_in_vmem

    @functools.wraps(f)
    def wrapped(*args: Any) -> tuple[Any, RooflineResult]:
        fn = jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs) if is_mapped else f
        fn = _gradient(fn) if vjp else fn
        if is_mapped and mesh.explicit_axes:
            args = _placed(args, mesh, in_specs)
        module, lowered = lower_with_values(fn, args, {}, annotate.system.chip, whole=True)
        if print_jaxpr:
            with lowering_for(annotate.tpu or DEFAULT_TARGET):
                print(jax.make_jaxpr(fn)(*args))
        shapes = jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype), lowered.out_info)
        if mesh is not None and (specs := in_specs if vjp else out_specs) is not None:
            shapes = _placed(shapes, mesh, specs)
        return shapes, _result(run(annotate, module, costs), pinned)

    return wrapped


def roofline_and_grad(
    f: Callable[..., Any], mesh: Any = None, in_specs: Any = None, out_specs: Any = None, **options: Any
) -> Callable[..., tuple[Any, RooflineResult, RooflineResult]]:
    """Returns a function from the arguments of `f` to its results' shapes, and the rooflines of `f` and its gradient.

    The options are those of `roofline`, apart from `vjp`.
    """
    forward = roofline(f, mesh, in_specs, out_specs, vjp=False, **options)
    backward = roofline(f, mesh, in_specs, out_specs, vjp=True, **options)

    @functools.wraps(f)
    def wrapped(*args: Any) -> tuple[Any, RooflineResult, RooflineResult]:
        return *forward(*args), backward(*args)[1]

    return wrapped


def _gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The results serve as their own cotangents. The backward pass is a function of the module, to be found by name."""

    def backward(pullback: Any, results: Any) -> Any:
        return pullback(jax.tree.map(_cotangent, results))

    backward.__name__ = backward.__qualname__ = _BACKWARD

    def gradient(*args: Any) -> Any:
        results, pullback = jax.vjp(fn, *args)
        return jax.jit(backward)(pullback, results)

    return gradient


def _cotangent(result: Any) -> Any:
    return result if jnp.issubdtype(result.dtype, jnp.inexact) else np.zeros(result.shape, jax.dtypes.float0)


def _placed(tree: Any, mesh: Any, specs: Any) -> Any:
    """Gives a sharding to each bare shape in the tree. `specs` is a prefix of it."""

    def place(spec: PartitionSpec | None, leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct) or leaf.sharding is not None:
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec or PartitionSpec()))

    return jax.tree.map(
        lambda spec, part: jax.tree.map(functools.partial(place, spec), part),
        tuple(specs) if isinstance(specs, list) and isinstance(tree, tuple) else specs,
        tree,
        is_leaf=lambda spec: spec is None or isinstance(spec, PartitionSpec),
    )


def _result(estimate: Estimate, pinned: tuple[str, ...]) -> RooflineResult:
    saved = sum(estimate.product_bytes.get(part, 0) for part in pinned)
    return RooflineResult(
        flops=estimate.matmul_flops,
        unfused_flops=estimate.flops + estimate.transcendentals,
        hbm_bytes=sum(estimate.product_bytes.values()) - saved,
        unfused_hbm_bytes=max(estimate.unfused_bytes - saved, 0),
        peak_hbm_bytes=estimate.unfused_peak_bytes,
        ici_bytes=dict(estimate.ici_bytes),
        ici_latency=dict(estimate.ici_latency),
        seconds=estimate.seconds,
        per_device=estimate.per_device,
        unknowns=estimate.unknowns,
        notes=estimate.notes,
    )
