"""Expands the calls of `custom_partitioning` in a lowered program, as XLA's partitioner would through its callbacks.

JAX leaves such a call empty until XLA knows its operands' shardings, and then asks the user's `partition` for the
function of one device. Here Shardy propagates the shardings, and that function takes the call's place as a shard_map.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, sdy
from jaxlib.mlir.passmanager import PassManager

from smalti.compat.patches import Attribute, LoweringRules, Patch, apply, wrapped, wrapped_rules
from smalti.compat.private import PrivateModule, find
from smalti.framework import walk

__all__ = ["PATCHES", "expand_custom_partitioning", "lower_on_any_mesh"]

private_mlir = PrivateModule("jax._src.interpreters.mlir")

_TARGET = "CustomSPMDPartitioning"
_CALLBACKS = "jax._src.custom_partitioning:_sharding_callbacks"
_NUMBER = "smalti.call"
_WITHOUT_DEVICES = jax.make_user_context(False)
_Shardings = Sequence[ir.Attribute | None]


def lower_on_any_mesh(lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Lowered:
    """Returns `lower()`. If JAX wants real devices for an op on an `AbstractMesh`, this patches it and tries again."""
    try:
        return lower()
    except ValueError as error:
        if "AbstractMesh cannot be used" not in str(error):
            raise
    apply(PATCHES)
    with _WITHOUT_DEVICES(True):
        return lower()


def _needs_devices(original: Callable[[object], bool], jaxpr: object) -> bool:
    return not _WITHOUT_DEVICES.value and original(jaxpr)


def _lower_call(
    original: Callable[..., object], ctx: mlir.LoweringRuleContext, *args: object, **params: object
) -> object:
    """Lowers a call with stand-ins for the devices, which JAX only counts."""
    axes = ctx.module_context.axis_context
    if _WITHOUT_DEVICES.value and getattr(axes, "device_assignment", ()) is None:
        counted = dataclasses.replace(axes, device_assignment=(None,) * axes.num_devices, abstract_mesh=None)
        ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=counted))
    return original(ctx, *args, **params)


_PURPOSE = "cost custom_partitioning on an AbstractMesh"
PATCHES = (
    Patch(Attribute("jax._src.dispatch:jaxpr_has_prim_requiring_devices"), _PURPOSE, wrapped(_needs_devices)),
    Patch(LoweringRules("jax._src.custom_partitioning:custom_partitioning_p"), _PURPOSE, wrapped_rules(_lower_call)),
)


def expand_custom_partitioning(lowered: jax.stages.Lowered, platform: str) -> None:
    """Changes the module of `lowered` in place. A call inside a shard_map stays, and so has an unknown cost."""
    if not (callbacks := find(_CALLBACKS)):
        return
    module = lowered.compiler_ir()
    calls = {op: callbacks.get(op.attributes["backend_config"].value_bytes) for op in _calls(module)}
    if not calls:
        return
    with module.context:
        shardings = _propagated(module)
        for number, (call, info) in enumerate(calls.items()):
            if info and number in shardings and not getattr(info.module_context.axis_context, "manual_axes", None):
                _replace(call, _per_device(call, info, *shardings[number], module, platform), module)


def _calls(module: ir.Module | ir.Operation) -> list[ir.Operation]:
    ops = (op for op in walk(module) if op.name == "stablehlo.custom_call")
    return [op for op in ops if op.attributes["call_target_name"].value == _TARGET]


def _propagated(module: ir.Module) -> dict[int, tuple[_Shardings, _Shardings]]:
    """Returns the shardings of the operands and of the results of each call, by its number."""
    copy = module.operation.clone(ip=False).operation
    for number, call in enumerate(_calls(copy)):
        call.attributes[_NUMBER] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)
        # Shardy writes the sharding of each operand on this barrier, wherever the operand comes from.
        types, place = [value.type for value in call.operands], {"loc": call.location, "ip": ir.InsertionPoint(call)}
        barrier = ir.Operation.create("stablehlo.optimization_barrier", types, list(call.operands), **place)
        for at, value in enumerate(barrier.results):
            call.operands[at] = value
    with copy.context.attach_diagnostic_handler(lambda found: found.severity != ir.DiagnosticSeverity.ERROR):
        PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(copy)
    return {
        call.attributes[_NUMBER].value: (
            [_sharding_of(value) for value in call.operands],
            [_sharding_of(value) for value in call.results],
        )
        for call in _calls(copy)
    }


def _sharding_of(value: ir.Value) -> ir.Attribute | None:
    stored = value.owner.attributes.get("sdy.sharding")
    return None if stored is None else sdy.TensorShardingPerValueAttr(stored).shardings[value.result_number]


def _spec(sharding: ir.Attribute | None, rank: int) -> PartitionSpec:
    """Converts one of Shardy's shardings. A dimension ends at its first sub-axis, which JAX cannot name."""
    if sharding is None:
        return PartitionSpec(*[None] * rank)
    entries = []
    for dimension in map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(sharding).dimension_shardings):
        axes = itertools.takewhile(lambda axis: axis.sub_axis_info is None, map(sdy.AxisRefAttr, dimension.axes))
        names = tuple(axis.name for axis in axes)
        entries.append(names[0] if len(names) == 1 else names or None)
    return PartitionSpec(*entries)


