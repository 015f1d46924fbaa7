"""Compiles a StableHLO module for JAX's default device, with no jaxpr behind it."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend import backend

__all__ = ["compile_module"]


@functools.lru_cache(maxsize=256)
def compile_module(module: str) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]] | None:
    """Returns the module's `main` as a function of NumPy arrays, or None if XLA rejects it."""
    device = jax.local_devices()[0]
    options = backend.get_compile_options(num_replicas=1, num_partitions=1, device_assignment=np.array([[device.id]]))
    try:
        executable = device.client.compile_and_load(module, [device], options)
    except jax.errors.JaxRuntimeError:
        return None

    def call(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return list(map(np.asarray, executable.execute([jax.device_put(array, device) for array in arrays])))

    return call
