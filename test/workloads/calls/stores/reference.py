"""A plan's results, in plain NumPy.

Memory is an array of 4-bit digits, with a last axis for the digits of one element. A view or an index is applied to an
array of the digits' addresses, so that all element types and views are handled alike.
"""

import math

import jax.numpy as jnp
import numpy as np

DIGITS = {"float32": 8, "int32": 8, "bfloat16": 4, "int16": 4, "int8": 2, "int4": 1}


def addresses_in(shape, dtype):
    return np.arange(math.prod(shape) * DIGITS[dtype]).reshape(*shape, DIGITS[dtype])


def indexed(addresses, indices):
    """What sticks out of an axis has the address -1."""
    for axis, index in reversed(list(enumerate(indices))):
        places = index.start + index.stride * np.arange(index.size)
        outside = np.full_like(addresses.take([0], axis), -1)
        places[(places < 0) | (places >= addresses.shape[axis])] = -1
        addresses = np.concatenate([addresses, outside], axis).take(places[0] if index.squeezed else places, axis)
    return addresses


def viewed(addresses, view):
    if view.kind == "slice":
        return indexed(addresses, view.argument)
    if view.kind == "reshape":
        return addresses.reshape(*view.argument, -1)
    *major, _, columns, _ = addresses.shape  # In a bitcast, neighbouring rows share the wider element.
    return addresses.swapaxes(-3, -2).reshape(*major, columns, -1, DIGITS[view.argument]).swapaxes(-3, -2)


def as_array(digits, dtype):
    bits = (digits << 4 * np.arange(digits.shape[-1])).sum(-1)
    return bits.astype(f"uint{max(4 * digits.shape[-1], 8)}").view(jnp.dtype(dtype))


def results_of(plan):
    """The buffer at the end, and what each outgoing DMA has copied."""
    whole, memory, sent = addresses_in(plan.shape, plan.dtype), plan.initial.flatten(), []
    for copy in plan.copies:
        if copy.data is None:
            sent.append(memory[indexed(whole, copy.indices)])
        else:
            memory[indexed(whole, copy.indices)] = copy.data
    enabled = ... if plan.mask is None else plan.mask
    memory[plan.addresses()[enabled]] = plan.value[enabled]
    return [as_array(digits, plan.dtype).astype(np.float32) for digits in (memory[whole], *sent)]
