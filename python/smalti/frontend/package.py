"""`smalti.as_tpu_kernel`: turns a Mosaic module into a JAX function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

from smalti.compat.capture.packaging import package
from smalti.framework import PassError, Pipeline, new_context, parse_module, walk
from smalti.framework.kernels import arguments_of
from smalti.mosaic.custom_call import copy_module, cost_estimate_fields
from smalti.mosaic.kernel import kernel_of

__all__ = ["as_tpu_kernel"]


def as_tpu_kernel(
    module: ir.Module | str | bytes,
    out_type: object,
    *,
    cost_estimate: object = None,
    vmem_limit_bytes: int | None = None,
    internal_scratch_in_bytes: int | None = None,
    flags: Mapping[str, bool | int | float] | None = None,
    allow_input_fusion: Sequence[bool] | None = None,
    input_output_aliases: Mapping[int, int] | Sequence[tuple[int, int]] = (),
    kernel_name: str | None = None,
    collective_id: int | None = None,
    has_communication: bool | None = None,
    has_side_effects: bool = False,
    disable_bounds_checks: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> Callable[..., Any]:
    """Returns a function of the kernel's dynamic grid bounds, scalar prefetch operands and inputs, in that order.

    `out_type` is a pytree of anything with a shape and a dtype, and the function returns arrays of that structure. A
    module that `apply-vector-layout` has lowered goes to XLA with the layout passes off; any other is lowered by
    `smalti.hook`, or outside a hook by Google's passes. `cost_estimate` is a `pl.CostEstimate`, a mapping with its
    keys, or a smalti cost. `collective_id` is needed exactly when the kernel uses a barrier semaphore.
    `has_communication` is by default read from the module.
    """
    module = copy_module(module, new_context()) if isinstance(module, ir.Module) else parse_module(module)
    if any(op.name.startswith("stablehlo.") for op in walk(module)):
        Pipeline.parse("hlo-to-mosaic").run(module)
    leaves, structure = jax.tree.flatten(out_type)
    aliases = tuple(dict(input_output_aliases).items())
    found = kernel_of(module.operation)
    if found is None or found.opview.type.results:
        raise ValueError("the module has no kernel, which is a func.func without results")
    function = found.opview
    if "tpu.core_type" not in function.attributes:  # The back end finds the kernel by it.
        function.attributes["tpu.core_type"] = ir.Attribute.parse("#tpu.core_type<tc>", module.context)
    inputs, outputs = _buffers(function, len(leaves))
    has_blocks = "window_params" in function.attributes
    name = function.name.value
    operand_count = len(inputs)
    _check_types("result", leaves, outputs, has_blocks)
    for operand, result in aliases:
        if operand not in range(operand_count) or result not in range(len(leaves)):
            raise ValueError(f"cannot alias operand {operand} of {operand_count} to result {result} of {len(leaves)}")
    if allow_input_fusion is not None and len(allow_input_fusion) != operand_count:
        raise ValueError(f"allow_input_fusion has {len(allow_input_fusion)} entries for {operand_count} operands")
    call = package(
        module,
        [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves],
        cost_estimate=None if cost_estimate is None else cost_estimate_fields(cost_estimate),
        vmem_limit_bytes=vmem_limit_bytes,
        internal_scratch_in_bytes=internal_scratch_in_bytes,
        flags=flags,
        allow_input_fusion=allow_input_fusion,
        input_output_aliases=aliases,
        kernel_name=kernel_name or name,
        collective_id=collective_id,
        has_communication=has_communication,
        has_side_effects=has_side_effects,
        disable_bounds_checks=disable_bounds_checks,
        metadata=metadata,
    )

    def kernel(*operands: jax.Array) -> object:
        if len(operands) != operand_count:
            raise TypeError(f"the kernel {name} takes {operand_count} operands, but got {len(operands)}")
        _check_types("operand", operands, inputs, has_blocks)
        return structure.unflatten(call(*operands))

    return jax.jit(kernel)


def _buffers(function: ir.OpView, result_count: int) -> tuple[list[ir.MemRefType | None], list[ir.MemRefType]]:
    """Returns the ref of each operand and of each result. A grid bound, which is a scalar, has none."""
    try:
        counts = arguments_of(function.operation)
    except PassError as error:
        raise ValueError(error.diagnostic.message) from None
    refs = [argument for argument in function.type.inputs if isinstance(argument, ir.MemRefType)]
    buffers = len(refs) - counts.scratch
    if buffers < result_count:
        name = function.name.value
        raise ValueError(f"out_type has {result_count} arrays, but {name} has only {buffers} inputs and outputs")
    grid_bounds = [None] * counts.grid.count(None)
    first_output = buffers - result_count
    return [*grid_bounds, *refs[:first_output]], refs[first_output:buffers]


def _check_types(
    role: str, arrays: Sequence[jax.Array], refs: Sequence[ir.MemRefType | None], has_blocks: bool
) -> None:
    """Raises unless each array fits its ref: in the width of its elements and, without blocks, in its shape."""
    for index, (array, ref) in enumerate(zip(arrays, refs, strict=True)):
        if ref is None or not isinstance(ref.element_type, ir.IntegerType | ir.FloatType):
            continue
        fits = has_blocks or list(array.shape) == ref.shape
        if not fits or jax.dtypes.itemsize_bits(array.dtype) != ref.element_type.width:
            wanted = f"{ref.element_type}[{','.join(map(str, ref.shape))}]"
            given = jax.core.ShapedArray(array.shape, array.dtype).str_short(short_dtypes=True)
            if has_blocks:
                wanted = f"in blocks of {wanted}"
            raise ValueError(f"{role} {index} of the kernel must be {wanted}, not {given}")
