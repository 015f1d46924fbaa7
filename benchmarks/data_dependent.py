"""Costs production kernels whose work depends on their data, with no `trips=`, and fails if one has an unknown.

    python benchmarks/data_dependent.py path/to/tpu-inference

The fused MoE has the sizes of tpu-inference's `test_basic`, on 8 devices, and is run on seeded values. The attention
kernels get real tables and shapes for the rest. The matmul FLOPs are shown beside those that the result needs: a
kernel also multiplies its padding.
"""

import argparse
import functools
import importlib
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import paged_attention, ragged_paged_attention
from preparation import import_fused_moe

import smalti

HEADS, KV_HEADS, HEAD, PAGE = 32, 8, 128, 16
BATCHES = {
    "mixed": [(5, 18), (1, 129), (120, 597), (1, 122), (1, 64), (32, 322), (251, 463), (1, 181)],
    "256 decodes": [(1, 100 + 15 * number) for number in range(256)],
}
"""The new tokens and the whole length of each sequence."""


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def fused_moe(checkout):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(1, 8), ("data", "model"))
    blocks = {"bt": 32, "bf": 1024, "bd1": 1024, "bd2": 1024, "btc": 32, "bfc": 256, "bd1c": 256, "bd2c": 256}
    fn = functools.partial(import_fused_moe(checkout), mesh, top_k=8, **blocks)
    args = bf16(256, 1024), bf16(128, 2, 1024, 1024), bf16(128, 1024, 1024), bf16(256, 128)
    return fn, args, 256 * 8 * 3 * 2 * 1024**2 // 8


def tables(batch):
    """Returns the lengths, the pages of each sequence, where its new tokens start, and the FLOPs of attention."""
    new, lengths = np.array(batch, np.int32).T
    pages = -(-lengths.max() // 256) * 256 // PAGE
    indices = np.arange(len(batch) * pages, dtype=np.int32).reshape(-1, pages)
    pairs = sum(count * length - count * (count - 1) // 2 for count, length in batch)
    return lengths, indices, np.cumsum([0, *new], dtype=np.int32), 4 * HEADS * HEAD * pairs


def ragged_v3(batch):
    kernel = importlib.import_module("tpu_inference.kernels.ragged_paged_attention.v3.kernel")
    lengths, indices, starts, flops = tables(batch)
    new = bf16(512, KV_HEADS, HEAD)
    cache = bf16(*kernel.get_kv_cache_shape(indices.size, PAGE, KV_HEADS, HEAD, jnp.bfloat16))
    fn = functools.partial(kernel.ragged_paged_attention, m_block_sizes=(64, 256, 32, 128), vmem_limit_bytes=60 << 20)
    kinds = np.array([0, 0, len(batch)], np.int32)
    return fn, (bf16(512, HEADS, HEAD), new, new, cache, lengths, indices.ravel(), starts, kinds), flops


def ragged(batch):
    lengths, indices, starts, flops = tables(batch)
    fn = functools.partial(
        ragged_paged_attention.ragged_paged_attention, num_kv_pages_per_block=16, num_queries_per_block=32
    )
    cache, count = bf16(indices.size, PAGE, 2 * KV_HEADS, HEAD), np.array([len(batch)], np.int32)
    return fn, (bf16(512, HEADS, HEAD), cache, lengths, indices, starts, count), flops


def paged(batch):
    lengths, indices, _, flops = tables(batch)
    fn = functools.partial(paged_attention.paged_attention, pages_per_compute_block=16)
    cache = bf16(KV_HEADS, indices.size, PAGE, HEAD)
    return fn, (bf16(len(batch), HEADS, HEAD), cache, cache, lengths, indices), flops


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", help="a checkout of vllm-project/tpu-inference")
    parser.add_argument("--only", default="", help="costs only the kernels whose names contain this")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    kernels = {"tpu-inference's fused MoE": (fused_moe(arguments.checkout), True)}
    for name, batch in BATCHES.items():
        kernels[f"tpu-inference's ragged paged attention v3, {name}"] = ragged_v3(batch), False
        kernels[f"JAX's ragged paged attention, {name}"] = ragged(batch), False
    kernels["JAX's paged attention, 256 decodes"] = paged(BATCHES["256 decodes"]), False
    print("| Kernel | `run` | Predicted on a 7x | FLOPs over those needed | CPU time |\n|---|---|--:|--:|--:|")
    for name, ((fn, args, flops), run) in kernels.items():
        if arguments.only in name:
            start = time.process_time()
            cost = smalti.estimate(fn, *args, target="7x", run=run)
            figures = f"{cost.seconds * 1e6:.0f} µs | {cost.matmul_flops / flops:.2f}"
            print(f"| {name} | {run} | {figures} | {time.process_time() - start:.0f} s |", flush=True)
            if guessed := [kernel for kernel in cost.kernels if kernel.unknowns or kernel.depends_on_data]:
                raise SystemExit(f"{name} has guesses: {guessed[0].unknowns} {guessed[0].notes}")


if __name__ == "__main__":
    main()
