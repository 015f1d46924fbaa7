"""Turns a kernel's source into a `Case`, by running the same text against Pallas and against NumPy."""

import linecache
import zlib

import numpy as np

from workloads.case import Case
from workloads.generator.programs import Input, Output, Scratch
from workloads.generator.reference import DTYPES, Machine

_ROLES = {role.__name__: role for role in (Input, Output, Scratch)}


def _define(source, names):
    """Runs the source under a file name, so that diagnostics and tracebacks can quote its lines."""
    file = f"<kernel {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    scope = {"grid": None, "dynamic_grid": False} | _ROLES | names
    exec(compile(source, file, "exec"), scope)
    return scope


def run_reference(source):
    """Runs the kernel in NumPy. Returns its buffers by name, its grid, whether that is dynamic, inputs and outputs."""
    machine = Machine()
    scope = _define(source, machine.names)
    buffers, grid = scope["kernel"].__annotations__, scope["grid"]
    history = {name: [] for name, buffer in buffers.items() if not isinstance(buffer, Scratch)}
    for machine.step in range(grid or 1):
        refs = {name: machine.allocate(buffer.shape, buffer.dtype) for name, buffer in buffers.items()}
        for name, buffer in buffers.items():
            if isinstance(buffer, Input):
                refs[name][...] = buffer.contents(name, machine.step)
        scope["kernel"](**refs)
        for name, values in history.items():
            values.append(refs[name][...].as_numpy())
    arrays = {name: np.stack(seen) if grid and buffers[name].is_blocked else seen[-1] for name, seen in history.items()}
    inputs, outputs = ([arrays[name] for name in arrays if isinstance(buffers[name], role)] for role in (Input, Output))
    return buffers, grid, scope["dynamic_grid"], inputs, outputs


def case_of(source):
    """Returns the `Case` of a kernel's source. Raises `Undefined` unless the kernel has exactly one right answer."""
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    buffers, grid, dynamic_grid, inputs, outputs = run_reference(source)
    names = {"np": np, "jax": jax, "jnp": jnp, "lax": jax.lax, "pl": pl, "pltpu": pltpu} | DTYPES
    spaces = {"vmem": pltpu.VMEM, "smem": pltpu.SMEM, "hbm": pl.ANY}

    def block(buffer):
        if grid and buffer.is_blocked:
            return pl.BlockSpec((None, *buffer.shape), lambda step: (step, *[0] * len(buffer.shape)))
        return pl.BlockSpec(memory_space=spaces[buffer.space])

    def scratch(buffer):
        if buffer.space == "semaphore":
            return pltpu.SemaphoreType.DMA(buffer.shape)
        return spaces[buffer.space](buffer.shape, DTYPES[buffer.dtype])

    def each(role, function):
        return [function(buffer) for buffer in buffers.values() if isinstance(buffer, role)]

    def fn(*args):
        return pl.pallas_call(
            _define(source, names)["kernel"],
            [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
            grid=(args[-1] if dynamic_grid else grid,) if grid else (),
            in_specs=each(Input, block),
            out_specs=each(Output, block),
            scratch_shapes=each(Scratch, scratch),
        )(*args[: len(inputs)])

    return Case(fn, (*inputs, *([np.int32(grid)] if grid and dynamic_grid else [])), lambda *_: outputs)
