"""Tells a kernel's TensorCore functions from its SparseCore functions. A kernel can have both."""

import enum
import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from jaxlib.mlir import ir

from smalti.framework.values import case_of
from smalti.mosaic.kernel import functions_of

PARALLEL_LOOP = "sc.parallel_access"
"""The attribute of an `scf.for` whose iterations the compiler may reorder and overlap: a `plsc.parallel_loop`."""
SHARED = "vmem_shared"
"""The memory space that the subcores of one SparseCore share."""
_CORE = "tpu.core_type"
_OWNER = re.compile(r"#tpu\.memory_space<\w+, *(\w+)>")


class CoreKind(enum.StrEnum):
    """A kind of core, by its name in the tpu dialect."""

    TENSOR = "tc"
    SCALAR = "sc_scalar_subcore"
    VECTOR = "sc_vector_subcore"


class SparseOptions(NamedTuple):
    """The compiler parameters that decide what a SparseCore accepts. None means that the call is not known."""

    layout_passes: bool | None = None
    tc_tiling: bool | None = None

    @classmethod
    def of(cls, config: Mapping[str, Mapping[str, object]]) -> Self:
        """Reads them from a call's backend configuration."""
        tiling = config.get("sparse_core_config", {}).get("tiling")
        return cls(bool(config["custom_call_config"].get("needs_layout_passes")), tiling != "TILING_SPARSE_CORE")


def core_kind(function: ir.Operation) -> CoreKind:
    """Returns the kind of core that runs a function."""
    return _core_of(function) or CoreKind.TENSOR


def owner_of(memref_type: str) -> CoreKind | None:
    """Returns the kind of core in whose memory a memref lies, if its type says so."""
    owner = _OWNER.search(memref_type)
    return CoreKind(owner[1]) if owner else None


def sparse_core_functions(module: ir.Operation) -> list[ir.Operation]:
    """Returns the functions that run on a SparseCore."""
    return [function for function in functions_of(module).values() if core_kind(function) != CoreKind.TENSOR]


def has_tensor_core_part(module: ir.Operation) -> bool:
    """Returns whether any of the kernel runs on a TensorCore, as it does if no function names its core."""
    cores = set(map(_core_of, functions_of(module).values())) - {None}
    return not cores or CoreKind.TENSOR in cores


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


def _core_of(function: ir.Operation) -> CoreKind | None:
    return CoreKind(case_of(function.attributes[_CORE])) if _CORE in function.attributes else None
