"""Rolls many vregs into one vector and back, which is how the matrix unit and the transpose unit take their tiles."""

import numpy as np

from smalti_passes.vector_layout.mover.replay import as_grid
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.vregs import Vregs


def padded(vregs: Vregs, grid: np.ndarray, down: int, across: int) -> np.ndarray:
    """Returns the grid with vregs of zeros added if needed, to make its last two sizes multiples of these."""
    *major, rows, columns = grid.shape
    shape = *major, rows + -rows % down, columns + -columns % across
    if shape == grid.shape:
        return grid
    result = np.empty(shape, object)
    result.fill(vregs.zero(grid.flat[0].type))
    result[..., :rows, :columns] = grid
    return result


def roll(vregs: Vregs, tile: np.ndarray, element: str) -> Node:
    """Returns one vector that is made of a 2-D grid of vregs."""
    rows = len(tile) * vregs.chip.sublanes * vregs.packing(tile[0, 0].type)
    type_ = f"vector<{rows}x{tile.shape[1] * vregs.chip.lanes}x{element}>"
    return vregs.rolled(tile.tolist(), type_)


def unroll(vregs: Vregs, rolled: Node, tile: np.ndarray, type_: str) -> None:
    """Fills `tile` with the vregs of a rolled vector, each of this type."""
    tile[...] = as_grid(vregs.unrolled(rolled, type_, tile.size), tile.shape)
