"""Stores the values of a program's small arguments on its module, where `cost-annotate` reads them."""

from collections.abc import Sequence
from typing import TypeGuard

import jax
import numpy as np
from jaxlib.mlir import ir
from numpy.typing import ArrayLike

from smalti.compat.arguments import captured_constants
from smalti.cost.annotations import VALUE, argument_attributes
from smalti.frontend.static_shapes import with_static_shapes
from smalti.mosaic.custom_call import copy_module

__all__ = ["argument_arrays", "module_with_values"]

# The most elements of an argument whose values the cost model gets. Tables that control kernels are integers.
MAX_INTEGERS = 1 << 22
MAX_FLOATS = 1 << 12
MAX_CAPTURED_FLOATS = 1 << 18


def argument_arrays(lowered: jax.stages.Lowered, leaves: Sequence[object]) -> dict[int, ArrayLike]:
    """Returns, by position, the arguments of a lowered module that have values. `leaves` are its last arguments."""
    given = _by_position(lowered, leaves)
    with jax.ensure_compile_time_eval():
        return {index: jax.random.key_data(leaf) if _is_key(leaf) else leaf for index, leaf in given.items()}


def module_with_values(lowered: jax.stages.Lowered, leaves: Sequence[object] = ()) -> ir.Module:
    """Returns a copy of a lowered module, with the values of those of its `argument_arrays` that are small."""
    module = with_static_shapes(copy_module(lowered.compiler_ir()))
    if not (arrays := _by_position(lowered, leaves)):
        return module
    function = ir.SymbolTable(module.operation)["main"]
    arguments = function.regions[0].blocks[0].arguments
    with function.context, ir.Location.unknown():
        entries = argument_attributes(function)
        for index, array in arrays.items():
            most_floats = MAX_CAPTURED_FLOATS if "jax.const" in entries[index] else MAX_FLOATS
            if (value := _small_value(array, arguments[index].type, most_floats)) is not None:
                entries[index][VALUE] = value
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in entries])
    return module


def _by_position(lowered: jax.stages.Lowered, leaves: Sequence[object]) -> dict[int, ArrayLike]:
    entries = argument_attributes(ir.SymbolTable(lowered.compiler_ir().operation)["main"])
    constants = [index for index, entry in enumerate(entries) if "jax.const" in entry]
    given = dict(zip(constants, captured_constants(lowered), strict=True))
    given.update(enumerate(leaves, len(entries) - len(leaves)))
    return {index: leaf for index, leaf in given.items() if _has_values(leaf)}


def _has_values(leaf: object) -> TypeGuard[ArrayLike]:
    if isinstance(leaf, jax.Array):
        return not leaf.is_deleted() and leaf.is_fully_addressable
    return isinstance(leaf, np.ndarray | np.generic | int | float | complex)


def _is_key(leaf: ArrayLike) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _small_value(leaf: ArrayLike, kind: ir.Type, most_floats: int) -> ir.Attribute | None:
    """Returns an argument's values as an attribute of type `kind`, or None if it is large or a random key."""
    if _is_key(leaf) or not isinstance(kind, ir.RankedTensorType) or tuple(kind.shape) != np.shape(leaf):
        return None
    is_float = isinstance(kind.element_type, ir.FloatType)
    if not 0 < np.size(leaf) <= (most_floats if is_float else MAX_INTEGERS):
        return None
    array = np.array(leaf, jax.dtypes.result_type(leaf), order="C")
    if is_float and kind.element_type.width == 8 * array.itemsize:  # NumPy's buffers have no bf16.
        return ir.DenseElementsAttr.get(array.view(f"u{array.itemsize}"), type=kind.element_type)
    if array.dtype.kind not in "iub":
        return None
    value = ir.DenseElementsAttr.get(array, signless=array.dtype.kind != "u")
    return value if value.type == kind else None
