"""Reads published TPU timings of ops, programs and training steps, and builds a similar function for each."""

import csv
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import training_step
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from smalti.targets import System

_TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32, "i32": jnp.int32}


class Record(NamedTuple):
    """One published timing: `fn(*args)` took `seconds`. Cross-validation holds out a whole `family` at a time."""

    table: str
    family: str
    name: str
    target: System
    fn: Callable[..., object]
    args: tuple[object, ...]
    seconds: float
    peak_bytes: int = 0


def records(folder: Path) -> Iterator[Record]:
    """Yields a record for each row of the three tables in `folder`."""
    for row in _rows(folder / "tpu_operations.csv"):
        text = row["operation"]
        target = System(row["chip"], 2 if "two slices" in text else 1)
        fn, args = _operation(text)
        yield Record("operations", text.partition(" ")[0], text, target, fn, args, float(row["microseconds"]) / 1e6)
    for row in _rows(folder / "tpu_programs.csv"):
        name = f"{row['program']} {row['arguments']}"
        family = next(family for family in ("gated", "attention", "entropy") if family in row["program"])
        fn, args = _PROGRAMS[row["program"]], _arrays(row["arguments"])
        yield Record("programs", family, name, System(row["chip"]), fn, args, float(row["ms"]) / 1e3, row["peak_bytes"])
    for row in _rows(folder / "tpu_training_steps.csv"):
        name = f"{row['model']} on {row['devices']}"
        target = System(row["chip"], row["slices"])
        fn, args = training_step.step_for(row)
        yield Record("training steps", row["model"], name, target, fn, args, float(row["seconds"]))


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            yield {key: int(text) if text.isdigit() else text for key, text in row.items()}


def _arrays(text: str) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Returns the shapes that a text such as "bf16[8,128] f32[128]" names."""
    found = re.findall(r"(\w+)\[([\d,]+)\]", text)
    return tuple(jax.ShapeDtypeStruct(tuple(map(int, sizes.split(","))), _TYPES[kind]) for kind, sizes in found)


def _gated(activation, x, w):
    both = jnp.tensordot(x, w, 1).reshape(*x.shape[:-1], -1).astype(jnp.float32)
    return (activation(both[..., : w.shape[-1]]) * both[..., w.shape[-1] :]).astype(x.dtype)


def _cross_entropy(x, labels, w):
    return -(jax.nn.one_hot(labels, w.shape[1], dtype=x.dtype) * jax.nn.log_softmax(x @ w)).sum(dtype=jnp.float32)


def _attention(is_causal, q, k, v):
    if k.shape[-2] != 1:
        k, v = (jnp.repeat(each, q.shape[-2] // k.shape[-2], axis=-2) for each in (k, v))
    scores = jnp.einsum("...thd,...shd->...hts", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    if is_causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -1e30)
    mixed = jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(scores), v, preferred_element_type=jnp.float32)
    return mixed.astype(q.dtype)


_PROGRAMS = {
    "gated_sigmoid": functools.partial(_gated, jax.nn.sigmoid),
    "gated_silu": functools.partial(_gated, jax.nn.silu),
    "cross_entropy": _cross_entropy,
    "attention": functools.partial(_attention, False),
    "causal_attention": functools.partial(_attention, True),
}


def _operation(text: str) -> tuple[Callable[..., object], tuple[object, ...]]:
    """Returns a function and its arguments, for a description in tpu_operations.csv."""
    if found := re.fullmatch(r"matmul bf16 (\d+)\^3", text):
        return jnp.matmul, _arrays(f"bf16[{found[1]},{found[1]}]") * 2
    if found := re.fullmatch(r"copy (\d+) B", text):
        return jnp.negative, _arrays(f"f32[{int(found[1]) // 4096},1024]")
    if "matmul" in text:
        return _matmul_on_eight_chips(text.startswith("collective"))
    if text.startswith("psum"):
        mesh = _mesh(x=2, y=256) if "two slices" in text else _mesh(x=256)
        return jax.shard_map(
            lambda x: lax.psum(x, "x"), mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False
        ), _arrays(text)
    mesh = _mesh(y=8, x=4) if "8x4" in text else _mesh(x=4, y=4 if "2x2x2" in text else 2)
    gather = functools.partial(lax.all_gather, axis_name="x", tiled=True)
    return jax.shard_map(gather, mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False), _arrays(text)[-1:]


def _mesh(**sizes: int) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def _matmul_on_eight_chips(overlaps: bool) -> tuple[Callable[..., object], tuple[object, ...]]:
    """Returns the scaling book's sharded int32 matmul. With `overlaps`, it is the collective matmul, on a ring."""
    mesh, specs = _mesh(x=2, y=4), (P("x", "y"), P(None, "y"))

    def ring(x, w):
        total = 0
        for step in range(4):
            total += x @ lax.dynamic_slice_in_dim(w, (lax.axis_index("y") + step) % 4 * x.shape[1], x.shape[1])
            x = lax.ppermute(x, "y", [(at, (at - 1) % 4) for at in range(4)])
        return total

    fn = jax.shard_map(ring, mesh=mesh, in_specs=specs, out_specs=specs[0]) if overlaps else jnp.matmul
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    shapes = zip(_arrays("i32[1024,2048] i32[2048,8192]"), shardings, strict=True)
    return jax.jit(fn, out_shardings=shardings[0]), tuple(shape.update(sharding=own) for shape, own in shapes)
