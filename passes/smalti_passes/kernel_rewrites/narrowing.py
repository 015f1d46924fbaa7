"""Makes matmuls and their inputs bf16. These rewrites change the results or the call, so they serve only as advice."""

from collections.abc import Collection, Iterator

from jaxlib.mlir import ir

from smalti.mosaic import Trait, ops_with, ops_with_any
from smalti.mosaic.graph import Op, Value
from smalti_passes.kernel_rewrites.called import CalledKernel, NotApplicable, Rewrite, listed

_MATMULS = ops_with(Trait.MATMUL)
_PASSING_ON = ops_with_any(
    Trait.LOAD, Trait.VIEW, Trait.RESHAPE, Trait.TRANSPOSE, without=(Trait.REINTERPRETS, Trait.SCALAR_ACCESS)
)


def with_default_precision(original: CalledKernel) -> CalledKernel:
    """Returns a copy in which no matmul asks for a precision."""
    called = original.copy()
    for op in called.graph.ops:
        if op.name in _MATMULS and op.has("precision"):
            del op.ir.attributes["precision"]
    return called


def narrow_inputs(original: CalledKernel, matmuls: Collection[Op]) -> Rewrite:
    """Gives the type bf16 to each f32 input that nothing but these matmuls multiplies."""
    inputs = [ref for ref in original.refs if not ref.is_output and ref.is_copied and ref.argument.element == "f32"]
    ends = {
        ref: [use for value in _passed_on(ref.argument) for use in value.uses if use[0].name not in _PASSING_ON]
        for ref in inputs
    }
    chosen = [ref for ref in inputs if ends[ref] and all(op in matmuls and at < 2 for op, at in ends[ref])]
    if not chosen:
        raise NotApplicable(original.function, "no f32 input feeds only matmuls")
    called, bf16 = original.copy(), ir.BF16Type.get()
    for ref in chosen:
        for value in _passed_on(called.graph.body.arguments[ref.argument.position]):
            kind = value.ir.type
            if value.type.space:
                value.ir.set_type(ir.MemRefType.get(kind.shape, bf16, memory_space=kind.memory_space))
            else:
                value.ir.set_type(ir.VectorType.get(kind.shape, bf16))
    names = listed([ref.name for ref in chosen])
    return Rewrite(called.edited(), f"made {names} bf16", f"store {names} as bf16", ends[chosen[0]][0][0].ir.location)


def _passed_on(value: Value) -> Iterator[Value]:
    """Yields a value, and all that only views, loads or rearranges it."""
    yield value
    for user, _ in value.uses:
        if user.name in _PASSING_ON:
            yield from _passed_on(user.result)
