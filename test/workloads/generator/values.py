"""Steps on values: arithmetic, data movement, reductions and matmuls."""

import math

from workloads.generator.building import kind, need, vregs
from workloads.generator.reference import bits, is_float, limits


def _replaced(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _axis(g, x):
    """Returns a random axis, most often one of the two that lie inside vregs."""
    need(x.rank)
    return g.randrange(max(x.rank - 2, 0) if g.chance(0.6) else 0, x.rank)


def _partner(g, x, dtype=None):
    """Returns a second operand, which may have to be broadcast."""
    shape = x.shape if g.chance(0.7) else () if g.chance(0.3) else [g.choice([1, size]) for size in x.shape]
    return g.operand(dtype or x.dtype, shape)


def _number(g, dtype):
    return f"jnp.full((), {g.randint(*g.range_for(dtype))}, {dtype})"


def _shifted_right(x, distance):
    """Returns the source of a right shift. It works around jnp's `>>`, which treats a uint4 as signed."""
    if x.dtype != "u4":
        return f"{x} >> {distance}"
    return f"({x}.astype(u8) >> {distance if isinstance(distance, int) else f'{distance}.astype(u8)'}).astype(u4)"


@kind(8)
def binary(g, x):
    y, width = _partner(g, x), bits(x.dtype)
    forms = [f"{x} {sign} {y}" for sign in ("&|^" if x.dtype == "mask" else "+-*" if is_float(x.dtype) else "+-*&|^")]
    if x.dtype != "mask":
        forms += [f"jnp.maximum({x}, {y})", f"jnp.minimum({x}, {y})"]
    if x.dtype[0] in "iu":
        forms += [f"{x} << ({y} & {width - 1})", _shifted_right(x, f"({y} & {width - 1})")]
        forms += [f"{x} {g.choice(['//', '%'])} (({y} & 3) + 1)"]
    return g.choice(forms)


@kind(4)
def unary(g, x):
    if x.dtype == "mask":
        return f"~{x}"
    forms = [f"-{x}", f"jnp.sign({x})", f"{x} + 1", f"{x} * 3"]
    if x.dtype != "i4":  # JAX itself rejects the abs of an int4.
        forms.append(f"jnp.abs({x})")
    if is_float(x.dtype):
        return g.choice([*forms, f"{x} / 4", f"jnp.floor({x} / 4)", f"jnp.ceil({x} / 4)", f"jnp.round({x} / 4)"])
    return g.choice(
        [*forms, f"~{x}", _shifted_right(x, g.randrange(bits(x.dtype))), f"{x} << {g.randrange(bits(x.dtype))}"]
    )


@kind(1)
def transcendental(g, x):
    y = f"{x}.astype(f32)"
    inner = g.choice([f"jnp.exp(jnp.tanh({y} / 64))", f"jnp.log1p(jnp.abs({y}))", f"jnp.sqrt(jnp.abs({y}))"])
    return f"jnp.round({inner} * 8)"


@kind(2)
def compare(g, x):
    return f"{x} {g.choice(['==', '!=', '<', '<=', '>', '>='])} {_partner(g, x)}"


@kind(4)
def select(g, x):
    if x.dtype == "mask":
        dtype = g.dtype()
        return f"jnp.where({x}, {g.operand(dtype, x.shape)}, {_partner(g, x, dtype)})"
    tested = _partner(g, x, g.dtype())
    return f"jnp.where({tested} > jnp.full((), {sum(tested.between) // 2}, {tested.dtype}), {x}, {_partner(g, x)})"


@kind(6)
def cast(g, x):
    return f"{x}.astype({g.dtype(lambda dtype: dtype != x.dtype)})"


@kind(2)
def constant(g, x):
    need(x.rank)
    low, high = g.range_for(x.dtype)
    dense = f"jnp.asarray(np.arange({math.prod(x.shape)}).reshape({x.shape}) * 7 % {min(high + 1, 101)}, {x.dtype})"
    other = g.choice([dense, dense, f"jnp.full({x.shape}, {g.randint(low, high)}, {x.dtype})"])
    return f"{x} {'+' if is_float(x.dtype) else '^'} {other}"


@kind(2)
def iota(g, x):
    axis = _axis(g, x)
    if x.dtype == "mask" or x.shape[axis] > limits(x.dtype)[1] or g.chance(0.5):
        bound = g.randint(0, x.shape[axis])
        test = f"lax.broadcasted_iota(i32, {x.shape}, {axis}) {g.choice(['<', '>=', '=='])}"
        return f"jnp.where({test} {g.choice([bound, g.scalar(bound)])}, {x}, {_number(g, x.dtype)})"
    return f"{x} + lax.broadcasted_iota({x.dtype}, {x.shape}, {axis})"


@kind(8)
def reshape(g, x):
    size, way = math.prod(x.shape), g.choice(["any", "any", "keep lanes", "unit axis"])
    if way == "unit axis":
        if 1 in x.shape and g.chance(0.5):
            return f"jnp.squeeze({x}, {g.choice([axis for axis in range(x.rank) if x.shape[axis] == 1])})"
        return f"jnp.expand_dims({x}, {g.randint(0, x.rank)})"
    if way == "keep lanes" and x.rank > 1:
        return f"{x}.reshape({(*g.factors(size // x.shape[-1], g.randint(1, 3)), x.shape[-1])})"
    return f"{x}.reshape({g.factors(size, g.choice([1, 2, 2, 2, 3, 3, 4, 5]))})"


@kind(6)
def transpose(g, x):
    order = tuple(g.sample(range(x.rank), x.rank))
    need(order != tuple(range(x.rank)))
    return f"jnp.transpose({x}, {order})"


@kind(4)
def broadcast(g, x):
    old = list(x.shape)
    for _ in range(g.choice([0, 1, 1, 2]) if 1 in old else g.choice([1, 1, 2])):
        old.insert(g.randint(0, len(old)), 1)
    new = tuple(g.size(axis, len(old)) if size == 1 and g.chance(0.8) else size for axis, size in enumerate(old))
    need(new != tuple(old) and vregs(new) <= g.max_vregs)
    return f"jnp.broadcast_to({x}{f'.reshape({tuple(old)})' if len(old) > x.rank > 0 else ''}, {new})"


@kind(5)
def concatenate(g, x):
    axis = _axis(g, x)
    others = [g.operand(x.dtype, _replaced(x.shape, axis, g.size(axis, x.rank))) for _ in range(g.choice([1, 1, 2]))]
    parts = [x, *others]
    if g.chance(0.2):
        parts.append(x)
    return f"jnp.concatenate([{', '.join(map(str, g.sample(parts, len(parts))))}], {axis})"


@kind(2)
def stack(g, x):
    return f"jnp.stack([{x}, {g.operand(x.dtype, x.shape)}], {g.randint(0, x.rank)})"


@kind(2)
def repeat(g, x):
    axis, count = _axis(g, x), g.randint(2, 4)
    return g.choice([f"jnp.repeat({x}, {count}, {axis})", f"jnp.tile({x}, {_replaced((1,) * x.rank, axis, count)})"])


def _bounds(g, size):
    if g.chance(0.35):
        return 0, size
    start = g.randrange(size // 2 + 1)
    start -= start % 8 * g.chance(0.3)
    return start, g.randint((start + size + 2) // 2, size) if g.chance(0.8) else start + 1


@kind(6)
def slice(g, x):
    need(x.rank)
    items = [g.randrange(size) if g.chance(0.15) else "{}:{}".format(*_bounds(g, size)) for size in x.shape]
    return f"{x}[{', '.join(map(str, items))}]"


@kind(1)
def element(g, x):
    need(x.rank)
    return f"{x}[{', '.join(str(g.randrange(size)) for size in x.shape)}]"


@kind(2)
def strided_slice(g, x):
    need(x.rank)
    starts, limits = zip(*(_bounds(g, size) for size in x.shape), strict=True)
    strides = _replaced([g.choice([1, 1, 1, 2]) for _ in x.shape], _axis(g, x), g.choice([2, 2, 3, 4, 8]))
    return f"lax.slice({x}, {starts}, {limits}, {strides})"


@kind(1)
def dynamic_slice(g, x):
    need(x.rank)
    sizes = tuple(g.choice([size, g.randint(1, size)]) for size in x.shape)
    starts = f"[{', '.join(g.scalar(g.randrange(size), 4) for size in x.shape)}]"
    if g.chance(0.5):
        return f"lax.dynamic_slice({x}, {starts}, {sizes})"
    return f"lax.dynamic_update_slice({x}, {g.operand(x.dtype, sizes)}, {starts})"


@kind(1)
def pad(g, x):
    axis, config = _axis(g, x), [(g.choice([0, 0, 1]), g.choice([0, 0, 2]), 0) for _ in x.shape]
    config[axis] = g.randint(-1, 9), g.randint(-1, 9), g.choice([0, 0, 0, 1])
    return f"lax.pad({x}, {_number(g, x.dtype)}, {tuple(config)})"


@kind(1)
def reverse(g, x):
    return f"jnp.flip({x}, {_axis(g, x)})"


@kind(4)
def roll(g, x):
    axis = _axis(g, x)
    shift = g.randrange(x.shape[axis] + 2)
    shift = g.scalar(shift, 6) if g.chance(0.5) else shift
    if x.rank > 1 and g.chance(0.2):
        across = g.choice([other for other in range(x.rank) if other != axis])
        return f"pltpu.roll({x}, {shift}, {axis}, stride={g.randint(1, 3)}, stride_axis={across})"
    return f"pltpu.roll({x}, {shift}, {axis})"


@kind(3)
def bitcast(g, x):
    need(x.dtype != "mask")
    dtype = g.dtype(lambda dtype: dtype not in ("mask", x.dtype))
    old, new = bits(x.dtype), bits(dtype)
    if x.rank >= 2 and x.shape[-2] * old % new == 0 and g.chance(0.8):
        return f"pltpu.bitcast({x}, {dtype})"
    need(old >= new or x.shape[-1:] == (new // old,))
    return f"lax.bitcast_convert_type({x}, {dtype})"


@kind(3)
def gather(g, x):
    axis = _axis(g, x)
    if g.chance(0.2):
        return f"jnp.take({x}, {g.load('i32', [g.size(axis, x.rank)], (0, x.shape[axis] - 1))}, {axis})"
    shape = x.shape if g.chance(0.6) else _replaced(x.shape, axis, g.size(axis, x.rank))
    return f"jnp.take_along_axis({x}, {g.load('i32', shape, (0, x.shape[axis] - 1))}, {axis})"


@kind(7)
def reduce(g, x):
    need(x.rank)
    axes = tuple(sorted({_axis(g, x) for _ in range(g.choice([1, 1, 1, 2, 5]))}))
    name = g.choice(["any", "all", "sum"] if x.dtype == "mask" else ["sum", "sum", "max", "min"])
    wide = "f32" if is_float(x.dtype) else "i32"
    dtype = f", {wide if x.dtype == 'mask' or g.chance(0.5) else x.dtype}" if name == "sum" else ""
    return f"jnp.{name}({x}, {axes}{dtype}{', keepdims=True' * g.chance(0.5)})"


@kind(2)
def reduce_index(g, x):
    return f"jnp.{g.choice(['argmax', 'argmin'])}({x}, {_axis(g, x)}{', keepdims=True' * g.chance(0.5)})"


@kind(0.5)
def cumulative_sum(g, x):
    return f"jnp.cumsum({x}, {_axis(g, x)}, {'f32' if is_float(x.dtype) else 'i32'})"


@kind(6)
def matmul(g, x):
    need(x.rank and x.dtype != "mask")
    floats = is_float(x.dtype)
    batch = tuple(range(x.rank - 2)) if g.chance(0.7) else ()
    contracted = g.randrange(max(x.rank - 2, 0), x.rank)
    transposed, sizes = g.chance(0.4), [x.shape[contracted], g.size(g.randrange(2), 2)]
    dtype = x.dtype if g.chance(0.85) else g.dtype(lambda dtype: dtype != "mask" and is_float(dtype) == floats)
    y = g.operand(dtype, [*x.shape[: len(batch)], *(sizes[::-1] if transposed else sizes)])
    sides = [(x, contracted), (y, len(batch) + transposed)]
    (lhs, left), (rhs, right) = sides if g.chance(0.6) else sides[::-1]
    precision = "highest" if x.dtype == dtype and dtype in ("f32", "f16") and g.chance(0.4) else None
    result = "i32" if not floats else "bf16" if x.dtype == dtype == "bf16" and g.chance(0.2) else "f32"
    dot = f"lax.dot_general({lhs}, {rhs}, {((left,), (right,)), (batch, batch)}, {precision!r}, {result})"
    if x.rank == 2 and g.chance(0.3):
        return f"{g.operand(result, (lhs.shape[1 - left], rhs.shape[1 - right]))} + {dot}"
    return dot
