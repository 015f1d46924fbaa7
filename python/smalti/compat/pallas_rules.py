"""Puts smalti's rules in front of those of Pallas's TensorCore lowering, while an interceptor is active."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.experimental import mosaic
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from smalti.compat.interception import current, wrap
from smalti.framework import Builder, CompileError
from smalti.mosaic.additions import marked, rejections_in, settle

# isort: split
from jax._src import config, core
from jax._src.pallas.mosaic import core as tpu_core
from jax._src.pallas.mosaic import lowering

__all__ = ["OURS", "headline", "in_place_of", "or_zeros", "typed", "whole_tracebacks"]

OURS: dict[str, Callable[..., Any]] = {}
"""By the primitive's name, `rule(primitive, theirs, ctx, operands, params)`. `theirs` is Pallas's rule, or None."""

_NO_RULE = "it has no rule for a TPU"
_CONVOLUTIONS = "conv_general_dilated", "conv"


def _needs_newer_libtpu(*operands: Any, **params: Any) -> None:
    """Stands for Pallas's rule for convolutions, which makes this check only on a machine with a TPU."""
    raise NotImplementedError("it needs libtpu 0.1.0, which is newer than the one that JAX installs")


class _Rules(dict):
    """Pallas's table of rules, with ours in front of them under an interceptor."""

    def __contains__(self, primitive: Any) -> bool:
        is_added = _is_checking() or (_adds_to_pallas() and primitive.name in OURS)
        return is_added or super().__contains__(primitive) or primitive.name.startswith("smalti_")

    def __getitem__(self, primitive: Any) -> Callable[..., Any]:
        if current() is None:
            return super().__getitem__(primitive)
        ours = OURS.get(primitive.name)
        theirs: Any = self.get(primitive)
        if theirs and primitive.name in _CONVOLUTIONS:
            theirs = _needs_newer_libtpu

        def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
            if not primitive.multiple_results and _is_empty(ctx.avals_out[0]) and _adds_to_pallas():
                with marked(f"{primitive.name} makes an empty array"):
                    return arith.constant(ir.IntegerType.get_signless(32), 0)
            if ours is not None:
                return ours(primitive, theirs, ctx, operands, params)
            if theirs is None:
                raise NotImplementedError(_NO_RULE)
            return theirs(ctx, *operands, **params)

        def guarded(ctx: Any, *operands: Any, **params: Any) -> Any:
            lower = functools.partial(rule, ctx, *operands, **params)
            # Pallas's rules fail on the word that stands in for an empty array, with errors that name no line.
            return or_zeros(primitive, ctx, lower) if _is_checking() or any(map(_is_empty, ctx.avals_in)) else lower()

        return guarded


lowering.lowering_rules[tpu_core.CoreType.TC] = _Rules(lowering.lowering_rules[tpu_core.CoreType.TC])


def _adds_to_pallas() -> bool:
    return (active := current()) is not None and active.adds_to_pallas


def _is_checking() -> bool:
    return (active := current()) is not None and active.only_checks


@contextlib.contextmanager
def _trial() -> Iterator[ir.Operation]:
    """An op that holds those made meanwhile, and is then erased with all that is left in it."""
    trial = ir.Operation.create("scf.execute_region", regions=1)
    try:
        with ir.InsertionPoint(trial.regions[0].blocks.append()):
            yield trial
    finally:
        trial.erase()


def _verified(trial: ir.Operation) -> list[ir.OpView]:
    """The ops within regions have had trials of their own."""
    ops = list(trial.regions[0].blocks[0].operations)
    return [op for op in ops if len(op.regions) or op.verify()]


