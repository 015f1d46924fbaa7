"""Counts of the StableHLO and CHLO ops, and of the custom calls that XLA itself implements."""

import functools
import json
import math
import re
from collections.abc import Iterable

from jaxlib.mlir.dialects import stablehlo

from smalti.cost.annotations import given_cost
from smalti_passes.cost_annotate.program import collectives, products  # noqa: F401  (they register rules)
from smalti_passes.cost_annotate.program.counts import COUNT_RULES, Counts, Kind
from smalti_passes.cost_annotate.program.graph import BRANCHES, TO_GLOBAL, TO_LOCAL, WHILE, Block, Node

KERNEL = "tpu_custom_call"
BROADCASTS = ("stablehlo.broadcast_in_dim", "stablehlo.broadcast")
CONSTANTS = ("stablehlo.constant", "sdy.constant", "chlo.constant", "arith.constant")


def count(node: Node) -> Counts:
    """By the user's word if there is any, else by the built-in rule."""
    if (given := given_cost(node.op, node.name)) is not None:
        return Counts(Kind.OPAQUE, given=given)
    rule = COUNT_RULES.get(node.name)
    return rule(node) if rule else Counts(Kind.OPAQUE, unknown=True)


def _names(**by_dialect: str) -> list[str]:
    """`_names(chlo="erf erfc", call="Qr")`: a custom call's target has no prefix."""
    prefixes = {dialect: "" if dialect == "call" else f"{dialect}." for dialect in by_dialect}
    return [prefixes[dialect] + name for dialect, names in by_dialect.items() for name in names.split()]


def _each(names: Iterable[str], kind: Kind, flops: int = 0, transcendentals: int = 0) -> None:
    """Registers ops that do so much for each element of their result."""

    of_size = functools.lru_cache(64)(lambda size: Counts(kind, flops * size, transcendentals * size))
    COUNT_RULES.register(*names)(lambda node: of_size(node.results[0].type.size if node.results else 0))


def _applied(region: Block, times: int, kind: Kind, **details: object) -> Counts:
    """The counts of an op that runs a region on scalars so many times."""
    inner = [count(node) for node in region.walk()]
    flops, transcendentals = sum(c.flops + c.matmul_flops for c in inner), sum(c.transcendentals for c in inner)
    details["unknown"] = any(counts.unknown for counts in inner)
    return Counts(kind, flops=flops * times, transcendentals=transcendentals * times, **details)  # type: ignore[arg-type]


_each(
    _names(
        stablehlo="reshape bitcast_convert optimization_barrier get_tuple_element tuple after_all create_token"
        " set_dimension_size",
        sdy="sharding_constraint reshard propagation_barrier data_flow_edge sharding_group all_slice"
        " replicated_to_unreduced sharded_to_unreduced",
        call="Sharding SPMDFullToShardShape SPMDShardToFullShape LayoutConstraint annotate_device_placement Pin Unpin"
        " shape_assertion xla.sdy.FuncResultSharding xla.sdy.ShardingGroup control_dep all-gather-done all-reduce-done"
        " all-to-all-done collective-permute-done reduce-scatter-done"
        f" {TO_LOCAL} {TO_GLOBAL}",
    ),
    Kind.ALIAS,
)
_each(_names(call="AllocateBuffer CreateBuffer"), Kind.LITERAL)
_each(
    _names(
        stablehlo="broadcast broadcast_in_dim transpose slice dynamic_slice reverse iota partition_id replica_id"
        " get_dimension_size",
        chlo="constant_like",
    ),
    Kind.VIEW,
)
_each(_names(stablehlo="concatenate pad complex reduce_precision"), Kind.ELEMENTWISE)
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
    Kind.ELEMENTWISE,
    flops=1,
)
_each(_names(stablehlo="clamp fma"), Kind.ELEMENTWISE, flops=2)
_each(_names(stablehlo="batch_norm_inference"), Kind.ELEMENTWISE, flops=4)
_each(_names(stablehlo="batch_norm_training batch_norm_grad"), Kind.OPAQUE, flops=8)
_each(
    _names(
        stablehlo="atan2 cbrt cosine exp2 exponential exponential_minus_one log log2 log_plus_one logistic power rng"
        " rsqrt sine sqrt tan tanh",
        chlo="_asin_acos_kernel acos acosh asin asinh atan atanh bessel_i1e cosh digamma erf erf_inv erfc exp2 lgamma"
        " log2 polygamma sinh tan zeta broadcast_atan2 broadcast_polygamma broadcast_power broadcast_zeta",
        mhlo="erf tan acos acosh asin asinh atanh cosh sinh",
    ),
    Kind.ELEMENTWISE,
    transcendentals=1,
)
_each([*BRANCHES, *_names(stablehlo="send recv infeed outfeed")], Kind.OPAQUE)


