"""Represents which bits of a value are undefined, and where they came from."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from smalti.executor.arrays import Array, Arrays, unsigned
from smalti.executor.buffers import KernelBuffer
from smalti.executor.program import ArrayType, DecodedOp, bit_width


@dataclasses.dataclass(frozen=True)
class Cause:
    """A source of undefined bits other than unwritten memory, such as a division by zero."""

    kind: str
    origin: object
    what: str = dataclasses.field(compare=False)
    buffer: KernelBuffer | None = dataclasses.field(compare=False)


Source = KernelBuffer | Cause
Origins = dict[Source, DecodedOp]
"""Where a value's undefined bits may have come from, each with the op that first read or made them."""


@dataclasses.dataclass(slots=True)
class Tainted:
    """A value with some undefined bits. Values that have none are plain arrays."""

    value: Array
    shadow: Array
    """Raw bits, set where the value's are undefined."""
    origins: Origins
    blend: tuple["Shadowed", ...] = ()
    """`(a, b)` if the value is `a ^ b`, and `(a, b, m)` if it is `(a ^ b) & m`."""


Shadowed = Tainted | Array
"""A value in the checked mode."""


def ones(shape: Sequence[int], bits: int) -> Array:
    """Returns a shadow in which every bit is undefined."""
    return np.full(shape, (1 << bits) - 1, unsigned(bits))


class ShadowArrays(Arrays):
    """The array namespace for shadows, in which poison is all undefined."""

    def poison_bits(self, shape: tuple[int, ...], bits: int) -> Array:
        return ones(shape, bits)


class BlankArrays(Arrays):
    """The array namespace for shadows, in which poison counts as defined because its source is not followed."""

    def poison_bits(self, shape: tuple[int, ...], bits: int) -> Array:
        return np.zeros(shape, unsigned(bits))


SHADOW, BLANK = ShadowArrays(), BlankArrays()


def plain(x: Shadowed) -> Array:
    """Returns a value without its shadow."""
    return x.value if type(x) is Tainted else x


def shadow_of(x: Shadowed) -> Array:
    """Returns a value's shadow, which is all zeros unless it is tainted."""
    return x.shadow if isinstance(x, Tainted) else np.zeros(x.shape, unsigned(bit_width(x.dtype)))


def origins_of(values: Sequence[Shadowed]) -> Origins:
    """Returns the origins of all the tainted values among these."""
    return {buffer: op for x in reversed(values) if type(x) is Tainted for buffer, op in x.origins.items()}


def whole_elements(undefined: Array, type: ArrayType) -> Array:
    """Returns the shadow in which each element that has any undefined bit is wholly undefined."""
    return np.broadcast_to(undefined != 0, type.shape) * unsigned(type.bits).type((1 << type.bits) - 1)