def _mesh(info: Any, module: ir.Module) -> Mesh | AbstractMesh:
    if not info.mesh.empty:
        return info.mesh
    stated = next(op.attributes["mesh"] for op in module.body.operations if op.operation.name == "sdy.mesh")
    axes = [sdy.MeshAxisAttr(axis) for axis in sdy.MeshAttr(stated).axes]
    return AbstractMesh(tuple(axis.size for axis in axes), tuple(axis.name for axis in axes))


def _per_device(
    call: ir.Operation, info: Any, operands: _Shardings, results: _Shardings, module: ir.Module, platform: str
) -> ir.Module:
    """Asks the user's `partition` for the function of one device, and lowers it as a shard_map."""

    def described(values: Sequence[ir.Value], shardings: _Shardings) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(
                tuple(value.type.shape),
                dtypes[str(value.type.element_type)],
                sharding=NamedSharding(mesh, _spec(sharding, value.type.rank)),
            )
            for value, sharding in zip(values, shardings, strict=True)
        ]

    def specs(shardings: object, arrays: Sequence[jax.ShapeDtypeStruct]) -> tuple[PartitionSpec, ...]:
        pairs = zip(itertools.cycle(jax.tree.leaves(shardings)), arrays)  # One sharding may stand for all.
        return tuple(PartitionSpec(*sharding.spec[: array.ndim]) for sharding, array in pairs)

    mesh = _mesh(info, module)
    dtypes = {str(make()): dtype for dtype, make in private_mlir._dtype_to_ir_type.items() if dtype != jax.float0}
    given, wanted = described(call.operands, operands), described(call.results, results)
    mesh, function, outputs, inputs = info.partition(
        *info.static_args, mesh, info.in_tree.unflatten(given), info.out_tree.unflatten(wanted)
    )

    def flat(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.tree.leaves(function(*info.in_tree.unflatten(arrays))))

    in_specs, out_specs = specs(inputs, given), specs(outputs, wanted)
    mapped = jax.shard_map(flat, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(mapped, keep_unused=True).trace(*given)
        return lower_on_any_mesh(lambda: traced.lower(lowering_platforms=(platform,))).compiler_ir()


def _replace(call: ir.Operation, body: ir.Module, module: ir.Module) -> None:
    """Moves the functions of `body` into the module, and calls its `main` in the place of `call`."""
    body = ir.Module.parse(mlir.module_to_bytecode(body), module.context)
    main = ir.SymbolTable(body.operation)["main"]
    for key in {"arg_attrs", "res_attrs"}.intersection(main.attributes):
        del main.attributes[key]
    name = mlir.merge_mlir_modules(module, "partitioned", body)
    types, place = [value.type for value in call.results], {"loc": call.location, "ip": ir.InsertionPoint(call)}
    for old, new in zip(call.results, func.CallOp(types, name, list(call.operands), **place).results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()
