"""Works out the tiles that Google's passes give buffers and their views, and checks that DMAs keep to them."""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from smalti.mosaic import Trait, ops_with
from smalti.mosaic.analysis import Prover, is_proven_multiple
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import ViewTracer, dma_ends, slice_sizes, surviving_axes, views_of
from smalti.mosaic.types import DYNAMIC
from smalti.targets import Target
from smalti_passes.portable.placing import LANES
from smalti_passes.portable.subset import Outside

_SAME_INDICES = ops_with(Trait.SAME_INDICES)

Proof = Callable[[Value, int], bool]
"""Tells whether a value is proven to be a multiple of a number."""

is_multiple: Proof = functools.partial(is_proven_multiple, prover=Prover.MOSAIC_0_8_1)
is_multiple_today: Proof = functools.partial(is_proven_multiple, prover=Prover.MOSAIC_TODAY)


class TiledRef(NamedTuple):
    """A memref as Google's passes see it.

    Attributes:
        shape: Its sizes. Those of a whole buffer are padded to whole tiles.
        tile: Its rows and columns, or for rank 1 its length.
        is_narrow: Whether the buffer is one tile wide, so that its rows follow each other evenly.
        is_dense: Whether it has no gaps.
        flaw: The first view on the way to it that is outside the subset, if any.
    """

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    is_narrow: bool
    is_dense: bool = True
    flaw: Op | None = None


class _Cut(NamedTuple):
    """A slice along one tiled axis of `whole` elements. `least` elements fill a word, or a row of words."""

    start: Value
    size: int | Value
    whole: int
    tile: int
    least: int

    @property
    def step(self) -> int:
        """The number that its start must be a multiple of. JAX's tests show that this can divide a tile evenly."""
        size = self.size
        is_even_share = isinstance(size, int) and size > 0 and self.tile % size == 0 and size % self.least == 0
        return size if isinstance(size, int) and is_even_share else self.tile


