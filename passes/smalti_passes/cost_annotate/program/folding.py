"""Constant folding of StableHLO ops with NumPy, for the small tables that feed a kernel or bound a loop.

An op with no rule here has no known value. That is always safe, since its users are then costed from their shapes.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, stablehlo

from smalti.cost.rules import Tensor
from smalti.framework import Rules
from smalti_passes.cost_annotate.program.count_rules import CONSTANTS
from smalti_passes.cost_annotate.program.counts import FusionKind
from smalti_passes.cost_annotate.program.graph import BARRIER, COPY, HloBlock, HloNode, HloValue
from smalti_passes.cost_annotate.program.matmuls import RAGGED

Array: TypeAlias = np.ndarray
FoldingRule: TypeAlias = Callable[..., Array | list[Array]]

FOLDING_RULES: Rules[FoldingRule] = Rules("folding")
"""Each takes the node and its operands' values, and returns the value of its result, or a list of them."""

_DTYPES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_DTYPES |= {
    f"{short}{bits}": f"{long}{bits}" for short, long in (("i", "int"), ("ui", "uint")) for bits in (8, 16, 32, 64)
}
_DTYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}


class NoValue(Exception):
    """Raised where a value cannot be computed."""


def dtype_of(tensor: Tensor) -> np.dtype:
    """Returns the NumPy type of a tensor's elements, or raises `NoValue`."""
    if tensor.dtype in _DTYPES:
        return np.dtype(_DTYPES[tensor.dtype])
    import ml_dtypes  # It is slow to import.

    name = tensor.dtype.replace("i", "int").replace("f", "float").replace("E", "_e").lower()
    if not hasattr(ml_dtypes, name):
        raise NoValue
    return np.dtype(getattr(ml_dtypes, name))


def evaluate(node: HloNode, operands: Sequence[Array]) -> list[Array]:
    """Returns the values of an op's results, or raises `NoValue`."""
    if node.name not in FOLDING_RULES:
        is_alias = node.counts is not None and node.counts.kind is FusionKind.ALIAS
        if is_alias and [value.type for value in node.operands] == [value.type for value in node.results]:
            return list(operands)
        raise NoValue
    with np.errstate(all="ignore"):
        results = FOLDING_RULES[node.name](node, *operands)
        return as_results(node, results if isinstance(results, list) else [results])


def as_results(node: HloNode, arrays: Sequence[Array]) -> list[Array]:
    """Converts arrays to the element types of an op's results."""
    return [np.asarray(x).astype(dtype_of(r.type), copy=False) for x, r in zip(arrays, node.results, strict=True)]


def evaluate_each(node: HloNode, operands: Sequence[Array]) -> list[Array]:
    """Evaluates an op on scalars for whole arrays of them at once."""
    if node.regions or any(value.type.shape for value in (*node.operands, *node.results)):
        raise NoValue
    if node.name in ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.transpose"):
        return list(operands)
    return evaluate(node, operands)


def read_dense(attribute: ir.Attribute, tensor: Tensor) -> Array:
    """Returns the array in a `dense<...>` attribute, or raises `NoValue`."""
    dtype = dtype_of(tensor)
    if not isinstance(attribute, ir.DenseElementsAttr) or dtype.kind == "c":
        raise NoValue
    if attribute.is_splat:
        return np.broadcast_to(np.array(attribute.get_splat_value().value).astype(dtype), tensor.shape)
    if tensor.dtype in _DTYPES:
        return np.array(attribute).astype(dtype, copy=False)
    # The bindings cannot read narrow types. The text has their bytes, or else a list in which a NaN is in hex.
    text = str(attribute).partition("<")[2].partition(">")[0]
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype).reshape(tensor.shape)
    words = re.findall(r"[\w.+-]+", text)
    numbers = [np.array(int(w, 16), f"u{dtype.itemsize}").view(dtype) if "x" in w else float(w) for w in words]
    return np.array(numbers, float).astype(dtype).reshape(tensor.shape)


def _apply(region: HloBlock, *arguments: Array) -> list[Array]:
    """Evaluates a region on scalars for whole arrays of them at once."""
    values: dict[HloValue, Array] = dict(zip(region.arguments, arguments, strict=True))

    def get(value: HloValue) -> Array:
        if value in values:
            return values[value]
        if value.node is None or value.node.name not in CONSTANTS:  # Merging equal ops moves constants out of regions.
            raise NoValue
        return _constant(value.node)

    for node in region.nodes:
        values.update(zip(node.results, evaluate_each(node, list(map(get, node.operands))), strict=True))
    return [np.broadcast_to(get(result), arguments[0].shape) for result in region.results]


