"""Block configurations over arrays too large to be placed in VMEM, on both sides of the limit.

A case's name is JSON: the kernel, its configuration, and the shapes and types of its arguments.
"""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import tpu_workloads


class Case(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]


def name_of(kernel: str, config: dict[str, Any], *args: Any) -> str:
    return json.dumps([kernel, config, [[str(np.dtype(arg.dtype)), *arg.shape] for arg in args]])


def build(name: str) -> Case:
    kernel, config, args = json.loads(name)
    arrays = (tpu_workloads.array(*shape, dtype=jnp.dtype(dtype)) for dtype, *shape in args)
    return Case(getattr(tpu_workloads, kernel)(**config), tuple(arrays))


class _AnyName(dict[str, Callable[[], Case]]):
    def __missing__(self, name: str) -> Callable[[], Case]:
        return lambda: build(name)


CASES = _AnyName()


def _matmul(rng: random.Random, mib: float) -> str | None:
    kernel = rng.choice(["matmul"] * 4 + ["whole_k_matmul", "in_place_matmul", "grouped_matmul"])
    dtype = jnp.dtype(rng.choice(["bfloat16"] * 3 + ["float32"] + ["int8"] * (kernel == "matmul")))
    m, k, n = (rng.choice([128, 256, 512, 1024, 2048, 4096]) for _ in "mkn")
    if not mib / 6 < (2 * (m * k + k * n + m * n) * dtype.itemsize + 4 * m * n) / 2**20 < mib * 1.4:
        return None
    config: dict[str, Any] = {"block_m": m, "block_k": k, "block_n": n}
    shapes = [(16384, 16384)] * 2
    if kernel == "matmul":
        config["variant"] = rng.choice(["plain", "plain", "transposed_rhs", "relu"])
    elif kernel == "whole_k_matmul":
        shapes = [(65536, config.pop("block_k")), (k, 65536)]
        if k < 1024 or dtype.itemsize > 2:
            return None
    elif kernel == "grouped_matmul":
        shapes = [(32768, 8192), (8, 8192, 8192)]
    args = [tpu_workloads.array(*shape, dtype=dtype) for shape in shapes]
    return name_of(kernel, config, *args, *[tpu_workloads.array(8, dtype=jnp.int32)] * (kernel == "grouped_matmul"))


def _attention(rng: random.Random, mib: float) -> str | None:
    kernel, width = rng.choice(["flash", "splash"]), rng.choice([64, 128, 128, 256])
    q, kv, compute = (rng.choice([128, 256, 512, 1024, 2048, 4096]) for _ in range(3))
    if compute > kv or not mib / 16 < 4 * q * kv / 2**20 <= mib * 2:
        return None
    config = {"block_q": q, "block_kv": kv, "block_kv_compute": compute, "causal": rng.random() < 0.5}
    dtype = rng.choice([jnp.bfloat16] * 3 + [jnp.float32])
    return name_of(kernel, config, *[tpu_workloads.array(16, 16, 8192, width, dtype=dtype)] * 3)


def _other(rng: random.Random, mib: float) -> str | None:
    if rng.random() < 0.4:
        q, kv, compute = (rng.choice([256, 512, 1024, 2048]) for _ in range(3))
        config = {"block_q": q, "block_kv": kv, "block_kv_compute": compute}
        args = [tpu_workloads.array(8, 16, 8192, 128)] * 3
        return name_of("flash_gradient", config, *args) if compute <= kv and q * kv <= mib * 2**17 else None
    rows, columns = rng.choice([64, 128, 256, 512, 1024]), rng.choice([1024, 2048, 4096, 8192])
    config = {"block_rows": rows, "op": rng.choice(["softmax", "gelu", "standardize", "log_softmax"])}
    x = tpu_workloads.array(1 << 17, columns, dtype=rng.choice([jnp.bfloat16, jnp.float32]))
    return name_of("rowwise", config, x) if mib / 32 <= rows * columns / 2**18 <= mib / 2 else None


FAMILIES = {"matmul": _matmul, "attention": _attention, "other": _other}


def draw(families: list[str], limit_bytes: int, seed: int) -> Iterator[str]:
    """Distinct cases, from each of the families in turn. It ends when one has no more."""
    rng, seen = random.Random(seed), {None}
    while True:
        for family in families:
            names = (FAMILIES[family](rng, limit_bytes / 2**20) for _ in range(10_000))
            if (name := next((name for name in names if name not in seen), None)) is None:
                return
            seen.add(name)
            yield name
