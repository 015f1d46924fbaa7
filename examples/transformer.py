"""The gradient of a 70B-parameter transformer with splash attention, on 256 TPUs, costed from shapes alone."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import smalti


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 80
    width: int = 8192
    hidden: int = 28672
    heads: int = 64
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 128256
    batch: int = 256
    length: int = 8192
    block: int = 1024
    """Of splash attention."""
    data: int = 64
    """Devices that split the batch, and the weights when they are not in use."""
    model: int = 4
    """Devices that split the heads and the hidden layer."""
    remat: bool = True
    scan: bool = True

    @property
    def mesh(self):
        return AbstractMesh((self.data, self.model), ("data", "model"), (AxisType.Auto,) * 2)

    def sharding(self, *spec):
        return NamedSharding(self.mesh, P(*spec))


def arguments(c):
    """The shapes and shardings of the weights and the tokens."""

    def weight(shape, *spec):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=c.sharding(*spec))

    def stacked(shape, *spec):
        return weight((c.layers, *shape), None, *spec)

    layers = {
        "norms": stacked((2, c.width)),
        "query": stacked((c.width, c.heads, c.head_size), "data", "model"),
        "key": stacked((c.width, c.kv_heads, c.head_size), "data", "model"),
        "value": stacked((c.width, c.kv_heads, c.head_size), "data", "model"),
        "out": stacked((c.heads, c.head_size, c.width), "model", None, "data"),
        "gate": stacked((c.width, c.hidden), "data", "model"),
        "up": stacked((c.width, c.hidden), "data", "model"),
        "down": stacked((c.hidden, c.width), "model", "data"),
    }
    table = weight((c.vocabulary, c.width), "model", "data")
    weights = {"embedding": table, "layers": layers, "norm": weight((c.width,)), "unembedding": table}
    return weights, jax.ShapeDtypeStruct((c.batch, c.length), jnp.int32, sharding=c.sharding("data"))


def norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[-2])[:, None] * 500_000.0 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attention(c):
    """A kernel runs on one device, so it goes in a shard_map."""
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    blocks = splash.BlockSizes(**{f"block_{name}": c.block for name in names})
    mask = splash.MultiHeadMask([splash.CausalMask((c.length, c.length))] * (c.heads // c.model))
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks)
    spec = P("data", "model")
    return jax.shard_map(jax.vmap(kernel), mesh=c.mesh, in_specs=spec, out_specs=spec, check_vma=False)


def layer(c, attend, x, w):
    h = lax.with_sharding_constraint(norm(x, w["norms"][0]), c.sharding("data"))
    q, k, v = (jnp.einsum("btd,dnh->bnth", h, w[name]) for name in ("query", "key", "value"))
    q, k, v = lax.with_sharding_constraint((q, k, v), c.sharding("data", "model"))
    mixed = attend(rotate(q) / math.sqrt(c.head_size), rotate(k), v)
    x += jnp.einsum("bnth,nhd->btd", mixed, w["out"])
    x = lax.with_sharding_constraint(x, c.sharding("data", "model"))
    h = lax.with_sharding_constraint(norm(x, w["norms"][1]), c.sharding("data"))
    gate, up = lax.with_sharding_constraint((h @ w["gate"], h @ w["up"]), c.sharding("data", None, "model"))
    x += lax.with_sharding_constraint(jax.nn.silu(gate) * up, c.sharding("data", None, "model")) @ w["down"]
    return lax.with_sharding_constraint(x, c.sharding("data", "model"))


def loss(c, attend, weights, tokens):
    step = functools.partial(layer, c, attend)
    step = jax.checkpoint(step) if c.remat else step
    x = lax.with_sharding_constraint(weights["embedding"][tokens], c.sharding("data", "model"))
    if c.scan:
        x, _ = lax.scan(lambda x, w: (step(x, w), None), x, weights["layers"])
    else:
        for number in range(c.layers):
            x = step(x, {name: stack[number] for name, stack in weights["layers"].items()})
    h = lax.with_sharding_constraint(norm(x, weights["norm"]), c.sharding("data"))
    logits = jnp.einsum("btd,vd->btv", h, weights["unembedding"], preferred_element_type=jnp.float32)
    wanted = jax.nn.one_hot(jnp.roll(tokens, -1, 1), c.vocabulary)
    return (jax.nn.logsumexp(logits, -1) - (logits * wanted).sum(-1)).mean()


def gradient(c):
    """The function to cost, and its arguments."""
    weights, tokens = arguments(c)
    shardings = jax.tree.map(lambda weight: weight.sharding, weights)
    return jax.jit(jax.grad(functools.partial(loss, c, attention(c))), out_shardings=shardings), weights, tokens


if __name__ == "__main__":
    step, weights, tokens = gradient(Config())
    print(f"{sum(weight.size for weight in jax.tree.leaves(weights)) / 1e9:.1f}B parameters")
    print(smalti.estimate(step, weights, tokens, target="v5p"))
