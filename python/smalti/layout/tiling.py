"""Describes how a buffer is cut into tiles, as the `#tpu.tiled` attribute of a memref does."""

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_SPELLING = re.compile(r"#tpu\.tiled<((?:\([0-9, ]+\))*),\s*\[([0-9?, ]*)\]>")


class Tiling(NamedTuple):
    """The tiles of a buffer.

    They lie one after another in memory, each row by row. Rows of a packed type share words, as in a vreg.

    Attributes:
        tile: Its rows and columns; or only its length, for a buffer of rank 1; or nothing, for semaphores.
        strides: For each dimension, how many tiles lie between one step and the next. None if that is dynamic.
    """

    tile: tuple[int, ...]
    strides: tuple[int | None, ...]

    @classmethod
    def of_operand(
        cls, shape: Sequence[int], bitwidth: int, sublanes: int = 8, lanes: int = 128, tall: bool = False
    ) -> "Tiling":
        """Returns the tiling in which XLA gives a kernel a buffer.

        A negative size is dynamic. For `tall`, see `Target.tall_operands`.
        """
        packing = 32 // bitwidth
        if len(shape) < 2:
            return cls.dense(shape, (lanes * packing,)[: len(shape)])
        rows = shape[-2] if shape[-2] > 0 else sublanes * packing
        if bitwidth <= (16 if tall else 8) and rows % (sublanes * packing) == 0:
            return cls.dense(shape, (sublanes * packing, lanes))
        return cls.dense(shape, (max(packing, min(sublanes, 1 << (rows - 1).bit_length())), lanes))

    @classmethod
    def dense(cls, shape: Sequence[int], tile: tuple[int, ...]) -> "Tiling":
        """Returns the tiling that has no gaps between its tiles."""
        counts = cls(tile, ()).tile_counts(shape)
        inner = (counts[axis + 1 :] for axis in range(len(shape)))
        return cls(tile, tuple(None if any(count <= 0 for count in rest) else math.prod(rest) for rest in inner))

    @classmethod
    @functools.lru_cache(1 << 10)
    def parse(cls, text: str) -> "Tiling | None":
        """Returns the tiling in the text of a memref type, if there is one."""
        found = _SPELLING.search(text)
        if not found:
            return None
        tile, strides = (part.replace(",", " ").split() for part in (found[1][1:].partition(")")[0], found[2]))
        return cls(tuple(map(int, tile)), tuple(None if word == "?" else int(word) for word in strides))

    def tile_counts(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns how many tiles cover each dimension."""
        steps = ((1,) * len(shape) + self.tile)[len(self.tile) :]
        return tuple(-(-size // step) for size, step in zip(shape, steps, strict=True))

    def spelled(self, bitwidth: int) -> str:
        """Returns the attribute's text, for elements of this width."""
        packing = 32 // bitwidth
        tiles = [self.tile] if self.tile else []
        if tiles and packing > 1:
            if len(self.tile) == 1:
                tiles.append((self.tile[0] // packing,))
            tiles.append((packing, 1))
        strides = ",".join("?" if stride is None else str(stride) for stride in self.strides)
        return f"#tpu.tiled<{''.join('(' + ','.join(map(str, tile)) + ')' for tile in tiles)},[{strides}]>"


def kept_axes(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """Returns the axes that a squeeze keeps, matching sizes from the last axis backwards."""
    kept: list[int] = []
    for axis in reversed(range(len(before))):
        if len(kept) < len(after) and before[axis] == after[-1 - len(kept)]:
            kept.insert(0, axis)
    return kept
