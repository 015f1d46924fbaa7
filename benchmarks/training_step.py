"""Builds a decoder's training step with the sizes, sharding and rematerialisation of a published run.

The optimiser is AdamW. The code is not that of the published run.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

HEAD = 128
BATCH = "data", "fsdp"


def policy(text):
    """Returns the checkpoint policy that a row's "remat" column names, such as "matmuls" or "offload:q k v"."""
    kind, _, names = text.partition(":")
    policies = jax.checkpoint_policies
    if kind == "offload":
        return policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=names.split(),
            offload_src="device",
            offload_dst="pinned_host",
        )
    if kind == "matmuls":
        return policies.dots_with_no_batch_dims_saveable
    return policies.save_only_these_names(*names.split())


def normalise(x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def rotate(x):
    """Applies the rotary position embedding."""
    angle = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, HEAD // 2)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angle).astype(x.dtype), jnp.sin(angle).astype(x.dtype)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def heads_first(kernel, q, k, v):
    return jax.vmap(kernel)(*(a.swapaxes(1, 2) for a in (q * 0.125, k, v))).swapaxes(1, 2)


def step_for(row):
    """Returns the jitted step and its arguments, for a row of tpu_training_steps.csv."""
    sizes = row["slices"], row["devices"] // row["slices"] // row["tensor"], row["tensor"]
    mesh = AbstractMesh(sizes, (*BATCH, "tensor"), (AxisType.Auto,) * 3)

    def on(*spec):
        return NamedSharding(mesh, P(*spec))

    def pin(x):
        return lax.with_sharding_constraint(x, on(BATCH, None, "tensor"))

    names = ["q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute"]
    if not row["fused_backward"]:
        names += ["q_dq", "kv_dq"]
    blocks = splash.BlockSizes(
        **{f"block_{name}": row["block"] for name in names}, use_fused_bwd_kernel=bool(row["fused_backward"])
    )
    mask = splash.MultiHeadMask([splash.CausalMask((row["length"],) * 2)] * (row["heads"] // row["tensor"]))
    kernel, by_head = splash.make_splash_mha_single_device(mask, block_sizes=blocks), P(BATCH, None, "tensor")
    attend = jax.shard_map(
        functools.partial(heads_first, kernel), mesh=mesh, in_specs=by_head, out_specs=by_head, check_vma=False
    )

    def layer(x, w):
        w = {name: value.astype(x.dtype) for name, value in w.items()}
        x = checkpoint_name(pin(x), "input")
        h = pin(normalise(x))
        q, k, v = (pin(h @ w[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
        mixed = attend(*(checkpoint_name(a, name) for a, name in zip((rotate(q), rotate(k), v), "qkv", strict=True)))
        x += checkpoint_name(pin(mixed.reshape(*x.shape[:2], -1) @ w["o"]), "o")
        h = pin(normalise(x))
        inner = jax.nn.silu(pin(h @ w["up"])) * (pin(h @ w["gate"]) if row["gated"] else 1)
        return x + pin(inner @ w["down"]), None

    def loss(weights, tokens):
        x = pin(jax.nn.one_hot(tokens, row["vocabulary"], dtype=jnp.bfloat16) @ weights["embed"].astype(jnp.bfloat16))
        x = lax.scan(jax.checkpoint(layer, policy=policy(row["remat"]), prevent_cse=False), x, weights["layers"])[0]
        logits = pin(pin(normalise(x)) @ weights["head"].astype(x.dtype)).astype(jnp.float32)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens, row["vocabulary"])).sum(-1).mean()

    def step(state, tokens):
        weights, mean, square = state
        gradient = jax.grad(loss)(weights, tokens)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = jax.tree.map(lambda s, g: 0.95 * s + 0.05 * g * g, square, gradient)
        return (
            jax.tree.map(lambda w, m, s: w - 3e-4 * (m * lax.rsqrt(s + 1e-8) + 0.1 * w), weights, mean, square),
            mean,
            square,
        )

    def into(n, *stack):
        return jax.ShapeDtypeStruct(
            (*stack, row["width"], n), jnp.float32, sharding=on(*[None] * len(stack), "fsdp", "tensor")
        )

    def out_of(n, *stack):
        return jax.ShapeDtypeStruct(
            (*stack, n, row["width"]), jnp.float32, sharding=on(*[None] * len(stack), "tensor", "fsdp")
        )

    wide = {"q": row["heads"] * HEAD, "k": row["kv_heads"] * HEAD, "v": row["kv_heads"] * HEAD, "up": row["mlp"]}
    layers = {
        name: into(n, row["layers"]) for name, n in (wide | ({"gate": row["mlp"]} if row["gated"] else {})).items()
    }
    layers |= {"o": out_of(row["heads"] * HEAD, row["layers"]), "down": out_of(row["mlp"], row["layers"])}
    state = ({"embed": out_of(row["vocabulary"]), "layers": layers, "head": into(row["vocabulary"])},) * 3
    tokens = jax.ShapeDtypeStruct(
        (row["batch_per_device"] * row["devices"], row["length"]), jnp.int32, sharding=on(BATCH)
    )
    return jax.jit(step, donate_argnums=0, out_shardings=jax.tree.map(lambda a: a.sharding, state)), (state, tokens)