def ufunc_of(region: HloBlock) -> np.ufunc | None:
    """Returns NumPy's function for a region that only adds its two arguments, or keeps the greater or the less."""
    node = region.results[0].node
    if len(region.results) > 1 or node is None or set(node.operands) != set(region.arguments):
        return None
    return _UFUNCS.get(node.name)


def _shape(node: HloNode) -> tuple[int, ...]:
    return node.results[0].type.shape


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert": lambda x: x,
    "count_leading_zeros": lambda x: 8 * x.dtype.itemsize - np.frexp(_unsigned(x).astype(np.longdouble))[1],
    "divide": _divide,
    "exponential": np.exp,
    "floor": np.floor,
    "is_finite": np.isfinite,
    "log": np.log,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "popcnt": lambda x: np.bitwise_count(_unsigned(x)),
    "power": lambda x, y: np.power(x.astype(np.float64), y),
    "remainder": np.fmod,
    "round_nearest_afz": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "round_nearest_even": np.rint,
    "select": np.where,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": lambda x, by: x.view(f"i{x.dtype.itemsize}") >> by.view(f"i{x.dtype.itemsize}"),
    "shift_right_logical": lambda x, by: _unsigned(x) >> _unsigned(by),
    "sign": np.sign,
    "sqrt": np.sqrt,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
_UFUNCS: dict[str, np.ufunc] = {
    "stablehlo.add": np.add,
    "stablehlo.maximum": np.maximum,
    "stablehlo.minimum": np.minimum,
}
COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
TOP_K = "chlo.top_k", "mhlo.topk", "TopK"
APPROXIMATE_TOP_K = "ApproxTopK"
IDENTITIES = (
    BARRIER,
    COPY,
    "sdy.sharding_constraint",
    *(f"sdy.{op}" for op in ("reshard", "all_gather", "all_slice", "all_to_all", "collective_permute")),
    # Before these, the one array stands for the sum of the devices' parts.
    "sdy.all_reduce",
    "sdy.reduce_scatter",
    "Sharding",
    "LayoutConstraint",
)


@FOLDING_RULES.register(*(f"stablehlo.{name}" for name in _ELEMENTWISE))
def _elementwise(node: HloNode, *operands: Array) -> Array:
    return _ELEMENTWISE[node.name.removeprefix("stablehlo.")](*operands)


@FOLDING_RULES.register(*IDENTITIES)
def _identity(node: HloNode, *operands: Array) -> list[Array]:
    return list(operands)


@FOLDING_RULES.register(*CONSTANTS)
def _constant(node: HloNode) -> Array:
    dtype_of(node.results[0].type)  # Attributes of some other types cannot be opened.
    return read_dense(node.attribute("value"), node.results[0].type)


@FOLDING_RULES.register("stablehlo.compare")
def _compare(node: HloNode, a: Array, b: Array) -> Array:
    return COMPARISONS[node.keyword("comparison_direction")](a, b)


@FOLDING_RULES.register("stablehlo.bitcast_convert")
def _bitcast(node: HloNode, x: Array) -> Array:
    dtype = dtype_of(node.results[0].type)
    same_width = dtype.itemsize == x.dtype.itemsize
    return x.view(dtype) if same_width else np.ascontiguousarray(x).reshape(-1).view(dtype).reshape(_shape(node))


@FOLDING_RULES.register("stablehlo.iota")
def _iota(node: HloNode) -> Array:
    return np.broadcast_to(np.indices(_shape(node), sparse=True)[node.attribute("iota_dimension").value], _shape(node))


@FOLDING_RULES.register("stablehlo.reshape")
def _reshape(node: HloNode, x: Array) -> Array:
    return x.reshape(_shape(node))


@FOLDING_RULES.register("stablehlo.transpose")
def _transpose(node: HloNode, x: Array) -> Array:
    return x.transpose(node.integers("permutation"))


@FOLDING_RULES.register("stablehlo.reverse")
def _reverse(node: HloNode, x: Array) -> Array:
    return np.flip(x, tuple(node.integers("dimensions")))


@FOLDING_RULES.register("stablehlo.broadcast_in_dim")
def _broadcast(node: HloNode, x: Array) -> Array:
    dimensions, shape = node.integers("broadcast_dimensions"), _shape(node)
    new = [axis for axis in range(len(shape)) if axis not in dimensions]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(dimensions).tolist()), new), shape)


