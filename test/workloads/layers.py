"""Whole kernels for the layers of models, each written once in `jnp` and run on whole arrays in VMEM."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from workloads.case import Case, data

f32, bf16, i32, i8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.int8
CASES = {}


def layer(*arrays, tolerance=2e-2):
    """Registers a function as a case. Each of `arrays` is an argument's type and sizes."""

    def register(op):
        def build():
            args = tuple(data(tuple(shape), dtype, seed) for seed, (dtype, *shape) in enumerate(arrays))

            def kernel(*refs):
                results = jax.tree.leaves(op(*(ref[...] for ref in refs[: len(args)])))
                for ref, result in zip(refs[len(args) :], results, strict=True):
                    ref[...] = result

            return Case(pl.pallas_call(kernel, jax.eval_shape(op, *args)), args, op, tolerance)

        CASES[op.__name__] = build
        return op

    return register


def dot(a, b, contraction=((1,), (0,))):
    return lax.dot_general(a, b, (contraction, ((), ())), preferred_element_type=i32 if a.dtype == i8 else f32)


def iota(shape, axis):
    return lax.broadcasted_iota(i32, shape, axis)


@layer((bf16, 64, 768), (bf16, 1, 768), (bf16, 1, 768))
def layer_norm(x, scale, bias):
    wide = x.astype(f32)
    centred = wide - wide.mean(1, keepdims=True)
    return (centred * lax.rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * scale + bias).astype(bf16)


@layer((f32, 64, 512), (f32, 64, 512), (f32, 512))
def layer_norm_gradient(x, dy, scale):
    centred = x - x.mean(1)[:, None]
    inverse = lax.rsqrt((centred * centred).mean(1) + 1e-5)[:, None]
    unit, scaled = centred * inverse, dy * scale
    dx = (scaled - scaled.mean(1)[:, None] - unit * (scaled * unit).mean(1)[:, None]) * inverse
    return dx, (dy * unit).sum(0), dy.sum(0)


@layer((f32, 64, 256), (f32, 256, 128))
def top_one_routing(x, router):
    scores = dot(jnp.round(x), jnp.round(router)) - iota((1, 128), 1) / 256  # No two are equal.
    return jnp.argmax(scores, 1, keepdims=True)


@layer((f32, 64, 1024))
def greedy_sampling(logits):
    return jnp.argmax(logits, 1, keepdims=True)


@layer((jnp.uint8, 64, 512))
def scale_pixels(x):
    return (x.astype(i32).astype(f32) / 255).astype(bf16)


@layer((f32, 128, 256), (f32, 1, 256))
def batch_norm(x, scale):
    mean = x.mean(0, keepdims=True)
    return (x - mean) * lax.rsqrt(((x - mean) ** 2).mean(0, keepdims=True) + 1e-5) * scale


@layer((f32, 32, 4, 128))
def group_norm(x):
    centred = x - x.mean(2, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(2, keepdims=True) + 1e-5)


@layer((bf16, 128, 256), (bf16, 256, 512), (bf16, 256, 512), (bf16, 512, 256))
def swiglu(x, gate, up, down):
    return dot((jax.nn.silu(dot(x, gate)) * dot(x, up)).astype(bf16), down).astype(bf16)


@layer((bf16, 64, 1024))
def split_gate(x):
    return x[:, :512] * jnp.maximum(x[:, 512:], 0)


@layer((bf16, 128, 512), (bf16, 128, 512), (bf16, 1, 512))
def residual_and_bias(x, y, bias):
    return jnp.where(x > 0, x + y + bias, y * 0.5)


@layer((bf16, 16, 512), (i8, 512, 512), (f32, 1, 512))
def weight_only_int8(x, w, scale):
    return (dot(x, w.astype(bf16)) * scale).astype(bf16)


@layer((bf16, 64, 512), (i8, 256, 512), (f32, 1, 256))
def dynamic_int8(x, w, scale):
    wide = x.astype(f32)
    step = jnp.abs(wide).max(1, keepdims=True) / 127
    return (dot(jnp.round(wide / step).astype(i8), w, ((1,), (1,))).astype(f32) * step * scale).astype(bf16)


@layer((i32, 64, 256), (f32, 1, 256), tolerance=0)
def unpack_nibbles(packed, scale):
    return jnp.concatenate([((packed >> shift) & 15).astype(f32) * scale for shift in (0, 4, 8, 12)])


@layer((f32, 64, 512), (f32, 64, 512), (f32, 64, 512), (bf16, 64, 512))
def adam(w, mean, square, gradient):
    gradient = gradient.astype(f32)
    mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square * square + 0.01 * gradient * gradient
    return w - 1e-3 * mean / (jnp.sqrt(square) + 1e-3), mean, square


