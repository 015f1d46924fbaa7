"""`smalti.interpret`: a JAX function whose TPU kernels run here, from their Mosaic IR."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from smalti.compat import tags
from smalti.compat.interception import intercept
from smalti.executor.watch import arrived
from smalti.framework import Pass, Pipeline
from smalti.frontend.interpreter import Interpreter
from smalti.frontend.jitting import Jitted
from smalti.frontend.narrowing import warn_of_overflow
from smalti.targets import DEFAULT_TARGET, Target, get_target

__all__ = ["count_matmul_flops", "interpret"]


def interpret(
    fn: Callable[..., Any],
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
) -> Callable[..., Any]:
    """`fn`, with each Pallas TPU kernel in it run on JAX's default device.

    It is jitted, unless it needs the values of its arrays, and is traced again whenever what it reads has changed.
    An access that is out of bounds, and a wait that cannot end, raise `smalti.executor.KernelError`.

    Args:
        target: The chip that the kernels are lowered for.
        lowered: Run the vreg-level IR that `mosaic-pipeline` makes, and not the IR that Pallas makes.
        checks: Run on the NumPy executor, and look for every other kind of fault too.
        nans: Count the first NaN as a fault. Implies `checks`.
        compiled: Whether XLA compiles the kernels, or NumPy runs them. By default, whichever will finish sooner.
        pipeline: What to run on each kernel in place of `mosaic-pipeline`.
        numerics: "chip" rounds products and converts special values as a chip does. "exact" does not.
        waive: Kinds of fault that the checks are to pass, such as "unwritten".
        strict: Raise an error for a kernel that the chip's compiler is certain to refuse, and do not only warn.
    """
    if not callable(fn):
        raise TypeError(f"smalti.interpret needs a function, not {type(fn).__name__}")
    passes, waived = (
        None if pipeline is None else Pipeline.parse(pipeline),
        [waive] if isinstance(waive, str) else waive,
    )
    options = lowered, checks, nans, compiled, passes, numerics, frozenset(waived), strict
    return _wrap(fn, Interpreter(get_target(target), *options))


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
    """Returns a function that calls `fn` under `interpreter`, waits for it, and raises its kernels' faults."""
    jitted = Jitted(fn)

    @functools.wraps(fn, updated=())
    def interpreted(*args: Any, **kwargs: Any) -> Any:
        warn_of_overflow(jax.tree.leaves((args, kwargs)), stacklevel=2)
        try:
            with intercept(interpreter), tags.tag(interpreter):
                results = jitted(args, kwargs)
            for leaf in jax.tree.leaves(results):
                if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
                    leaf.block_until_ready()
        except (RuntimeError, ValueError) as error:
            if fault := arrived(error, jax.errors.JaxRuntimeError):
                raise fault from None
            raise
        return results

    return interpreted