@COUNT_RULES.register(WHILE)
def _while(node: Node) -> Counts:
    return Counts(Kind.OPAQUE, overwrites=tuple(range(len(node.operands))))


@COUNT_RULES.register(*CONSTANTS)
def _constant(node: Node) -> Counts:
    tensor = node.results[0].type
    # jaxlib cannot open an attribute of complex numbers.
    opens = not tensor.dtype.startswith("complex")
    is_splat = tensor.size == 1 or (opens and getattr(node.attribute("value"), "is_splat", False))
    return Counts(Kind.VIEW if is_splat else Kind.LITERAL)


@COUNT_RULES.register("stablehlo.convert")
def _convert(node: Node) -> Counts:
    """It fuses with whichever side leaves the narrower array in memory."""
    widens = node.results[0].type.bitwidth >= node.operands[0].type.bitwidth
    return Counts(Kind.VIEW if widens else Kind.ELEMENTWISE)


@COUNT_RULES.register(KERNEL)
def _kernel(node: Node) -> Counts:
    aliases = map(stablehlo.OutputOperandAlias, node.attribute("output_operand_aliases", ()))
    return Counts(Kind.OPAQUE, overwrites=tuple(alias.operand_index for alias in aliases))


@COUNT_RULES.register("stablehlo.map")
def _map(node: Node) -> Counts:
    return _applied(node.regions[0], node.results[0].type.size, Kind.ELEMENTWISE)


@COUNT_RULES.register("stablehlo.reduce")
def _reduce(node: Node) -> Counts:
    return _applied(node.regions[0], max(0, node.operands[0].type.size - node.results[0].type.size), Kind.REDUCTION)


def cumulative_axis(node: Node) -> int | None:
    """A `reduce_window` is how JAX spells cumsum and its kin, and XLA turns it back into a scan."""
    source, window = node.operands[0].type, node.integers("window_dimensions")
    padding = node.integers("padding", [0] * 2 * len(window))
    for axis, size in enumerate(source.shape if node.results[0].type.shape == source.shape else ()):
        if sorted(padding[2 * axis : 2 * axis + 2]) == [0, size - 1] and size == window[axis] == math.prod(window) > 1:
            return axis
    return None


