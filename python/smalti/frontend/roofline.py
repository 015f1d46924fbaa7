"""`smalti.roofline` and `smalti.roofline_and_grad`: estimates with the arguments and the fields of JAX's roofline."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxlib.mlir import ir

from smalti.cost.records import Estimate, RooflineResult
from smalti.frontend.estimate import cost_pass, lower_with_values, run
from smalti.frontend.lower import as_chip
from smalti.targets import DEFAULT_TARGET, Target

_Tree = TypeVar("_Tree")
_BACKWARD = "smalti_backward"


def roofline(
    f: Callable[..., object],
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: object = None,
    out_specs: object = None,
    *,
    pin_lhs_in_vmem: bool = False,
    pin_rhs_in_vmem: bool = False,
    vjp: bool = False,
    print_jaxpr: bool = False,
    target: str | Target = DEFAULT_TARGET,
    trips: Mapping[str, int] | int | None = None,
    costs: Mapping[str, object] | None = None,
) -> Callable[..., tuple[Any, RooflineResult]]:
    """Returns a function from the arguments of `f` to the shapes of its results and their `RooflineResult`.

    With a mesh and both specs, `f` is the body of a `shard_map`, and the figures are for one device. `vjp` costs the
    gradient: with a mesh the backward pass alone, and without one both passes, as in JAX. `target`, `trips` and
    `costs` are those of `smalti.estimate`.
    """
    is_mapped = mesh is not None and in_specs is not None and out_specs is not None
    annotate = cost_pass(target, trips, only=_BACKWARD if vjp and is_mapped else None)
    pinned = []
    if pin_lhs_in_vmem:
        pinned += ["lhs", "result"]
    if pin_rhs_in_vmem:
        pinned.append("rhs")

    @functools.wraps(f)
    def wrapped(*args: object) -> tuple[object, RooflineResult]:
        fn = jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs) if is_mapped else f
        fn = _gradient(fn) if vjp else fn
        if is_mapped and mesh is not None and mesh.explicit_axes:
            args = _placed(args, mesh, in_specs)
        module, lowered = lower_with_values(fn, args, {}, annotate.system.chip, whole=True)
        module.operation.attributes["smalti.as_written"] = ir.UnitAttr.get(module.context)  # Repeated ops all count.
        if print_jaxpr:
            with as_chip(annotate.tpu or DEFAULT_TARGET):
                print(jax.make_jaxpr(fn)(*args))
        shapes = jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype), lowered.out_info)
        specs = in_specs if vjp else out_specs
        if mesh is not None and specs is not None:
            shapes = _placed(shapes, mesh, specs)
        return shapes, _result(run(annotate, module, costs), pinned)

    return wrapped


def roofline_and_grad(
    f: Callable[..., object],
    mesh: Mesh | AbstractMesh | None = None,
    in_specs: object = None,
    out_specs: object = None,
    **options: Any,
) -> Callable[..., tuple[Any, RooflineResult, RooflineResult]]:
    """Returns a function from the arguments of `f` to its results' shapes, and the rooflines of `f` and its gradient.

    The options are those of `roofline`, apart from `vjp`.
    """
    forward = roofline(f, mesh, in_specs, out_specs, vjp=False, **options)
    backward = roofline(f, mesh, in_specs, out_specs, vjp=True, **options)

    @functools.wraps(f)
    def wrapped(*args: object) -> tuple[object, RooflineResult, RooflineResult]:
        return *forward(*args), backward(*args)[1]

    return wrapped


def _gradient(fn: Callable[..., object]) -> Callable[..., object]:
    """Returns the gradient of `fn`, with its results as their own cotangents.

    The backward pass becomes a function of the module, so that it can be found by name and costed alone.
    """

    def backward(pullback: Callable[..., object], results: object) -> object:
        return pullback(jax.tree.map(_cotangent, results))

    backward.__name__ = backward.__qualname__ = _BACKWARD

    def gradient(*args: object) -> object:
        results, pullback = jax.vjp(fn, *args)
        return jax.jit(backward)(pullback, results)

    return gradient


def _cotangent(result: jax.Array) -> jax.Array | np.ndarray:
    return result if jnp.issubdtype(result.dtype, jnp.inexact) else np.zeros(result.shape, jax.dtypes.float0)


def _placed(tree: _Tree, mesh: Mesh | AbstractMesh, specs: object) -> _Tree:
    """Gives a sharding to each bare shape in the tree. `specs` is a prefix of it."""

    def place(spec: PartitionSpec | None, leaf: object) -> object:
        if not isinstance(leaf, jax.ShapeDtypeStruct) or leaf.sharding is not None:
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec or PartitionSpec()))

    return jax.tree.map(
        lambda spec, part: jax.tree.map(functools.partial(place, spec), part),
        tuple(specs) if isinstance(specs, list) and isinstance(tree, tuple) else specs,
        tree,
        is_leaf=lambda spec: spec is None or isinstance(spec, PartitionSpec),
    )


def _result(estimate: Estimate, pinned: list[str]) -> RooflineResult:
    """Converts an estimate. `pinned` names the parts of each matmul that stay in VMEM, and so move no HBM bytes."""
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
