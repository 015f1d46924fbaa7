"""Stores the values of a program's small arguments on its module, where `cost-annotate` reads them."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxlib.mlir import ir

from smalti.compat.arguments import captured_constants
from smalti.cost.annotations import VALUE, argument_attributes
from smalti.mosaic.custom_call import copy_module

__all__ = ["module_with_values"]

# The most elements of an argument whose values the cost model gets. Tables that control kernels are integers.
MAX_INTEGERS = 1 << 22
MAX_FLOATS = 1 << 12
MAX_CAPTURED_FLOATS = 1 << 18


def module_with_values(lowered: jax.stages.Lowered, leaves: Sequence[object] = ()) -> ir.Module:
    """Returns a copy of a lowered module, with the values of its constants and of `leaves`, its last arguments."""
    module = copy_module(lowered.compiler_ir())
    function = ir.SymbolTable(module.operation)["main"]
    types = [argument.type for argument in function.regions[0].blocks[0].arguments]
    with function.context, ir.Location.unknown():
        entries = argument_attributes(function)
        constants = [index for index, entry in enumerate(entries) if "jax.const" in entry]
        given = dict(zip(constants, captured_constants(lowered), strict=True))
        given.update(enumerate(leaves, len(types) - len(leaves)))
        for index, leaf in given.items():
            most_floats = MAX_CAPTURED_FLOATS if index in constants else MAX_FLOATS
            if (value := _small_value(leaf, types[index], most_floats)) is not None:
                entries[index][VALUE] = value
        if given:
            function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in entries])
    return module


def _small_value(leaf: object, kind: ir.Type, most_floats: int) -> ir.Attribute | None:
    """Returns an argument's values as an attribute of type `kind`, or None if it is large or has no values."""
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted() or not leaf.is_fully_addressable or not isinstance(leaf.dtype, np.dtype):
            return None
    elif not isinstance(leaf, np.ndarray | np.generic | int | float):
        return None
    dtype = jax.dtypes.result_type(leaf)
    if dtype.kind not in "iubf" or np.size(leaf) > (most_floats if dtype.kind == "f" else MAX_INTEGERS):
        return None
    if not isinstance(kind, ir.RankedTensorType) or tuple(kind.shape) != np.shape(leaf) or not np.size(leaf):
        return None
    value = ir.DenseElementsAttr.get(np.array(leaf, dtype, order="C"), signless=dtype.kind != "u")
    return value if value.type == kind else None
