"""jaxlib's dialects, loaded from its extension modules: the public wrappers cost as much again to import."""

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlir, _mlirHlo, _stablehlo, _tpu_ext

# In 0.12 this extension imports its wrapper, which would be left without its classes if the extension came first.
from jaxlib.mlir.dialects import sdy

deserialize_stablehlo = _stablehlo.deserialize_portable_artifact

_mlir.globals.append_dialect_search_prefix(__package__)  # See tpu.py.


def new_context() -> ir.Context:
    """A context with every dialect that a JAX program or a Mosaic kernel holds. This also registers MLIR's passes."""
    context = ir.Context()
    context.enable_multithreading(False)
    load_dialects(context)
    return context


def load_dialects(context: ir.Context) -> None:
    upstream = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(upstream)
    context.append_dialect_registry(upstream)
    context.load_all_available_dialects()
    for extension in (_tpu_ext, _stablehlo, _chlo, sdy):
        extension.register_dialect(context)
    _mlirHlo.register_mhlo_dialect(context)
