"""Lowers the views and DMAs of squeezed blocks, and the views of refs of masks, where Pallas rejects them.

A block keeps its squeezed dimensions until it is indexed, which Pallas's other uses of a ref overlook.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from smalti.compat.interception import wrap
from smalti.compat.pallas_rules import OURS, in_place_of

# isort: split
from jax._src.pallas.core import Squeezed
from jax._src.pallas.mosaic import lowering
from jax._src.state.indexing import NDIndexer


def _is_squeezed(block_shape: Any) -> bool:
    return isinstance(block_shape, tuple) and any(isinstance(size, Squeezed) for size in block_shape)


def _squeezed(ref: Any, aval: Any, block_shape: Any) -> tuple[Any, Any]:
    if not _is_squeezed(block_shape):
        return ref, block_shape
    return lowering._slice_memref(ref, NDIndexer.make_trivial_indexer(aval.shape), aval, block_shape)


def _view(original: Callable[..., Any], _: Any, ref: ir.Value, transform: Any, aval: Any, shape: Any) -> Any:
    def ours() -> Any:
        (whole, sizes), stored = _squeezed(ref, aval, shape), aval
        if aval.dtype == np.bool_:  # Memory holds a word for each, but Pallas would give the view single bits.
            stored = aval.update(inner_aval=aval.inner_aval.update(dtype=np.dtype(np.int32)))
        return original(whole, transform, stored, sizes)

    theirs = functools.partial(original, ref, transform, aval, shape)
    return in_place_of("a view of a ref", theirs, ours) if _is_squeezed(shape) or aval.dtype == np.bool_ else theirs()


def _copy(_: Any, rule: Callable[..., Any], ctx: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    squeezed = [at for at, shape in enumerate(ctx.block_shapes) if _is_squeezed(shape)]

    def ours() -> Any:
        refs, shapes = list(operands), list(ctx.block_shapes)
        for at in squeezed:
            refs[at], shapes[at] = _squeezed(refs[at], ctx.avals_in[at], shapes[at])
        return rule(ctx.replace(block_shapes=shapes), *refs, **params)

    theirs = functools.partial(rule, ctx, *operands, **params)
    return in_place_of("a DMA", theirs, ours) if squeezed else theirs()


for _name in ("_bitcast_memref", "_reshape_memref"):
    wrap(lowering, _name)(functools.partial(_view, getattr(lowering, _name)))
OURS.update(dma_start=_copy, dma_wait=_copy)