@FOLDING_RULES.register("stablehlo.concatenate")
def _concatenate(node: HloNode, *parts: Array) -> Array:
    return np.concatenate(parts, node.attribute("dimension").value)


@FOLDING_RULES.register("stablehlo.slice")
def _slice(node: HloNode, x: Array) -> Array:
    return x[tuple(map(slice, *map(node.integers, ("start_indices", "limit_indices", "strides"))))]


def _slice_index(whole: Array, starts: Sequence[Array], shape: Sequence[int]) -> tuple[slice, ...]:
    """Returns the index of a dynamic slice, whose start is clamped so that it stays in bounds."""
    clamped = (min(max(int(start), 0), n - size) for start, n, size in zip(starts, whole.shape, shape, strict=True))
    return tuple(slice(start, start + size) for start, size in zip(clamped, shape, strict=True))


@FOLDING_RULES.register("stablehlo.dynamic_slice")
def _dynamic_slice(node: HloNode, x: Array, *starts: Array) -> Array:
    return x[_slice_index(x, starts, _shape(node))]


@FOLDING_RULES.register("stablehlo.dynamic_update_slice")
def _update_slice(node: HloNode, x: Array, update: Array, *starts: Array) -> Array:
    x = x.copy()
    x[_slice_index(x, starts, update.shape)] = update
    return x


def _padded(x: Array, fill: Array, lows: Sequence[int], highs: Sequence[int], steps: Sequence[int]) -> Array:
    spread = np.full([max(0, (size - 1) * step + 1) for size, step in zip(x.shape, steps, strict=True)], fill)
    spread[tuple(slice(None, None, step) for step in steps)] = x
    if not x.ndim:
        return spread
    edges = list(zip(lows, highs, strict=True))
    grown = np.pad(spread, np.maximum(edges, 0), constant_values=fill)
    return grown[tuple(slice(max(0, -low), high if high < 0 else None) for low, high in edges)]


@FOLDING_RULES.register("stablehlo.pad")
def _pad(node: HloNode, x: Array, fill: Array) -> Array:
    steps = [gap + 1 for gap in node.integers("interior_padding")]
    return _padded(x, fill, node.integers("edge_padding_low"), node.integers("edge_padding_high"), steps)


def reduce_last(region: HloBlock, arrays: list[Array]) -> list[Array]:
    """Reduces the last axis, which must not be empty, with a tree that keeps the order of the elements."""
    if (ufunc := ufunc_of(region)) and arrays[0].dtype.kind in "iu":
        return [ufunc.reduce(arrays[0], -1, arrays[0].dtype)]
    while (size := arrays[0].shape[-1]) > 1:
        paired = size - size % 2
        halves = _apply(region, *(x[..., start:paired:2] for start in (0, 1) for x in arrays))
        arrays = [np.concatenate([half, x[..., paired:]], -1) for half, x in zip(halves, arrays, strict=True)]
    return [x[..., 0] for x in arrays]


@FOLDING_RULES.register("stablehlo.reduce")
def _reduce(node: HloNode, *operands: Array) -> list[Array]:
    count, axes = len(node.results), sorted(node.integers("dimensions"))
    length = int(np.prod([operands[0].shape[axis] for axis in axes]))
    arrays = [np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*_shape(node), length) for x in operands[:count]]
    pairs = zip(arrays, operands[count:], strict=True)
    return reduce_last(node.regions[0], [np.concatenate([np.full((*x.shape[:-1], 1), i), x], -1) for x, i in pairs])


@FOLDING_RULES.register("stablehlo.reduce_window")
def _reduce_window(node: HloNode, *operands: Array) -> list[Array]:
    """Reduces one axis at a time, and doubles the width in each round, so that wide windows are cheap.

    The initial value must be an identity of the reduction.
    """
    count, rank = len(node.results), operands[0].ndim
    window = node.integers("window_dimensions")
    strides, spreads, dilations = (
        node.integers(name, [1] * rank) for name in ("window_strides", "base_dilations", "window_dilations")
    )
    padding = node.integers("padding", [0] * 2 * rank)
    pairs = zip(operands[:count], operands[count:], strict=True)
    arrays = [_padded(x, fill, padding[::2], padding[1::2], spreads) for x, fill in pairs]

    def join(left: list[Array], right: list[Array], offset: int) -> list[Array]:
        length = max(0, len(right[0]) - offset)
        return _apply(node.regions[0], *(x[:length] for x in left), *(x[offset:] for x in right))

    for axis, width in enumerate(window):
        runs, total, covered = [np.moveaxis(x, axis, 0) for x in arrays], list[Array](), 0
        for bit in range(width.bit_length()):
            if width >> bit & 1:
                total = join(total, runs, covered * dilations[axis]) if covered else runs
                covered += 1 << bit
            runs = join(runs, runs, dilations[axis] << bit)
        arrays = [np.moveaxis(x[:: strides[axis]], 0, axis) for x in total]
    return arrays


