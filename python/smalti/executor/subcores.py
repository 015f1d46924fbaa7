"""Prepares a kernel that uses the SparseCore. It has a function for each kind of core, and they all run at once."""

import functools
from typing import NamedTuple

import numpy as np

from smalti.executor.accesses import VREG_ACCESSES
from smalti.executor.arrays import Array, Arrays
from smalti.executor.errors import Unsupported
from smalti.executor.program import DecodedOp
from smalti.executor.semantics.arithmetic import narrow, widen
from smalti.mosaic import OPS, Trait, ops_with
from smalti.mosaic.cores import CoreKind

_RETILES = ops_with(Trait.RETILES)
_PLAIN = {"tpu.load": "tpu.vector_load", "tpu.store": "tpu.vector_store"}
_MASKED = {"tpu.vector_load": "tpu.vector_expand_load", "tpu.vector_store": "tpu.vector_compress_store"}
_EXP_COEFFICIENTS = np.float32([1.9875691500e-4, 1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2, 0.16666665459, 0.5])
_LN2_PARTS = np.float32([0.693359375, -2.12194440e-4])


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


def exp_as_xla(xp: Arrays, op: DecodedOp, x: Array) -> Array:
    """Computes exp with Cephes's polynomial, as XLA does on a CPU.

    Tests expect a SparseCore's exp to have the bits of `jnp.exp`, and NumPy's differs for 40% of inputs.
    """

    def fused(a: Array, b: Array, c: Array) -> Array:
        return np.float32(np.float64(a) * b + c)

    x = np.clip(widen(xp, x), -88, 89)
    power = np.floor(fused(x, np.float32(np.log2(np.e)), 0.5))
    for part in _LN2_PARTS:
        x = fused(power, -part, x)
    series = functools.reduce(lambda total, coefficient: fused(total, x, coefficient), _EXP_COEFFICIENTS)
    return narrow(xp, xp.flushed(np.ldexp(1 + fused(series, x * x, x), power.astype(np.int32))), op.type.dtype)
