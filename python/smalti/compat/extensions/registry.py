"""Registers extensions to Pallas: JAX functions that lower a primitive in terms of others.

An extension accepts parameters by allow-list. It implements those that its signature names. Any other must have its
default value, so a parameter that a new JAX adds is an error until the extension implements it.

For example, this lowers `iota` for the types that Pallas rejects, and leaves every other `iota` to Pallas:

    @extends("iota", when=lambda use: use.output.dtype != jnp.int32)
    def _iota(*, dtype, shape, dimension):
        return lax.broadcasted_iota(jnp.int32, shape, dimension).astype(dtype)
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jaxlib.mlir import ir

from smalti.compat.extensions.rules import LOWERING, RULES, Equation, Results, choose_rule, or_zeros
from smalti.compat.private import PrivateModule, find
from smalti.mosaic.additions import CORRECTION, DROPPED, marked

if TYPE_CHECKING:
    from jax._src.pallas.mosaic.lowering import LoweringRuleContext

__all__ = ["EXTENSIONS", "Use", "corrects", "drops_precision", "evaluate", "extends", "rejects", "warns_of"]

lowering = PrivateModule(LOWERING)

_Function = TypeVar("_Function", bound=Callable[..., object])
_TYPE_PARAMETERS = "sharding", "out_sharding", "weak_type"
"""Parameters that change only the result's JAX type, which is known already."""


@dataclasses.dataclass(frozen=True)
class Use:
    """One application of a primitive in a kernel."""

    inputs: Sequence[ShapedArray]
    output: ShapedArray
    """The type of the first result, or None if there is none."""
    params: dict[str, Any]
    operands: Sequence[ir.Value]

    @property
    def dtype(self) -> np.dtype:
        """The element type of the first operand."""
        return self.inputs[0].dtype

    @property
    def in_vmem(self) -> bool:
        """Whether the first operand, a ref, lies in VMEM."""
        return str(self.operands[0].type.memory_space) == "#tpu.memory_space<vmem>"


Condition = Callable[[Use], object]


@dataclasses.dataclass(frozen=True)
class Extension:
    """A function of a primitive's operands, whose keyword-only arguments are the parameters that it implements.

    Attributes:
        only: The values that it implements, for each parameter of which it does not implement all.
        hints: Parameters that it may ignore, since its result is right whatever their value.
    """

    function: Callable[..., object]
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
        """Returns whether the function's result is right when the parameter `name` has this value."""
        if name in self.only:
            return value in self.only[name]
        is_default = value is None or value is False or (isinstance(value, tuple) and not value)
        return is_default or name in (*self.implemented, *self.hints, *_TYPE_PARAMETERS)

    def lower(self, ctx: LoweringRuleContext, operands: Sequence[ir.Value], params: Mapping[str, object]) -> Results:
        """Traces the function, and has Pallas lower the primitives in it."""
        for name, value in params.items():
            if not self.accepts(name, value):
                raise NotImplementedError(f"{name}={value} is not supported")
        function = functools.partial(self.function, **{name: params[name] for name in self.implemented & set(params)})
        values = map(lowering._ensure_mlir_value, operands, ctx.avals_in)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), jax.enable_x64(False):
            return lowering.lower_fun(lambda *args: function(*args))(ctx, *values)


EXTENSIONS: dict[str, Extension] = {}
"""The extensions by the primitive's name, since not all primitives exist in every version of JAX."""


_CORRECTIONS: dict[str, Callable[[LoweringRuleContext, Use, Results], Results]] = {}


def _use_of(equation: Equation) -> Use:
    ctx, params = equation.ctx, equation.params
    if "ft_in" in params:  # From JAX 0.11 on, a scan describes its operands and results by trees.
        constants, carried, _ = params["ft_in"].unpack()
        params = {name: value for name, value in params.items() if name not in ("ft_in", "ft_out")}
        params |= {"num_consts": len(constants), "num_carry": len(carried)}
    return Use(ctx.avals_in, ctx.avals_out[0] if ctx.avals_out else None, params, equation.operands)


def extends(
    *names: str,
    when: Condition | None = None,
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
        EXTENSIONS.update(dict.fromkeys(names, extension))
        RULES.update(dict.fromkeys(names, functools.partial(_lower_extended, extension, when, wrong)))
        return function

    return register


def _lower_extended(
    extension: Extension, when: Condition | None, wrong: Callable[[Use], str | None] | None, equation: Equation
) -> Results:
    """Lowers an equation of a primitive that has an extension, by Pallas's rule or by the extension."""
    use, ctx, name = _use_of(equation), equation.ctx, equation.primitive.name

    def by_pallas() -> Results:
        result = equation.lower_by_pallas()
        correct = _CORRECTIONS.get(name)
        return correct(ctx, use, result) if correct else result

    def by_smalti() -> Results:
        return or_zeros(equation, lambda: extension.lower(ctx, use.operands, use.params))

    if equation.pallas_rule is None:
        return choose_rule(name, None, by_smalti)
    fault = wrong(use) if wrong else None
    if fault or (when and when(use)):
        return choose_rule(name, lambda: _check_type(by_pallas(), ctx), by_smalti, fault)
    return by_pallas()


def _check_type(result: Results, ctx: LoweringRuleContext) -> Results:
    """Raises if a rule has made a value of the wrong type. The verifier would blame the op that uses the value."""
    if isinstance(result, ir.Value):
        expected = ctx.aval_to_ir_type(ctx.avals_out[0])
        if result.type != expected:
            raise TypeError(f"its rule makes a {result.type}, not a {expected}")
    return result


def corrects(
    name: str, *, when: Condition, reason: str, hints: Collection[str] = ()
) -> Callable[[_Function], _Function]:
    """Registers a function that corrects Pallas's own result, for a primitive that has an extension.

    It takes that result and then the operands. It must end with a `lax.select` that keeps the result where it is right.
    If that can be proved to be everywhere, the kernel stays as Pallas made it.
    """

    def register(function: _Function) -> _Function:
        extension = Extension(function, {}, hints)

        def correct(ctx: LoweringRuleContext, use: Use, result: ir.Value) -> ir.Value:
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

    RULES.update(dict.fromkeys(names, lambda equation: or_zeros(equation, fail)))


def warns_of(name: str, *, reason: str) -> None:
    """Gives a warning at the user's line for each use of a primitive that Pallas drops. The kernel does not change."""

    def rule(equation: Equation) -> Results:
        with marked(reason, DROPPED):
            pass
        return equation.lower_by_pallas()

    RULES[name] = rule


def evaluate(jaxpr: Jaxpr, *args: jax.Array) -> list[jax.Array]:
    """Applies a primitive's parameter that is a jaxpr, closed or not."""
    return jax.core.eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()), *args)


def drops_precision() -> bool:
    """Returns whether Pallas ignores the precision of a matmul unless an operand is f32, as from JAX 0.12 on."""
    return jax.__version_info__ >= (0, 12) or find(f"{LOWERING}:_parse_dot_precision_attr") is not None
