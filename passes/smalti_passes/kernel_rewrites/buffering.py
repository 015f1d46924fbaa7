"""Overlaps copies with work: gives blocks a second buffer, and starts a loop's DMAs one iteration ahead."""

from typing import NamedTuple

from jaxlib.mlir import ir

from smalti.framework import Builder
from smalti.mosaic import Trait, ops_with, ops_with_any
from smalti.mosaic.analysis import Dmas, EqualValues, Ranges, reads, writes
from smalti.mosaic.graph import Op, Value
from smalti.mosaic.refs import accessed_shape, address, buffer_of, dma_ends, extents
from smalti.mosaic.types import DYNAMIC
from smalti_passes.kernel_rewrites.called import ACCESSES, CalledKernel, NotApplicable, Rewrite, listed, users_of
from smalti_passes.kernel_rewrites.editing import (
    add_branch,
    add_scratch,
    clone,
    entry,
    i32,
    redirect,
    resized,
    set_block_parameter,
)

_PURE = ops_with_any(Trait.ELEMENTWISE, Trait.INDEX_CAST, Trait.GENERATOR, Trait.VIEW, Trait.QUERY)
_SCALAR_LOADS = ops_with(Trait.LOAD, Trait.SCALAR_ACCESS)
_SEMAPHORE_OPS = ops_with(Trait.SEMAPHORE)
_REGIONS = ops_with(Trait.CONTROL_FLOW, without=(Trait.LOOP, Trait.BRANCH))
_STRIDED = ops_with_any(Trait.STRIDED, Trait.BY_SUBLANES)


def add_second_buffers(original: CalledKernel) -> Rewrite:
    """Double buffers each block that moves and has one buffer, unless the kernel could tell."""
    single = [ref for ref in original.refs if ref.spec.is_synchronous and ref.axes]
    if not single:
        raise NotApplicable(original.function, "no block that moves has a single buffer")
    tables = (original.graph.body.arguments[position] for position in original.kernel.prefetched)
    if not original.written.isdisjoint(tables):
        raise NotApplicable(original.function, "it changes a table that an index map may read")
    chosen = [
        ref
        for ref in single
        if not (ref.spec.is_revisited or original.alias_of(ref))
        and all(op.name in ACCESSES for op in users_of(ref.argument))
    ]
    if not chosen:
        raise NotApplicable(original.function, f"{single[0].name} is aliased, read back, or used by a DMA")
    called = original.copy()
    for ref in chosen:
        set_block_parameter(called, ref, "pipeline_mode", None)
    names = listed([ref.name for ref in chosen])
    recipe = f"remove pipeline_mode=pl.Buffered(1) from the BlockSpec of {names}"
    return Rewrite(called.edited(), f"gave {names} a second buffer", recipe, original.function.location)


class _Repetition(NamedTuple):
    """A loop, or else the innermost axis of the grid, whose steps are then its iterations."""

    loop: Op | None
    counter: Value
    ops: set[Op]


class _Fetch(NamedTuple):
    """A DMA from HBM that each iteration starts and waits for. `recipe` has the ops that compute its ends."""

    repetition: _Repetition
    dma: Op
    wait: Op
    recipe: list[Op]


def awaited_fetches(called: CalledKernel) -> list[Op]:
    """Returns the DMAs from HBM that are waited for in their own block."""
    ends = {dma: dma_ends(dma) for dma in Dmas.of(called.graph).waits}
    return [dma for dma, (source, target) in ends.items() if source.type.in_hbm and not target.type.in_hbm]


def prefetch(original: CalledKernel) -> Rewrite:
    """Starts each DMA from HBM one loop iteration or grid step ahead, into a second buffer, where that is safe."""
    called = original.copy()
    fetches, obstacles = [], []
    for dma in awaited_fetches(called):
        try:
            fetches.append(_analyze(called, dma))
        except NotApplicable as obstacle:
            obstacles.append(obstacle)
    if not fetches:
        raise obstacles[0] if obstacles else NotApplicable(called.function, "it waits for no DMA where it starts it")
    for fetch in fetches:
        _start_ahead(called, fetch)
    which = "a DMA" if len(fetches) == 1 else f"{len(fetches)} DMAs"
    recipe = (
        "give the target and the semaphore two slots; start the first copy before the loop, and in iteration i start "
        "copy i + 1 into the other slot before waiting for copy i"
    )
    return Rewrite(called.edited(), f"started {which} one iteration ahead", recipe, fetches[0].wait.ir.location)


def _analyze(called: CalledKernel, dma: Op) -> _Fetch:
    """Proves that a DMA may start one iteration earlier, or raises NotApplicable."""
    dmas = Dmas.of(called.graph)
    repetition = _repetition(called, dma)
    for op in called.graph.ops:
        if op.name in _SEMAPHORE_OPS and op not in dmas.waits and op not in dmas.starts:
            raise NotApplicable(op.ir, "other copies or devices may be at work meanwhile")
    source, _ = dma_ends(dma)
    own = next((ref for ref in called.refs if ref.argument is buffer_of(source)), None)
    same_array = [ref for ref in (own, own and called.alias_of(own)) if ref]
    if not own or any(ref.argument in called.written or ref.is_copied for ref in same_array):
        raise NotApplicable(dma.ir, "the kernel may change the DMA's source")
    _check_target(called, repetition.ops, dma)
    return _Fetch(repetition, dma, dmas.waits[dma], _recipe(called, repetition, dma))


