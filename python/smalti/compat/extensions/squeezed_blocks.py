"""Lowers the views and DMAs of squeezed blocks, and the views of refs of masks, where Pallas rejects them.

A block keeps its squeezed dimensions until it is indexed, which Pallas's other uses of a ref overlook.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jax.experimental import pallas as pl
from jaxlib.mlir import ir

from smalti.compat.extensions.rules import LOWERING, RULES, Equation, Results, choose_rule
from smalti.compat.interceptors import Interceptor, while_intercepting
from smalti.compat.patches import Attribute, Patch
from smalti.compat.private import PrivateModule

if TYPE_CHECKING:
    from jax._src.state.types import AbstractRef, Transform

__all__ = ["PATCHES"]

lowering = PrivateModule(LOWERING)
indexing = PrivateModule("jax._src.state.indexing")

_BlockShape = tuple[int | pl.Squeezed, ...] | None


def _is_squeezed(shape: _BlockShape) -> bool:
    return isinstance(shape, tuple) and any(isinstance(size, pl.Squeezed) for size in shape)


def _without_squeezed_axes(ref: ir.Value, aval: AbstractRef, shape: _BlockShape) -> tuple[ir.Value, _BlockShape]:
    """Returns a view of the whole block that has the shape which the kernel sees, and that shape."""
    if not _is_squeezed(shape):
        return ref, shape
    return lowering._slice_memref(ref, indexing.NDIndexer.make_trivial_indexer(aval.shape), aval, shape)


def _lower_view(
    original: Callable[..., Results],
    _: Interceptor,
    ref: ir.Value,
    transform: Transform,
    aval: AbstractRef,
    shape: _BlockShape,
) -> Results:
    """Lowers a reshape or a bitcast of a ref."""
    is_mask = aval.dtype == np.bool_

    def by_smalti() -> Results:
        whole, sizes = _without_squeezed_axes(ref, aval, shape)
        stored = aval
        if is_mask:  # Memory holds a word for each element, but Pallas would give the view single bits.
            stored = aval.update(inner_aval=aval.inner_aval.update(dtype=np.dtype(np.int32)))
        return original(whole, transform, stored, sizes)

    by_pallas = functools.partial(original, ref, transform, aval, shape)
    if is_mask or _is_squeezed(shape):
        return choose_rule("a view of a ref", by_pallas, by_smalti)
    return by_pallas()


def _lower_dma(equation: Equation) -> Results:
    """Lowers the start of a DMA, or the wait for one."""
    ctx = equation.ctx
    squeezed = [position for position, shape in enumerate(ctx.block_shapes) if _is_squeezed(shape)]

    def by_smalti() -> Results:
        refs, shapes = list(equation.operands), list(ctx.block_shapes)
        for at in squeezed:
            refs[at], shapes[at] = _without_squeezed_axes(refs[at], ctx.avals_in[at], shapes[at])
        return dataclasses.replace(equation, ctx=ctx.replace(block_shapes=shapes), operands=refs).lower_by_pallas()

    if squeezed:
        return choose_rule("a DMA", equation.lower_by_pallas, by_smalti)
    return equation.lower_by_pallas()


RULES.update(dma_start=_lower_dma, dma_wait=_lower_dma)

PATCHES = tuple(
    Patch(
        Attribute(f"{LOWERING}:_{view}_memref"),
        f"{view} squeezed blocks and refs of masks",
        while_intercepting(_lower_view),
        optional=True,
    )
    for view in ("bitcast", "reshape")
)
