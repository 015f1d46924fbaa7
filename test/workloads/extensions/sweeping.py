"""Makes cases from lists of options, and their inputs."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from workloads.case import Case
from workloads.primitives import values

CASES = {}
"""A name starts with that of the primitive and a slash."""

TYPES = ["float32", "bfloat16", "float8_e4m3fn", "int32", "uint32", "int8", "uint16", "bool"]
NUMBERS = TYPES[:-1]
FEW = ["float32", "bfloat16", "uint8", "bool"]
INDICES = ["int32", "uint32", "int8", "uint8"]


def sweep(primitive=None, **options):
    """Adds cases of a function of the options, so that any two values of two options meet in some case.

    An option is a list, or a dictionary that names its values. Without `primitive`, the first option names it, and each
    of its values gets all the cases.
    """
    named = {key: each if isinstance(each, dict) else {str(x): x for x in each} for key, each in options.items()}
    lists = [list(each) for each in named.values()]
    if primitive:
        chosen = [(primitive, labels, labels) for labels in _covering_pairs(lists)]
    else:
        chosen = [(first, (first, *rest), rest) for first in lists[0] for rest in _covering_pairs(lists[1:])]

    def register(build):
        for name, labels, shown in chosen:
            arguments = {key: named[key][label] for key, label in zip(named, labels, strict=True)}
            title = re.sub("[ ']", "", "-".join([build.__name__, *shown]))
            CASES[f"{name}/{title}"] = functools.partial(build, **arguments)
        return build

    return register


def _covering_pairs(options):
    size = min(2, len(options))
    pairs = {labels: set(itertools.combinations(enumerate(labels), size)) for labels in itertools.product(*options)}
    left = set().union(*pairs.values())
    while left:
        best = max(pairs, key=lambda labels: len(pairs[labels] & left))
        left -= pairs.pop(best)
        yield best


def awkward(dtype, shape, seed=0):
    """Returns values with many ties, and with the type's limits, NaNs, infinities and both zeros."""
    return values(dtype, int(np.prod(shape)), seed, True).reshape(shape)


def small(dtype, shape, seed=0):
    """Returns small whole numbers for floats, whose sums are exact, and any values for the other types."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return awkward(dtype, shape, seed)
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(jnp.dtype(dtype))


def indices(dtype, shape, size, in_range=False):
    """Returns indices into an axis of `size`, with repeats. Unless `in_range`, some lie past either end."""
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    outside = [] if in_range else [info.max, info.min, size, -1, -size - 1]
    pool = [size - 1, size - 1, *outside, 0, *rng.integers(0, size, 4)]
    return np.resize(pool, int(np.prod(shape))).astype(dtype).reshape(shape)


def on_values(op, *args, tolerance=0.0):
    """Returns the case of a kernel that applies `op` to its whole inputs. It may have several results, and scalars."""

    def reference(*arrays):
        return [x if x.shape else x.reshape(1, 1) for x in jax.tree.leaves(op(*arrays))]

    def kernel(*refs):
        for out, result in zip(refs[len(args) :], reference(*(ref[...] for ref in refs[: len(args)])), strict=True):
            out[...] = result

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.eval_shape(reference, *args)]
    return Case(pl.pallas_call(kernel, shapes), args, jax.jit(reference), tolerance)