def or_zeros(primitive: Any, ctx: Any, lower: Callable[[], Any]) -> Any:
    """Calls `lower`, and if it fails, returns marked zeros.

    Lowering thus goes on, so that one run finds every rejected use. Each is reported once the module is whole, which is
    when its ops have the user's line.
    """
    with _trial() as trial:
        try:
            results = lower()
            for op in _verified(trial):
                op.move_before(trial)
            return results
        except Exception as error:
            if not all(isinstance(aval, core.ShapedArray) for aval in ctx.avals_out):
                raise
            with ir.InsertionPoint(trial), marked(f"{primitive.name}: {headline(error)}", "unknown"):
                zeros = [Builder(trial).constant(ctx.aval_to_ir_type(aval), 0) for aval in ctx.avals_out]
            return zeros if primitive.multiple_results else zeros[0]


def whole_tracebacks() -> contextlib.AbstractContextManager[None]:
    """While it is open, JAX leaves its own frames in tracebacks."""
    return config.traceback_filtering("off")


def headline(error: BaseException) -> str:
    """The start of what Pallas or MLIR says, without its dumps."""
    if isinstance(error, ir.MLIRError) and error.error_diagnostics:
        return str(error.error_diagnostics[0].message)[:300]
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300] or type(error).__name__


def _rejection(theirs: Callable[[], Any]) -> str:
    """Returns why Pallas by itself, or the verifier after it, rejects a use. It is empty if they accept the use."""
    with _trial() as trial:
        try:
            theirs()
            _verified(trial)
        except Exception as error:
            return headline(error)
        reasons = (inner.reason for inner in rejections_in(trial) if inner.kind in ("pallas", "unknown"))
        return next((reason.partition(": ")[2] or reason for reason in reasons), "")


def typed(result: Any, ctx: Any) -> Any:
    """Raises if a rule has made a value of the wrong type, which the verifier would hold against whatever uses it."""
    if isinstance(result, ir.Value) and result.type != (due := ctx.aval_to_ir_type(ctx.avals_out[0])):
        raise TypeError(f"its rule makes a {result.type}, not a {due}")
    return result


def in_place_of(name: str, theirs: Callable[[], Any] | None, ours: Callable[[], Any], fault: str | None = None) -> Any:
    """Lowers a use by smalti's rule, with marks, if Pallas rejects it or has this `fault`, and else by Pallas's."""
    rejection = _NO_RULE if theirs is None else _rejection(theirs)
    if theirs and not (_adds_to_pallas() if rejection else fault):
        return theirs()
    with marked(f"{name}: {rejection or fault}", "pallas" if rejection else "wrong-value"):
        return ours()


_take_kernel = mosaic.lower_module_to_custom_call


@wrap(mosaic, "lower_module_to_custom_call")
def _settle_kernel(active: Any, *args: Any, module: ir.Module, **options: Any) -> Any:
    diagnostics = list({str(each): each for each in settle(module.operation)}.values())
    errors = [each for each in diagnostics if each.severity == "error"]
    if errors and not active.only_checks:
        raise CompileError(errors)
    for diagnostic in diagnostics:
        if diagnostic.severity == "warning":
            warnings.warn(str(diagnostic), stacklevel=1)
    return _take_kernel(*args, module=module, **options)


_jax_ir_type = lowering.aval_to_ir_type


def _is_empty(aval: Any) -> bool:
    return isinstance(aval, core.ShapedArray) and 0 in aval.shape


@wrap(lowering, "aval_to_ir_type")
def _ir_type(_: Any, replace_dynamic: Any, aval: Any, **options: Any) -> ir.Type:
    """No vector is empty, so a word stands in for an empty array. The extensions that take one never read it."""
    return ir.IntegerType.get_signless(32) if _is_empty(aval) else _jax_ir_type(replace_dynamic, aval, **options)


_jax_block_check = lowering._check_block_mappings


@wrap(lowering, "_check_block_mappings")
def _check_blocks(active: Any, mappings: Sequence[Any], *context: Any) -> None:
    for mapping in mappings:
        try:
            _jax_block_check((mapping,), *context)
        except Exception as error:
            active.refuse(error, "block", [mapping.index_map_jaxpr.jaxpr.debug_info, context[1]])