@layer((f32, 128, 64), tolerance=1e-5)
def top_two_routing(logits):
    column, weights = iota(logits.shape, 1), jax.nn.softmax(logits)
    chosen = jnp.zeros(logits.shape, bool)
    for _ in range(2):
        left = jnp.where(chosen, -1, weights)
        first = jnp.where(left == left.max(1, keepdims=True), column, 64).astype(f32).min(1, keepdims=True)
        chosen |= column == first.astype(i32)
    return jnp.where(chosen, weights, 0)


@layer((bf16, 128, 128), (bf16, 256, 128), (bf16, 256, 128))
def sliding_window(q, k, v):
    scores = 30 * jnp.tanh(dot(q, k, ((1,), (1,))) / 30)
    distance = iota(scores.shape, 0) + 128 - iota(scores.shape, 1)
    weights = jax.nn.softmax(jnp.where((distance >= 0) & (distance < 96), scores - distance.astype(f32) / 8, -1e30))
    return dot(weights.astype(bf16), v).astype(bf16)


@layer((bf16, 4, 128), (bf16, 512, 128), (bf16, 512, 128))
def decode_attention(q, k, v):
    scores = dot(q, k, ((1,), (1,))) / 11
    weights = jnp.exp(scores - scores.max(1, keepdims=True))
    return (dot(weights.astype(bf16), v) / weights.sum(1, keepdims=True)).astype(bf16)


@layer((bf16, 128, 256), (bf16, 128, 256))
def narrow_heads(q, k):
    heads = (slice(start, start + 64) for start in range(0, 256, 64))
    mixed = [dot(jax.nn.softmax(dot(q[:, at], k[:, at], ((1,), (1,))) / 8).astype(bf16), k[:, at]) for at in heads]
    return jnp.concatenate(mixed, 1).astype(bf16)


@layer((f32, 4, 64, 128), (f32, 4, 64, 128))
def batched_attention(q, k):
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k) / 32), k)


@layer((f32, 64, 128), (f32, 64, 128), (f32, 64, 128), (f32, 128, 128), (f32, 64, 1))
def chunk_of_linear_attention(q, k, v, state, decay):
    scores = jnp.where(iota((64, 64), 0) >= iota((64, 64), 1), dot(q, k, ((1,), (1,))), 0)
    return dot(scores, v) + dot(q * jnp.exp(decay), state), state + dot(k.T, v)


@layer((f32, 8, 256), (f32, 8, 256), (f32, 256, 1024))
def lstm_cell(h, c, w):
    i, f, g, o = jnp.split(dot(h, w) / 16, 4, 1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


@layer((f32, 67, 256), (f32, 4, 256), tolerance=1e-5)
def causal_convolution(x, taps):
    return sum(x[at : at + 64] * taps[at : at + 1] for at in range(4))


@layer((bf16, 67, 256), (bf16, 4, 256))
def narrow_convolution(x, taps):
    return sum(x[at : at + 64].astype(f32) * taps[at : at + 1].astype(f32) for at in range(4)).astype(bf16)


@layer((f32, 66, 258), tolerance=1e-5)
def stencil(x):
    return x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1] - 4 * x[1:-1, 1:-1]


@layer((f32, 128, 128), (f32, 256, 128))
def distances(x, y):
    return (x * x).sum(1)[:, None] + (y * y).sum(1)[None, :] - 2 * dot(x, y, ((1,), (1,)))


@layer((i32, 128, 1), (bf16, 256, 256))
def embedding(tokens, table):
    return dot((tokens + 8 == iota((128, 256), 1)).astype(bf16), table).astype(bf16)


@layer((f32, 128, 1000), tolerance=1e-5)
def log_sum_exp(x):
    most = x.max(1)
    return most + jnp.log(jnp.exp(x - most[:, None]).sum(1))


@layer((f32, 64, 512), (f32, 64, 512), tolerance=1e-4)
def squared_error(x, y):
    return jnp.full((1, 1), ((x - y) ** 2).sum())


@layer((bf16, 16, 8, 128), (f32, 16, 1, 128))
def rotary_heads(x, angle):
    turned = jnp.concatenate([-x[..., 64:], x[..., :64]], -1)
    return (x * jnp.cos(angle) + turned * jnp.sin(angle)).astype(bf16)


@layer((f32, 16, 8, 256), tolerance=1e-5)
def pooling(x):
    return x.max(1) + x.mean(0).sum(0, keepdims=True)


@layer((i32, 32, 256), (f32, 32, 256), tolerance=1e-6)
def dropout(bits, x):
    mixed = (bits ^ (bits << 13)) * 1664525 + iota(bits.shape, 1)
    return jnp.where((mixed & 1023) < 922, x / 0.9, 0)


@layer((bf16, 256, 128), (bf16, 256, 384))
def weight_gradient(x, dy):
    return dot(x, dy, ((0,), (0,))), dy.astype(f32).sum(0, keepdims=True)


@layer((f32, 1, 512), (f32, 256, 512), (f32, 256))
def matrix_vector(x, w, bias):
    return (w * x).sum(1) + bias
