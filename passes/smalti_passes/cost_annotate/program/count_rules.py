"""Counts the work of the StableHLO and CHLO ops, and of the custom calls that XLA itself implements.

- An elementwise op is one flop or one transcendental for each element. Conversions, copies and gathers are no flops.
- A reduction, a window or a scatter counts its region's ops for each pair that it combines. A cumulative sum is linear.
- A sort is n log n, a top-k n log k, and an FFT 5 n log n.

`matmuls.py`, `libraries.py` and `collectives.py` have the other rules.
"""

import functools
import math
import re
from collections.abc import Iterable

from jaxlib.mlir.dialects import stablehlo

from smalti.cost.annotations import given_cost
from smalti.framework import hlo
from smalti_passes.cost_annotate.program import collectives, libraries, matmuls  # noqa: F401  (they register rules)
from smalti_passes.cost_annotate.program.counts import COUNT_RULES, FusionKind, OpCounts
from smalti_passes.cost_annotate.program.graph import BRANCHES, TO_GLOBAL, TO_LOCAL, WHILE, HloBlock, HloNode

KERNEL = "tpu_custom_call"
BROADCASTS = ("stablehlo.broadcast_in_dim", "stablehlo.broadcast")
BITCAST = "mhlo.bitcast"
CONSTANTS = ("stablehlo.constant", "sdy.constant", "chlo.constant", "arith.constant")


def count(node: HloNode) -> OpCounts:
    """Returns an op's counts: the cost that the user gave if there is one, or else the result of its rule."""
    if (given := given_cost(node.op, node.name)) is not None:
        return OpCounts(FusionKind.OPAQUE, given=given)
    rule = COUNT_RULES.get(node.name)
    return rule(node) if rule else OpCounts(FusionKind.OPAQUE, unknown=True)


def _names(**by_dialect: str) -> list[str]:
    """Returns full op names: `_names(chlo="erf erfc", call="Qr")` is ["chlo.erf", "chlo.erfc", "Qr"]."""
    prefixes = {dialect: "" if dialect == "call" else f"{dialect}." for dialect in by_dialect}
    return [prefixes[dialect] + name for dialect, names in by_dialect.items() for name in names.split()]


def _each(names: Iterable[str], kind: FusionKind, flops: int = 0, transcendentals: int = 0) -> None:
    """Registers ops that take a fixed amount of work for each element of their result."""

    of_size = functools.lru_cache(64)(lambda size: OpCounts(kind, flops * size, transcendentals * size))
    COUNT_RULES.register(*names)(lambda node: of_size(node.results[0].type.size if node.results else 0))


def _applied(region: HloBlock, times: int, kind: FusionKind, **details: object) -> OpCounts:
    """Returns the counts of an op that runs a region on scalars `times` times."""
    inner = [count(node) for node in region.walk()]
    flops, transcendentals = sum(c.flops + c.matmul_flops for c in inner), sum(c.transcendentals for c in inner)
    details["unknown"] = any(counts.unknown for counts in inner)
    return OpCounts(kind, flops=flops * times, transcendentals=transcendentals * times, **details)  # type: ignore[arg-type]


