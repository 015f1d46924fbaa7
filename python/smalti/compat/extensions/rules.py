"""Puts smalti's rules in front of those of Pallas's TensorCore lowering, while an interceptor is active."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from smalti.compat.interceptors import Interceptor, current, while_intercepting
from smalti.compat.patches import Attribute, Patch, TableEntry
from smalti.compat.private import UnsupportedJaxError, read
from smalti.framework import Builder
from smalti.mosaic.additions import marked, rejections_in

if TYPE_CHECKING:
    from jax._src.pallas.core import BlockMapping
    from jax._src.pallas.mosaic.lowering import LoweringRuleContext

__all__ = [
    "CHECKING_PATCHES",
    "PATCHES",
    "RULES",
    "Equation",
    "choose_rule",
    "headline",
    "or_zeros",
    "whole_tracebacks",
]

LOWERING = "jax._src.pallas.mosaic.lowering"

Results: TypeAlias = ir.Value | Sequence[ir.Value]
"""What a rule returns: a list for a primitive with multiple results, and otherwise one value."""


@dataclasses.dataclass(frozen=True)
class Equation:
    """One application of a primitive, which Pallas is about to lower."""

    primitive: Primitive
    pallas_rule: Callable[..., Results] | None
    ctx: LoweringRuleContext
    operands: Sequence[ir.Value]
    params: dict[str, Any]

    def lower_by_pallas(self) -> Results:
        """Lowers the equation by Pallas's own rule. Raises if there is none."""
        if self.pallas_rule is None:
            raise NotImplementedError(_NO_RULE)
        return self.pallas_rule(self.ctx, *self.operands, **self.params)


RULES: dict[str, Callable[[Equation], Results]] = {}
"""smalti's rules, by the primitive's name."""

_NO_RULE = "it has no rule for a TPU"
_CONVOLUTIONS = "conv_general_dilated", "conv"


def _needs_newer_libtpu(*operands: object, **params: object) -> None:
    """Stands in for Pallas's rule for convolutions, which makes this check only on a machine with a TPU."""
    raise NotImplementedError("it needs libtpu 0.1.0, which is newer than the one that JAX installs")


class _RuleTable(dict):
    """Pallas's table of rules, with smalti's in front of them under an interceptor."""

    def __contains__(self, primitive: Primitive) -> bool:
        is_added = _is_checking() or (_adds_to_pallas() and primitive.name in RULES)
        return is_added or super().__contains__(primitive) or primitive.name.startswith("smalti_")

    def __getitem__(self, primitive: Primitive) -> Callable[..., Results]:
        if current() is None:
            return super().__getitem__(primitive)
        pallas_rule = self.get(primitive)
        if pallas_rule and primitive.name in _CONVOLUTIONS:
            pallas_rule = _needs_newer_libtpu

        def rule(ctx: LoweringRuleContext, *operands: ir.Value, **params: object) -> Results:
            equation = Equation(primitive, pallas_rule, ctx, operands, params)
            # Pallas's rules fail on the word that stands in for an empty array, with errors that name no line.
            if _is_checking() or any(map(_is_empty, ctx.avals_in)):
                return or_zeros(equation, functools.partial(_lower, equation))
            return _lower(equation)

        return rule


def _lower(equation: Equation) -> Results:
    primitive = equation.primitive
    if not primitive.multiple_results and _is_empty(equation.ctx.avals_out[0]) and _adds_to_pallas():
        with marked(f"{primitive.name} makes an empty array"):
            return arith.constant(ir.IntegerType.get_signless(32), 0)
    return RULES.get(primitive.name, Equation.lower_by_pallas)(equation)


def _adds_to_pallas() -> bool:
    active = current()
    return active is not None and active.adds_to_pallas


def _is_checking() -> bool:
    active = current()
    return active is not None and active.only_checks


@contextlib.contextmanager
def _trial() -> Iterator[ir.Operation]:
    """Yields an op that holds the ops made meanwhile. It is then erased, with all that is left in it."""
    trial = ir.Operation.create("scf.execute_region", regions=1)
    try:
        with ir.InsertionPoint(trial.regions[0].blocks.append()):
            yield trial
    finally:
        trial.erase()


def _verified(trial: ir.Operation) -> list[ir.OpView]:
    """Returns a trial's ops, and raises if one is invalid. The ops within regions have had trials of their own."""
    ops = list(trial.regions[0].blocks[0].operations)
    return [op for op in ops if len(op.regions) or op.verify()]