@FOLDING_RULES.register("stablehlo.sort")
def _sort(node: HloNode, *operands: Array) -> list[Array]:
    """Sorts stably with a bitonic network, so that the comparator runs on whole arrays."""
    axis = node.attribute("dimension").value if node.attribute("dimension") is not None else -1
    arrays = [np.moveaxis(x, axis, -1).copy() for x in operands]
    if _sorts_integers_upwards(node):
        order = np.argsort(arrays[0], kind="stable")
        return [np.moveaxis(np.take_along_axis(x, order, -1), -1, axis) for x in arrays]
    size = arrays[0].shape[-1]
    order = np.broadcast_to(np.arange(size), arrays[0].shape).copy()

    def precedes(first: Array, second: Array) -> Array:
        return _apply(node.regions[0], *(x[..., side] for x in arrays for side in (first, second)))[0]

    for level in range(max(0, size - 1).bit_length()):
        for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level)))):
            low = np.arange(size)
            low = low[(low < low ^ mask) & (low ^ mask < size)]
            high = low ^ mask
            swap = precedes(high, low) | (~precedes(low, high) & (order[..., low] > order[..., high]))
            for x in (*arrays, order):
                a, b = x[..., low], x[..., high]
                x[..., low], x[..., high] = np.where(swap, b, a), np.where(swap, a, b)
    return [np.moveaxis(x, -1, axis) for x in arrays]


def _sorts_integers_upwards(sort: HloNode) -> bool:
    (region,) = sort.regions
    test = region.results[0].node
    if test is None or test.name != "stablehlo.compare" or dtype_of(sort.operands[0].type).kind not in "iu":
        return False
    return list(test.operands) == list(region.arguments[:2]) and test.keyword("comparison_direction") == "LT"


@FOLDING_RULES.register(*TOP_K)
def _top_k(node: HloNode, x: Array) -> list[Array]:
    order = np.argsort(-x.astype(np.float64), axis=-1, kind="stable")[..., : _shape(node)[-1]]
    return [np.take_along_axis(x, order, -1), order]


@FOLDING_RULES.register(APPROXIMATE_TOP_K)
def _approximate_top_k(node: HloNode, x: Array, positions: Array, *initial: Array) -> list[Array]:
    """Gives the exact top k. JAX names the comparator for its direction."""
    axis = node.attribute("mhlo.backend_config")["reduction_dim"].value
    sign = -1 if "_gt_" in str(node.attribute("called_computations")) else 1
    order = np.argsort(sign * x.astype(np.float64), axis, "stable").take(range(_shape(node)[axis]), axis)
    return [np.take_along_axis(each, order, axis) for each in (x, positions)]


@FOLDING_RULES.register("stablehlo.dot_general")
def _dot(node: HloNode, a: Array, b: Array) -> Array:
    if a.size * b.size > 1 << 32 or a.dtype.kind == "c":
        raise NoValue
    return _contract(a, b, stablehlo.DotDimensionNumbers(node.attribute("dot_dimension_numbers")))


@FOLDING_RULES.register(RAGGED)
def _ragged_dot(node: HloNode, a: Array, b: Array, sizes: Array) -> Array:
    """Multiplies one group at a time. Rows that are in no group give zeros."""
    numbers = chlo.RaggedDotDimensionNumbers(node.attribute("ragged_dot_dimension_numbers"))
    if (a.ndim, sizes.ndim) != (2, 1) or numbers.lhs_batching_dimensions:
        raise NoValue
    (axis,), ends = numbers.lhs_ragged_dimensions, np.cumsum(sizes.clip(0))
    result = np.zeros(_shape(node), dtype_of(node.results[0].type))
    for group, rows in enumerate(np.split(np.arange(a.shape[axis]), ends)[:-1]):
        if numbers.rhs_group_dimensions:
            matrix = b.take([group], numbers.rhs_group_dimensions[0])
            result[rows] = _contract(a.take(rows, axis), matrix, numbers).reshape(result[rows].shape)
        else:
            result[group] = _contract(a.take(rows, axis), b.take(rows, numbers.rhs_contracting_dimensions[0]), numbers)
    return result


