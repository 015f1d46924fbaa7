"""Builds any movement of words from ops on vectors of one vreg, for which Google's passes have nothing to decide.

The lowering's own rules and the mover's plans make them. Only a few ops differ, and the two ends: a
vector is cut into tiles by aligned slices, and put together by aligned concatenations, both of which are free.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from smalti.framework import PassError
from smalti.layout import VectorLayout
from smalti.mosaic.graph import Op, Value
from smalti.targets import Target
from smalti_passes.legalize_mosaic.forms import resized
from smalti_passes.portable.placing import LANES
from smalti_passes.vector_layout.annotations import LaidOut
from smalti_passes.vector_layout.bounds import Bounds
from smalti_passes.vector_layout.lowering import DEFAULT_BUDGET, Lowering
from smalti_passes.vector_layout.mover import Unmappable, View, VregArray, materialize
from smalti_passes.vector_layout.program import Node
from smalti_passes.vector_layout.rule import LAYOUT_RULES, Movement, rule_for, vectors
from smalti_passes.vector_layout.vregs import Vregs, element_of

_LONGEST_CHAIN = 8
_WORDS = "f32", "i32"


def _shape_of(vector: Node) -> list[int]:
    return [int(size) for size in vector.type.removeprefix("vector<").split("x")[:-1]]


def _vector(shape: Sequence[int], element: str) -> str:
    return f"vector<{''.join(f'{size}x' for size in shape)}{element}>"


class _Tiles(Vregs):
    """Emits ops on tiles in place of the lowering's ops on vregs."""

    def cast(self, vreg: Node, type_: str) -> Node:
        vreg = vreg.operands[0] if vreg.name == "arith.bitcast" else vreg
        return vreg if vreg.type == type_ else self.pure("arith.bitcast", type_, (vreg,))

    def rectangle(self, top: int, left: int, bottom: int, right: int) -> Node:
        height = self.chip.sublanes
        edges = ("sge", 0, top, 0), ("sge", 1, left, 0), ("slt", 0, bottom, height), ("slt", 1, right, LANES)
        tests = [self.compare(test, self.iota(axis), bound) for test, axis, bound, edge in edges if bound != edge]
        return functools.reduce(functools.partial(self.op, "arith.andi"), tests or [self.splat(self.mask, "true")])

    def diagonal(self, vreg: Node, lane: int) -> Node:
        return self.gather(vreg, self.arith("addi", self.iota(0), lane), 1)

    def rolled(self, grid: Sequence[Sequence[Node]], type_: str = "") -> Node:
        return self.joined([self.joined(row, 1) for row in grid], 0)

    def unrolled(self, vector: Node, type_: str, count: int) -> Sequence[Node]:
        return self.split(vector)

    def zeros(self, like: Node, axis: int, size: int) -> Node:
        element = element_of(like.type)
        return self.splat(_vector(resized(_shape_of(like), axis, size), element), "0.0" if element == "f32" else 0)

    def joined(self, parts: Sequence[Node], axis: int) -> Node:
        sizes = resized(_shape_of(parts[0]), axis, sum(_shape_of(part)[axis] for part in parts))
        type_, attributes = _vector(sizes, element_of(parts[0].type)), (("dimension", f"{axis % len(sizes)} : i32"),)
        return self.pure("tpu.concatenate", type_, tuple(parts), attributes) if len(parts) > 1 else parts[0]

    def cut(self, vector: Node, starts: Sequence[int], sizes: Sequence[int]) -> Node:
        if list(sizes) == _shape_of(vector):
            return vector
        attributes = ("offsets", str(list(starts))), ("sizes", str(list(sizes))), ("strides", str([1] * len(sizes)))
        return self.pure("vector.extract_strided_slice", _vector(sizes, element_of(vector.type)), (vector,), attributes)

    def reshaped(self, vector: Node, sizes: Sequence[int]) -> Node:
        type_ = _vector(sizes, element_of(vector.type))
        return vector if type_ == vector.type else self.pure("vector.shape_cast", type_, (vector,))

    def split(self, vector: Node) -> list[Node]:
        """Cuts a vector into whole tiles, in row-major order. It is first made plain, as in `forms.made_plain`."""
        *major, rows, columns = _shape_of(vector)
        height = self.chip.sublanes
        behind, tiles = self.joined([self.zeros(vector, -2, height), vector], -2), []
        corners = itertools.product(*map(range, major), range(0, rows, height), range(0, columns, LANES))
        for *batch, row, column in corners:
            sizes = min(rows - row, height), min(columns - column, LANES)
            tile = self.reshaped(self.cut(behind, [*batch, height + row, column], [*[1] * len(major), *sizes]), sizes)
            for axis, missing in (1, LANES - sizes[1]), (0, height - sizes[0]):
                tile = self.joined([tile, self.zeros(tile, axis, missing)], axis) if missing else tile
            tiles.append(tile)
        return tiles

    def assembled(self, tensor: VregArray) -> Node:
        """Concatenates a tensor's tiles into one vector."""
        grid, sizes = tensor.grid, tensor.shape[-2:]
        batches = grid.reshape(-1, *grid.shape[-2:]).tolist()
        blocks = [self.cut(self.rolled(rows), (0, 0), sizes) for rows in batches]
        stack = (
            self.joined([self.reshaped(block, (1, *sizes)) for block in blocks], 0) if len(blocks) > 1 else blocks[0]
        )
        return self.reshaped(stack, tensor.shape)


