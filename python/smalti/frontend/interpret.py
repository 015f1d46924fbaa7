"""`smalti.interpret`: a JAX function whose TPU kernels run here, from their Mosaic IR."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir

import smalti.frontend.gaps  # noqa: F401
from smalti.compat import tags
from smalti.compat.callbacks import mesh_axes
from smalti.compat.custom_call import is_lowered, is_sparse_core
from smalti.compat.interception import Interceptor, KernelCall, intercept
from smalti.executor.arrays import Array
from smalti.executor.calls import device_id, run_on_host
from smalti.executor.checked import run_checked
from smalti.executor.compiled import run_compiled
from smalti.executor.devices import Cluster
from smalti.executor.eager import CountingMachine, EagerMachine
from smalti.executor.errors import ExecutorWarning, Unsupported, arrived
from smalti.executor.kernel import Kernel, Signature
from smalti.executor.outline import Outline
from smalti.executor.program import Type
from smalti.framework import Pass, Pipeline
from smalti.targets import DEFAULT_TARGET, Target, get_target

__all__ = ["Interpreter", "count_matmul_flops", "interpret"]

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class Interpreter(Interceptor):
    """The fields are the options of `interpret`."""

    lowered: bool = True
    checks: bool = False
    nans: bool = False
    compiled: bool = True
    pipeline: Pipeline | None = None
    dump_to: Path | None = None
    count_flops: Callable[[int], object] | None = None

    everywhere = True

    def lower_kernel(self, call: KernelCall) -> Sequence[ir.Value]:
        module = call.module.operation
        if is_sparse_core(call.module):
            raise Unsupported(module.location, f"{call.name} is a SparseCore kernel, which the executor cannot run")
        signature = Signature(_types(call.in_avals), _types(call.out_avals), call.aliases, self.target.cores)
        lowers = (self.lowered or self.pipeline is not None) and not is_lowered(call.module)
        source = Kernel(Outline(module), signature) if self.checks and lowers else None
        if lowers:
            from smalti.frontend.hook import run_pipeline  # It loads the passes and the cost model.

            run_pipeline(call.module, self.target, self.pipeline, dump_to=self.dump_to, name=call.name)
        kernel = Kernel(Outline(module), signature)
        with tags.untagged(), mesh_axes(call.ctx) as axes:
            if self.compiled and not self.checks:
                try:
                    return call.lower_with(lambda *operands: run_compiled(kernel, operands, device_id(axes)))
                except Unsupported as error:
                    found = error.diagnostics[0]
                    reason = found.message.replace("cannot be executed", "cannot be compiled")
                    message = f"{reason}, so {call.name} runs on the NumPy executor"
                    warnings.warn(
                        str(dataclasses.replace(found, severity="warning", message=message)), ExecutorWarning, 1
                    )
            run = functools.partial(self._run, kernel, source)
            return call.lower_with(lambda *operands: run_on_host(kernel, run, operands, axes, self.checks))

    def _run(self, kernel: Kernel, source: Kernel | None, operands: dict[int, Sequence[Array]], devices: int) -> Any:
        """Checks see the kernel as it was written: a lowered one touches more memory than it uses."""
        if self.checks:
            outcome = run_checked(source or kernel, operands, devices, self.nans)
            if source:
                return outcome._replace(
                    results=Cluster(kernel, operands, devices=devices, show=lambda text: None).run().results
                )
            return outcome
        cluster = Cluster(kernel, operands, CountingMachine if self.count_flops else EagerMachine, devices)
        outcome = cluster.run()
        if self.count_flops:
            self.count_flops(sum(getattr(machine, "matmul_flops", 0) for machine in cluster.machines.values()))
        return outcome


def _types(avals: Sequence[Any]) -> list[Type]:
    return [Type(np.dtype(aval.dtype), tuple(aval.shape)) for aval in avals]


def interpret(
    fn: Callable[..., Any],
    target: str | Target = DEFAULT_TARGET,
    lowered: bool = True,
    checks: bool = False,
    *,
    nans: bool = False,
    compiled: bool = True,
    pipeline: str | Pass | Pipeline | None = None,
) -> Callable[..., Any]:
    """`fn`, with each Pallas TPU kernel in it run on JAX's default device. It is jitted, unless it needs values.

    Args:
        target: The chip that the kernels are lowered for.
        lowered: Run the vreg-level IR that `mosaic-pipeline` makes, and not the IR that Pallas makes.
        checks: Run on the NumPy executor, and raise `smalti.executor.KernelError` at the first fault.
        nans: Count the first NaN as a fault. Implies `checks`.
        compiled: If false, run on the NumPy executor, which starts sooner and runs slower.
        pipeline: What to run on each kernel in place of `mosaic-pipeline`.
    """
    if not callable(fn):
        raise TypeError(f"smalti.interpret needs a function, not {type(fn).__name__}")
    passes = None if pipeline is None else Pipeline.parse(pipeline)
    return _wrap(fn, Interpreter(get_target(target), lowered, checks or nans, nans, compiled, passes))


def count_matmul_flops(
    fn: Callable[..., Any], /, *args: Any, target: str | Target = DEFAULT_TARGET, lowered: bool = False
) -> int:
    """Runs `fn(*args)`, and counts the flops of the matrix products that its kernels carry out, on all devices.

    The count comes from the shapes of the operands. With `lowered`, those may include padding.
    """
    counts: list[int] = []
    _wrap(fn, Interpreter(get_target(target), lowered, compiled=False, count_flops=lambda n: counts.append(n)))(*args)
    return sum(counts)


def _wrap(fn: Callable[..., Any], interpreter: Interpreter) -> Callable[..., Any]:
    """Arrays are traced. Any other argument is static, so `fn` sees it as it was given."""

    def call(structure: Any, others: Any, *arrays: Any) -> Any:
        given = iter(arrays)
        args, kwargs = structure.unflatten([next(given) if other is None else other[1] for other in others])
        return fn(*args, **kwargs)

    call.__name__ = getattr(fn, "__name__", "interpreted")
    jitted, needs_values = jax.jit(call, static_argnums=(0, 1)), set[Any]()

    def run(args: Any, kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        others = tuple(None if isinstance(leaf, jax.Array | np.ndarray) else (type(leaf), leaf) for leaf in leaves)
        if _is_hashable(key := (structure, others)) and key not in needs_values:
            with contextlib.suppress(*_NEEDS_VALUES):
                return jitted(*key, *(leaf for leaf, other in zip(leaves, others, strict=True) if other is None))
            needs_values.add(key)
        return fn(*args, **kwargs)

    @functools.wraps(fn, updated=())
    def interpreted(*args: Any, **kwargs: Any) -> Any:
        try:
            with intercept(interpreter), tags.tag(interpreter):
                results = run(args, kwargs)
            for leaf in jax.tree.leaves(results):
                if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
                    leaf.block_until_ready()
        except (RuntimeError, ValueError) as error:
            if fault := arrived(error):
                raise fault.with_traceback(None) from None
            raise
        return results

    return interpreted


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
