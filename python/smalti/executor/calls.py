"""The NumPy executor as a JAX function, which calls the host. Importing this imports JAX."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from smalti.compat.callbacks import call_host
from smalti.executor.arrays import NUMPY, Array, unsigned
from smalti.executor.compiled import JAX
from smalti.executor.devices import Outcome
from smalti.executor.errors import send
from smalti.executor.kernel import Runnable
from smalti.executor.watch import Watch

Run = Callable[[dict[int, Sequence[Array]], int], Outcome]
"""Takes the operands of some devices, and the number of devices."""


def device_id(axes: dict[str, int]) -> Array:
    """As Pallas counts the devices of a mesh: in row-major order."""
    return lax.axis_index(tuple(axes)) if axes else np.int32(0)


def run_on_host(
    kernel: Runnable, run: Run, operands: Sequence[Array], axes: dict[str, int], checks: bool, watch: Watch
) -> list[Array]:
    """To be traced by JAX.

    If the kernel talks to other devices, each gathers the operands of all, and the first to come runs them all.
    The others wait in their callbacks, since XLA aborts the process if one waits for long in a collective.
    """
    watch.calls_host = watch.polls = True
    devices, signature, me = math.prod(axes.values()), kernel.signature, device_id(axes)
    together = kernel.talks_to_devices and devices > 1
    has_effect = together or not signature.results or any("tpu.log" in op.name for op in kernel.body.walk())
    # Callbacks do not take elements of less than a byte, and collectives move only integers as they are.
    as_bits = [type.bits < 8 for type in signature.results]
    given_as_bits = [together or type.bits < 8 for type in signature.operands]
    shapes = [
        jax.ShapeDtypeStruct(type.shape, unsigned(type.bits) if raw else type.dtype)
        for type, raw in zip(signature.results, as_bits, strict=True)
    ]
    status = jax.ShapeDtypeStruct((max(len(shapes), 1),), np.int32)  # The fault of each result.

    def typed(arrays: Sequence[np.ndarray]) -> list[Array]:
        triples = zip(arrays, signature.operands, given_as_bits, strict=True)
        return [NUMPY.from_bits(x, type.dtype) if raw else x for x, type, raw in triples]

    def attempt(given: dict[int, Sequence[np.ndarray]]) -> Outcome | None:
        try:
            return None if watch.failures else run({k: typed(own) for k, own in given.items()}, devices)
        except (Exception, KeyboardInterrupt) as error:
            watch.deliver(send(error))
            return None

    def on_host(device: np.ndarray, *arrays: np.ndarray) -> list[Array]:
        numbers, own = np.zeros(status.shape, np.int32), int(device)
        if together:
            everyones: dict[int, Sequence[np.ndarray]] = {k: [x[k] for x in arrays] for k in range(devices)}
            outcome = watch.once_for_all(kernel, own, devices, lambda: attempt(everyones))
        else:
            outcome = attempt({own: arrays})
        if outcome is None:
            return [numbers, *(np.zeros(shape.shape, shape.dtype) for shape in shapes)]
        numbers[list(outcome.faults)] = list(map(send, outcome.faults.values()))
        found = outcome.results[own if together else 0]
        return [numbers, *(NUMPY.to_bits(x) if raw else x for x, raw in zip(found, as_bits, strict=True))]

    operands = [JAX.to_bits(x) if raw else x for x, raw in zip(operands, given_as_bits, strict=True)]
    operands = [lax.all_gather(x, tuple(axes)) for x in operands] if together else operands
    numbers, *found = call_host(on_host, [status, *shapes], me, *operands, has_side_effect=has_effect)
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