def _repetition(called: CalledKernel, dma: Op) -> _Repetition:
    """Returns the loop or the axis in each of whose iterations the DMA starts."""
    loop = dma.scope.owner
    while loop and loop.name in _REGIONS:
        loop = loop.scope.owner
    if loop and loop.name == "scf.for" and not loop.has("unsignedCmp") and loop.operands[0].element == "i32":
        return _Repetition(loop, loop.regions[0].arguments[0], set(loop.regions[0].walk()))
    axis = max((axis for axis, size in enumerate(called.grid) if size != 1), default=None)
    if loop or axis is None or not called.grid[axis] or called.kernel.semantics[axis] != "arbitrary":
        where = "in every iteration of a counted loop, or in every step of a static axis that is not parallel"
        raise NotApplicable(dma.ir, f"the DMA does not start {where}")
    return _Repetition(None, called.graph.body.arguments[axis], set(called.graph.ops))


def _check_target(called: CalledKernel, inside: set[Op], dma: Op) -> None:
    """Raises NotApplicable unless all that the kernel reads from the target's buffer is what this DMA just fetched."""
    target, wait = dma_ends(dma)[1], Dmas.of(called.graph).waits[dma]
    buffer = buffer_of(target)
    is_own = buffer in called.scratch or (buffer.made_by("memref.alloca") and buffer.producer not in inside)
    if not is_own or DYNAMIC in target.type.shape or any(user not in inside for user, _ in buffer.uses):
        raise NotApplicable(dma.ir, "the DMA's target is not scratch of a fixed size that only its loop uses")
    for op in users_of(buffer):
        if op in (dma, wait):
            continue
        own_reads = [ref for ref in reads(op) if buffer_of(ref) is buffer]
        is_access = own_reads or any(buffer_of(ref) is buffer for ref in writes(op, nested=False))
        if not is_access or op.order < wait.order or not all(_is_inside(called, op, ref, target) for ref in own_reads):
            raise NotApplicable(op.ir, "this may use what an earlier iteration left in the DMA's target")


def _is_inside(called: CalledKernel, reader: Op, ref: Value, target: Value) -> bool:
    """Returns whether an op reads only the target: in each dimension, that is whole or they have the same range."""
    is_access = reader.name in ACCESSES
    starts, own_starts = address(target), address(ref, reader.indices if is_access else ())
    if starts is None or own_starts is None or reader.name in _STRIDED:
        return target is buffer_of(target)
    equal, ranges = EqualValues.of(called.graph), Ranges.of(called.graph)

    def terms(values: list[Value]) -> list[Value]:
        plain = (cast.operands[0] if (cast := one.made_by("arith.index_cast")) else one for one in values)
        return [equal[one] for one in plain if ranges[one].constant != 0]

    sizes = extents(ref, accessed_shape(reader) if is_access else None)
    axes = zip(buffer_of(target).type.shape, extents(target), starts, sizes, own_starts, strict=True)
    return all(
        size == whole or (0 < own <= size and terms(start) == terms(own_start))
        for whole, size, start, own, own_start in axes
    )


def _recipe(called: CalledKernel, repetition: _Repetition, dma: Op) -> list[Op]:
    """Returns an iteration's ops that compute a DMA's ends. Raises NotApplicable if they need its other work."""
    loop, counter, inside = repetition
    changing = called.written | {ref.argument for ref in called.refs if ref.axes and not loop}
    needed, pending = set[Op](), list(dma_ends(dma))
    while pending:
        value = pending.pop()
        op, owner = value.producer, value.scope.owner
        is_outside = op not in inside if op else owner is None or (owner is not loop and owner not in inside)
        if value is counter or is_outside or op in needed:
            continue
        reads_table = op and op.name in _SCALAR_LOADS and buffer_of(op.ref) not in changing
        if op is None or not (op.name in _PURE or op.name == "tpu.assume_multiple" or reads_table):
            raise NotApplicable((op or dma).ir, "the next DMA's address may depend on the work of this iteration")
        needed.add(op)
        pending += op.operands
    return sorted(needed, key=lambda op: op.order)


def _start_ahead(called: CalledKernel, fetch: _Fetch) -> None:
    (loop, index, _), dma, wait, recipe = fetch
    counter, buffer = index.ir, buffer_of(dma_ends(dma)[1])
    b = Builder(index.scope.block.operations[0].operation)
    if loop:
        start, stop, step = loop.ir.operands[:3]
    else:
        start, stop, step = (i32(b, bound) for bound in (0, called.grid[index.position] or 0, 1))
    buffer.ir.set_type(resized(buffer.ir.type, [2, *buffer.type.shape]))
    semaphore = dma.operand("target_semaphore")
    assert semaphore
    semaphores = add_scratch(called, resized(semaphore.ir.type, [2]))

    def start_copy(b: Builder, iteration: ir.Value, slot: ir.Value) -> None:
        b = add_branch(b, b.compare("slt", iteration, stop))
        values = {counter: iteration, buffer.ir: entry(b, buffer.ir, [slot])}
        clone(recipe, values, b.before)
        clone([dma], values | {semaphore.ir: entry(b, semaphores, [slot])}, b.before)

    before = Builder(loop.ir) if loop else add_branch(b, b.compare("eq", counter, start))
    start_copy(before, start, i32(before, 0))
    slot = b("andi", b("divsi", b("subi", counter, start), step), 1)
    start_copy(b, b("addi", counter, step), b("subi", 1, slot))
    redirect(buffer, entry(b, buffer.ir, [slot]))
    position = next(at for at, operand in enumerate(wait.operands) if operand.type.is_semaphore)
    wait.ir.operands[position] = entry(b, semaphores, [slot])
    dma.ir.erase()
