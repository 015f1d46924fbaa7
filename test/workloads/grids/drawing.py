"""Draws a random `pallas_call` with a grid of small blocks. Its values are random floats, so a change of order shows.

Most calls are ordinary tiled kernels. Some have a trap: an index map, an alias or a scratch buffer that makes the
order of the steps matter.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

CHIPS = "v4", "v5e", "v5p", "v6e", "7x"
COLUMNS = 128


class Call(NamedTuple):
    """A function of one `pallas_call`, whose operands are `args`. `dtype` is its result's.

    `features` names what was drawn.
    """

    fn: Callable
    args: list[np.ndarray]
    grid: tuple[int, ...]
    dtype: np.dtype
    chip: str
    features: frozenset[str]


def draw(seed):
    return _Drawing(np.random.default_rng(seed)).call()


def _iota(y, axis):
    return lax.broadcasted_iota(jnp.int32, y.shape, axis)


# Each takes a block of values and the step's index along each axis, by the axis's role.
ROW_WISE = {
    "tanh": lambda y, at: jnp.tanh(y) * 1.7,
    "softmax": lambda y, at: jax.nn.softmax(y),
    "center rows": lambda y, at: y - y.mean(1, keepdims=True),
    "center columns": lambda y, at: y - y.sum(0, keepdims=True) * 0.1,
    "total": lambda y, at: y * y.sum(keepdims=True),
    "roll": lambda y, at: y + pltpu.roll(y, 3, 1),
    "halves": lambda y, at: jnp.concatenate([y[:, 64:], y[:, :64]], 1),
    "gram": lambda y, at: (y @ y.T) @ y * 0.01,
    "loop": lambda y, at: lax.fori_loop(0, 9, lambda i, z: z * 0.9 + y * i.astype(y.dtype), y),
}
PLACED = {
    "iota": lambda y, at: y + (_iota(y, 0) - _iota(y, 1)).astype(y.dtype),
    "causal": lambda y, at: jnp.where(at["row"] * 16 + _iota(y, 0) * 8 >= at["column"] * 4 + _iota(y, 1), y, 0.5),
    "program_id": lambda y, at: y * jnp.asarray(at["row"] + 2 * at["batch"] + 3 * at["column"] + 1).astype(y.dtype),
    "branch": lambda y, at: lax.cond(jnp.asarray(at["row"]) > at["column"], lambda: y * 3.1, lambda: y - 1),
    "trips": lambda y, at: lax.fori_loop(0, at["row"] + at["sum"], lambda _, z: z * 1.1, y),
    "num_programs": lambda y, at: y * jnp.asarray(pl.num_programs(0)).astype(y.dtype),
}
OPS = ROW_WISE | PLACED
MIXING = {"softmax", "center rows", "center columns", "total", "roll", "halves", "gram"}
"""These would spread the padding of an edge block."""
MAPS = {
    "backwards": lambda i, n, table: n - 1 - i,
    "halved": lambda i, n, table: i // 2,
    "shifted": lambda i, n, table: lax.min(i + 1, n - 1),
    "wrapped": lambda i, n, table: lax.rem(i, min(n, 2)),
    "table": lambda i, n, table: lax.rem(table[i], n),
    "constant": lambda i, n, table: 0,
}


class _Drawing:
    def __init__(self, random):
        self.random, self.features = random, set()
        roles = [role for role in ("batch", "row", "column") if self.chance(0.35 if role == "batch" else 0.7)]
        self.roles = [str(role) for role in random.permutation(roles or ["row"])]
        if self.has("sum", 0.35):
            self.roles.insert(0 if self.has("revisit", 0.06) else len(self.roles), "sum")
        sizes = (1, 2, 2, 3, 4) if len(self.roles) > 2 else (2, 3, 4, 4, 5, 6, 7, 8)
        self.sizes = dict.fromkeys(("batch", "row", "column", "sum"), 1)
        self.sizes |= {role: self.pick(*sizes) for role in self.roles}
        self.dtype = jnp.bfloat16 if self.has("bf16", 0.25) else jnp.float32
        self.rows = self.pick(8, 8, 16) * (2 if self.dtype == jnp.bfloat16 and self.chance(0.7) else 1)
        self.ops = [self.pick(*OPS) for _ in range(self.pick(0, 1, 1, 2, 2, 3))]
        self.features.update(self.ops)
        self.has_edges = MIXING.isdisjoint(self.ops) and self.has("edges", 0.3)
        self.short = {"row": self.pick(0, 1, 5), "column": self.pick(0, 1, 70)} if self.has_edges else {}
        self.batch_block = None if self.has("squeezed", 0.7) else 1
        self.arrays, self.specs = {}, {}

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def has(self, feature, share):
        if found := self.chance(share):
            self.features.add(feature)
        return found

    def operand(self, dimensions, odd_share=0.15, dtype=None):
        """Returns an array and its BlockSpec. Each dimension is a role with a block size, or has no role."""
        roles, blocks = zip(*dimensions, strict=True)
        odd = {self.pick(*self.roles): self.pick(*MAPS)} if self.chance(odd_share) else {}
        self.features.update(name for role, name in odd.items() if role in roles)

        def index_map(*given):
            at = self.indices(given[:-1])
            return tuple(MAPS[odd[r]](at[r], self.sizes[r], given[-1]) if r in odd else at.get(r, 0) for r in roles)

        shape = [self.sizes.get(role, 1) * (block or 1) - self.short.get(role, 0) for role, block in dimensions]
        data = self.random.standard_normal(shape, np.float32).astype(dtype or self.dtype)
        mode = pl.Buffered(1) if self.has("one buffer", 0.04) else None
        return data, pl.BlockSpec(blocks, index_map, pipeline_mode=mode)

    def indices(self, point):
        return dict.fromkeys(self.sizes, 0) | dict(zip(self.roles, point, strict=True))

    def add(self, name, *dimensions, **options):
        self.arrays[name], self.specs[name] = self.operand(dimensions, **options)

    def call(self):
        batch = [("batch", self.batch_block)] if "batch" in self.roles else []
        row, column = ("row", self.rows), ("column", COLUMNS)
        if self.has("matmul", 0.35):
            self.add("x", *batch, row, ("sum", COLUMNS))
            transposed = self.has("transposed", 0.3)
            self.add("w", *batch * self.chance(0.4), *[("sum", COLUMNS), column][:: -1 if transposed else 1])
        else:
            self.add("x", *batch, *[("sum", None)] * ("sum" in self.roles), row, column)
        if self.has("bias", 0.3):
            self.add(
                "bias", *self.pick([(None, 1), column], [row, (None, 1)], [column], [row, column]), dtype=np.float32
            )
        result, result_spec = self.operand([*batch, row, column], odd_share=0.06)
        if self.has("alias", 0.2):
            self.add("old", *batch, row, column, odd_share=0.5)
            if self.chance(0.6):
                self.specs["old"] = result_spec
        if self.has("dma", 0.08):
            self.arrays["far"] = self.random.standard_normal((5, self.rows, COLUMNS), np.float32)
            self.specs["far"] = pl.BlockSpec(memory_space=pl.ANY)
        return self.wrapped(jax.ShapeDtypeStruct(result.shape, result.dtype), result_spec)

    def scratch(self):
        block, found = (self.rows, COLUMNS), {}
        if "sum" in self.roles and self.has("accumulator", 0.6):
            found["total"] = pltpu.VMEM(block, jnp.float32)
        if self.has("temporary", 0.15):
            found["temporary"] = pltpu.VMEM(block, jnp.float32)
        if not self.has_edges and self.has("carry", 0.12):
            found["carry"] = pltpu.VMEM(block, jnp.float32)
        if "far" in self.arrays:
            found["landing"] = pltpu.VMEM((2, *block), jnp.float32)
        return found

    def wrapped(self, result, result_spec):
        scratch, names = self.scratch(), list(self.arrays)
        self.carried_from = int(self.random.integers(len(self.roles)))
        self.stale = "far" in self.arrays and self.has("stale landing", 0.3)
        dynamic = self.pick(*self.roles) if self.has("dynamic", 0.06) else None
        is_parallel = "carry" not in scratch and self.has("parallel", 0.3)
        semantics = ["parallel" if is_parallel and role != "sum" else "arbitrary" for role in self.roles]

        def fn(*args):
            *size, table = args[: 1 + bool(dynamic)]
            grid = tuple(size[0] if role == dynamic else self.sizes[role] for role in self.roles)
            specs = [self.specs[name] for name in names]
            return pl.pallas_call(
                functools.partial(self.kernel, ["table", *names, "out", *scratch]),
                result,
                grid_spec=pltpu.PrefetchScalarGridSpec(1, grid, specs, result_spec, list(scratch.values())),
                input_output_aliases={1 + names.index("old"): 0} if "old" in names else {},
                compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            )(table, *args[1 + bool(dynamic) :])

        table = self.random.integers(8, size=8, dtype=np.int32)
        args = [np.int32(self.sizes[dynamic])] if dynamic else []
        args += [table, *self.arrays.values()]
        sizes = tuple(self.sizes[role] for role in self.roles)
        return Call(fn, args, sizes, result.dtype, self.pick(*CHIPS), frozenset(self.features))

    def kernel(self, names, *given):
        refs = dict(zip(names, given, strict=True))
        point = [pl.program_id(axis) for axis in range(len(self.roles))]
        at, out = self.indices(point), refs["out"]

        def read(name):
            value = refs[name][...]
            return value.reshape(value.shape[-2:])

        def write(y):
            out[...] = y.astype(out.dtype).reshape(out.shape)

        y = read("x")
        if "w" in refs:
            y = jnp.dot(y, read("w").T if "transposed" in self.features else read("w"), preferred_element_type="f")
        y = y.astype(jnp.float32)
        if "bias" in refs:
            y += read("bias")
        if "old" in refs:
            y -= read("old").astype(jnp.float32)
        if "far" in refs:
            y = self.fetching(y, refs, at)
        for name in self.ops:
            y = OPS[name](y, at)
        if "temporary" in refs:
            refs["temporary"][...] = y
            y = refs["temporary"][...] * y
        if "carry" in refs:
            is_first = sum(point[self.carried_from :]) == 0
            pl.when(is_first)(lambda: refs["carry"].__setitem__(..., jnp.ones_like(y)))
            refs["carry"][...] = y = refs["carry"][...] * 0.5 + y
        if "sum" not in self.roles or "revisit" in self.features:
            write(y)
        elif "total" in refs:
            pl.when(at["sum"] == 0)(lambda: refs["total"].__setitem__(..., jnp.zeros_like(y)))
            refs["total"][...] += y
            pl.when(at["sum"] == self.sizes["sum"] - 1)(lambda: write(refs["total"][...]))
        else:
            pl.when(at["sum"] == 0)(lambda: write(jnp.zeros_like(y)))
            write(read("out").astype(jnp.float32) + y)

    def fetching(self, y, refs, at):
        """Adds slabs that a loop fetches. With a stale landing, each iteration also reads the slab before its own."""
        landing = refs["landing"]
        if self.stale:
            landing[...] = jnp.zeros_like(landing)

        def add(i, y):
            pltpu.sync_copy(refs["far"].at[lax.rem(i + refs["table"][i] + at["row"], 5)], landing.at[i & 1])
            return y * 0.5 + landing[i & 1] + (landing[1 - (i & 1)] if self.stale else 0)

        return lax.fori_loop(0, 3 + at["column"] % 2, add, y)
