"""Gives static shapes to the parts of a program that were exported with symbolic ones, as JAX does to compile it."""

import io
import re

from jaxlib import _jax
from jaxlib.mlir import ir

from smalti.mosaic.kernel import functions_of

__all__ = ["with_static_shapes"]

_DYNAMIC = re.compile(r"tensor<[\dx]*\?")


def with_static_shapes(module: ir.Module) -> ir.Module:
    """Returns the module, or a copy in which all shapes follow from the static ones of the arguments of `main`.

    Raises:
        ValueError: If the arguments break a constraint of an export.
    """
    signatures = {name: str(op.attributes["function_type"]) for name, op in functions_of(module.operation).items()}
    has_static_arguments = "main" in signatures and not _DYNAMIC.search(signatures["main"].partition("->")[0])
    if not has_static_arguments or not any(map(_DYNAMIC.search, signatures.values())):
        return module
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    try:
        refined = _jax.mlir.refine_polymorphic_shapes(bytecode.getvalue(), enable_shardy=True)
    except _jax.JaxRuntimeError as error:
        raise ValueError(f"the arguments do not fit the shapes of an exported function: {error}") from None
    return ir.Module.parse(refined, module.context)
