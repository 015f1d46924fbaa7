"""Adds to Pallas's TensorCore lowering while an interceptor is active, and only then."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from smalti.compat.interception import current, wrap
from smalti.framework import Builder
from smalti.mosaic.additions import marked, refusals_in

# isort: split
from jax._src import config, core
from jax._src.pallas import pallas_call
from jax._src.pallas.core import Squeezed
from jax._src.pallas.mosaic import core as tpu_core
from jax._src.pallas.mosaic import lowering
from jax._src.state.indexing import NDIndexer

__all__ = ["NE_MISSES_NANS", "Use", "elementwise_op", "fills", "scan_groups"]

# JAX 0.10.2 lowers `x != y` as a comparison that is false for a NaN, so that `isnan` is never true.
NE_MISSES_NANS = lowering._cmpf_lowering_types[jax.lax.ne_p] == arith.CmpFPredicate.ONE

_NO_RULE = "it has no rule for a TPU"
_Rewrite = TypeVar("_Rewrite", bound=Callable[..., Any])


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


Test = Callable[[Use], Any]


def scan_groups(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


class _Rules(dict):
    """Pallas's table of rules, with ours in front of them under an interceptor."""

    ours: dict[str, Callable[..., Any]] = {}  # noqa: RUF012

    def __contains__(self, primitive: Any) -> bool:
        active = current()
        is_added = active is not None and (
            active.only_checks or (active.adds_to_pallas and primitive.name in self.ours)
        )
        return is_added or super().__contains__(primitive) or primitive.name.startswith("smalti_")

    def __getitem__(self, primitive: Any) -> Callable[..., Any]:
        if current() is None:
            return super().__getitem__(primitive)
        ours = self.ours.get(primitive.name)
        theirs: Any = self.get(primitive)

        def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
            if not primitive.multiple_results and _is_empty(ctx.avals_out[0]) and _adds_to_pallas():
                with marked(f"{primitive.name} makes an empty array"):
                    return arith.constant(ir.IntegerType.get_signless(32), 0)
            if ours is None and theirs is None:
                raise NotImplementedError(_NO_RULE)
            return theirs(ctx, *operands, **params) if ours is None else ours(theirs, ctx, operands, params)

        return functools.partial(_or_zeros, primitive, rule) if _is_checking() else rule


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


