"""A decoder of 7B parameters in Flax, and its training step with Optax's AdamW. Nothing here allocates a weight."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS, WIDTH, HIDDEN, HEADS, VOCABULARY, LENGTH = 32, 4096, 16384, 32, 32000, 2048
POLICIES = {
    "none": jax.checkpoint_policies.everything_saveable,
    "products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


def pin(mesh, x, *rest):
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("data", *rest)))


def dense(name, features, axes):
    initial = nn.with_partitioning(nn.initializers.lecun_normal(), axes)
    return nn.Dense(features, use_bias=False, dtype=jnp.bfloat16, kernel_init=initial, name=name)


class Attention(nn.Module):
    mesh: AbstractMesh

    @nn.compact
    def __call__(self, x):
        projected = (pin(self.mesh, dense(name, WIDTH, ("data", "model"))(x), None, "model") for name in "qkv")
        q, k, v = (each.reshape(*x.shape[:2], HEADS, -1) for each in projected)
        mixed = nn.dot_product_attention(q, k, v, mask=jnp.tri(LENGTH, dtype=bool))
        return dense("out", WIDTH, ("model", "data"))(mixed.reshape(x.shape))


class Mlp(nn.Module):
    mesh: AbstractMesh

    @nn.compact
    def __call__(self, x):
        hidden = pin(self.mesh, dense("up", HIDDEN, ("data", "model"))(x), None, "model")
        return dense("down", WIDTH, ("model", "data"))(nn.gelu(hidden))


class Layer(nn.Module):
    mesh: AbstractMesh

    @nn.compact
    def __call__(self, x, _):
        for part in Attention(self.mesh, name="attention"), Mlp(self.mesh, name="mlp"):
            x = pin(self.mesh, x + part(pin(self.mesh, nn.RMSNorm(dtype=x.dtype)(x))))
        return x, None


class Decoder(nn.Module):
    mesh: AbstractMesh
    remat: str

    @nn.compact
    def __call__(self, tokens):
        initial = nn.with_partitioning(nn.initializers.normal(), ("model", "data"))
        x = pin(self.mesh, nn.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16, embedding_init=initial)(tokens))
        layer = nn.remat(Layer, policy=POLICIES[self.remat], prevent_cse=False)
        stacked = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: None}}
        layers = nn.scan(layer, length=LAYERS, split_rngs={"params": True}, **stacked)
        x, _ = layers(self.mesh, name="layers")(x, None)
        return pin(self.mesh, dense("head", VOCABULARY, ("data", "model"))(x), None, "model")


def train(state, tokens):
    def loss(params):
        logits = state.apply_fn({"params": params}, tokens).astype(jnp.float32)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(jnp.roll(tokens, -1, 1), VOCABULARY)).mean()

    gradients = jax.grad(loss)(state.params)
    with jax.named_scope("optimizer"):
        return state.apply_gradients(grads=gradients)


def training_step(data=64, model=1, batch=128, remat="none", donate=False):
    """The jitted step, and the shapes of its arguments."""
    mesh = AbstractMesh((data, model), ("data", "model"), (AxisType.Auto,) * 2)
    decoder, optimizer = Decoder(mesh, remat), optax.adamw(3e-4)
    tokens = jax.ShapeDtypeStruct((batch, LENGTH), jnp.int32, sharding=NamedSharding(mesh, P("data")))

    def start(tokens):
        params = decoder.init(jax.random.key(0), tokens)["params"]
        return TrainState.create(apply_fn=decoder.apply, params=params, tx=optimizer)

    shapes = jax.eval_shape(start, tokens)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), nn.get_partition_spec(shapes))
    state = jax.tree.map(
        lambda one, own: jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=own), nn.unbox(shapes), shardings
    )
    return jax.jit(train, out_shardings=shardings, donate_argnums=(0,) * donate), state, tokens
