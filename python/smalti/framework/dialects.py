"""The dialects of a context: jaxlib's, and those that plugins declare.

jaxlib's are loaded from its extension modules, since the public wrappers cost as much again to import. Its bindings
cannot define a dialect, so MLIR holds a plugin's ops as unregistered ones, and they are verified here.
"""

from collections.abc import Callable

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlir, _mlirHlo, _stablehlo, _tpu_ext

# In 0.12 this extension imports its wrapper, which would be left without its classes if the extension came first.
from jaxlib.mlir.dialects import sdy

from smalti.framework.diagnostics import PassError
from smalti.framework.options import suggestion
from smalti.framework.walking import walk

deserialize_stablehlo = _stablehlo.deserialize_portable_artifact

_mlir.globals.append_dialect_search_prefix(__package__)  # See tpu.py.

_JAXLIB = {
    "arith",
    "builtin",
    "cf",
    "chlo",
    "func",
    "math",
    "memref",
    "mhlo",
    "scf",
    "sdy",
    "stablehlo",
    "tpu",
    "vector",
}
_declared: dict[str, Callable[[ir.Operation], None] | None] = {}


def new_context() -> ir.Context:
    """Creates a context with every dialect of a JAX program or a Mosaic kernel, and registers MLIR's passes."""
    context = ir.Context()
    context.enable_multithreading(False)
    load_dialects(context)
    return context


def load_dialects(context: ir.Context) -> None:
    """Loads jaxlib's dialects into an existing context."""
    upstream = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(upstream)
    context.append_dialect_registry(upstream)
    context.load_all_available_dialects()
    for extension in (_tpu_ext, _stablehlo, _chlo, sdy):
        extension.register_dialect(context)
    _mlirHlo.register_mhlo_dialect(context)


def declare(name: str, verify: Callable[[ir.Operation], None] | None = None) -> None:
    """Lets modules hold this op, if its dialect is not one of jaxlib's. `verify` raises PassError at a bad one."""
    dialect, dot, _ = name.partition(".")
    if dot and dialect not in _JAXLIB:
        _declared[name] = verify or _declared.get(name)


def admit_declared(context: ir.Context) -> None:
    """Lets the context hold plugins' ops. MLIR then accepts any unknown op, so `verify_declared` has to check them."""
    if _declared:
        context.allow_unregistered_dialects = True


def verify_declared(module: ir.Operation, allows_others: bool) -> bool:
    """Verifies the module's unregistered ops, and returns whether a plugin declares any of them.

    Raises PassError at an invalid or unknown op. With `allows_others`, dialects that no plugin declares are accepted.
    """
    if not _declared:
        return False
    dialects = {name.partition(".")[0] for name in _declared}
    found = False
    for op in walk(module):
        name = op.name
        dialect = name.partition(".")[0]
        if name in _declared:
            found = True
            if verify := _declared[name]:
                verify(op)
        elif dialect in dialects:
            raise PassError(op, f"no plugin declares the op '{name}'{suggestion(name, _declared)}")
        elif not (dialect in _JAXLIB or allows_others or op.context.is_registered_operation(name)):
            raise PassError(op, f"'{name}' is of an unregistered dialect; a plugin can add it with declare_op")
    return found
