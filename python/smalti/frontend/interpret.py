"""`smalti.interpret`: a JAX function whose TPU kernels run here, from their Mosaic IR."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from smalti.compat import tags
from smalti.compat.interception import intercept
from smalti.executor.watch import arrived
from smalti.framework import Pass, Pipeline
from smalti.frontend.interpreter import Interpreter
from smalti.targets import DEFAULT_TARGET, Target, get_target

__all__ = ["count_matmul_flops", "interpret"]

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_VALUES = (int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype, type(None), type(jax.numpy.float32))
_PLACEMENTS = (jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.Sharding, jax.sharding.PartitionSpec)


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
    """`fn`, with each Pallas TPU kernel in it run on JAX's default device. It is jitted, unless it needs values.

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
    """Arrays are traced. Any other argument is static, so `fn` sees it as it was given."""

    def call(structure: Any, others: Any, *arrays: Any) -> Any:
        given = iter(arrays)
        args, kwargs = structure.unflatten([next(given) if other is None else other[0] for other in others])
        return fn(*args, **kwargs)

    call.__name__ = getattr(fn, "__name__", "interpreted")
    jitted, needs_values = jax.jit(call, static_argnums=(0, 1)), set[Any]()

    def run(args: Any, kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        statics = [leaf for leaf in leaves if not isinstance(leaf, jax.Array | np.ndarray)]
        if all(map(_is_value, statics)):
            # Equal values may differ, as 1 and 1.0 or the two zeros do.
            others = tuple(None if isinstance(leaf, jax.Array | np.ndarray) else (leaf, repr(leaf)) for leaf in leaves)
            if (key := (structure, others)) not in needs_values:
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
            if fault := arrived(error, jax.errors.JaxRuntimeError):
                raise fault from None
            raise
        return results

    return interpreted


def _is_value(x: object) -> bool:
    """Whether it cannot change, so that a trace can be kept for it."""
    if isinstance(x, tuple | frozenset):
        return all(map(_is_value, x))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        settings, fields = type(x).__dataclass_params__, dataclasses.fields(x)  # type: ignore[attr-defined]
        return settings.frozen and all(_is_value(getattr(x, field.name)) for field in fields)
    return isinstance(x, _VALUES + _PLACEMENTS) or (isinstance(x, type) and issubclass(x, np.generic))
