"""Counts the work of linear algebra, and of the calls into cuDNN, cuBLAS, cuSOLVER and LAPACK.

A factorization or a solve counts the leading terms of the textbook algorithm.
"""

import json
import math

from smalti.framework import PassError
from smalti_passes.cost_annotate.program.counts import COUNT_RULES, FusionKind, OpCounts
from smalti_passes.cost_annotate.program.graph import HloNode
from smalti_passes.cost_annotate.program.matmuls import contraction


def _routines(*names: str) -> list[str]:
    """Returns the calls of LAPACK's routines for each type, and those of cuSOLVER's."""
    libraries = "lapack_s", "lapack_d", "lapack_c", "lapack_z", "cusolver_"
    return [f"{library}{name}_ffi" for name in names for library in libraries]


def _factorization(names: list[str], long: float, short: float) -> None:
    """Registers an op that takes `long * m * n**2 + short * n**3` flops for each m by n matrix, m >= n."""

    def rule(node: HloNode) -> OpCounts:
        *batch, rows, columns = node.operands[0].type.shape
        m, n = max(rows, columns), min(rows, columns)
        return OpCounts(FusionKind.OPAQUE, flops=round(math.prod(batch) * (long * m * n**2 + short * n**3)))

    COUNT_RULES.register(*names)(rule)


_factorization(["stablehlo.cholesky", "Cholesky", *_routines("potrf")], 0, 1 / 3)
_factorization(["LuDecomposition", *_routines("getrf")], 1, -1 / 3)
_factorization(["Qr", "cuhybrid_geqp3", *_routines("geqrf", "geqp3")], 2, -2 / 3)
_factorization(["ProductOfElementaryHouseholderReflectors", *_routines("orgqr", "ungqr")], 2, -2 / 3)
_factorization(["Eigh", *_routines("syevd", "heevd")], 0, 9)
_factorization(["cuhybrid_eig_real", "cuhybrid_eig_comp", *_routines("geev", "gees")], 0, 25)
_factorization(_routines("sytrd", "hetrd"), 0, 4 / 3)
_factorization(_routines("gehrd"), 0, 10 / 3)
_factorization(_routines("gesvd", "gesvdj", "gesvdp", "gesdd"), 14, 8)


@COUNT_RULES.register("cusolver_syrk_ffi")
def _symmetric_matmul(node: HloNode) -> OpCounts:
    return OpCounts(FusionKind.OPAQUE, flops=node.operands[0].type.size * node.results[0].type.shape[-1])


@COUNT_RULES.register("stablehlo.triangular_solve", "__cublas$triangularSolve", *_routines("trsm"))
def _triangular_solve(node: HloNode) -> OpCounts:
    return OpCounts(FusionKind.OPAQUE, flops=node.operands[0].type.shape[-1] * node.operands[1].type.size)


@COUNT_RULES.register("cusparse_gtsv2_ffi", *_routines("gtsv"))
def _tridiagonal_solve(node: HloNode) -> OpCounts:
    """Counts 3 flops for each row of the matrix, and 5 for each element of the right-hand sides."""
    return OpCounts(FusionKind.OPAQUE, flops=3 * node.operands[0].type.size + 5 * node.operands[3].type.size)


@COUNT_RULES.register(*_routines("ormqr", "unmqr"))
def _apply_reflectors(node: HloNode) -> OpCounts:
    """Counts 4 flops for each reflector and each element of the result that it reaches."""
    *_, rows, _ = node.operands[0].type.shape
    reflectors = node.operands[1].type.shape[-1]
    flops = node.results[0].type.size * reflectors * (4 * rows - 2 * reflectors) // max(rows, 1)
    return OpCounts(FusionKind.OPAQUE, flops=flops)


def _config(node: HloNode, key: str) -> dict:
    """Returns one entry of a call's configuration, which is JSON."""
    try:
        return json.loads(node.attribute("backend_config").value)[key]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise PassError(node.op, f"the call of {node.name} has no {key} in its backend_config") from None


@COUNT_RULES.register(
    *(
        f"__cudnn$fmha{bias}Softmax{dropout}{way}"
        for bias in ("", "ScaleBias")
        for dropout in ("", "Dropout")
        for way in ("", "Backward")
    ),
    "__cudnn$fmhaSoftmaxF8",
    "__cudnn$fmhaSoftmaxBackwardF8",
)
def _flash_attention(node: HloNode) -> OpCounts:
    """Counts cuDNN's attention: two matmuls forwards and five backwards, on the unmasked scores only."""
    config = _config(node, "cudnn_fmha_backend_config")
    batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    reach = min(int(config.get("sliding_window_length") or keys), keys)
    seen = reach - (reach - 1) * min(reach, queries) / (2 * queries) if "CAUSAL" in config["mask_type"] else keys
    scores = round(batch * heads * queries * seen)
    depth, width = (node.operands[at].type.shape[-1] for at in (0, 2))
    flops = 2 * scores * (3 * depth + 2 * width if "Backward" in node.name else depth + width)
    return OpCounts(FusionKind.OPAQUE, flops=4 * scores, transcendentals=scores, matmul_flops=flops)


@COUNT_RULES.register("__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8")
def _cublas_matmul(node: HloNode) -> OpCounts:
    config = _config(node, "gemm_backend_config")
    numbers = config["dot_dimension_numbers"]
    batch, summed = (map(int, numbers.get(f"lhs_{kind}_dimensions", ())) for kind in ("batch", "contracting"))
    counts = contraction(node, batch, summed, precision=str(config.get("precision_config")))
    counts.kind = FusionKind.OPAQUE
    return counts
