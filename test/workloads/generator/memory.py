"""Steps on refs: loads and stores through slices and views, SMEM, scoped allocations and DMA."""

import math

from workloads.generator.building import kind, need, vregs
from workloads.generator.programs import Output, Scratch
from workloads.generator.reference import bits

# The margins that a slice may leave before and after it: in lanes, in rows, and along other axes.
_MARGINS = ([0, 0, 0, 1, 5, 64, 128, 130], [0, 0, 3, 128]), ([0, 0, 1, 2, 3, 8, 13], [0, 0, 1, 8]), ([0, 0, 1], [0, 1])


def _random_slice(g, shape, *, strides=False, dynamic=False):
    """Returns the shape of a ref, and an index that picks a slice of `shape` from it."""
    sizes = list(shape)
    if not shape or (len(shape) < 5 and g.chance(0.3)):
        for _ in range(1 if shape else g.randint(1, 2)):
            sizes.insert(g.randint(0, len(sizes)), None)
    whole, items = [], []
    for axis, size in enumerate(sizes):
        starts, ends = _MARGINS[min(len(sizes) - 1 - axis, 2)]
        start, slack = g.choice(starts), g.choice(ends)
        stride = g.choice([1, 2, 2, 3, 4]) if strides and size else 1
        end = start + ((size or 1) - 1) * stride + 1
        whole.append(end + slack)
        if dynamic and g.chance(0.6):
            first = g.scalar(start, slack)
            items.append(first if size is None else f"pl.ds({first}, {size}{f', {stride}' * (stride > 1)})")
        else:
            items.append(str(start) if size is None else f"{start}:{end}{f':{stride}' * (stride > 1)}")
    need(vregs(whole) <= g.max_vregs)
    return tuple(whole), ", ".join(items)


def _combined(g, x, expression):
    """Makes a load part of the chain of steps."""
    return f"{x} {'^' if x.dtype[0] in 'ium' else '-'} {expression}" if g.chance(0.6) else expression


def _in_memory(g, dtype, shape, lines, space="vmem"):
    """Wraps `lines`, which use `ref`, so that it is scratch, an output or a scoped allocation."""
    way = g.choice(["scratch", "scratch", "scoped", "output" if not g.depth else "scratch"])
    if way == "scoped":
        body, ref = g.name("b"), g.name("s")
        inside = [f"    {line.replace('ref', ref).replace('result =', 'return')}" for line in lines]
        allocation = f"pltpu.{space.upper()}({shape}, {dtype})"
        return [f"def {body}({ref}):", *inside, f"result = pl.run_scoped({body}, {allocation})"]
    ref = g.declare((Output if way == "output" else Scratch)(dtype, shape, space))
    return [line.replace("ref", ref) for line in lines]


def _load(g, x, **options):
    whole, index = _random_slice(g, x.shape, **options)
    return _combined(g, x, f"{g.input(x.dtype, whole)}[{index}]")


def _store(g, x, **options):
    whole, index = _random_slice(g, x.shape, **options)
    lines = [f"ref[...] = {g.operand(x.dtype, whole)}", f"ref[{index}] = {x}", "result = ref[...]"]
    return _in_memory(g, x.dtype, whole, lines)


@kind(2)
def load(g, x):
    return _load(g, x)


@kind(2)
def store(g, x):
    return _store(g, x)


@kind(2)
def strided_load(g, x):
    return _load(g, x, strides=True)


@kind(2)
def strided_store(g, x):
    return _store(g, x, strides=True)


@kind(3)
def dynamic_load(g, x):
    return _load(g, x, dynamic=True, strides=g.chance(0.15))


@kind(3)
def dynamic_store(g, x):
    return _store(g, x, dynamic=True, strides=g.chance(0.15))


@kind(1)
def masked_load(g, x):
    need(x.rank)
    (whole, index), mask = _random_slice(g, x.shape, dynamic=g.chance(0.3)), g.operand("mask", x.shape)
    return f"jnp.where({mask}, pltpu.load({g.input(x.dtype, whole)}.at[{index}], mask={mask}), {x})"


@kind(2)
def masked_store(g, x):
    need(x.rank)
    whole, index = _random_slice(g, x.shape, dynamic=g.chance(0.3), strides=g.chance(0.15))
    store = f"pltpu.store(ref.at[{index}], {x}, mask={g.operand('mask', x.shape)})"
    return _in_memory(g, x.dtype, whole, [f"ref[...] = {g.operand(x.dtype, whole)}", store, "result = ref[...]"])


