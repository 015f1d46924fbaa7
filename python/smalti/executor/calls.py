"""A kernel as a JAX function: compiled, or a call to the NumPy executor on the host. Importing this imports JAX."""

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
from smalti.executor.errors import KernelError, Unsupported
from smalti.executor.kernel import Kernel

Run = Callable[[dict[int, Sequence[Array]], int], list[list[Array]]]
"""From the operands of some devices, and the number of devices, to the results of each."""

_STATUS = jax.ShapeDtypeStruct((), np.int32)


def device_id(axes: dict[str, int]) -> Array:
    """As Pallas counts the devices of a mesh: in row-major order."""
    return lax.axis_index(tuple(axes)) if axes else np.int32(0)


def run_on_host(kernel: Kernel, run: Run, operands: Sequence[Array], axes: dict[str, int]) -> list[Array]:
    """To be traced by JAX."""
    devices, signature = math.prod(axes.values()), kernel.signature
    together = kernel.talks_to_devices and devices > 1
    prints = any(op.name in ("tpu.log", "tpu.log_buffer") for op in kernel.body.walk())
    # Callbacks do not take elements of less than a byte, and collectives add only integers exactly.
    as_bits = [together or type.bits < 8 for type in signature.results]
    results = [
        jax.ShapeDtypeStruct(type.shape, unsigned(type.bits) if raw else type.dtype)
        for type, raw in zip(signature.results, as_bits, strict=True)
    ]

    def run_all(given: dict[int, Sequence[Array]]) -> list[list[Array]]:
        typed = {
            device: [
                x if t.bits >= 8 else NUMPY.from_bits(x, t.dtype) for x, t in zip(xs, signature.operands, strict=True)
            ]
            for device, xs in given.items()
        }
        return [
            [NUMPY.to_bits(x) if raw else x for x, raw in zip(xs, as_bits, strict=True)] for xs in run(typed, devices)
        ]

    def run_one(device: np.ndarray, *arrays: np.ndarray) -> list[Array]:
        try:
            return [np.array(x, order="C", copy=None) for x in run_all({int(device): arrays})[0]]
        except (KernelError, Unsupported) as error:
            raise error.in_transit() from None

    operands = [x if type.bits >= 8 else JAX.to_bits(x) for x, type in zip(operands, signature.operands, strict=True)]
    if together:
        found = _run_together(run_all, results, operands, axes)
    else:
        found = call_host(run_one, results, device_id(axes), *operands, has_side_effect=prints or not results)
    return [
        JAX.from_bits(x, t.dtype) if raw else x for x, t, raw in zip(found, signature.results, as_bits, strict=True)
    ]


def _run_together(run: Any, results: Sequence[Any], operands: Sequence[Array], axes: dict[str, int]) -> list[Array]:
    """Device 0 gathers every device's operands and runs them all. If that fails, each device raises the error."""
    names, devices, me = tuple(axes), math.prod(axes.values()), device_id(axes)
    stacks = [jax.ShapeDtypeStruct((devices, *result.shape), result.dtype) for result in results]
    failures: list[Exception] = []

    def run_if_first(device: np.ndarray, *gathered: np.ndarray) -> list[Array]:
        status = 0
        try:
            if device == 0:
                found = run({other: [x[other] for x in gathered] for other in range(devices)})
                return [np.int32(0), *map(np.stack, zip(*found, strict=True))]
        except Exception as error:
            failures.append(error.in_transit() if isinstance(error, KernelError | Unsupported) else error)
            status = len(failures)
        return [np.int32(status), *(np.zeros(stack.shape, stack.dtype) for stack in stacks)]

    def raise_failure(status: np.ndarray) -> list[Array]:
        if status:
            raise failures[status - 1]
        return [status]

    gathered = [lax.all_gather(x, names) for x in operands]
    status, *found = lax.psum(call_host(run_if_first, [_STATUS, *stacks], me, *gathered, has_side_effect=True), names)
    status, found = lax.optimization_barrier((status, found))
    (zero,) = call_host(raise_failure, [_STATUS], status, has_side_effect=True)
    return [jnp.take(stack, me + zero, 0) for stack in found]
