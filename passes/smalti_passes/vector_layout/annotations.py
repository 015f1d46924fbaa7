"""Reads and writes layouts as attributes of ops, and creates the op that marks a change of layout."""

import functools
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.framework import MissingPass, PassError, analysis
from smalti.layout import IN_LAYOUT, OUT_LAYOUT, RELAYOUT, VectorLayout
from smalti.mosaic.graph import Graph, Op, Value, carried
from smalti.targets import Target
from smalti_passes.vector_layout.accesses import Accesses

MAX_RANK = 16

_parse_layout = functools.lru_cache(1 << 10)(VectorLayout.parse)
_text = functools.lru_cache(1 << 10)(lambda layout: str(layout or "none"))


class LaidOut:
    """The analysis that the layout passes share: a function's graph, with its layouts and accesses for one chip."""

    def __init__(self, function: ir.Operation, chip: Target) -> None:
        self.graph = analysis(Graph, function)
        self.chip = chip
        self.accesses = Accesses(chip)
        self.is_solved = False
        """Whether the layouts come straight from the solver, and so need no checking."""
        _check_vectors(self.graph)

    def read(self) -> None:
        """Gives the graph the layouts that are in the IR, unless it has them."""
        if self.graph.laid_out_for != self.chip:
            self.clear()
            _read_layouts(self.graph, self.chip)
            self.graph.laid_out_for = self.chip

    def clear(self) -> None:
        """Takes all layouts out of the graph."""
        self.is_solved = False
        if not self.graph.laid_out_for:
            return
        for op in self.graph.vector_ops():
            op.in_layouts = []
            for value in (*op.operands, *op.results):
                value.layout = None


def _check_vectors(graph: Graph) -> None:
    if any(argument.shape is not None for argument in graph.body.arguments):
        raise PassError(graph.function, "a kernel's arguments are memrefs and scalars, not vectors")
    for kind in graph.types.values():
        if kind.is_vector and (reason := _unsupported(kind.ir)):
            raise PassError(next(op for op in graph.ops if any(one.type is kind for one in op.results)).ir, reason)


def _unsupported(vector: ir.VectorType) -> str | None:
    """Returns why vregs cannot hold a vector of this type, or None if they can."""
    element = vector.element_type
    if vector.scalable or vector.rank > MAX_RANK:
        return f"a vector needs a fixed shape of rank {MAX_RANK} or less, unlike {vector}"
    if not isinstance(element, ir.IntegerType | ir.FloatType) or element.width not in (1, 2, 4, 8, 16, 32):
        return f"a vreg cannot hold elements of type {element}"
    return None


def _as_attribute(layouts: Sequence[VectorLayout | None]) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.StringAttr.get(_text(layout)) for layout in layouts])


def write_layouts(graph: Graph) -> None:
    """Copies the graph's layouts to the attributes of its ops."""
    attribute = functools.cache(_as_attribute)
    for op in graph.vector_ops():
        attributes = op.ir.attributes
        if op.operands:
            attributes[IN_LAYOUT] = attribute(tuple(op.in_layouts))
        if op.results:
            attributes[OUT_LAYOUT] = attribute(tuple([value.layout for value in op.results]))


def relayout(value: Value, layout: VectorLayout, user: Op) -> Op:
    """Creates the op that marks a change of layout, just before `user`. It is in the IR, but not yet in the graph."""
    layouts = {IN_LAYOUT: _as_attribute([value.layout]), OUT_LAYOUT: _as_attribute([layout])}
    point = ir.InsertionPoint(user.ir)
    native = ir.Operation.create(
        RELAYOUT, [value.ir.type], [value.ir], layouts, loc=user.ir.location, ip=point
    ).operation
    marker = Op(native, RELAYOUT, user.scope, user.order, [value], [], [], [value.layout], has_vectors=True)
    marker.results.append(Value(native.result, value.type, value.shape, value.element, user.scope, marker, [], layout))
    value.uses.append((marker, 0))
    return marker


def _read_layouts(graph: Graph, chip: Target) -> None:
    """Copies the layouts from the attributes of ops to the graph, and checks them."""
    parsed: dict[ir.Attribute, list[VectorLayout | None]] = {}

    def read(op: Op, name: str, values: Sequence[Value]) -> list[VectorLayout | None]:
        if not values:
            return []
        try:
            attribute = op.ir.attributes[name]
        except KeyError:
            raise MissingPass(op.ir, "infer-vector-layout") from None
        if attribute not in parsed:
            parsed[attribute] = _parse(op, name, attribute, chip)
        layouts = parsed[attribute]
        if len(layouts) != len(values):
            raise PassError(op.ir, f"{name} has {len(layouts)} layouts for {len(values)} values")
        for value, layout in zip(values, layouts, strict=True):
            if not _fits(value, layout):
                raise PassError(op.ir, f"a value of type {value.ir.type} cannot have the layout {layout or 'none'}")
        return layouts

    for op in graph.vector_ops():
        op.in_layouts = read(op, IN_LAYOUT, op.operands)
        for value, layout in zip(op.results, read(op, OUT_LAYOUT, op.results), strict=True):
            value.layout = layout
    for op in graph.vector_ops():
        for carry in carried(op) if op.regions else ():
            user, position = carry.uses[0]
            for value in carry.values:
                value.layout = value.layout or user.in_layouts[position]


def _parse(op: Op, name: str, attribute: ir.Attribute, chip: Target) -> list[VectorLayout | None]:
    if not isinstance(attribute, ir.ArrayAttr) or not all(isinstance(entry, ir.StringAttr) for entry in attribute):
        raise PassError(op.ir, f"{name} must be a list of strings")
    try:
        texts = [entry.value for entry in attribute]
        return [None if text == "none" else _parse_layout(text, chip.sublanes, chip.lanes) for text in texts]
    except ValueError as error:
        raise PassError(op.ir, str(error)) from None


def _fits(value: Value, layout: VectorLayout | None) -> bool:
    """Returns whether the value can have this layout."""
    if value.shape is None or layout is None:
        return value.shape is None and layout is None
    spreads_rows = layout.offsets[0] is None
    if len(value.shape) + len(layout.implicit) < 2 or (spreads_rows and layout.tiling != (layout.rows, layout.lanes)):
        return False
    return layout.bitwidth == value.bits or (value.element == "i1" and layout.bitwidth >= 8)
