"""Prepares a kernel that uses the SparseCore. It has a function for each kind of core, and they all run at once."""

import functools
from typing import NamedTuple

from smalti.executor.accesses import VREG_ACCESSES
from smalti.executor.arrays import NUMPY, Arrays
from smalti.executor.errors import Unsupported
from smalti.executor.program import DecodedOp
from smalti.executor.tables import Rule
from smalti.mosaic import OPS, Trait, ops_with
from smalti.mosaic.cores import CoreKind

_RETILES = ops_with(Trait.RETILES)
_PLAIN = {"tpu.load": "tpu.vector_load", "tpu.store": "tpu.vector_store"}
_MASKED = {"tpu.vector_load": "tpu.vector_expand_load", "tpu.vector_store": "tpu.vector_compress_store"}
_STABLEHLO = {"exp": "exponential", "log1p": "log_plus_one", "sin": "sine", "cos": "cosine"}
_STABLEHLO |= {name: name for name in ("log", "rsqrt", "tan", "tanh")}


class CoreId(NamedTuple):
    """Names one core of a device."""

    kind: CoreKind
    core: int
    subcore: int = 0

    def __str__(self) -> str:
        if self.kind is CoreKind.TENSOR:
            return f"TensorCore {self.core}"
        subcore = f"subcore {self.subcore}" if self.kind is CoreKind.VECTOR else "the scalar subcore"
        return f"{subcore} of SparseCore {self.core}"


def respell(op: DecodedOp) -> None:
    """Turns an op of a SparseCore's function into the op that has its semantics on any core.

    A SparseCore's vreg has one axis and no layout, so its `tpu.load` is a plain load. A mask on a load or a store
    expands or compresses, which is how Pallas spelled that before those ops existed.
    """
    if op.name in _RETILES:
        raise Unsupported(op.location, f"'{op.name}' cannot be executed on a SparseCore, whose tilings are not known")
    if op.name not in _PLAIN and op.name not in _MASKED:
        return
    at = OPS[op.name].ref
    end = at + 1 + len(op.operand_types[at].shape)
    if op.name in VREG_ACCESSES:
        if "sublane_mask" not in op.attributes:  # From JAX 0.12 on it is an operand. Pallas enables every lane.
            del op.operands[end], op.operand_types[end]
        op.name = _PLAIN[op.name]
    elif len(op.operands) > end:
        op.name = _MASKED[op.name]


class _XlaArrays(Arrays):
    """NumPy's arrays, with XLA's transcendentals."""

    def __init__(self) -> None:
        from smalti.compat.host_math import apply_with_xla  # It imports JAX, which most kernels do not need.

        self.__dict__ |= {name: functools.partial(apply_with_xla, op) for name, op in _STABLEHLO.items()}


def with_xlas_bits(rule: Rule) -> Rule:
    """Returns a transcendental's rule with XLA's functions, from which NumPy's often differ in the last bit.

    Tests expect a SparseCore's results to equal those of plain JAX, as a compiled TensorCore kernel's do.
    """
    arrays = _XlaArrays()
    return lambda xp, op, *operands: rule(arrays if xp is NUMPY else xp, op, *operands)
