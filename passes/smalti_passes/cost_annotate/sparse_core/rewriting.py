"""Rewrites a SparseCore's function into the forms that the evaluator follows. The result is only for reading.

A vector subcore cannot load a scalar from VMEM, so a kernel reads its bounds as `ref[...][0]`. That becomes a scalar
load, and the buffer becomes one in SMEM, whose contents the evaluator tracks. An indirect DMA becomes a plain one of
the same size.
"""

from jaxlib.mlir import ir

from smalti.framework import Builder
from smalti.mosaic import Graph, Trait, ops_with
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.ops import DMA
from smalti.mosaic.refs import VIEWS, buffer_of, dma_ends
from smalti_passes.cost_annotate.kernel.control_slice import ControlSlice

_INDIRECT_DMAS = ops_with(Trait.INDEXED, Trait.SEMAPHORE)
_STARTS, _RESHAPES = ops_with(Trait.DMA_START), ops_with(Trait.RESHAPE)
_LOADS = ops_with(Trait.LOAD, without=(Trait.INDEXED, Trait.STRIDED))


def own_end(dma: Op) -> Value:
    """Returns the end of an indirect DMA, or of its wait, that is in the subcore's VMEM."""
    return next(end for end in dma_ends(dma) if end.type.space == "vmem")


def make_followable(function: ir.Operation) -> dict[ir.Operation, int]:
    """Rewrites a function in place. Returns the `Op.order` of the op that each of its ops now stands for."""
    graph = Graph(function)
    origins = {op.ir: op.order for op in graph.ops}
    gathered = {buffer_of(own_end(op)).ir for op in graph.ops if op.name in _INDIRECT_DMAS}
    for op in graph.ops:
        if op.name in _INDIRECT_DMAS:
            origins[_as_plain_dma(op)] = origins.pop(op.ir)
            op.ir.erase()
    while True:  # The address of one table's entry may come from another table.
        extracts = (value.made_by("vector.extract") for value in ControlSlice(Graph(function)).values)
        loads = {
            op: load for op in extracts if op and (load := _load_of(op)) and buffer_of(load.ref).ir not in gathered
        }
        if not loads:
            return origins
        for extract, load in loads.items():
            scalar = _as_scalar_load(extract, load)
            origins[scalar.owner.operation] = origins.pop(extract.ir)
            extract.result.ir.replace_all_uses_with(scalar)
            extract.ir.erase()
            _move_to_smem(buffer_of(load.ref))


def _as_plain_dma(op: Op) -> ir.Operation:
    """Inserts a plain DMA or wait before an indirect one. Both its ends are the one that has the size of the copy."""
    end, semaphore = own_end(op).ir, next(value.ir for value in op.operands if value.type.is_semaphore)
    if op.name in _STARTS:
        name, operands, groups = DMA, [end, end, semaphore], [1, 0, 1, 1, 0, 0, 0]
    else:
        name, operands, groups = "tpu.wait_dma2", [semaphore, end, end], [1, 1, 1, 0, 0]
    sizes = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get(groups, op.ir.context)}
    return ir.Operation.create(name, [], operands, sizes, loc=op.ir.location, ip=ir.InsertionPoint(op.ir)).operation


def _load_of(extract: Op) -> Op | None:
    """Returns the load of one row from which a scalar is taken at a constant position, if it is that."""
    source = extract.operands[0].producer
    while source and source.name in _RESHAPES:
        source = source.operands[0].producer
    if not source or source.name not in _LOADS or len(extract.operands) > 1:
        return None
    shapes = source.result.type.shape, extract.operands[0].type.shape
    return source if all(size == 1 for shape in shapes for size in shape[:-1]) else None


def _as_scalar_load(extract: Op, load: Op) -> ir.Value:
    b = Builder(load.ir)
    *rows, column = (index.ir for index in load.indices)
    column = b("addi", column, b.constant(column.type, extract.integers("static_position")[-1]))
    return ir.Operation.create(
        "memref.load",
        [extract.result.ir.type],
        [load.ref.ir, *rows, column],
        loc=extract.ir.location,
        ip=ir.InsertionPoint(load.ir),
    ).result


def _move_to_smem(memref: Value) -> None:
    native = memref.ir.type
    smem = ir.Attribute.parse("#tpu.memory_space<smem>", native.context)
    memref.ir.set_type(ir.MemRefType.get(native.shape, native.element_type, memory_space=smem))
    for user, _ in memref.uses:
        if user.name in VIEWS:
            _move_to_smem(user.result)