_each(
    _names(
        stablehlo="reshape bitcast_convert optimization_barrier get_tuple_element tuple after_all create_token"
        " set_dimension_size dynamic_reshape",
        sdy="sharding_constraint reshard propagation_barrier data_flow_edge sharding_group all_slice"
        " replicated_to_unreduced sharded_to_unreduced func_data_flow_edge",
        mhlo="bitcast add_dependency domain",
        call="Sharding SPMDFullToShardShape SPMDShardToFullShape LayoutConstraint annotate_device_placement Pin Unpin"
        " shape_assertion xla.sdy.FuncResultSharding xla.sdy.ShardingGroup control_dep all-gather-done all-reduce-done"
        " all-to-all-done collective-permute-done reduce-scatter-done"
        " dce_sink Noop AssumeGatherIndicesInBound AsyncCollectiveDone xla.sdy.PropagationBarrier"
        f" {TO_LOCAL} {TO_GLOBAL}",
    ),
    FusionKind.ALIAS,
)
_each(
    _names(
        mhlo="xla.rng_get_and_update_state",
        call="AllocateBuffer CreateBuffer ConcatBitcast PrepareAsyncCallStart PrepareAsyncCallDone"
        f" {hlo.START} {hlo.PLACEHOLDER} {hlo.CONSTANT}",
    ),
    FusionKind.LITERAL,
)
_each(
    _names(
        stablehlo="broadcast broadcast_in_dim transpose slice dynamic_slice reverse iota partition_id replica_id"
        " get_dimension_size dynamic_broadcast_in_dim dynamic_iota real_dynamic_slice",
        chlo="constant_like",
        mhlo="copy",
    ),
    FusionKind.VIEW,
)
_each(
    _names(
        stablehlo="concatenate dynamic_pad complex reduce_precision",
        mhlo="stochastic_convert",
        call="GatherScatterIndicesBitpacked X64Combine X64SplitHigh X64SplitLow",
    ),
    FusionKind.ELEMENTWISE,
)
_each(
    _names(
        stablehlo="abs add and ceil compare count_leading_zeros divide floor imag is_finite maximum minimum multiply"
        " negate not or popcnt real remainder round_nearest_afz round_nearest_even select shift_left"
        " shift_right_arithmetic shift_right_logical sign subtract uniform_dequantize uniform_quantize xor",
        chlo="conj is_inf is_neg_inf is_pos_inf mulhi next_after square broadcast_add broadcast_and broadcast_compare"
        " broadcast_complex broadcast_divide broadcast_maximum broadcast_minimum broadcast_multiply"
        " broadcast_next_after broadcast_or broadcast_remainder broadcast_select broadcast_shift_left"
        " broadcast_shift_right_arithmetic broadcast_shift_right_logical broadcast_subtract broadcast_xor",
    ),
    FusionKind.ELEMENTWISE,
    flops=1,
)
_each(_names(stablehlo="clamp fma"), FusionKind.ELEMENTWISE, flops=2)
_each(_names(stablehlo="batch_norm_inference"), FusionKind.ELEMENTWISE, flops=4)
_each(_names(stablehlo="batch_norm_training batch_norm_grad"), FusionKind.OPAQUE, flops=8)
_each(
    _names(
        stablehlo="atan2 cbrt cosine exp2 exponential exponential_minus_one log log2 log_plus_one logistic power rng"
        " rsqrt sine sqrt tan tanh",
        chlo="_asin_acos_kernel acos acosh asin asinh atan atanh bessel_i1e cosh digamma erf erf_inv erfc exp2 lgamma"
        " log2 polygamma sinh tan zeta broadcast_atan2 broadcast_polygamma broadcast_power broadcast_zeta",
        mhlo="erf tan acos acosh asin asinh atanh cosh sinh",
    ),
    FusionKind.ELEMENTWISE,
    transcendentals=1,
)
_each([*BRANCHES, *_names(stablehlo="send recv infeed outfeed")], FusionKind.OPAQUE)


@COUNT_RULES.register(WHILE)
def _while(node: HloNode) -> OpCounts:
    return OpCounts(FusionKind.OPAQUE, overwrites=tuple(range(len(node.operands))))


@COUNT_RULES.register(*CONSTANTS)
def _constant(node: HloNode) -> OpCounts:
    tensor = node.results[0].type
    # jaxlib cannot open an attribute of complex numbers.
    opens = not tensor.dtype.startswith("complex")
    is_splat = tensor.size == 1 or (opens and getattr(node.attribute("value"), "is_splat", False))
    return OpCounts(FusionKind.VIEW if is_splat else FusionKind.LITERAL)