class Buffers(ViewTracer[TiledRef]):
    """Gives each memref's tiles, as `buffers[memref]`.

    Operands whose elements have one of the widths `tall_bits` get tiles of a whole vreg, if their rows fill those.
    `proof` decides whether a run-time offset starts a tile.
    """

    def __init__(self, chip: Target, tall_bits: Collection[int] = (2,), proof: Proof = is_multiple) -> None:
        super().__init__(self._buffer, self._viewed)
        self.sublanes = chip.sublanes
        self.tall_operands = tall_bits
        self.tall_scratch = {*tall_bits, *chip.portable_subset.tall_bits}
        self.proof = proof

    @classmethod
    def of_xla(cls, chip: Target, proof: Proof = is_multiple) -> "Buffers":
        """Returns the tiles under the flags for tall tiles that XLA now passes, and Mosaic 0.8.1 alone lacks."""
        return cls(chip, (2, 4, 8, 16) if chip.tall_operands else (2, 4, 8), proof)

    def check_dma(self, dma: Op) -> None:
        """Raises Outside unless the DMA moves whole tiles, or an aligned run of whole rows of words within one."""
        ends = dma_ends(dma)
        if any(end.type.space == "smem" for end in ends):
            return
        for end in ends:
            for view in views_of(end):
                if view.name == "tpu.memref_slice":
                    for cut in self._axes(self[view.ref], view):
                        self._check_cut(cut)

    def _check_cut(self, cut: _Cut) -> None:
        start, size, whole, tile, least = cut
        if start.constant is not None and start.constant % cut.step:
            raise Outside("dma", f"and this starts at {start.constant}, in tiles of {tile}")
        unit = max(min(tile, self.sublanes), least)
        if isinstance(size, int) and size not in (whole, DYNAMIC, cut.step) and size % unit:
            raise Outside("dma", f"and this takes {size}, in tiles of {tile}")
        if not self.proof(start, cut.step):
            raise Outside("dma-offset", f"of {cut.step}")

    def _axes(self, ref: TiledRef, view: Op) -> list[_Cut]:
        """Returns what a slice does along each tiled axis."""
        rank, packing = len(ref.tile), 32 // view.ref.type.register_bits
        sublane = LANES * packing
        units = [(ref.tile[0], packing), (LANES, LANES)] if rank == 2 else [(sublane, sublane)] * rank
        axes = zip(view.indices[-rank:], slice_sizes(view)[-rank:], view.ref.type.shape[-rank:], strict=True)
        return [_Cut(*axis, *unit) for axis, unit in zip(axes, units, strict=False)]

    def _starts_a_tile(self, ref: TiledRef, view: Op) -> bool:
        return all(self.proof(axis.start, axis.step) for axis in self._axes(ref, view))

    def _buffer(self, buffer: Value) -> TiledRef:
        """Returns the tiles of an argument or an allocation."""
        shape, bits = buffer.type.shape, buffer.type.register_bits
        if not shape or buffer.type.is_semaphore:
            return TiledRef(shape, (), False)
        rows = -(-shape[0] // LANES) if len(shape) == 1 else shape[-2]
        packing = 32 // bits
        most = max(self.sublanes, packing)
        height = min(max(1 << (rows - 1).bit_length(), packing), most) if rows > 0 else most
        is_tall = bits in (self.tall_scratch if buffer.producer else self.tall_operands)
        if is_tall and len(shape) > 1 and rows % (self.sublanes * packing) == 0:
            height = self.sublanes * packing
        tile: tuple[int, ...] = (height * LANES,) if len(shape) == 1 else (height, LANES)
        is_narrow = len(shape) > 1 and 0 < shape[-1] <= LANES
        if is_narrow and bits == 32 and buffer.producer:
            tile = 1, LANES
        tile = buffer.type.tiling.tile if buffer.type.tiling else tile
        steps = (1,) * (len(shape) - len(tile)) + tile
        padded = tuple(size if size < 0 else -(-size // step) * step for size, step in zip(shape, steps, strict=True))
        return TiledRef(padded, (1, LANES) if is_narrow and bits == 32 else tile, is_narrow)

    def _viewed(self, ref: TiledRef, view: Op) -> TiledRef:
        """Returns the tiles after one more view, and notes the view if it does not keep them."""
        old, new, tile = ref.shape, view.result.type.shape, ref.tile
        if view.name in _SAME_INDICES or not tile:
            return ref
        if view.name == "tpu.memref_slice":
            first = next((axis for axis, size in enumerate(new[:-2]) if size != 1), len(new) - 2)
            is_dense = ref.is_dense and len(new) > 1 and new[first + 1 :] == old[first + 1 :]
            return ref._replace(
                shape=new, is_dense=is_dense, flaw=ref.flaw or (None if self._starts_a_tile(ref, view) else view)
            )
        if view.name == "tpu.memref_squeeze":
            kept = surviving_axes(view)
            lost = [size for axis, size in enumerate(tile, len(old) - len(tile)) if axis not in kept]
            tile = tuple(size for axis, size in enumerate(tile, len(old) - len(tile)) if axis in kept)
            fits = max(lost, default=1) == 1 and len(tile) == min(len(new), 2)
        elif view.name == "tpu.memref_bitcast":
            rows, rest = divmod(tile[0] * view.ref.type.bits, view.result.type.bits)
            fits = old == view.ref.type.shape and len(old) > 1 and not rest
            tile = max(rows, 1), *tile[1:]
        else:
            whole_rows = len(tile) == 2 and len(new) > 1 and old[-2] % tile[0] == new[-2] % tile[0] == 0
            keeps = (whole_rows and old[-1] == new[-1]) or old[-2:] == new[-2:]
            keeps |= whole_rows and tile[0] == 1 and old[-1] % LANES == new[-1] % LANES == 0
            fits = keeps and len(new) > 1 and ref.is_dense and math.prod(old) == math.prod(new)
            ref = ref._replace(is_narrow=new[-1] <= LANES)
        if len(tile) != min(len(new), 2):
            tile = (LANES * 32 // view.result.type.register_bits,) if len(new) == 1 else (self.sublanes, LANES)
        return ref._replace(shape=new, tile=tile, flaw=ref.flaw or (None if fits else view))
