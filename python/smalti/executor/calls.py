"""The NumPy executor as a JAX function, which calls the host. Importing this imports JAX."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.compat.callbacks import call_host
from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.compiled import JAX
from smalti.executor.devices import Outcome
from smalti.executor.errors import send
from smalti.executor.kernel import Kernel
from smalti.executor.watch import Watch

Run = Callable[[dict[int, Sequence[Array]], int], Outcome]
"""Takes the operands of some devices, and the number of devices."""


def device_id(axes: dict[str, int]) -> Array:
    """As Pallas counts the devices of a mesh: in row-major order."""
    return lax.axis_index(tuple(axes)) if axes else np.int32(0)


def run_on_host(
    kernel: Kernel, run: Run, operands: Sequence[Array], axes: dict[str, int], checks: bool, watch: Watch
) -> list[Array]:
    """To be traced by JAX.

    If the kernel talks to other devices, device 0 gathers the operands of all and runs them together.
    """
    watch.calls_host = watch.polls = True
    devices, signature, me = math.prod(axes.values()), kernel.signature, device_id(axes)
    together = kernel.talks_to_devices and devices > 1
    has_effect = together or not signature.results or any("tpu.log" in op.name for op in kernel.body.walk())
    # Callbacks do not take elements of less than a byte, and collectives add only integers exactly.
    as_bits = [together or type.bits < 8 for type in signature.results]
    stacks = [
        jax.ShapeDtypeStruct((devices,) * together + type.shape, unsigned(type.bits) if raw else type.dtype)
        for type, raw in zip(signature.results, as_bits, strict=True)
    ]
    status = jax.ShapeDtypeStruct((max(len(stacks), 1),), np.int32)  # The fault of each result.

    def typed(arrays: Sequence[np.ndarray]) -> list[Array]:
        pairs = zip(arrays, signature.operands, strict=True)
        return [NUMPY.from_bits(x, type.dtype) if together or type.bits < 8 else x for x, type in pairs]

    def on_host(device: np.ndarray, *arrays: np.ndarray) -> list[Array]:
        numbers = np.zeros(status.shape, np.int32)
        if (not together or device == 0) and not watch.failures:
            given = {k: [x[k] for x in arrays] for k in range(devices)} if together else {int(device): list(arrays)}
            try:
                results, faults = run({k: typed(own) for k, own in given.items()}, devices)
            except (Exception, KeyboardInterrupt) as error:
                watch.deliver(send(error))
            else:
                numbers[list(faults)] = list(map(send, faults.values()))
                found = [np.stack(xs) if together else xs[0] for xs in zip(*results, strict=True)]
                return [numbers, *(NUMPY.to_bits(x) if raw else x for x, raw in zip(found, as_bits, strict=True))]
        return [numbers, *(np.zeros(stack.shape, stack.dtype) for stack in stacks)]

    given = zip(operands, signature.operands, strict=True)
    operands = [JAX.to_bits(x) if together or type.bits < 8 else x for x, type in given]
    if together:
        gathered = [lax.all_gather(x, tuple(axes)) for x in operands]
        numbers, *found = lax.psum(
            call_host(on_host, [status, *stacks], me, *gathered, has_side_effect=True), tuple(axes)
        )
        found = [jnp.take(stack, me, 0) for stack in found]
    else:
        numbers, *found = call_host(on_host, [status, *stacks], me, *operands, has_side_effect=has_effect)
    if checks:
        # XLA drops the check with the result, if nothing uses that: kernels keep scratch memory in such outputs.
        found = [_unless(numbers[k], x, watch) for k, x in enumerate(found)]
    pairs = zip(found, signature.results, as_bits, strict=True)
    return [JAX.from_bits(x, type.dtype) if raw else x for x, type, raw in pairs]


def _unless(fault: Array, value: Array, watch: Watch) -> Any:
    def check(number: np.ndarray, array: np.ndarray) -> Sequence[np.ndarray]:
        watch.deliver(int(number))
        return [array]

    return call_host(check, [value], fault, value, has_side_effect=False)[0]
