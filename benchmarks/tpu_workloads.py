"""Builds the kernels that the time model, the VMEM model and the tuner are measured on, and reads their timings."""

import csv
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, splash_attention

Function = Callable[..., object]


def array(*shape: int, dtype: jax.typing.DTypeLike = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def matmul(block_m: int, block_k: int, block_n: int, variant: str = "plain") -> Function:
    """Returns a blocked matmul with a 32-bit accumulator. The variants are plain, transposed_rhs and relu."""
    transposed = variant == "transposed_rhs"

    def kernel(x, y, out, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        contraction = ((1,), (int(transposed),)), ((), ())
        total[...] += lax.dot_general(x[...], y[...], contraction, preferred_element_type=total.dtype)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out[...] = (jnp.maximum(total[...], 0) if variant == "relu" else total[...]).astype(out.dtype)

    def multiply(x, y):
        (m, k), n = x.shape, y.shape[0 if transposed else 1]
        if m % block_m or k % block_k or n % block_n:
            raise ValueError("the blocks must divide the matrices")
        integers = jnp.issubdtype(x.dtype, jnp.integer)
        rhs = (
            pl.BlockSpec((block_n, block_k), lambda i, j, s: (j, s))
            if transposed
            else pl.BlockSpec((block_k, block_n), lambda i, j, s: (s, j))
        )
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((m, n), jnp.int32 if integers else x.dtype),
            grid=(m // block_m, n // block_n, k // block_k),
            in_specs=[pl.BlockSpec((block_m, block_k), lambda i, j, s: (i, s)), rhs],
            out_specs=pl.BlockSpec((block_m, block_n), lambda i, j, s: (i, j)),
            scratch_shapes=[pltpu.VMEM((block_m, block_n), jnp.int32 if integers else jnp.float32)],
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        )(x, y)

    return multiply


def whole_k_matmul(block_m: int, block_n: int) -> Function:
    """Returns a matmul with no accumulator: each step contracts all of k."""

    def kernel(x, y, out):
        out[...] = jnp.dot(x[...], y[...], preferred_element_type=jnp.float32).astype(out.dtype)

    def multiply(x, y):
        (m, k), n = x.shape, y.shape[1]
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((m, n), x.dtype),
            grid=(pl.cdiv(m, block_m), pl.cdiv(n, block_n)),
            in_specs=[pl.BlockSpec((block_m, k), lambda i, j: (i, 0)), pl.BlockSpec((k, block_n), lambda i, j: (0, j))],
            out_specs=pl.BlockSpec((block_m, block_n), lambda i, j: (i, j)),
        )(x, y)

    return multiply


def in_place_matmul(block_m: int, block_k: int, block_n: int) -> Function:
    """Returns a matmul that accumulates in its f32 output."""

    def kernel(x, y, out):
        @pl.when(pl.program_id(2) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] += jnp.dot(x[...], y[...], preferred_element_type=jnp.float32)

    def multiply(x, y):
        (m, k), n = x.shape, y.shape[1]
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((m, n), jnp.float32),
            grid=(m // block_m, n // block_n, k // block_k),
            in_specs=[
                pl.BlockSpec((block_m, block_k), lambda i, j, s: (i, s)),
                pl.BlockSpec((block_k, block_n), lambda i, j, s: (s, j)),
            ],
            out_specs=pl.BlockSpec((block_m, block_n), lambda i, j, s: (i, j)),
        )(x, y)

    return multiply


def rowwise(block_rows: int, op: str) -> Function:
    """Returns a kernel that applies the function `op` of `jax.nn` to blocks of whole rows."""

    def kernel(x, out):
        out[...] = getattr(jax.nn, op)(x[...].astype(jnp.float32)).astype(out.dtype)

    def apply(x):
        spec = pl.BlockSpec((block_rows, x.shape[1]), lambda i: (i, 0))
        grid = (pl.cdiv(x.shape[0], block_rows),)
        return pl.pallas_call(kernel, array(*x.shape, dtype=x.dtype), grid=grid, in_specs=[spec], out_specs=spec)(x)

    return apply


def grouped_matmul(block_m: int, block_k: int, block_n: int, transpose_rhs: bool = False) -> Function:
    tiling = block_m, block_k, block_n
    return functools.partial(
        megablox.gmm, preferred_element_type=jnp.bfloat16, tiling=tiling, transpose_rhs=transpose_rhs
    )


def flash(block_q: int, block_kv: int, block_kv_compute: int, causal: bool = True) -> Function:
    blocks = flash_attention.BlockSizes(block_q=block_q, block_k_major=block_kv, block_k=block_kv_compute, block_b=1)
    return functools.partial(flash_attention.flash_attention, causal=causal, block_sizes=blocks)


def flash_gradient(block_q: int, block_kv: int, block_kv_compute: int, causal: bool = True) -> Function:
    q, major, minor = block_q, block_kv, block_kv_compute
    blocks = flash_attention.BlockSizes(q, major, minor, 1, q, major, minor, q, major, minor, q)
    attend = functools.partial(flash_attention.flash_attention, causal=causal, block_sizes=blocks)
    return lambda q, k, v: jax.vjp(attend, q, k, v)[1](q)


def splash(block_q: int, block_kv: int, block_kv_compute: int, causal: bool = True) -> Function:
    def attend(q, k, v):
        lengths = q.shape[2], k.shape[2]
        mask = splash_attention.CausalMask(lengths) if causal else splash_attention.FullMask(lengths)
        blocks = splash_attention.BlockSizes(block_q, block_kv, block_kv_compute)
        masks = splash_attention.MultiHeadMask([mask] * q.shape[1])
        return jax.vmap(splash_attention.make_splash_mha_single_device(masks, block_sizes=blocks))(q, k, v)

    return attend


def splash_by_position(**options: int) -> Function:
    """Returns splash attention as it was timed: on [batch, length, heads, size], scaled and transposed outside it."""
    attend = splash(**options)
    return lambda q, k, v: attend(*(each.swapaxes(1, 2) for each in (q * 0.125, k, v))).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class Record:
    """One published timing: `make_fn(**config)(*args)` took `seconds` on `chip`."""

    table: str
    chip: str
    shape: tuple[int, ...]
    """The problem's sizes. Cross-validation holds out all the records that share them."""
    make_fn: Function
    config: dict[str, int]
    args: tuple[object, ...]
    seconds: float


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            yield {key: int(text) if text.isdigit() else text for key, text in row.items()}


def grouped_matmul_records(folder: Path, equal: bool = False) -> Iterator[Record]:
    """Yields the published timings of the grouped matmul.

    Group sizes that were not recorded are drawn from those that were. With `equal`, they are all the same.
    """
    rows = list(_rows(folder / "tpu_grouped_matmul.csv"))
    listed = [np.array(row["group_sizes"].split(), int) for row in rows if row["group_sizes"][0].isdigit()]
    uneven = np.concatenate([sizes for sizes in listed if np.count_nonzero(sizes) > 1])
    for row in rows:
        m, k, n, groups = shape = row["m"], row["k"], row["n"], row["groups"]
        if row["group_sizes"] == "unrecorded" and not equal:
            ends = np.cumsum([0, *np.random.default_rng(0).choice(uneven, groups)])
            sizes = np.diff(np.round(ends / ends[-1] * m)).astype(np.int32)
        elif row["group_sizes"] in ("equal", "unrecorded"):
            sizes = np.full(groups, m // groups, np.int32)
        else:
            sizes = np.array(row["group_sizes"].split(), np.int32)
        rhs = array(groups, n, k) if row["transpose_rhs"] else array(groups, k, n)
        make_fn = functools.partial(grouped_matmul, transpose_rhs=bool(row["transpose_rhs"]))
        config = {f"block_{axis}": row[f"tile_{axis}"] for axis in "mkn"}
        args = array(m, k), rhs, sizes
        yield Record(
            f"matmul, {'equal' if equal else 'uneven'} groups",
            row["chip"],
            shape,
            make_fn,
            config,
            args,
            float(row["ms"]) / 1e3,
        )


def attention_records(folder: Path) -> Iterator[Record]:
    for row in _rows(folder / "tpu_attention.csv"):
        q = array(row["batch"], row["q_len"], row["q_heads"], row["head_dim"])
        k, v = (array(row["batch"], row["kv_len"], row["kv_heads"], row[size]) for size in ("head_dim", "v_head_dim"))
        make_fn = functools.partial(splash_by_position, causal=bool(row["causal"]))
        config = {name: row[name] for name in ("block_q", "block_kv", "block_kv_compute")}
        yield Record("attention", row["chip"], q.shape, make_fn, config, (q, k, v), float(row["ms"]) / 1e3)


def matmul_records(folder: Path) -> Iterator[Record]:
    """Yields the published timings of plain matmuls. They are wall-clock times, which include dispatch."""
    for row in _rows(folder / "v5e_matmul.csv"):
        x = array(row["size"], row["size"])
        make_fn = functools.partial(matmul, variant=row["variant"])
        config = {name: row[name] for name in ("block_m", "block_k", "block_n")}
        yield Record("matmul", "v5e", x.shape, make_fn, config, (x, x), float(row["microseconds"]) / 1e6)


def records(folder: Path) -> list[Record]:
    grouped = [*grouped_matmul_records(folder), *grouped_matmul_records(folder, equal=True)]
    return [*grouped, *attention_records(folder), *matmul_records(folder)]
