"""The tiles that Google's passes give buffers and their views, and the DMAs that keep to them."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from smalti.layout import kept_axes
from smalti.mosaic import Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import VIEWS, dma_ends, slice_sizes, views_of
from smalti.mosaic.types import DYNAMIC
from smalti.targets import Target
from smalti_passes.portable.multiples import is_multiple
from smalti_passes.portable.placing import LANES, SHORT, SUBLANES
from smalti_passes.portable.subset import Outside, subset_for

_SAME_INDICES = ops_with(Trait.SAME_INDICES)

Proof = Callable[[Value, int], bool]


class Tiled(NamedTuple):
    """A memref as Google's passes see it.

    Attributes:
        shape: A whole buffer's is padded to whole tiles.
        tile: Its rows and columns, or for rank 1 its length.
        is_narrow: The buffer is one tile wide, so that its rows follow each other evenly.
        is_dense: It has no gaps.
        flaw: The view on the way that has left the subset, if any.
    """

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    is_narrow: bool
    is_dense: bool = True
    flaw: Op | None = None


class _Cut(NamedTuple):
    """A slice along a tiled axis. `least` elements fill a word, or a row of them."""

    start: Value
    size: int | Value
    whole: int
    tile: int
    least: int

    @property
    def step(self) -> int:
        """It must start at a multiple of this. JAX's tests show that it can be an even share of a tile."""
        size = self.size
        return size if isinstance(size, int) and size > 0 and self.tile % size == size % self.least == 0 else self.tile


class Buffers(dict[Value, Tiled]):
    """Operands of the widths `tall_bits` get tiles of a whole vreg, where their rows fill those."""

    def __init__(self, chip: Target, tall_bits: Collection[int] = (2,), proof: Proof = is_multiple) -> None:
        self.tall_operands, self.tall_scratch = tall_bits, {*tall_bits, *subset_for(chip).tall_bits}
        self.proof = proof

    @classmethod
    def of_xla(cls, chip: Target, proof: Proof = is_multiple) -> "Buffers":
        """The last open passes, run by themselves, lack the flags for tall tiles that XLA now gives them."""
        return cls(chip, (2, 4, 8, 16) if chip.tall_operands else (2, 4, 8), proof)

    def __missing__(self, memref: Value) -> Tiled:
        view = memref.producer
        found = self._viewed(self[view.ref], view) if view and view.name in VIEWS else self._buffer(memref)
        return self.setdefault(memref, found)

    def check_dma(self, dma: Op) -> None:
        """Raises Outside unless it moves whole tiles, or an aligned run of whole rows of words within one."""
        ends = dma_ends(dma)
        for view in (view for end in ends if all(one.type.space != "smem" for one in ends) for view in views_of(end)):
            for axis in self._axes(self[view.ref], view) if view.name == "tpu.memref_slice" else ():
                start, size, whole, tile, least = axis
                if start.constant is not None and start.constant % axis.step:
                    raise Outside("dma", f"and this starts at {start.constant}, in tiles of {tile}")
                unit = max(min(tile, SUBLANES), least)
                if isinstance(size, int) and size not in (whole, DYNAMIC, axis.step) and size % unit:
                    raise Outside("dma", f"and this takes {size}, in tiles of {tile}")
                if not self.proof(start, axis.step):
                    raise Outside("dma-offset", f"of {axis.step}")

    def _axes(self, ref: Tiled, view: Op) -> list[_Cut]:
        rank, packing = len(ref.tile), 32 // view.ref.type.register_bits
        units = [(ref.tile[0], packing), (LANES, LANES)] if rank == 2 else [(LANES * packing, LANES * packing)] * rank
        axes = zip(view.indices[-rank:], slice_sizes(view)[-rank:], view.ref.type.shape[-rank:], strict=True)
        return [_Cut(*axis, *unit) for axis, unit in zip(axes, units, strict=False)]

    def _starts_a_tile(self, ref: Tiled, view: Op) -> bool:
        return all(self.proof(axis.start, axis.step) for axis in self._axes(ref, view))

    def _buffer(self, buffer: Value) -> Tiled:
        shape, bits = buffer.type.shape, buffer.type.register_bits
        if not shape or buffer.type.is_semaphore:
            return Tiled(shape, (), False)
        rows, packing = -(-shape[0] // LANES) if len(shape) == 1 else shape[-2], 32 // bits
        most = max(SUBLANES, packing)
        height = min(max(1 << (rows - 1).bit_length(), packing), most) if rows > 0 else most
        is_tall = bits in (self.tall_scratch if buffer.producer else self.tall_operands)
        height = SUBLANES * packing if is_tall and len(shape) > 1 and rows % (SUBLANES * packing) == 0 else height
        tile: tuple[int, ...] = (height * LANES,) if len(shape) == 1 else (height, LANES)
        is_narrow = len(shape) > 1 and 0 < shape[-1] <= LANES
        if is_narrow and bits == 32 and buffer.producer:
            tile = 1, LANES
        tile = buffer.type.tiling.tile if buffer.type.tiling else tile
        steps = (1,) * (len(shape) - len(tile)) + tile
        padded = tuple(size if size < 0 else -(-size // step) * step for size, step in zip(shape, steps, strict=True))
        return Tiled(padded, (1, LANES) if is_narrow and bits == 32 else tile, is_narrow)

    def _viewed(self, ref: Tiled, view: Op) -> Tiled:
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
            kept = kept_axes(view.ref.type.shape, new)
            lost = [size for axis, size in enumerate(tile, len(old) - len(tile)) if axis not in kept]
            tile = tuple(size for axis, size in enumerate(tile, len(old) - len(tile)) if axis in kept)
            fits = max(lost, default=1) == 1 and len(tile) == min(len(new), 2)
        elif view.name == "tpu.memref_bitcast":
            rows, rest = divmod(tile[0] * view.ref.type.bits, view.result.type.bits)
            fits, tile = old == view.ref.type.shape and len(old) > 1 and not rest, (max(rows, 1), *tile[1:])
        else:
            whole_rows = len(tile) == 2 and len(new) > 1 and old[-2] % tile[0] == new[-2] % tile[0] == 0
            keeps = (whole_rows and old[-1] == new[-1]) or old[-2:] == new[-2:]
            keeps |= whole_rows and tile[0] == 1 and old[-1] % LANES == new[-1] % LANES == 0
            fits = keeps and len(new) > 1 and ref.is_dense and math.prod(old) == math.prod(new)
            ref = ref._replace(is_narrow=new[-1] <= LANES)
        if len(tile) != min(len(new), 2):
            tile = (LANES * 32 // view.result.type.register_bits,) if len(new) == 1 else SHORT
        return ref._replace(shape=new, tile=tile, flaw=ref.flaw or (None if fits else view))
