"""Tracks the contents of the buffers whose scalars control a kernel."""

from collections.abc import Sequence

import numpy as np

from smalti_passes.cost_annotate.kernel.scalars import Scalar


class ScalarBuffer:
    """A buffer of scalars, with a mask of which are known. `origin` is where the kernel's block starts in it.

    In the methods, None for the indices means that they are unknown. A store there makes the whole buffer unknown.
    """

    def __init__(self, shape: Sequence[int], contents: np.ndarray | None = None, origin: Sequence[Scalar] = ()) -> None:
        self.known = np.full(shape, False) if contents is None else np.full(contents.shape, True)
        self.values = np.zeros(shape, object) if contents is None else _widened(contents)
        self.origin = list(origin) or [0] * len(shape)

    def _index(self, indices: list[Scalar]) -> tuple[Scalar, ...]:
        """Returns the index in the whole buffer, clamped: steps that skip an access are evaluated with the rest."""
        shifted = (index + start for index, start in zip(indices, self.origin, strict=True))
        return tuple(
            index.clip(0, size - 1) if isinstance(index, np.ndarray) else min(max(index, 0), size - 1)
            for index, size in zip(shifted, self.values.shape, strict=True)
        )

    def load(self, indices: list[Scalar] | None) -> Scalar:
        if indices is None or not self.values.size:
            return None
        index = self._index(indices)
        known = self.known[index]
        if isinstance(known, np.ndarray):
            values = self.values[index]
            return (np.array(values.tolist()) if values.dtype == object else values) if known.all() else None
        return self.values.item(index) if known else None

    def store(self, indices: list[Scalar] | None, value: Scalar) -> None:
        index = ... if indices is None else self._index(indices)
        self.known[index] = known = indices is not None and value is not None
        if known:
            self.values[index] = value

    def read(self, starts: list[Scalar] | None, shape: Sequence[int]) -> np.ndarray | None:
        """Returns a slice of the buffer, or None unless all of it is known."""
        box = self._box(starts, shape)
        return self.values[box] if box is not None and self.known[box].all() else None

    def copy(self, starts: list[Scalar] | None, shape: Sequence[int], values: np.ndarray | None) -> None:
        """Writes a slice of the buffer, as a DMA does."""
        box = self._box(starts, shape)
        is_known = box is not None and values is not None and values.size == self.known[box].size
        self.known[... if box is None else box] = is_known
        if is_known and box is not None and values is not None:
            self.values[box] = values.reshape(self.known[box].shape).tolist()

    def _box(self, starts: list[Scalar] | None, shape: Sequence[int]) -> tuple[slice, ...] | None:
        if starts is None or min(shape, default=0) < 0 or any(np.ndim(start) for start in (*starts, *self.origin)):
            return None
        return tuple(slice(start, start + size) for start, size in zip(self._index(starts), shape, strict=True))


def _widened(contents: np.ndarray) -> np.ndarray:
    """Returns the contents in 64 bits. MLIR's integers have no sign, and the evaluator holds them as signed."""
    if contents.dtype.kind == "u":
        contents = contents.view(f"i{contents.itemsize}")
    return contents.astype(np.int64 if contents.dtype.kind in "ib" else np.float64)
