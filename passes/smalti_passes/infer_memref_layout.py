"""Gives every memref its tiling, which is the one that XLA hands the buffer over in.

With p elements to a word, and s sublanes:

    rank 1                                                                  128 * p elements
    8 bits or fewer (or 16, on some chips), with a multiple of s * p rows   (s * p, 128)
    packed scratch with a multiple of s * p rows, used only at fixed rows   (s * p, 128): one load fills a vreg
    any other                                                               (a power of two from p to s, 128)

A 32-bit buffer that is one tile wide and takes part in a DMA is recast to tiles of one row, so that a DMA can start
anywhere. A DMA is rejected if it splits tiles, if its run-time offset is not known to be aligned, or if no tiling
describes its ref. The option `any-dmas` accepts those, for the executor and the cost model.
"""

import functools
import math
from collections.abc import Iterator

from jaxlib.mlir import ir

from smalti.framework import PassError, TargetPass, check_kernel, walk
from smalti.layout import Tiling, kept_axes
from smalti.mosaic import OPS, Trait, ops_with, ops_with_any
from smalti.mosaic.analysis import congruence
from smalti.mosaic.forms import reinterpret_cast_segments
from smalti.mosaic.graph import Graph, type_of
from smalti.mosaic.ops import DMA, ERASE_LAYOUT

_ALLOCATIONS = ops_with(Trait.ALLOCATION)
_RETILING = ops_with(Trait.RETILES)
_SAME_INDICES = ops_with(Trait.SAME_INDICES)
_VIEWS = ops_with(Trait.VIEW, without=(Trait.RETILES,))
_ACCESSES = ops_with_any(Trait.LOAD, Trait.STORE, without=(Trait.SCALAR_ACCESS, Trait.STRIDED, Trait.BY_SUBLANES))
_PASSING_ON = ops_with_any(Trait.CONTROL_FLOW, Trait.TERMINATOR)
_PASSED_THROUGH = "llo.passthrough_operand"
_IN_ANY_SPACE = "llo.unspecified_memory_space"
_ANY = "#tpu.memory_space<any>"
_of_operand = functools.lru_cache(1 << 8)(Tiling.of_operand)
_spelled = functools.lru_cache(1 << 8)(Tiling.spelled)


