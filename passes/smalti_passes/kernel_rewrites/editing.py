"""Holds the edits to a kernel's IR that several rewrites need."""

from collections.abc import Iterable, Mapping, Sequence

from jaxlib.mlir import ir

from smalti.framework import Builder, walk
from smalti.framework.values import element_of, shape_of
from smalti.mosaic.graph import Op, Value
from smalti_passes.kernel_rewrites.called import BlockedRef, CalledKernel


def i32(b: Builder, number: int) -> ir.Value:
    return b.constant(ir.IntegerType.get_signless(32), number)


def resized(kind: ir.Type, shape: Sequence[int]) -> ir.Type:
    """Returns a vector's or a memref's type with another shape."""
    if isinstance(kind, ir.MemRefType):
        return ir.MemRefType.get(list(shape), kind.element_type, memory_space=kind.memory_space)
    return ir.VectorType.get(list(shape), element_of(kind))


def scaled(shape: Sequence[int], dimension: int, factor: int) -> list[int]:
    return [size * factor if at == dimension else size for at, size in enumerate(shape)]


def sliced(b: Builder, memref: ir.Value, starts: Mapping[int, ir.Value], shape: Sequence[int]) -> ir.Value:
    """Returns a view of this shape, which starts at `starts` in some dimensions and at 0 in the rest."""
    offsets = [starts[at] if at in starts else i32(b, 0) for at in range(len(shape))]
    segments = f"array<i32: 1, {len(shape)}, 0>"
    return b.op("tpu.memref_slice", resized(memref.type, shape), memref, *offsets, operandSegmentSizes=segments)


def entry(b: Builder, memref: ir.Value, indices: Sequence[ir.Value]) -> ir.Value:
    """Returns the view `memref.at[*indices]`."""
    shape = shape_of(memref)[len(indices) :]
    part = sliced(b, memref, dict(enumerate(indices)), [1] * len(indices) + shape)
    return b.op("tpu.memref_squeeze", resized(memref.type, shape), part)


def redirect(value: Value, new: ir.Value) -> None:
    """Gives `new` to the ops that used the value when its graph was read. Ops that were built since keep the old."""
    for user, position in value.uses:
        user.ir.operands[position] = new


def clone(ops: Iterable[Op], values: dict[ir.Value, ir.Value], before: ir.Operation) -> None:
    """Copies ops, with their operands replaced as `values` says. Adds the results of the copies to `values`."""
    for op in ops:
        copy = op.ir.clone(ip=ir.InsertionPoint(before)).operation
        for inner in walk(copy) if op.regions else [copy]:
            for position, operand in enumerate(inner.operands):
                if operand in values:
                    inner.operands[position] = values[operand]
        values.update(zip(op.ir.results, copy.results, strict=True))


def add_loop(b: Builder, *operands: ir.Value) -> ir.Block:
    """Builds an `scf.for` from its start, stop, step and initial values. Returns its body, which only yields those."""
    carried = [operand.type for operand in operands[3:]]
    block = _with_region(b, "scf.for", operands, carried, 1).regions[0].blocks.append(operands[0].type, *carried)
    _end(block, list(block.arguments)[1:], b.before.location)
    return block


def add_branch(b: Builder, condition: ir.Value) -> Builder:
    """Builds an `scf.if` without an else, and returns a builder for its body."""
    block = _with_region(b, "scf.if", [condition], [], 2).regions[0].blocks.append()
    return Builder(_end(block, [], b.before.location))


def add_scratch(called: CalledKernel, kind: ir.Type) -> ir.Value:
    """Adds a scratch argument to the kernel."""
    attributes = called.function.attributes
    count = attributes["scratch_operands"].value if "scratch_operands" in attributes else 0
    attributes["scratch_operands"] = ir.Attribute.parse(f"{count + 1} : i64")
    if "arg_attrs" in attributes:
        attributes["arg_attrs"] = ir.ArrayAttr.get([*attributes["arg_attrs"], ir.DictAttr.get({})])
    return called.graph.body.block.add_argument(kind, called.function.location)


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def set_grid(called: CalledKernel, grid: Sequence[int | None]) -> None:
    sizes = [ir.ShapedType.get_dynamic_size() if size is None else size for size in grid]
    called.function.attributes["iteration_bounds"] = ir.DenseI64ArrayAttr.get(sizes)


def set_block_shape(called: CalledKernel, ref: BlockedRef, shape: Sequence[int]) -> None:
    ref.argument.ir.set_type(resized(ref.argument.ir.type, shape))
    set_block_parameter(called, ref, "window_bounds", ir.DenseI64ArrayAttr.get(list(shape)))


def set_block_parameter(called: CalledKernel, ref: BlockedRef, name: str, value: ir.Attribute | None) -> None:
    """Sets one entry of the ref's `window_params`, or removes it."""
    params = list(called.function.attributes["window_params"])
    entries = {own.name: own.attr for own in params[ref.number]} | {name: value}
    params[ref.number] = ir.DictAttr.get({key: own for key, own in entries.items() if own is not None})
    called.function.attributes["window_params"] = ir.ArrayAttr.get(params)


def _with_region(
    b: Builder, name: str, operands: Sequence[ir.Value], results: list[ir.Type], regions: int
) -> ir.Operation:
    point = ir.InsertionPoint(b.before)
    return ir.Operation.create(
        name, results, list(operands), regions=regions, loc=b.before.location, ip=point
    ).operation


def _end(block: ir.Block, values: list[ir.Value], location: ir.Location) -> ir.Operation:
    return ir.Operation.create("scf.yield", [], values, loc=location, ip=ir.InsertionPoint(block)).operation