def _or_zeros(primitive: Any, rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    """Goes on past a refusal, so that one run finds them all."""
    with _trial() as trial:
        try:
            results = rule(ctx, *operands, **params)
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


def _refusal(theirs: Callable[[], Any]) -> str:
    """What Pallas by itself, or the verifier after it, says to this use of a primitive. Empty if they take it."""
    with _trial() as trial:
        try:
            theirs()
            _verified(trial)
        except Exception as error:
            return headline(error)
        return next((inner.reason.partition(": ")[2] or inner.reason for inner in refusals_in(trial)), "")


def _typed(result: Any, ctx: Any) -> Any:
    """Some rules make a value of the wrong type, which the verifier would hold against whatever uses it."""
    if isinstance(result, ir.Value) and result.type != (due := ctx.aval_to_ir_type(ctx.avals_out[0])):
        raise TypeError(f"its rule makes a {result.type}, not a {due}")
    return result


def _in_place_of(name: str, theirs: Callable[[], Any] | None, ours: Callable[[], Any], insists: bool = True) -> Any:
    """Lowers and marks what Pallas refuses. What Pallas takes goes our way only if we insist, and never in a check."""
    refusal = _NO_RULE if theirs is None else _refusal(theirs)
    if theirs and (not _adds_to_pallas() if refusal else _is_checking() or not insists):
        return theirs()
    with marked(refusal and f"{name}: {refusal}"):
        return ours()


lowering.lowering_rules[tpu_core.CoreType.TC] = _Rules(lowering.lowering_rules[tpu_core.CoreType.TC])


_jax_ir_type = lowering.aval_to_ir_type


def _is_empty(aval: Any) -> bool:
    return isinstance(aval, core.ShapedArray) and 0 in aval.shape


@wrap(lowering, "aval_to_ir_type")
def _ir_type(_: Any, replace_dynamic: Any, aval: Any, **options: Any) -> ir.Type:
    """No vector is empty, so a word stands in for an empty array. The rewrites that take one never read it."""
    return ir.IntegerType.get_signless(32) if _is_empty(aval) else _jax_ir_type(replace_dynamic, aval, **options)


def fills(*names: str, when: Test | None = None, overrides: Test | None = None) -> Callable[[_Rewrite], _Rewrite]:
    """Registers a JAX function of a primitive's operands and parameters, in terms of primitives that Pallas lowers.

    It takes the uses for which `when` holds and which Pallas refuses, so a kernel that Pallas takes stays as it is.
    The exceptions are those for which `overrides` holds: Pallas gets them wrong, or makes ops that no pass here reads.
    On a JAX version that has no rule for the primitive it takes all uses. Primitives go by name, since not all exist in
    every version.
    """

    def register(rewrite: _Rewrite) -> _Rewrite:
        def rule(name: str, theirs: Any, ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
            use = Use(ctx.avals_in, ctx.avals_out[0] if ctx.avals_out else None, params, operands)
            insists = bool(overrides and overrides(use))
            if theirs is not None and not insists and not (when and when(use)):
                return theirs(ctx, *operands, **params)

            def ours() -> Any:
                values = map(lowering._ensure_mlir_value, operands, ctx.avals_in)
                with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), jax.enable_x64(False):
                    return lowering.lower_fun(lambda *args: rewrite(*args, **params))(ctx, *values)

            return _in_place_of(name, theirs and (lambda: _typed(theirs(ctx, *operands, **params), ctx)), ours, insists)

        _Rules.ours.update({name: functools.partial(rule, name) for name in names})
        return rewrite

    return register


def _is_squeezed(block_shape: Any) -> bool:
    return isinstance(block_shape, tuple) and any(isinstance(size, Squeezed) for size in block_shape)


def _squeezed(ref: Any, aval: Any, block_shape: Any) -> tuple[Any, Any]:
    """A block keeps its squeezed dimensions until it is indexed, which Pallas's other uses of a ref overlook."""
    if not _is_squeezed(block_shape):
        return ref, block_shape
    return lowering._slice_memref(ref, NDIndexer.make_trivial_indexer(aval.shape), aval, block_shape)


def _view_squeezed(original: Callable[..., Any], _: Any, ref: ir.Value, transform: Any, aval: Any, shape: Any) -> Any:
    def ours() -> Any:
        (whole, sizes), stored = _squeezed(ref, aval, shape), aval
        if aval.dtype == np.bool_:  # Memory holds a word for each, but Pallas would give the view single bits.
            stored = aval.update(inner_aval=aval.inner_aval.update(dtype=np.dtype(np.int32)))
        return original(whole, transform, stored, sizes)

    theirs = functools.partial(original, ref, transform, aval, shape)
    return _in_place_of("a view of a ref", theirs, ours) if _is_squeezed(shape) or aval.dtype == np.bool_ else theirs()


def _copy_squeezed(rule: Callable[..., Any], ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    parts = params["tree"].children()
    starts = itertools.accumulate((part.num_leaves for part in parts), initial=0)
    bare = [at for at, part in zip(starts, parts, strict=False) if part.num_nodes == part.num_leaves == 1]

    def ours() -> Any:
        refs, shapes = list(operands), list(ctx.block_shapes)
        for at in bare:
            refs[at], shapes[at] = _squeezed(refs[at], ctx.avals_in[at], shapes[at])
        return rule(ctx.replace(block_shapes=shapes), *refs, **params)

    theirs = functools.partial(rule, ctx, *operands, **params)
    return _in_place_of("a DMA", theirs, ours) if any(_is_squeezed(ctx.block_shapes[at]) for at in bare) else theirs()


for _name in ("_bitcast_memref", "_reshape_memref"):
    wrap(lowering, _name)(functools.partial(_view_squeezed, getattr(lowering, _name)))
_Rules.ours.update(dma_start=_copy_squeezed, dma_wait=_copy_squeezed)

_op_p = Primitive("smalti_op")
_op_p.def_abstract_eval(lambda first, *_, name, results: first)


def elementwise_op(name: str, *arrays: jax.Array, results: int = 1) -> jax.Array:
    """Inside a rewrite, the last result of an MLIR op whose operands and results all have one type."""
    return _op_p.bind(*jax.numpy.broadcast_arrays(*arrays), name=name, results=results)


def _lower_op(_: None, ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> ir.Value:
    values = list(map(lowering._ensure_mlir_value, operands, ctx.avals_in))
    return ir.Operation.create(params["name"], [values[0].type] * params["results"], values).results[-1]


_Rules.ours[_op_p.name] = _lower_op

_constant_p = Primitive("smalti_constant")
_constant_p.def_abstract_eval(lambda *, words, shape, dtype: core.ShapedArray(shape, dtype))


def _lower_constant(_: None, ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> ir.Value:
    vector = ctx.aval_to_ir_type(ctx.avals_out[0])
    elements = np.frombuffer(params["words"], params["dtype"]).reshape(params["shape"])
    with marked("the kernel closes over an array, and must take it as an operand"):
        return arith.constant(vector, ir.DenseElementsAttr.get(elements, type=vector))


_Rules.ours[_constant_p.name] = _lower_constant


def _embedded(constant: Any) -> Any:
    """An array that a kernel closes over, as a constant in the kernel. Refs and traced values stay as they are."""
    if isinstance(constant, core.Tracer) or not isinstance(core.typeof(constant), core.ShapedArray):
        return constant
    dtype = core.typeof(constant).dtype
    wide = np.asarray(constant).astype(np.float32 if jax.numpy.issubdtype(dtype, np.floating) else np.int32)
    words = _constant_p.bind(words=wide.tobytes(), shape=wide.shape or (1,), dtype=wide.dtype)
    return words.reshape(wide.shape).astype(dtype)


_jax_block_check = lowering._check_block_mappings


@wrap(lowering, "_check_block_mappings")
def _check_blocks(active: Any, mappings: Sequence[Any], *context: Any) -> None:
    for mapping in mappings:
        try:
            _jax_block_check((mapping,), *context)
        except Exception as error:
            active.refuse(error, "block", [mapping.index_map_jaxpr.jaxpr.debug_info, context[1]])


_trace_kernel = pallas_call._trace_kernel_to_jaxpr


@wrap(pallas_call, "_trace_kernel_to_jaxpr")
def _trace_with_constants(active: Any, kernel: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
    def self_contained(*refs: Any, **named_refs: Any) -> None:
        closed = jax.make_jaxpr(lambda: kernel(*refs, **named_refs))()
        core.eval_jaxpr(closed.jaxpr, [_embedded(constant) for constant in closed.consts])

    # Embedding costs a second trace, which most kernels do not need.
    try:
        return _trace_kernel(kernel, *args, **kwargs)
    except ValueError as error:
        if "captures constants" not in str(error) or not active.adds_to_pallas:
            raise
    return _trace_kernel(self_contained, *args, **kwargs)