class InferMemrefLayout(TargetPass):
    """Tiles each buffer as XLA does, or scratch as suits its use, and carries that through views."""

    name = "infer-memref-layout"
    anchor = "func.func"

    any_dmas: bool = False
    """Also accepts DMAs that split tiles, or whose refs keep no tiling. Only the executor can do those."""

    def run(self, op: ir.Operation) -> None:
        if not len(op.regions[0].blocks):
            return
        counts = check_kernel(op)
        block = op.regions[0].blocks[0]
        names = {*_ALLOCATIONS, *_RETILING, DMA}
        notable = [inner for inner in walk(op) if inner.name in names]
        allocations = [inner for inner in notable if inner.name != DMA]
        dmas = [] if self.any_dmas else [inner for inner in notable if inner.name == DMA]
        if dmas:
            self.check_dmas(self.analysis(Graph, op))
        kinds = block.arguments.types
        if buffers := {at: str(kind) for at, kind in enumerate(kinds) if isinstance(kind, ir.MemRefType)}:
            _mark_operands(op, [_marks(buffers.get(at, "")) for at in range(len(kinds))])
            for at in buffers:
                self.tile(block.arguments[at], at >= counts.windows.stop, ir.InsertionPoint.at_block_begin(block))
            results = op.attributes["function_type"].value.results
            op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(block.arguments.types, results))
        for allocation in allocations:
            for result in allocation.results:
                if isinstance(result.type, ir.MemRefType):
                    self.tile(result, allocation.name == "memref.alloca", ir.InsertionPoint.after(allocation))
        for dma in dmas:
            refs = (value.type for value in dma.operands if isinstance(value.type, ir.MemRefType))
            if any("#tpu.tiled" not in str(kind) and "semaphore" not in str(kind) for kind in refs):
                advice = "keep the dimension with pl.ds(index, 1), or leave the layouts to Google's passes"
                raise PassError(
                    dma, f"no tiling describes this view of a ref, so a DMA would lose its strides; {advice}"
                )

    def check_dmas(self, graph: Graph) -> None:
        """Rejects the DMAs that split tiles, or that may start within one."""
        from smalti_passes.portable.buffers import Buffers  # Most kernels have no use for these.
        from smalti_passes.portable.subset import LIMITS, Outside

        buffers = Buffers.of_xla(self.chip, lambda start, tile: math.gcd(*congruence(start)) % tile == 0)
        for dma in (op for op in graph.ops if op.name == DMA):
            try:
                buffers.check_dma(dma)
            except Outside as outside:
                limit = LIMITS[outside.limit]
                raise PassError(dma.ir, f"{limit.reason} ({outside.detail}); {limit.advice}") from None

    def tile(self, buffer: ir.Value, is_scratch: bool, point: ir.InsertionPoint) -> None:
        """Gives a buffer and its views their tiling. A cast, if one is needed, goes at `point`."""
        described, chip = type_of(buffer), self.chip
        if described.tiling is not None:
            return _carry(buffer, described.tiling)
        kind, shape = described.ir, described.shape
        if kind.layout != ir.MemRefType.get(kind.shape, kind.element_type).layout:
            raise PassError(buffer, f"a buffer's layout must be #tpu.tiled or absent, unlike that of {kind}")
        if 0 in shape or (bits := _bits(kind)) not in (2, 4, 8, 16, 32):
            raise PassError(buffer, f"a buffer cannot be empty, and its elements take 2 to 32 bits, unlike {kind}")
        space = kind.memory_space
        if space is not None and "#tpu.memory_space" not in described.text:
            raise PassError(buffer, f"a buffer's memory space must be a #tpu.memory_space or absent, unlike {space}")
        if space is None or _ANY in described.text:
            space = ir.Attribute.parse(f"#tpu.memory_space<{'hbm' if space else described.space}>")
        users = list(_users(buffer))
        rows = chip.sublanes * 32 // bits
        if described.is_semaphore:
            tiling = Tiling.dense(shape, ())
        else:
            tiling = _of_operand(shape, bits, chip.sublanes, chip.lanes, chip.tall_operands)
        # Whole vregs load at once, but DMAs and reshapes rely on XLA's tiles, and a run-time row on short ones.
        if is_scratch and bits < 32 and len(shape) > 1 and shape[-2] % rows == 0 and all(map(_has_fixed_rows, users)):
            tiling = Tiling.dense(shape, (rows, chip.lanes))
        buffer.set_type(_tiled(kind, tiling, space))
        # A DMA moves whole tiles. One tile wide, the same words are also tiles of one row, of which it can move any.
        copied = any("dma" in user.name for user in users)
        if copied and bits == 32 and len(tiling.tile) == 2 and tiling.tile[0] > 1 and 0 < shape[-1] <= chip.lanes:
            strides = *(stride and stride * tiling.tile[0] for stride in tiling.strides[:-2]), 1, 1
            tiling = Tiling((1, chip.lanes), strides)
            result = _tiled(kind, tiling, buffer.type.memory_space)
            attributes = {"operandSegmentSizes": ir.Attribute.parse(reinterpret_cast_segments())}
            cast = ir.Operation.create(
                "tpu.reinterpret_cast", [result], [buffer], attributes, loc=buffer.location, ip=point
            )
            buffer.replace_all_uses_except(cast.result, cast)
            buffer = cast.result
        _carry(buffer, tiling)


def _mark_operands(function: ir.Operation, marks: list[list[str]]) -> None:
    """Adds these attributes to the function's arguments."""
    if any(marks):
        old = function.attributes.get("arg_attrs", [()] * len(marks))
        new = [
            {named.name: named.attr for named in own} | dict.fromkeys(added, ir.UnitAttr.get())
            for own, added in zip(old, marks, strict=True)
        ]
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in new])


def _marks(kind: str) -> list[str]:
    """Returns the attributes that an argument of this type needs.

    XLA hands over semaphores, and what is in no particular memory, with no copy. The latter counts as HBM.
    """
    if "#tpu.tiled" in kind:
        return []
    if _ANY in kind:
        return [_PASSED_THROUGH, _IN_ANY_SPACE]
    return [_PASSED_THROUGH] if "semaphore" in kind else []


def _is_tiled_view(name: str) -> bool:
    return name in _VIEWS and name != ERASE_LAYOUT


def _bits(kind: ir.MemRefType) -> int:
    element = kind.element_type
    if isinstance(element, ir.IntegerType | ir.FloatType):
        return element.width
    return 32 if "semaphore" in str(element) else 1


def _tiled(kind: ir.MemRefType, tiling: Tiling | None, space: ir.Attribute) -> ir.Type:
    layout = tiling and ir.Attribute.parse(_spelled(tiling, _bits(kind)))
    return ir.MemRefType.get(kind.shape, kind.element_type, layout, space)


