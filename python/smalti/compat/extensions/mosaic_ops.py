"""Provides JAX functions for the ops that extensions need and that no primitive of Pallas emits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from smalti.compat.extensions.rules import LOWERING, RULES, Equation
from smalti.compat.private import PrivateModule
from smalti.framework.values import like, width_of

if TYPE_CHECKING:
    from jax._src.state.types import Transform

__all__ = ["elementwise_op", "masked_store"]

lowering = PrivateModule(LOWERING)
state_types = PrivateModule("jax._src.state.types")

_op_p = Primitive("smalti_op")
_op_p.def_abstract_eval(lambda first, *_, name, results: first)


def elementwise_op(name: str, *arrays: jax.Array, results: int = 1) -> jax.Array:
    """Returns the last result of an MLIR op whose operands and results all have one type."""
    return _op_p.bind(*jax.numpy.broadcast_arrays(*arrays), name=name, results=results)


def _lower_op(equation: Equation) -> ir.Value:
    operands, params = equation.operands, equation.params
    return ir.Operation.create(params["name"], [operands[0].type] * params["results"], list(operands)).results[-1]


_store_p = Primitive("smalti_masked_store")
_store_p.multiple_results = True
_store_p.def_effectful_abstract_eval(lambda *_, tree: ([], {state_types.WriteEffect(0)}))


def masked_store(ref: jax.Ref, transforms: Sequence[Transform], value: jax.Array, mask: jax.Array) -> None:
    """Stores the elements of a vector of any type that `mask` enables, and no others. There must be no strides."""
    flat, tree = jax.tree.flatten((ref, tuple(transforms), value, mask))
    _store_p.bind(*flat, tree=tree)


def _lower_store(equation: Equation) -> list[ir.Value]:
    ctx, tree = equation.ctx, equation.params["tree"]
    ref, transforms, value, mask = tree.unflatten(equation.operands)
    ref_aval, transform_avals, value_aval, _ = tree.unflatten(ctx.avals_in)
    views, indexer = lowering._canonicalize_transforms_to_indexer(ref_aval, transforms, transform_avals)
    ref, block_shape = lowering._transform_ref(ref, ref_aval, ctx.block_shapes[0], views)
    if str(ref.type.memory_space) != "#tpu.memory_space<vmem>":
        raise NotImplementedError("a vector can be stored only to VMEM")
    starts, sizes, *_ = lowering._indexer_to_start_size_stride(indexer, block_shape, cast_to_index=True)
    value = lowering._maybe_cast_store_to_memref_type(ctx, value_aval, value)
    value, mask = (vector.shape_cast(like(x, x.type.element_type, list(sizes)), x) for x in (value, mask))
    if width_of(value) == 32:
        lowering.tpu.vector_store(value, ref, starts, strides=[], mask=mask)
    else:  # The verifier of Mosaic's own op accepts a mask only at 32 bits.
        ir.Operation.create("vector.maskedstore", [], [ref, *starts, mask, value])
    return []


RULES.update({_op_p.name: _lower_op, _store_p.name: _lower_store})
