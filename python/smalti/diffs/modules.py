"""Turns a module into a JAX function, so that the executor can run it."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from smalti.cost.annotations import VALUE, argument_attributes
from smalti.diffs.inputs import type_name
from smalti.executor.program import array_type
from smalti.executor.signatures import guess_signature
from smalti.framework import walk
from smalti.frontend.package import as_tpu_kernel
from smalti.mosaic.call_site import CallSite
from smalti.mosaic.custom_call import copy_module, kernel_calls, read_kernel
from smalti.mosaic.types import Type

Input: TypeAlias = np.ndarray | jax.ShapeDtypeStruct


def module_as_function(module: ir.Module) -> tuple[Callable[..., object], list[Input]]:
    """Returns a function that runs a Mosaic kernel or a StableHLO program, and arguments for it.

    Raises ValueError if the module cannot be run.
    """
    return kernel_as_function(module) if is_mosaic(module) else _program_as_function(module)


def is_mosaic(module: ir.Module) -> bool:
    """Returns whether a module is a Mosaic kernel, and not a StableHLO program."""
    return any(isinstance(value.type, ir.MemRefType) for op in walk(module) for value in op.operands)


def kernel_as_function(module: ir.Module) -> tuple[Callable[..., object], list[Input]]:
    """Wraps a Mosaic kernel as a function. Returns it with arguments that just hold its grid's blocks.

    Scalar prefetch operands are zeros, and the others are shapes.
    """
    signature, leading = guess_signature(module.operation, None, lambda type: np.zeros(type.shape, type.dtype))
    if not signature.results:
        raise ValueError("the kernel has no results: it does not write to its last operand")
    shapes = [jax.ShapeDtypeStruct(type.shape, type.dtype) for type in signature.operands[len(leading) :]]
    return as_tpu_kernel(module, list(signature.results)), [*leading, *shapes]


def _program_as_function(module: ir.Module) -> tuple[Callable[..., object], list[Input]]:
    """Wraps a StableHLO program. Its arguments are shapes, or the values that the module records."""
    if (partitions := module.operation.attributes.get("mhlo.num_partitions")) and partitions.value > 1:
        raise ValueError("a module for several devices cannot be run")
    if "main" not in (symbols := ir.SymbolTable(module.operation)):
        raise ValueError("the module has no function main")
    for op in walk(module):
        if (callee := op.attributes.get("call_target_name")) and callee.value != "tpu_custom_call":
            raise ValueError(f"a module's custom call {callee.value} cannot be run")
    main = symbols["main"]
    constants: list[Input] = []
    inputs: list[Input] = []
    for kind, attributes in zip(main.type.inputs, argument_attributes(main), strict=True):
        shape = _shape(kind)
        value = np.array(ir.DenseElementsAttr(attributes[VALUE])).astype(shape.dtype) if VALUE in attributes else None
        if "jax.const" in attributes and value is None:
            raise ValueError("the module lacks the values of a constant")
        (constants if "jax.const" in attributes else inputs).append(shape if value is None else value)
    results = [jax.core.ShapedArray(shape.shape, shape.dtype) for shape in map(_shape, main.type.results)]
    primitive = Primitive("module")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: results)
    mlir.register_lowering(primitive, functools.partial(_lower_call, module))

    def program(*arrays: jax.Array) -> object:
        given, wanted = (" ".join(map(type_name, side)) for side in (arrays, inputs))
        if given != wanted:
            raise TypeError(f"the module takes {wanted or 'no arrays'}, not {given or 'none'}")
        outputs = primitive.bind(*constants, *arrays)
        return outputs[0] if len(outputs) == 1 else outputs

    return jax.jit(program), inputs


def _lower_call(module: ir.Module, ctx: mlir.LoweringRuleContext, *operands: ir.Value) -> Sequence[ir.Value]:
    """Copies a program into the one that JAX is lowering, and calls it. Its kernels go to the active interpreter."""
    host = ctx.module_context
    copy = copy_module(module, host.context)
    main = ir.SymbolTable(copy.operation)["main"]
    for name in {"arg_attrs", "res_attrs"}.intersection(main.attributes):
        del main.attributes[name]
    results = main.type.results
    name = mlir.merge_mlir_modules(host.module, "program", copy, dst_symtab=host.symbol_table)
    for call in kernel_calls(host.module):
        kernel = read_kernel(call)
        shapes = [[_shape(value.type) for value in values] for values in (call.operands, call.results)]
        function = as_tpu_kernel(
            kernel.module,
            shapes[1],
            kernel_name=kernel.name,
            input_output_aliases=CallSite.of(kernel).aliases,
            collective_id=kernel.config["custom_call_config"].get("collective_id"),
            disable_bounds_checks=kernel.config["custom_call_config"].get("disable_bounds_checks", False),
        )
        avals_in, avals_out = ([jax.core.ShapedArray(x.shape, x.dtype) for x in side] for side in shapes)
        inner = ctx.replace(primitive=None, avals_in=avals_in, avals_out=avals_out, tokens_out=None)
        with ir.InsertionPoint(call):
            values = mlir.lower_fun(function, multiple_results=True)(inner, *call.operands)
        for result, value in zip(call.results, values, strict=True):
            result.replace_all_uses_with(value)
        call.erase()
    return func.CallOp(results, ir.FlatSymbolRefAttr.get(name), list(operands)).results


def _shape(kind: ir.Type) -> jax.ShapeDtypeStruct:
    """Converts the type of a tensor."""
    if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
        raise ValueError(f"a module with a {kind} cannot be run")
    element = kind.element_type
    if isinstance(element, ir.IntegerType) and element.is_unsigned:
        return jax.ShapeDtypeStruct(kind.shape, np.dtype(f"uint{element.width}"))
    return jax.ShapeDtypeStruct(kind.shape, array_type(Type.of(element)).dtype)