@COUNT_RULES.register("stablehlo.pad")
def _pad(node: HloNode) -> OpCounts:
    """Counts a pad. XLA removes one that adds nothing, as a pad up to whole blocks often does."""
    adds = any(any(node.integers(side)) for side in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return OpCounts(FusionKind.ELEMENTWISE if adds else FusionKind.ALIAS)


@COUNT_RULES.register("stablehlo.convert")
def _convert(node: HloNode) -> OpCounts:
    """Counts a conversion, which fuses with whichever side leaves the narrower array in memory."""
    widens = node.results[0].type.bitwidth >= node.operands[0].type.bitwidth
    return OpCounts(FusionKind.VIEW if widens else FusionKind.ELEMENTWISE)


@COUNT_RULES.register(KERNEL)
def _kernel(node: HloNode) -> OpCounts:
    aliases = map(stablehlo.OutputOperandAlias, node.attribute("output_operand_aliases", ()))
    return OpCounts(FusionKind.OPAQUE, overwrites=tuple(alias.operand_index for alias in aliases))


@COUNT_RULES.register("smalti.fusion")
def _fusion_without_body(node: HloNode) -> OpCounts:
    """Counts a fusion of which a profile gives only the operands, the results and the flops."""
    stated = {each.name: int(each.attr.value) for each in node.attribute("mhlo.frontend_attributes", ())}
    return OpCounts(FusionKind.OPAQUE, flops=stated.get("flops", 0), matmul_flops=stated.get("matmul_flops", 0))


@COUNT_RULES.register("stablehlo.map")
def _map(node: HloNode) -> OpCounts:
    return _applied(node.regions[0], node.results[0].type.size, FusionKind.ELEMENTWISE)


@COUNT_RULES.register("stablehlo.reduce")
def _reduce(node: HloNode) -> OpCounts:
    return _applied(
        node.regions[0], max(0, node.operands[0].type.size - node.results[0].type.size), FusionKind.REDUCTION
    )


@COUNT_RULES.register("stablehlo.unary_einsum")
def _unary_einsum(node: HloNode) -> OpCounts:
    """Counts a sum over the indices that the result lacks, or else a transpose or a diagonal."""
    source, result = node.attribute("einsum_config").value.split("->")
    sizes = dict(zip(source.strip(), node.operands[0].type.shape, strict=True))
    if sizes.keys() <= set(result):
        return OpCounts(FusionKind.VIEW)
    return OpCounts(FusionKind.REDUCTION, flops=math.prod(sizes.values()) - node.results[0].type.size)


def cumulative_axis(node: HloNode) -> int | None:
    """Returns the axis along which a `reduce_window` is a cumulative op such as cumsum, or None.

    JAX spells those ops this way, and XLA turns them back into scans.
    """
    source, window = node.operands[0].type, node.integers("window_dimensions")
    padding = node.integers("padding", [0] * 2 * len(window))
    for axis, size in enumerate(source.shape if node.results[0].type.shape == source.shape else ()):
        if sorted(padding[2 * axis : 2 * axis + 2]) == [0, size - 1] and size == window[axis] == math.prod(window) > 1:
            return axis
    return None


@COUNT_RULES.register("stablehlo.reduce_window")
def _reduce_window(node: HloNode) -> OpCounts:
    out = node.results[0].type
    if (axis := cumulative_axis(node)) is None:
        return _applied(
            node.regions[0], out.size * (math.prod(node.integers("window_dimensions")) - 1), FusionKind.REDUCTION
        )
    steps = out.size * _log2(out.shape[axis])
    return _applied(node.regions[0], out.size - out.size // out.shape[axis], FusionKind.OPAQUE, shuffles=steps)


@COUNT_RULES.register("chlo.scan")
def _scan(node: HloNode) -> OpCounts:
    steps = node.operands[0].type.shape[node.attribute("dimension").value]
    return _applied(node.regions[0], steps, FusionKind.REDUCTION)


@COUNT_RULES.register("stablehlo.select_and_scatter")
def _select_and_scatter(node: HloNode) -> OpCounts:
    windows = node.operands[1].type.size
    select = _applied(
        node.regions[0], windows * (math.prod(node.integers("window_dimensions")) - 1), FusionKind.REDUCTION
    )
    return OpCounts(
        FusionKind.REDUCTION, flops=select.flops + _applied(node.regions[1], windows, FusionKind.REDUCTION).flops
    )


@COUNT_RULES.register("stablehlo.gather", "stablehlo.dynamic_gather", "stablehlo.torch_index_select")
def _gather(node: HloNode) -> OpCounts:
    return OpCounts(
        FusionKind.ELEMENTWISE, reads={0: node.results[0].type.size}, serial=_indices(node, 1, "dimension_numbers")
    )


def _indices(node: HloNode, operand: int, numbers: str) -> int:
    """Returns how many positions a gather or a scatter addresses."""
    indices, found = node.operands[operand].type, re.search(r"index_vector_dim = (\d+)", str(node.attribute(numbers)))
    axis = int(found[1]) if found else 0
    return indices.size // max(math.prod(indices.shape[axis : axis + 1]), 1)


@COUNT_RULES.register("stablehlo.scatter")
def _scatter(node: HloNode) -> OpCounts:
    updates, targets = node.operands[-1].type.size, tuple(range(len(node.results)))
    reads = dict.fromkeys(targets, updates)
    serial = 2 * _indices(node, len(targets), "scatter_dimension_numbers")  # Each place is read, and then written.
    return _applied(
        node.regions[0], updates, FusionKind.UPDATE, reads=reads, writes=updates, overwrites=targets, serial=serial
    )


@COUNT_RULES.register("stablehlo.dynamic_update_slice")
def _update_slice(node: HloNode) -> OpCounts:
    return OpCounts(FusionKind.UPDATE, reads={0: 0}, writes=node.operands[1].type.size, overwrites=(0,))


def _log2(size: int) -> int:
    return max(0, size - 1).bit_length()


@COUNT_RULES.register("stablehlo.sort")
def _sort(node: HloNode) -> OpCounts:
    keys = node.operands[0].type
    length = keys.shape[getattr(node.attribute("dimension"), "value", -1)]
    return OpCounts(
        FusionKind.OPAQUE, flops=keys.size * _log2(length), shuffles=_network(keys.size, length, len(node.operands))
    )


def _network(size: int, length: int, arrays: int) -> int:
    """Returns the element moves of a bitonic sort. Each stage moves each element to its partner, and selects one."""
    return 2 * arrays * size * _log2(length) * (_log2(length) + 1) // 2


@COUNT_RULES.register(*_names(chlo="top_k", mhlo="topk", call="TopK"))
def _top_k(node: HloNode) -> OpCounts:
    """Counts a top-k, for which XLA sorts all the values with their indices."""
    source, steps = node.operands[0].type, max(1, _log2(node.results[0].type.shape[-1]))
    return OpCounts(FusionKind.OPAQUE, flops=source.size * steps, shuffles=_network(source.size, source.shape[-1], 2))


@COUNT_RULES.register("ApproxTopK", "PartialReduce")
def _approximate_top_k(node: HloNode) -> OpCounts:
    """Counts a reduction that keeps the best of each bin, so that no scores or indices are stored."""
    return OpCounts(FusionKind.REDUCTION, flops=node.operands[0].type.size)


@COUNT_RULES.register("stablehlo.fft")
def _fft(node: HloNode) -> OpCounts:
    """Counts the customary 5 n log2 n flops for a complex transform, and half of that for a real one."""
    length = math.prod(node.integers("fft_length"))
    size = max(node.operands[0].type.size, node.results[0].type.size)
    factor = 2.5 if "RFFT" in node.keyword("fft_type") else 5
    return OpCounts(FusionKind.OPAQUE, flops=round(factor * size * math.log2(max(1, length))))


@COUNT_RULES.register("stablehlo.rng_bit_generator", "cu_threefry2x32_ffi")
def _random_bits(node: HloNode) -> OpCounts:
    """Counts Threefry, whose 20 rounds of 5 ops and key injections give two words."""
    return OpCounts(FusionKind.OPAQUE, flops=sum(result.type.bytes // 4 for result in node.results) * 58)


_each(_names(call="cu_lu_pivots_to_permutation"), FusionKind.OPAQUE)