class _Views(dict[Value, View]):
    """Gives the view of each operand.

    It follows a chain of movements back, and cuts the vector at its start into tiles.
    """

    def __init__(self, tiling: "_Tiling") -> None:
        self.tiling = tiling
        self.depth = 0

    def __missing__(self, value: Value) -> View:
        op = value.producer
        if op is None or not (rule := _movement(op, self.tiling.chip)) or self.depth >= _LONGEST_CHAIN:
            return self.tiling.split(value)
        self.depth += 1
        view = rule.view(op, [self[operand] for operand in vectors(op.operands)])
        self.depth -= 1
        return view


class _Tiling(Lowering):
    """Runs the lowering's rules on tiles."""

    vregs: _Tiles

    def __init__(self, function: LaidOut) -> None:
        super().__init__(function)
        self.vregs = _Tiles(self.graph.body, self.chip, DEFAULT_BUDGET)
        self.bounds, self.views = Bounds(self.vregs), _Views(self)
        self.plain = VectorLayout.native(32, 2, self.chip.sublanes)
        self.tile_size = self.chip.sublanes * LANES

    def split(self, value: Value) -> View:
        size, shape = math.prod(value.shape), value.shape
        if len(shape) < 2:
            shape = (1, size) if size % self.tile_size else (size // LANES, LANES)
        self.vregs.reserve(4 * math.prod(self.plain.vreg_grid(shape)))
        tiles = self.vregs.split(self.vregs.reshaped(self.vregs.given(value), shape))
        return VregArray(shape, value.element, self.plain, tiles).view.reshape(value.shape)

    def assemble(self, value: Value) -> Node:
        """Builds a whole vector from its view. A long one of rank 1 is built in full tiles, as it lies in memory."""
        vregs, view, size = self.vregs, self.views[value], math.prod(value.shape)
        if len(value.shape) > 1:
            return vregs.assembled(materialize(vregs, view, self.plain))
        whole = size if size <= 2 * LANES else size + -size % self.tile_size
        view = view.reshape([size]).take(0, np.r_[:size, [-1] * (whole - size)].astype(int).tolist())
        matrix = view.reshape((1, size) if size <= 2 * LANES else (whole // LANES, LANES))
        flat = vregs.reshaped(vregs.assembled(materialize(vregs, matrix, self.plain)), [whole])
        return vregs.reshaped(vregs.cut(flat, [0], [size]), value.shape)


def _movement(op: Op, chip: Target) -> Movement | None:
    """Returns the op's layout rule, if the op only moves words from vectors to a vector."""
    if op.name not in LAYOUT_RULES or len(op.results) != 1 or not op.result.shape or op.result.element not in _WORDS:
        return None
    return rule if isinstance(rule := rule_for(op, chip), Movement) else None


def make_in_tiles(function: LaidOut, chosen: Collection[Op]) -> None:
    """Replaces these ops, and with them the movements that are all that their results are used for."""
    tiling, ops = _Tiling(function), set(chosen)
    for op in function.graph.vector_ops():
        if op in ops and all(_movement(user, function.chip) for user, _ in op.result.uses):
            ops.update(user for user, _ in op.result.uses)
    for op in sorted(ops, key=lambda op: op.order):
        op.in_layouts = [None if value.shape is None else tiling.native(value) for value in op.operands]
        op.result.layout = tiling.native(op.result)
        tiling.enter(op)
        try:
            rule_for(op, function.chip).lower(op, tiling)
            tiling.vregs.drop(op)
            if any(user not in ops for user, _ in op.result.uses):
                tiling.vregs.replace(op.result, tiling.assemble(op.result))
        except Unmappable as error:
            raise PassError(op.ir, str(error)) from None
    tiling.vregs.write(tiling.vregs.live_nodes())
