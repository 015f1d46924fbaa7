"""Tells a kernel's TensorCore functions from its SparseCore functions. A kernel can have both."""

from jaxlib.mlir import ir

from smalti.mosaic.kernel import functions_of

_CORE, _TENSOR_CORE = "tpu.core_type", "#tpu.core_type<tc>"


def sparse_core_functions(module: ir.Operation) -> list[ir.Operation]:
    """Returns the functions that run on a SparseCore."""
    return [function for function in functions_of(module).values() if _core_of(function) not in (None, _TENSOR_CORE)]


def has_tensor_core_part(module: ir.Operation) -> bool:
    """Returns whether any of the kernel runs on a TensorCore, as it does if no function names its core."""
    cores = set(map(_core_of, functions_of(module).values())) - {None}
    return not cores or _TENSOR_CORE in cores


def tensor_core_part(module: ir.Operation) -> ir.Operation | None:
    """Returns a copy of the kernel without its SparseCore functions, or None if it has nothing else."""
    if not has_tensor_core_part(module):
        return None
    copy = module.clone(ip=False).operation
    for function in sparse_core_functions(copy):
        function.erase()
    return copy


def replace_tensor_core_part(module: ir.Operation, part: ir.Operation) -> None:
    """Moves the functions of `part`, a changed result of `tensor_core_part`, back into the kernel."""
    old = functions_of(module)
    for name, function in functions_of(part).items():
        function.move_before(old[name])
        old[name].erase()


def _core_of(function: ir.Operation) -> str | None:
    return str(function.attributes[_CORE]) if _CORE in function.attributes else None
