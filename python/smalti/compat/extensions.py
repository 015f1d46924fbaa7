"""Registers extensions to Pallas: JAX functions that lower a primitive in terms of others.

An extension accepts parameters by allow-list. It implements those that its signature names. Any other must have its
default value, so a parameter that a new JAX adds is an error until the extension implements it.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from smalti.compat.pallas_rules import OURS, in_place_of, or_zeros, typed
from smalti.mosaic.additions import CORRECTION, DROPPED, marked

# isort: split
from jax._src import core
from jax._src.pallas.mosaic import lowering

__all__ = ["EXTENSIONS", "Use", "corrects", "drops_precision", "evaluate", "fills", "rejects", "warns_of"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOT_OF_VALUES = "sharding", "out_sharding", "weak_type"
"""Parameters that change only the result's JAX type, which is known already."""


@dataclasses.dataclass(frozen=True)
class Use:
    """One application of a primitive in a kernel."""

    inputs: Sequence[Any]
    """Abstract values."""
    output: Any
    params: dict[str, Any]
    operands: Sequence[Any]

    @property
    def dtype(self) -> np.dtype:
        return self.inputs[0].dtype

    @property
    def in_vmem(self) -> bool:
        """Whether the first operand, a ref, lies in VMEM."""
        return str(self.operands[0].type.memory_space) == "#tpu.memory_space<vmem>"


Test = Callable[[Use], object]


@dataclasses.dataclass(frozen=True)
class Extension:
    """A function of a primitive's operands, whose keyword-only arguments are the parameters that it implements.

    Attributes:
        only: The values that it implements, for each parameter of which it does not implement all.
        hints: Parameters that it may ignore, since its result is right whatever their value.
    """

    function: Callable[..., Any]
    only: Mapping[str, Collection[object]]
    hints: Collection[str]

    def __post_init__(self) -> None:
        if any(each.kind is each.VAR_KEYWORD for each in inspect.signature(self.function).parameters.values()):
            raise TypeError(f"{self.function} must name each parameter that it implements")

    @functools.cached_property
    def implemented(self) -> set[str]:
        arguments = inspect.signature(self.function).parameters.values()
        return {each.name for each in arguments if each.kind is each.KEYWORD_ONLY}

    def accepts(self, name: str, value: object) -> bool:
        if name in self.only:
            return value in self.only[name]
        is_default = value is None or value is False or (isinstance(value, tuple) and not value)
        return is_default or name in (*self.implemented, *self.hints, *_NOT_OF_VALUES)

    def lower(self, ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        for name, value in params.items():
            if not self.accepts(name, value):
                raise NotImplementedError(f"{name}={value} is not supported")
        function = functools.partial(self.function, **{name: params[name] for name in self.implemented & set(params)})
        values = map(lowering._ensure_mlir_value, operands, ctx.avals_in)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), jax.enable_x64(False):
            return lowering.lower_fun(lambda *args: function(*args))(ctx, *values)


EXTENSIONS: dict[str, Extension] = {}
"""By the primitive's name, since not all primitives exist in every version of JAX."""


def _use(ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> Use:
    if "ft_in" in params:  # From JAX 0.11 on, a scan describes its operands and results by trees.
        constants, carried, _ = params["ft_in"].unpack()
        params = {name: value for name, value in params.items() if name not in ("ft_in", "ft_out")}
        params |= {"num_consts": len(constants), "num_carry": len(carried)}
    return Use(ctx.avals_in, ctx.avals_out[0] if ctx.avals_out else None, params, operands)


def fills(
    *names: str,
    when: Test | None = None,
    wrong: Callable[[Use], str | None] | None = None,
    only: Mapping[str, Collection[object]] | None = None,
    hints: Collection[str] = (),
) -> Callable[[_Function], _Function]:
    """Registers an extension for the primitives with these names.

    It gets the uses for which `when` holds and which Pallas rejects, or all uses if Pallas has no rule. It also gets
    those that Pallas accepts and gets wrong, for which `wrong` returns the reason. Any other use stays as Pallas makes
    it. `only` and `hints` are as in `Extension`. To reject a use, the function raises NotImplementedError.
    """

    def register(function: _Function) -> _Function:
        extension = Extension(function, only or {}, hints)

        def rule(primitive: Any, theirs: Any, ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
            use = _use(ctx, operands, params)

            def by_pallas() -> Any:
                result = theirs(ctx, *operands, **params)
                correct = _CORRECTIONS.get(primitive.name)
                return correct(ctx, use, result) if correct else result

            fault = wrong and wrong(use)
            if theirs and not fault and not (when and when(use)):
                return by_pallas()
            ours = functools.partial(or_zeros, primitive, ctx, lambda: extension.lower(ctx, operands, use.params))
            return in_place_of(primitive.name, theirs and (lambda: typed(by_pallas(), ctx)), ours, fault)

        EXTENSIONS.update(dict.fromkeys(names, extension))
        OURS.update(dict.fromkeys(names, rule))
        return function

    return register


_CORRECTIONS: dict[str, Callable[[Any, Use, Any], Any]] = {}


def corrects(name: str, *, when: Test, reason: str, hints: Collection[str] = ()) -> Callable[[_Function], _Function]:
    """Registers a function that corrects Pallas's own result, for a primitive that has an extension.

    It takes that result and then the operands. It must end with a `lax.select` that keeps the result where it is right.
    If that can be proved to be everywhere, the kernel stays as Pallas made it.
    """

    def register(function: _Function) -> _Function:
        extension = Extension(function, {}, hints)

        def correct(ctx: Any, use: Use, result: Any) -> Any:
            if not when(use):
                return result
            ctx = ctx.replace(avals_in=[use.output, *ctx.avals_in], block_shapes=[None, *ctx.block_shapes])
            with marked(f"{name}: {reason}", CORRECTION):
                return extension.lower(ctx, [result, *use.operands], use.params)

        _CORRECTIONS[name] = correct
        return function

    return register


def rejects(*names: str, reason: str) -> None:
    """Makes each use of these primitives an error at the user's line."""

    def fail() -> None:
        raise NotImplementedError(reason)

    OURS.update(dict.fromkeys(names, lambda primitive, theirs, ctx, operands, params: or_zeros(primitive, ctx, fail)))


def warns_of(name: str, *, reason: str) -> None:
    """Gives a warning at the user's line for each use of a primitive that Pallas drops. The kernel does not change."""

    def rule(primitive: Any, theirs: Any, ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        with marked(reason, DROPPED):
            pass
        return theirs(ctx, *operands, **params)

    OURS[name] = rule


def evaluate(jaxpr: Any, *args: Any) -> list[jax.Array]:
    """Applies a primitive's parameter that is a jaxpr, closed or not."""
    return core.eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()), *args)


def drops_precision() -> bool:
    """Whether Pallas ignores the precision of a matmul unless an operand is f32, as it does from JAX 0.12 on."""
    return hasattr(lowering, "_parse_dot_precision_attr")