def _users(memref: ir.Value) -> Iterator[ir.Operation]:
    """Yields the ops that use a memref, directly or through views."""
    for use in memref.uses:
        user = use.owner.operation
        yield user
        if _is_tiled_view(user.name):
            yield from _users(user.result)


def _has_fixed_rows(user: ir.Operation) -> bool:
    """Returns whether a buffer's user works with taller tiles: it is no DMA, and starts at a constant row."""
    if user.name == "tpu.memref_squeeze":
        return bool(user.result.type.shape[-2:] == user.operands[0].type.shape[-2:])
    if user.name not in _ACCESSES and user.name != "tpu.memref_slice":
        return False
    first = OPS[user.name].ref
    row = user.operands[first + user.operands[first].type.rank - 1].owner
    return not isinstance(row, ir.Block) and row.name == "arith.constant"


def _carry(memref: ir.Value, tiling: Tiling | None) -> None:
    """Gives the views of a memref their tilings.

    A view that no tiling describes goes on without one. Loads and stores look through it all the same.
    """
    space, plain = memref.type.memory_space, None
    for user, position in [(use.owner.operation, use.operand_number) for use in memref.uses]:
        name = user.name
        if _is_tiled_view(name) and position == 0:
            kind = user.result.type
            own = tiling and _viewed(user, tiling)
            own_space = kind.memory_space if name == "memref.memory_space_cast" else space
            user.result.set_type(_tiled(kind, own, own_space))
            if tiling and not (own and _verifies(user)):
                own = None
                _erase_layout(user, position, memref, _tiled(memref.type, None, space))
                user.result.set_type(_tiled(kind, None, own_space))
            _carry(user.result, own)
        elif name in _ACCESSES and name.startswith("vector.") and tiling:  # That dialect knows no tiled memrefs.
            plain = plain or _tiled(memref.type, None, space)
            _erase_layout(user, position, memref, plain)
        elif name in _PASSING_ON or name.startswith(("scf.", "func.")) or name == "arith.select":
            raise PassError(user, "a ref cannot be passed on or chosen at run time; index one larger ref instead")


def _viewed(view: ir.Operation, tiling: Tiling) -> Tiling | None:
    """Returns the tiling of a view's result, given its operand's, or None if no tiling describes it."""
    before, after, tile = view.operands[0].type, view.result.type, tiling.tile
    if view.name in _SAME_INDICES or view.name == "tpu.memref_slice":
        return tiling
    if view.name == "tpu.memref_squeeze":
        kept = kept_axes(before.shape, after.shape)
        first = before.rank - len(tile)
        if len(tile) > 1 and any(size > 1 and axis not in kept for axis, size in enumerate(tile, first)):
            return None
        tile = tuple(size for axis, size in enumerate(tile, first) if axis in kept)
        return Tiling(tile, tuple(tiling.strides[axis] for axis in kept))
    if view.name == "tpu.memref_bitcast":
        rows, rest = divmod(tile[0] * _bits(before), _bits(after)) if tile else (0, 1)
        return None if rest else tiling._replace(tile=(rows, *tile[1:]))
    same_order = tiling == Tiling.dense(before.shape, tile) and len(tile) <= after.rank
    whole_tiles = len(tile) == 2 and all(shape[-2] % tile[0] == 0 for shape in (before.shape, after.shape) if shape[1:])
    keeps_tiles = before.shape[-len(tile) :] == after.shape[-len(tile) :] or not tile
    keeps_rows = whole_tiles and (
        before.shape[-1:] == after.shape[-1:] or (tile[0] == 1 and _fills_lanes(view, tile[1]))
    )
    return Tiling.dense(after.shape, tile) if same_order and (keeps_tiles or keeps_rows) else None


def _fills_lanes(view: ir.Operation, lanes: int) -> bool:
    return all(value.type.shape[-1] % lanes == 0 for value in (view.operands[0], view.result))


def _verifies(op: ir.Operation) -> bool:
    try:
        return bool(op.verify())
    except ir.MLIRError:
        return False


def _erase_layout(user: ir.Operation, position: int, memref: ir.Value, plain: ir.Type) -> None:
    """Makes one operand of `user` the memref without its tiling."""
    point = ir.InsertionPoint(user)
    user.operands[position] = ir.Operation.create(ERASE_LAYOUT, [plain], [memref], loc=user.location, ip=point).result
