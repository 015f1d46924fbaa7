"""Layouts as attributes of ops, and the op that marks a change of layout."""

import functools
from collections.abc import Sequence

from jaxlib.mlir import ir

from smalti.framework import MissingPass, PassError
from smalti.layout import IN_LAYOUT, OUT_LAYOUT, RELAYOUT, VectorLayout
from smalti.targets import Target
from smalti_passes.vector_layout.graph import Graph, Op, Value, carried

_parse_layout = functools.lru_cache(1 << 10)(VectorLayout.parse)


def spelled(layouts: Sequence[VectorLayout | None]) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.StringAttr.get(str(layout or "none")) for layout in layouts])


def write_layouts(graph: Graph) -> None:
    attribute = functools.cache(spelled)
    for op in graph.vector_ops():
        attributes = op.ir.attributes
        if op.operands:
            attributes[IN_LAYOUT] = attribute(tuple(op.in_layouts))
        if op.results:
            attributes[OUT_LAYOUT] = attribute(tuple(value.layout for value in op.results))


def relayout(value: Value, layout: VectorLayout, user: Op) -> Op:
    """A new marker, which is in the IR just before `user`, but not yet in the graph."""
    layouts = {IN_LAYOUT: spelled([value.layout]), OUT_LAYOUT: spelled([layout])}
    point, location = ir.InsertionPoint(user.ir), user.ir.location
    native = ir.Operation.create(RELAYOUT, [value.ir.type], [value.ir], layouts, loc=location, ip=point).operation
    marker = Op(native, RELAYOUT, user.scope, user.order, [value], [], [], [value.layout], has_vectors=True)
    marker.results.append(Value(native.result, value.shape, value.element, user.scope, marker, [], layout))
    value.uses.append((marker, 0))
    return marker


def read_layouts(function: ir.Operation, chip: Target) -> Graph:
    graph = Graph(function)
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
    graph.chip = chip
    return graph


def _parse(op: Op, name: str, attribute: ir.Attribute, chip: Target) -> list[VectorLayout | None]:
    if not isinstance(attribute, ir.ArrayAttr) or not all(isinstance(entry, ir.StringAttr) for entry in attribute):
        raise PassError(op.ir, f"{name} must be a list of strings")
    try:
        texts = [entry.value for entry in attribute]
        return [None if text == "none" else _parse_layout(text, chip.sublanes, chip.lanes) for text in texts]
    except ValueError as error:
        raise PassError(op.ir, str(error)) from None


def _fits(value: Value, layout: VectorLayout | None) -> bool:
    if value.shape is None or layout is None:
        return value.shape is None and layout is None
    spreads_rows = layout.offsets[0] is None
    if len(value.shape) + len(layout.implicit) < 2 or (spreads_rows and layout.tiling != (layout.rows, layout.lanes)):
        return False
    return layout.bitwidth == value.bits or (value.element == "i1" and layout.bitwidth >= 8)
