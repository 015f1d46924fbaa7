"""Computes elementwise functions with XLA's code for CPUs, from inside a host callback.

A callback must not use JAX's own client, whose queue may be waiting for that callback. So this has one of its own.
"""

import functools

import jax
import numpy as np
from jax._src import sharding_impls
from jax._src.interpreters import pxla
from jaxlib import xla_client


@functools.cache
def _device() -> xla_client.Device:
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1).devices()[0]


@functools.lru_cache(256)
def _compiled(op: str, size: int, bits: int) -> xla_client.LoadedExecutable:
    type, device = f"tensor<{size}xf{bits}>", _device()
    text = f"func.func @main(%x: {type}) -> {type} {{ %y = stablehlo.{op} %x : {type}  return %y : {type} }}"
    return device.client.compile_and_load(text, xla_client.DeviceList((device,)), xla_client.CompileOptions())


def apply_with_xla(op: str, x: np.ndarray) -> np.ndarray:
    """Returns the unary StableHLO op of this name, applied to an array of f32 or f64."""
    flat, device = np.ravel(x), _device()
    aval, sharding = jax.core.ShapedArray(flat.shape, flat.dtype), sharding_impls.SingleDeviceSharding(device)
    operand = pxla.batched_device_put(aval, sharding, [flat], [device])
    results = _compiled(op, flat.size, flat.itemsize * 8).execute_sharded([operand])
    return np.asarray(results.disassemble_into_single_device_arrays()[0][0]).reshape(np.shape(x))