def or_zeros(equation: Equation, lower: Callable[[], Results]) -> Results:
    """Calls `lower`, and if it fails, returns marked zeros.

    Lowering thus goes on, so that one run finds every rejected use. Each is reported once the module is whole, which is
    when its ops have the user's line.
    """
    primitive, ctx = equation.primitive, equation.ctx
    with _trial() as trial:
        try:
            results = lower()
            for op in _verified(trial):
                op.move_before(trial)
            return results
        except UnsupportedJaxError:
            raise
        except Exception as error:
            if not all(isinstance(aval, ShapedArray) for aval in ctx.avals_out):
                raise
            with ir.InsertionPoint(trial), marked(f"{primitive.name}: {headline(error)}", "unknown"):
                zeros = [Builder(trial).constant(ctx.aval_to_ir_type(aval), 0) for aval in ctx.avals_out]
            return zeros if primitive.multiple_results else zeros[0]


def whole_tracebacks() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which JAX leaves its own frames in tracebacks."""
    return read("jax._src.config:traceback_filtering")("off")


def headline(error: BaseException) -> str:
    """Returns the start of what Pallas or MLIR says, without its dumps."""
    if isinstance(error, ir.MLIRError) and error.error_diagnostics:
        return str(error.error_diagnostics[0].message)[:300]
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300] or type(error).__name__


def choose_rule(
    name: str, by_pallas: Callable[[], Results] | None, by_smalti: Callable[[], Results], fault: str | None = None
) -> Results:
    """Lowers a use by Pallas's rule, unless Pallas rejects the use or has this `fault` in it.

    Otherwise smalti's rule lowers it, between marks that give the reason. For example, Pallas is tried on `x[::2]`, and
    raises. What it had emitted is erased, and its message becomes the reason that `check` reports.
    """
    rejection = _NO_RULE
    if by_pallas is not None:
        with _trial() as trial:
            try:
                results = by_pallas()
                ops = _verified(trial)
                rejection = _inner_rejection(trial)
            except UnsupportedJaxError:
                raise
            except Exception as error:
                rejection = headline(error)
            if not rejection and not fault:
                for op in ops:
                    op.move_before(trial)
                return results
        if rejection and not _adds_to_pallas():
            return by_pallas()  # Pallas raises its own error.
    with marked(f"{name}: {rejection or fault}", "pallas" if rejection else "wrong-value"):
        return by_smalti()


def _inner_rejection(trial: ir.Operation) -> str:
    """Returns why Pallas rejects a primitive that its own rule has used, or "" if it accepts them all."""
    for inner in rejections_in(trial):
        if inner.kind in ("pallas", "unknown"):
            return inner.reason.partition(": ")[2] or inner.reason
    return ""


def _is_empty(aval: jax.core.AbstractValue) -> bool:
    return isinstance(aval, ShapedArray) and 0 in aval.shape


def _ir_type(
    original: Callable[..., ir.Type], _: Interceptor, replace_dynamic: object, aval: ShapedArray, **options: object
) -> ir.Type:
    """Makes a word stand in for an empty array, since no vector is empty. The extensions never read that word."""
    return ir.IntegerType.get_signless(32) if _is_empty(aval) else original(replace_dynamic, aval, **options)


def _check_each_block(
    original: Callable[..., None], active: Interceptor, mappings: Sequence[BlockMapping], *context: object
) -> None:
    """Reports each block that Pallas rejects, where Pallas would stop at the first."""
    kernel_source = context[1]
    for mapping in mappings:
        try:
            original((mapping,), *context)
        except Exception as error:
            active.handle_rejection(error, "block", [mapping.index_map_jaxpr.jaxpr.debug_info, kernel_source])


PATCHES = (
    Patch(
        TableEntry(f"{LOWERING}:lowering_rules", "jax.experimental.pallas.tpu:CoreType.TC"),
        "extend Pallas, and fix the values that it gets wrong",
        _RuleTable,
    ),
    Patch(
        Attribute(f"{LOWERING}:aval_to_ir_type"),
        "lower empty arrays in kernels",
        while_intercepting(_ir_type),
        optional=True,
    ),
)
CHECKING_PATCHES = (
    Patch(
        Attribute(f"{LOWERING}:_check_block_mappings"),
        "check a kernel any further once Pallas has rejected one of its blocks",
        while_intercepting(_check_each_block),
        optional=True,
    ),
)
