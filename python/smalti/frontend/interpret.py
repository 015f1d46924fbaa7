"""`smalti.interpret`: runs a JAX function's TPU kernels without a TPU, from their Mosaic IR."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import jax

from smalti.compat import tags
from smalti.compat.interception import intercept
from smalti.executor.watch import arrived
from smalti.framework import Pass, Pipeline
from smalti.frontend.interpreter import Interpreter
from smalti.frontend.jitting import Jitted
from smalti.frontend.narrowing import warn_of_overflow
from smalti.frontend.probing import Probe, ProbingInterpreter
from smalti.targets import DEFAULT_TARGET, Target, get_target

__all__ = ["count_matmul_flops", "interpret"]

_Result = TypeVar("_Result")


def interpret(
    fn: Callable[..., _Result],
    target: str | Target = DEFAULT_TARGET,
    lowered: bool = True,
    checks: bool = False,
    *,
    nans: bool = False,
    compiled: bool | None = None,
    pipeline: str | Pass | Pipeline | None = None,
    numerics: str = "chip",
    waive: str | Collection[str] = (),
    strict: bool = False,
    probes: Probe | Sequence[Probe] = (),
) -> Callable[..., _Result]:
    """Returns `fn`, with each Pallas TPU kernel in it run on JAX's default device.

    It is jitted, unless it needs the values of its arrays, and is traced again whenever what it reads has changed.
    An access that is out of bounds, and a wait that cannot end, raise `smalti.executor.KernelError`.

    Args:
        target: The chip that the kernels are lowered for.
        lowered: Run the vreg-level IR that `mosaic-pipeline` makes, and not the IR that Pallas makes.
        checks: Run on the NumPy executor, and look for every other kind of fault too.
        nans: Count the first NaN as a fault. Implies `checks`.
        compiled: Whether XLA compiles the kernels, or NumPy runs them. By default, whichever will finish sooner.
        pipeline: The passes to run on each kernel first. With `lowered`, smalti adds the rest of the lowering.
        numerics: "chip" rounds matmuls and converts special values as a chip does. "exact" does not.
        waive: Kinds of fault that the checks ignore, such as "unwritten".
        strict: Raise an error for a kernel that the chip's compiler is certain to reject, and do not only warn.
        probes: Each `smalti.Probe` captures a kernel's variables at a source line, and can stop there.
    """
    if not callable(fn):
        raise TypeError(f"smalti.interpret needs a function, not {type(fn).__name__}")
    probes = (probes,) if isinstance(probes, Probe) else tuple(probes)
    make = functools.partial(ProbingInterpreter, probes=probes) if probes else Interpreter
    interpreter = make(
        get_target(target),
        lowered=lowered,
        checks=checks,
        nans=nans,
        compiled=compiled,
        pipeline=None if pipeline is None else Pipeline.parse(pipeline),
        numerics=numerics,
        waive=frozenset([waive] if isinstance(waive, str) else waive),
        strict=strict,
    )
    return _wrap(fn, interpreter)


def count_matmul_flops(
    fn: Callable[..., object], /, *args: object, target: str | Target = DEFAULT_TARGET, lowered: bool = False
) -> int:
    """Runs `fn(*args)`, and counts the flops of the matmuls that its kernels carry out, on all devices.

    The count comes from the shapes of the operands. With `lowered`, those may include padding.
    """
    counts: list[int] = []
    _wrap(fn, Interpreter(get_target(target), lowered, compiled=False, count_flops=lambda n: counts.append(n)))(*args)
    return sum(counts)


def _wrap(fn: Callable[..., _Result], interpreter: Interpreter) -> Callable[..., _Result]:
    """Returns a function that calls `fn` under `interpreter`, waits for it, and raises its kernels' faults."""
    jitted = Jitted(fn)

    @functools.wraps(fn, updated=())
    def interpreted(*args: object, **kwargs: object) -> _Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        warn_of_overflow(leaves, stacklevel=2)
        try:
            with interpreter.around_call():
                with intercept(interpreter), tags.tag(interpreter):
                    results = jitted(args, kwargs, leaves, structure)
                for leaf in jax.tree.leaves(results):
                    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
                        leaf.block_until_ready()
        except (RuntimeError, ValueError) as error:
            if fault := arrived(error, jax.errors.JaxRuntimeError):
                raise fault from None
            raise
        return results

    return interpreted
