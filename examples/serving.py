"""One step of serving an 8B-parameter transformer in bf16, with a KV cache, split over a mesh by its heads."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS, WIDTH, HIDDEN, VOCABULARY = 32, 4096, 14336, 128256
KV_HEADS, GROUP, HEAD_SIZE = 8, 4, 128


def norm(x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


@jax.jit
def layer(x, w, cache, position):
    """Adds the tokens of `x` to the cache at `position`, and attends to all that is in it."""
    h = norm(x)
    q = jnp.einsum("btd,dngh->bngth", h, w["query"])
    new = (jnp.einsum("btd,dnh->bnth", h, w[name]) for name in ("key", "value"))
    k, v = (lax.dynamic_update_slice_in_dim(old, part, position, 2) for old, part in zip(cache, new, strict=True))
    scores = jnp.einsum("bngth,bnsh->bngts", q, k) * HEAD_SIZE**-0.5
    is_earlier = jnp.arange(k.shape[2]) <= position + jnp.arange(x.shape[1])[:, None]
    mixed = jnp.einsum("bngts,bnsh->bngth", jax.nn.softmax(scores, where=is_earlier), v)
    x += jnp.einsum("bngth,nghd->btd", mixed, w["out"])
    h = norm(x)
    x += (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
    return x, (k, v)


def serve(weights, caches, tokens, position):
    """Returns the next token of each sequence, and the new caches."""
    x, new_caches = weights["embedding"][tokens], []
    for w, cache in zip(weights["layers"], caches, strict=True):
        x, cache = layer(x, w, cache, position)
        new_caches.append(cache)
    return (norm(x[:, -1]) @ weights["unembedding"]).argmax(-1), new_caches


def serving_step(batch, tokens=1, context=4096, devices=8):
    """The jitted step, and the shapes of its arguments. Decoding takes one token of each sequence, and prefill many."""
    mesh = AbstractMesh((devices,), ("model",), (AxisType.Auto,))

    def array(shape, *spec, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    w = {
        "query": array((WIDTH, KV_HEADS, GROUP, HEAD_SIZE), None, "model"),
        "key": array((WIDTH, KV_HEADS, HEAD_SIZE), None, "model"),
        "value": array((WIDTH, KV_HEADS, HEAD_SIZE), None, "model"),
        "out": array((KV_HEADS, GROUP, HEAD_SIZE, WIDTH), "model"),
        "gate": array((WIDTH, HIDDEN), None, "model"),
        "up": array((WIDTH, HIDDEN), None, "model"),
        "down": array((HIDDEN, WIDTH), "model"),
    }
    weights = {
        "embedding": array((VOCABULARY, WIDTH), "model"),
        "layers": [w] * LAYERS,
        "unembedding": array((WIDTH, VOCABULARY), None, "model"),
    }
    caches = [(array((batch, KV_HEADS, context, HEAD_SIZE), None, "model"),) * 2] * LAYERS
    step = jax.jit(serve, donate_argnames="caches")
    return step, weights, caches, array((batch, tokens), dtype=jnp.int32), array((), dtype=jnp.int32)