@kind(2)
def round_trip(g, x):
    """Stores a slice, and loads another slice of the same memory."""
    need(x.rank)
    sizes = [g.choice([size, g.randint(1, size)]) for size in x.shape]
    starts = [(g.randint(0, whole - size), whole - size) for whole, size in zip(x.shape, sizes, strict=True)]
    starts = [g.scalar(start, last - start) if g.chance(0.3) else start for start, last in starts]
    index = ", ".join(f"pl.ds({start}, {size})" for start, size in zip(starts, sizes, strict=True))
    return _in_memory(g, x.dtype, x.shape, [f"ref[...] = {x}", f"result = ref[{index}]"])


def _through(g, x, dtype, whole, view, index="..."):
    """Loads something like `x` through a view of a ref of that type and shape, or stores `x` through it."""
    need(vregs(whole) <= g.max_vregs)
    if g.chance(0.5):
        return _combined(g, x, f"{g.input(dtype, whole)}{view}[{index}]")
    lines = [f"ref[...] = {g.operand(dtype, whole)}", f"ref{view}[{index}] = {x}", "result = ref[...]"]
    return _in_memory(g, dtype, whole, lines)


@kind(3)
def sliced_ref(g, x):
    need(x.rank)
    middle, inner = _random_slice(g, x.shape, dynamic=g.chance(0.3))
    whole, outer = _random_slice(g, middle, dynamic=g.chance(0.5))
    return _through(g, x, x.dtype, whole, f".at[{outer}]", inner)


@kind(1.5)
def reshaped_ref(g, x):
    need(x.rank >= 2)
    seen, index = _random_slice(g, x.shape, dynamic=g.chance(0.3)) if g.chance(0.5) else (x.shape, "...")
    kept = 1 if g.chance(0.7) else 0
    whole = (*g.factors(math.prod(seen[: len(seen) - kept]), g.randint(2 - kept, 3)), *seen[len(seen) - kept :])
    need(whole != seen)
    return _through(g, x, x.dtype, whole, f".reshape({seen})", index)


@kind(1.5)
def bitcast_ref(g, x):
    need(x.rank >= 2 and x.dtype != "mask")
    dtype = g.dtype(lambda dtype: dtype not in ("mask", x.dtype))
    seen, index = _random_slice(g, x.shape, dynamic=g.chance(0.3)) if g.chance(0.5) else (x.shape, "...")
    rows, left_over = divmod(seen[-2] * bits(x.dtype), bits(dtype))
    need(not left_over)
    return _through(g, x, dtype, (*seen[:-2], rows, seen[-1]), f".bitcast({x.dtype})", index)


@kind(2)
def smem(g, x):
    need(x.dtype in ("f32", "i32", "u32"))
    shape = tuple(g.randint(1, 5) for _ in range(g.randint(1, 2)))
    starts = [(g.randrange(size), size) for size in shape]
    index = ", ".join(g.scalar(start, size - 1 - start) if g.chance(0.5) else str(start) for start, size in starts)
    scalar = f"{g.input(x.dtype, shape, 'smem')}[{index}]"
    if x.rank:
        return f"{x} + {scalar}"
    return _in_memory(g, x.dtype, (1,), [f"ref[0] = {x}", f"result = ref[n[0]] + {scalar}"], "smem")


@kind(2)
def dma(g, x):
    """Copies `x` by DMA. A DMA moves whole tiles, so `x` is put in the corner of an aligned buffer."""
    need(x.rank >= 2 and x.dtype != "mask")
    rows = 8 * 32 // bits(x.dtype)
    shape = (*x.shape[:-2], -(-x.shape[-2] // rows) * rows, -(-x.shape[-1] // 128) * 128)
    corner, slot = ", ".join(f":{size}" for size in x.shape), g.choice([1, g.scalar(0, 2)])
    far = g.input(x.dtype, (3, *shape), "hbm")
    if g.chance(0.5):
        fetch = f"pltpu.sync_copy({far}.at[{slot}], ref)"
    else:
        semaphores = g.declare(Scratch("i32", (3,), "semaphore"))
        fetch = f"pltpu.async_copy({far}.at[{slot}], ref, {semaphores}.at[{slot}]).wait()"
    if g.chance(0.5):
        return _in_memory(g, x.dtype, shape, [fetch, f"result = {_combined(g, x, f'ref[{corner}]')}"])
    other = g.declare(Output(x.dtype, shape, "hbm") if not g.depth and g.chance(0.5) else Scratch(x.dtype, shape))
    read = "ref" if g.buffers[other].space == "hbm" else other
    lines = [fetch, f"ref[{corner}] = {x}", f"pltpu.sync_copy(ref, {other})", f"result = {read}[...]"]
    return _in_memory(g, x.dtype, shape, lines)
