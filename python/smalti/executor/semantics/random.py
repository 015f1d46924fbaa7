"""Defines the random number generator. The sequence is the executor's own, and not a chip's."""

import numpy as np

from smalti.executor.arrays import Array
from smalti.executor.machine import BaseMachine
from smalti.executor.program import DecodedOp
from smalti.executor.tables import EFFECTS


def _mix(x: Array) -> Array:
    """Applies MurmurHash3's finaliser: a bijection on 32 bits, in which each input bit changes half of the output's."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


_GOLDEN = np.uint32(0x9E3779B9)


@EFFECTS.register("tpu.prng_set_seed_32")
def seed(machine: BaseMachine, op: DecodedOp, *seeds: Array) -> None:
    """Sets the generator's state, which is a key and the number of words drawn since."""
    xp, key = machine.xp, np.uint32(len(seeds))
    for value in seeds:
        key = _mix(key * _GOLDEN + xp.to_bits(value).astype(np.uint32))
    machine.write(op, machine.kernel.generator.ref, xp.stack([key, np.uint32(0)]))


@EFFECTS.register("tpu.prng_random_bits")
def random_bits(machine: BaseMachine, op: DecodedOp) -> Array:
    xp, state, size = machine.xp, machine.kernel.generator.ref, op.type.size
    key, drawn = machine.read(op, state)
    machine.write(op, state, xp.stack([key, drawn + np.uint32(size)]))
    words = _mix(_mix((drawn + xp.arange(size, dtype=np.uint32)) * _GOLDEN ^ key) + key)
    return xp.from_bits(words.reshape(op.type.shape), op.type.dtype)