@COUNT_RULES.register("stablehlo.reduce_window")
def _reduce_window(node: Node) -> Counts:
    out = node.results[0].type
    if (axis := cumulative_axis(node)) is None:
        return _applied(node.regions[0], out.size * (math.prod(node.integers("window_dimensions")) - 1), Kind.REDUCTION)
    steps = out.size * _log2(out.shape[axis])
    return _applied(node.regions[0], out.size - out.size // out.shape[axis], Kind.OPAQUE, shuffles=steps)


@COUNT_RULES.register("chlo.scan")
def _scan(node: Node) -> Counts:
    steps = node.operands[0].type.shape[node.attribute("dimension").value]
    return _applied(node.regions[0], steps, Kind.REDUCTION)


@COUNT_RULES.register("stablehlo.select_and_scatter")
def _select_and_scatter(node: Node) -> Counts:
    windows = node.operands[1].type.size
    select = _applied(node.regions[0], windows * (math.prod(node.integers("window_dimensions")) - 1), Kind.REDUCTION)
    return Counts(Kind.REDUCTION, flops=select.flops + _applied(node.regions[1], windows, Kind.REDUCTION).flops)


@COUNT_RULES.register("stablehlo.gather", "stablehlo.torch_index_select")
def _gather(node: Node) -> Counts:
    return Counts(Kind.ELEMENTWISE, reads={0: node.results[0].type.size}, serial=_indices(node, 1, "dimension_numbers"))


def _indices(node: Node, operand: int, numbers: str) -> int:
    """How many places a gather or a scatter addresses."""
    indices, found = node.operands[operand].type, re.search(r"index_vector_dim = (\d+)", str(node.attribute(numbers)))
    axis = int(found[1]) if found else 0
    return indices.size // max(math.prod(indices.shape[axis : axis + 1]), 1)


@COUNT_RULES.register("stablehlo.scatter")
def _scatter(node: Node) -> Counts:
    updates, targets = node.operands[-1].type.size, tuple(range(len(node.results)))
    reads = dict.fromkeys(targets, updates)
    serial = 2 * _indices(node, len(targets), "scatter_dimension_numbers")  # Each place is read, and then written.
    return _applied(
        node.regions[0], updates, Kind.UPDATE, reads=reads, writes=updates, overwrites=targets, serial=serial
    )


@COUNT_RULES.register("stablehlo.dynamic_update_slice")
def _update_slice(node: Node) -> Counts:
    return Counts(Kind.UPDATE, reads={0: 0}, writes=node.operands[1].type.size, overwrites=(0,))


def _log2(size: int) -> int:
    return max(0, size - 1).bit_length()


@COUNT_RULES.register("stablehlo.sort")
def _sort(node: Node) -> Counts:
    keys = node.operands[0].type
    length = keys.shape[getattr(node.attribute("dimension"), "value", -1)]
    return Counts(
        Kind.OPAQUE, flops=keys.size * _log2(length), shuffles=_network(keys.size, length, len(node.operands))
    )


def _network(size: int, length: int, arrays: int) -> int:
    """Each stage of a bitonic sort moves every element beside its partner, and selects one of the two."""
    return 2 * arrays * size * _log2(length) * (_log2(length) + 1) // 2


@COUNT_RULES.register(*_names(chlo="top_k", mhlo="topk", call="TopK"))
def _top_k(node: Node) -> Counts:
    """XLA sorts all the values, with their indices."""
    source, steps = node.operands[0].type, max(1, _log2(node.results[0].type.shape[-1]))
    return Counts(Kind.OPAQUE, flops=source.size * steps, shuffles=_network(source.size, source.shape[-1], 2))


@COUNT_RULES.register("ApproxTopK", "PartialReduce")
def _approximate_top_k(node: Node) -> Counts:
    """It keeps the best of each bin as the scores go by, so neither they nor their indices are stored."""
    return Counts(Kind.REDUCTION, flops=node.operands[0].type.size)


@COUNT_RULES.register("stablehlo.fft")
def _fft(node: Node) -> Counts:
    """The customary 5 n log2 n of a complex transform, and half that of a real one."""
    length = math.prod(node.integers("fft_length"))
    size = max(node.operands[0].type.size, node.results[0].type.size)
    factor = 2.5 if "RFFT" in node.keyword("fft_type") else 5
    return Counts(Kind.OPAQUE, flops=round(factor * size * math.log2(max(1, length))))


@COUNT_RULES.register("stablehlo.rng_bit_generator", "cu_threefry2x32_ffi")
def _random_bits(node: Node) -> Counts:
    """Threefry's 20 rounds of 5 ops, and its key injections, give two words."""
    return Counts(Kind.OPAQUE, flops=sum(result.type.bytes // 4 for result in node.results) * 58)


def _factorization(names: Iterable[str], long: float, short: float) -> None:
    """Registers an op that takes `long * m * n**2 + short * n**3` flops for each m by n matrix, m >= n."""

    def rule(node: Node) -> Counts:
        *batch, rows, columns = node.operands[0].type.shape
        m, n = max(rows, columns), min(rows, columns)
        return Counts(Kind.OPAQUE, flops=round(math.prod(batch) * (long * m * n**2 + short * n**3)))

    COUNT_RULES.register(*names)(rule)


# The leading terms of the textbook algorithms.
_factorization(_names(stablehlo="cholesky", call="Cholesky cusolver_potrf_ffi"), 0, 1 / 3)
_factorization(_names(call="LuDecomposition cusolver_getrf_ffi"), 1, -1 / 3)
_factorization(
    _names(call="Qr ProductOfElementaryHouseholderReflectors cusolver_geqrf_ffi cusolver_orgqr_ffi"), 2, -2 / 3
)
_factorization(_names(call="Eigh cusolver_syevd_ffi"), 0, 9)
_factorization(_names(call="cusolver_sytrd_ffi"), 0, 4 / 3)
_factorization(_names(call="cusolver_gesvd_ffi cusolver_gesvdj_ffi"), 14, 8)
_each(_names(call="cu_lu_pivots_to_permutation"), Kind.OPAQUE)


@COUNT_RULES.register(
    *(
        f"__cudnn$fmha{bias}Softmax{dropout}{way}"
        for bias in ("", "ScaleBias")
        for dropout in ("", "Dropout")
        for way in ("", "Backward")
    )
)
def _flash_attention(node: Node) -> Counts:
    """Two products forwards and five backwards, on the scores that the mask leaves. No score goes to memory."""
    config = json.loads(node.attribute("backend_config").value)["cudnn_fmha_backend_config"]
    batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    reach = min(int(config.get("sliding_window_length") or keys), keys)
    seen = reach - (reach - 1) * min(reach, queries) / (2 * queries) if "CAUSAL" in config["mask_type"] else keys
    scores, (depth, width) = round(batch * heads * queries * seen), (node.operands[at].type.shape[-1] for at in (0, 2))
    flops = 2 * scores * (3 * depth + 2 * width if "Backward" in node.name else depth + width)
    return Counts(Kind.OPAQUE, flops=4 * scores, transcendentals=scores, matmul_flops=flops)


@COUNT_RULES.register("cusolver_syrk_ffi")
def _symmetric_product(node: Node) -> Counts:
    return Counts(Kind.OPAQUE, flops=node.operands[0].type.size * node.results[0].type.shape[-1])


@COUNT_RULES.register("stablehlo.triangular_solve")
def _triangular_solve(node: Node) -> Counts:
    return Counts(Kind.OPAQUE, flops=node.operands[0].type.shape[-1] * node.operands[1].type.size)