def _contract(a: Array, b: Array, numbers: stablehlo.DotDimensionNumbers | chlo.RaggedDotDimensionNumbers) -> Array:
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    shared = [*numbers.lhs_batching_dimensions, *numbers.lhs_contracting_dimensions]
    for i, j in zip(shared, [*numbers.rhs_batching_dimensions, *numbers.rhs_contracting_dimensions], strict=True):
        right[j] = i
    out = [*numbers.lhs_batching_dimensions, *(label for label in left + right if label not in shared)]
    wide = np.int64 if a.dtype.kind in "iub" and b.dtype.kind in "iub" else np.float64
    return np.einsum(a.astype(wide), left, b.astype(wide), right, out, optimize=a.size * b.size > 1 << 20)


def _addresses(
    shape: Sequence[int],
    operand: Array,
    indices: Array,
    index_axis: int,
    window_axes: Sequence[int],
    dropped: Sequence[int],
    batching: Sequence[tuple[int, int]],
    starts: Sequence[int],
    limits: Sequence[int] | None = None,
) -> list[Array]:
    """Returns the coordinates in the operand of each element of a gather's result or a scatter's updates."""
    indices = np.moveaxis(indices[..., None] if index_axis == indices.ndim else indices, index_axis, 0).astype(np.int64)
    grid = np.indices(shape, sparse=True)
    batch = [grid[axis] for axis in range(len(shape)) if axis not in window_axes]
    address: list[Array | int] = [0] * operand.ndim
    for component, axis in zip(indices, starts, strict=True):
        start = component[tuple(batch)]
        address[axis] = start if limits is None else np.clip(start, 0, limits[axis])
    for axis, source in batching:
        address[axis] = batch[source - (source > index_axis)]
    kept = [axis for axis in range(operand.ndim) if axis not in dropped and axis not in dict(batching)]
    for axis, source in zip(kept, window_axes, strict=True):
        address[axis] = address[axis] + grid[source]
    return [np.broadcast_to(coordinate, shape) for coordinate in address]


@FOLDING_RULES.register("stablehlo.gather")
def _gather(node: HloNode, x: Array, indices: Array) -> Array:
    n = stablehlo.GatherDimensionNumbers(node.attribute("dimension_numbers"))
    batching = list(zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True))
    limits = [whole - part for whole, part in zip(x.shape, node.integers("slice_sizes"), strict=True)]
    layout = n.index_vector_dim, n.offset_dims, n.collapsed_slice_dims, batching, n.start_index_map
    return np.broadcast_to(x[tuple(_addresses(_shape(node), x, indices, *layout, limits))], _shape(node))


@FOLDING_RULES.register("stablehlo.scatter")
def _scatter(node: HloNode, *operands: Array) -> list[Array]:
    count = len(node.results)
    targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    n = stablehlo.ScatterDimensionNumbers(node.attribute("scatter_dimension_numbers"))
    batching = list(zip(n.input_batching_dims, n.scatter_indices_batching_dims, strict=True))
    layout = n.index_vector_dim, n.update_window_dims, n.inserted_window_dims, batching
    shape = targets[0].shape
    address = _addresses(updates[0].shape, targets[0], indices, *layout, n.scattered_dims_to_operand_dims)
    bounds = ((coordinate >= 0) & (coordinate < size) for coordinate, size in zip(address, shape, strict=True))
    inside = functools.reduce(np.logical_and, bounds, np.ones(updates[0].shape, bool))
    positions = np.ravel_multi_index([c[inside] for c in address], shape) if shape else np.zeros(inside.sum(), np.intp)
    results, values = [x.flatten() for x in targets], [x[inside] for x in updates]
    if ufunc := ufunc_of(node.regions[0]):
        ufunc.at(results[0], positions, values[0])
        return [results[0].reshape(shape)]
    # Updates of one place are applied in turns: the first of every place, then the second, and so on.
    order = np.argsort(positions, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(positions[order], positions[order])
    order = order[np.argsort(turns, kind="stable")]
    edges = np.cumsum([0, *np.bincount(turns)])
    for start, stop in itertools.pairwise(edges):
        turn = order[start:stop]
        combined = _apply(node.regions[0], *(x[positions[turn]] for x in results), *(x[turn] for x in values))
        for result, new in zip(results, combined, strict=True):
            result[positions[turn]] = new
    return [x.reshape(shape) for x in results]
