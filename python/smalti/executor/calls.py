"""Calls the NumPy executor from a JAX program, through host callbacks. Importing this imports JAX."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax

from smalti.compat.callbacks import call_host
from smalti.executor.arrays import NUMPY, Array, Arrays, unsigned
from smalti.executor.compiled import JAX
from smalti.executor.devices import Outcome
from smalti.executor.errors import send
from smalti.executor.kernel import Runnable
from smalti.executor.program import ArrayType
from smalti.executor.watch import Watch
from smalti.mosaic import Trait, ops_with

_LOGS = ops_with(Trait.LOG)

Run = Callable[[dict[int, Sequence[Array]], int], Outcome]
"""Runs a kernel. It takes the operands of some devices by their ids, and the number of devices in all."""


def device_id(axes: dict[str, int]) -> Array:
    """Returns this device's id, as Pallas counts the devices of a mesh: in row-major order."""
    return lax.axis_index(tuple(axes)) if axes else np.int32(0)


def run_on_host(
    kernel: Runnable, run: Run, operands: Sequence[Array], axes: dict[str, int], checks: bool, watch: Watch
) -> list[Array]:
    """Traces the host callbacks that run a kernel on NumPy, and returns its results.

    If the kernel communicates with other devices, one callback must run them all. So each device first leaves its
    operands on the host, and gets a ticket. The devices gather the tickets, and the first to come with them does the
    run. The others wait in their callbacks, since XLA aborts the process if a device waits for long in a collective.
    """
    watch.calls_host = watch.polls = True
    devices, signature = math.prod(axes.values()), kernel.signature
    together = kernel.has_remote_ops and devices > 1
    prints = any(op.name in _LOGS for part in kernel.parts for op in part.body.walk())
    has_effect = together or not signature.results or prints
    shapes = [jax.ShapeDtypeStruct(type.shape, _wire_dtype(type)) for type in signature.results]
    status = jax.ShapeDtypeStruct((max(len(shapes), 1),), np.int32)  # The number of each result's fault, or zero.

    def attempt(given: dict[int, Sequence[np.ndarray]]) -> Outcome | None:
        if watch.failures:
            return None
        try:
            return run({device: _from_wire(NUMPY, own, signature.operands) for device, own in given.items()}, devices)
        except (Exception, KeyboardInterrupt) as error:
            watch.deliver(send(error))
            return None

    def reply(outcome: Outcome | None, position: int) -> list[Array]:
        numbers = np.zeros(status.shape, np.int32)
        if outcome is None:
            return [numbers, *(np.zeros(shape.shape, shape.dtype) for shape in shapes)]
        numbers[list(outcome.faults)] = list(map(send, outcome.faults.values()))
        return [numbers, *_to_wire(NUMPY, outcome.results[position], signature.results)]

    def run_alone(device: np.ndarray, *arrays: np.ndarray) -> list[Array]:
        return reply(attempt({int(device): arrays}), 0)

    def deposit(device: np.ndarray, *arrays: np.ndarray) -> list[Array]:
        return [np.int32(watch.deposit(arrays))]

    def run_together(device: np.ndarray, tickets: np.ndarray) -> list[Array]:
        outcome = watch.once_for_all(tickets.tolist(), lambda deposits: attempt(dict(enumerate(deposits))))
        return reply(outcome, int(device))

    me, given = device_id(axes), _to_wire(JAX, operands, signature.operands)
    if together:
        (ticket,) = call_host(deposit, [jax.ShapeDtypeStruct((), np.int32)], me, *given, has_side_effect=True)
        given = [lax.all_gather(ticket, tuple(axes))]
    callback = run_together if together else run_alone
    numbers, *found = call_host(callback, [status, *shapes], me, *given, has_side_effect=has_effect)
    if checks:
        # XLA drops the check with the result, if nothing uses that: kernels keep scratch memory in such outputs.
        found = [_unless(numbers[k], x, watch) for k, x in enumerate(found)]
    return _from_wire(JAX, found, signature.results)


def _wire_dtype(type: ArrayType) -> np.dtype:
    """Returns the type in which an array passes through a callback, which takes no elements of less than a byte."""
    return unsigned(type.bits) if type.bits < 8 else type.dtype


def _to_wire(xp: Arrays, arrays: Sequence[Array], types: Sequence[ArrayType]) -> list[Array]:
    return [xp.to_bits(x) if type.bits < 8 else x for x, type in zip(arrays, types, strict=True)]


def _from_wire(xp: Arrays, arrays: Sequence[Array], types: Sequence[ArrayType]) -> list[Array]:
    return [xp.from_bits(x, type.dtype) if type.bits < 8 else x for x, type in zip(arrays, types, strict=True)]


def _unless(fault: Array, value: Array, watch: Watch) -> Array:
    """Returns `value` through a callback that raises the fault with this number, unless that is zero."""

    def check(number: np.ndarray, array: np.ndarray) -> Sequence[np.ndarray]:
        watch.deliver(int(number))
        return [array]

    return call_host(check, [value], fault, value, has_side_effect=False)[0]
