"""Proves that a kernel's grid may be changed at all, and that the steps along an axis may change their order."""

import numpy as np

from smalti.mosaic import OPS, Trait, ops_with, ops_with_any
from smalti.mosaic.analysis import FirstUse, StepValues, first_use, writes
from smalti.mosaic.graph import Op, Value
from smalti_passes.kernel_rewrites.called import BlockedRef, CalledKernel, NotApplicable, users_of

_ORDERED = ops_with(Trait.SIDE_EFFECT, without=(Trait.STORE, Trait.HINT))
_SIGNALS = ops_with_any(Trait.SIGNAL, Trait.DMA_WAIT)


def check_grid_can_change(called: CalledKernel) -> None:
    """Raises NotApplicable if anything can tell when a block is copied, or which core runs a step."""
    check_copies_can_move(called)
    for ref in called.refs:
        if not ref.is_output and (output := called.alias_of(ref)) and not is_safe_alias(called, ref):
            reason = f"{ref.name} is aliased to {output.name}, and may be read after it is written"
            raise NotApplicable(called.function, reason)


def check_copies_can_move(called: CalledKernel) -> None:
    """Does the part of `check_grid_can_change` that is not about aliases."""
    function, arguments = called.function, called.graph.body.arguments
    if any(kind not in ("parallel", "arbitrary") for kind in called.kernel.semantics):
        raise NotApplicable(function, "its grid is a mesh of cores")
    if 0 in called.grid:
        raise NotApplicable(function, "its grid is empty")
    for op in called.graph.ops:
        if op.name == "tpu.core_id" or (op.name in _SIGNALS and (op.operand("device") or op.operand("core"))):
            raise NotApplicable(op.ir, "it works with other cores or devices, which may rely on its steps")
    for graph in called.index_maps:
        tables = (arguments[position] for position in called.kernel.prefetched if graph.body.arguments[position].uses)
        if not called.written.isdisjoint(tables):
            raise NotApplicable(function, "it changes a table that an index map reads")
    for ref in called.refs:
        if ref.axes and not ref.is_output and ref.argument in called.written:
            raise NotApplicable(function, f"it writes to {ref.name}, which keeps that only until its block changes")
        if ref.spec.is_revisited:
            raise NotApplicable(function, f"the blocks of {ref.name} are read back")
        if ref.is_output and ref.axes:
            _check_defined(called, ref)


def carried_scratch(called: CalledKernel, axis: int) -> list[Value]:
    """Proves that steps with different indices along an axis do not depend on each other, or raises NotApplicable.

    Returns the scratch buffers that carry values along the later axes, as a matmul's accumulator does.
    """
    for op in called.graph.ops:
        if op.name not in OPS or (op.name in _ORDERED and not _is_check(op)):
            raise NotApplicable(op.ir, f"'{op.name}' must keep its order")
    outputs = [ref for ref in called.refs if ref.is_output]
    for ref in outputs:
        if not _has_own_blocks(ref, axis):
            raise NotApplicable(called.function, f"steps along axis {axis} may share a block of {ref.name}")
    scratch, carried = called.scratch, []
    for buffer in called.graph.body.arguments:
        if buffer not in called.written or any(ref.argument is buffer for ref in outputs):
            continue
        if buffer not in scratch:
            raise NotApplicable(called.function, "it writes to an input, which later steps can read")
        if first_use(called.graph, buffer) is FirstUse.MAY_READ:
            if first_use(called.graph, buffer, range(axis + 1, len(called.grid))) is not FirstUse.OVERWRITES:
                reason = f"scratch {scratch.index(buffer)} may carry values along axis {axis}"
                raise NotApplicable(called.function, reason)
            carried.append(buffer)
    return carried


def is_independent(called: CalledKernel, axis: int) -> bool:
    """Returns whether `carried_scratch` has a proof for this axis."""
    try:
        carried_scratch(called, axis)
    except NotApplicable:
        return False
    return True


def _is_check(op: Op) -> bool:
    """Returns whether the op only stops a faulty kernel."""
    if op.name != "tpu.log":
        return op.name == "cf.assert"
    from smalti.executor.guards import Guard  # The executor is slow to import, and few kernels log.

    return Guard.parse(str(op["tag"])) is not None


def _has_own_blocks(ref: BlockedRef, axis: int) -> bool:
    """Returns whether steps with different indices along the axis are sure to have different blocks."""
    tables = (ref.steps[index] for index in ref.indices if axis in ref.steps.axes(index))
    return ref.spec.padding is None and any(one is not None and len(np.unique(one)) == one.size for one in tables)


def _check_defined(called: CalledKernel, output: BlockedRef) -> None:
    """Raises NotApplicable if an output is known to get what an earlier block left in its buffer."""
    if first_use(called.graph, output.argument) is FirstUse.OVERWRITES or output.visits is None:
        return
    arrivals = np.flatnonzero(np.diff(output.visits, prepend=output.visits[0] - 1))
    if len(arrivals) > len(np.unique(output.visits[arrivals])):
        reason = f"the grid comes back to a block of {output.name}, which is undefined by then"
        raise NotApplicable(called.function, reason)
    may_write = np.zeros([size or 0 for size in called.grid], bool)
    for op in users_of(output.argument):
        may_write |= bool(writes(op)) and _may_run(called, op)
    if not np.logical_or.reduceat(may_write.ravel(), arrivals).all():
        raise NotApplicable(called.function, f"it leaves a block of {output.name} unwritten")


def _may_run(called: CalledKernel, op: Op) -> np.ndarray:
    """Returns a table that is False for the steps in which a branch is sure to skip the op."""
    steps, table = StepValues.of(called.graph), np.ones((), bool)
    for scope in op.scope.visible:
        if scope.owner and scope.owner.name == "scf.if" and (condition := steps[scope.owner.operands[0]]) is not None:
            table = table & (condition == (scope is scope.owner.regions[0]))
    return table


def is_safe_alias(called: CalledKernel, source: BlockedRef) -> bool:
    """Returns whether what the kernel reads from an input does not depend on when blocks are copied.

    With an aliased output, both must have the same blocks, and the grid must never come back to one that it has left.
    """
    output = called.alias_of(source)
    if not output or not users_of(source.argument) or not (source.is_copied or output.is_copied):
        return True
    if not (source.is_copied and output.is_copied) or (source.shape, source.spec.padding) != (
        output.shape,
        output.spec.padding,
    ):
        return False
    if len(source.indices) != len(output.indices):
        return False
    for own, other in zip(source.indices, output.indices, strict=True):
        first, second = source.steps[own], output.steps[other]
        if first is None or second is None or not np.array_equal(first, second):
            return False
    outer = (axis for axis in range(max(output.axes, default=-1) + 1) if called.grid[axis] != 1)
    return all(_has_own_blocks(output, axis) for axis in outer)
