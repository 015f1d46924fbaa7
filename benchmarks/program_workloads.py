"""Published timings of operations, plain programs and training steps on TPUs, each with a function that is like it."""

import csv
import functools
import re
from collections.abc import Iterator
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
    """Cross-validation holds out all the records of a `family` together."""

    table: str
    family: str
    name: str
    target: System
    fn: Any
    args: tuple[Any, ...]
    seconds: float
    peak_bytes: int = 0


def records(folder: Path) -> Iterator[Record]:
    for row in _rows(folder / "tpu_operations.csv"):
        text, seconds = row["operation"], float(row["microseconds"]) / 1e6
        target, family = System(row["chip"], 1 + ("two slices" in text)), re.sub(r" .*", "", text)
        yield Record("operations", family, text, target, *_operation(text), seconds)
    for row in _rows(folder / "tpu_programs.csv"):
        name, figures = row["program"], (float(row["ms"]) / 1e3, row["peak_bytes"])
        call = _PROGRAMS[name], _arrays(row["arguments"])
        family = next(family for family in ("gated", "attention", "entropy") if family in name)
        yield Record("programs", family, f"{name} {row['arguments']}", System(row["chip"]), *call, *figures)
    for row in _rows(folder / "tpu_training_steps.csv"):
        name, target = f"{row['model']} on {row['devices']}", System(row["chip"], row["slices"])
        yield Record("training steps", row["model"], name, target, *training_step.step_for(row), float(row["seconds"]))


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            yield {key: int(text) if text.isdigit() else text for key, text in row.items()}


def _arrays(text: str) -> tuple[jax.ShapeDtypeStruct, ...]:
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


def _operation(text: str) -> tuple[Any, tuple[Any, ...]]:
    if found := re.fullmatch(r"matmul bf16 (\d+)\^3", text):
        return jnp.matmul, _arrays(f"bf16[{found[1]},{found[1]}]") * 2
    if found := re.fullmatch(r"copy (\d+) B", text):
        return jnp.negative, _arrays(f"f32[{int(found[1]) // 4096},1024]")
    if "matmul" in text:
        return _product_over_eight(text.startswith("collective"))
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


def _product_over_eight(overlaps: bool) -> tuple[Any, tuple[Any, ...]]:
    """The example of the scaling book, whose arrays are int32."""
    mesh, specs = _mesh(x=2, y=4), (P("x", "y"), P(None, "y"))

    def ring(x, w):
        total = 0
        for step in range(4):
            total += x @ lax.dynamic_slice_in_dim(w, (lax.axis_index("y") + step) % 4 * x.shape[1], x.shape[1])
            x = lax.ppermute(x, "y", [(at, (at - 1) % 4) for at in range(4)])
        return total

    fn = jax.shard_map(ring, mesh=mesh, in_specs=specs, out_specs=specs[0]) if overlaps else jnp.matmul
    given, made = tuple(NamedSharding(mesh, spec) for spec in specs), NamedSharding(mesh, specs[0])
    shapes = zip(_arrays("i32[1024,2048] i32[2048,8192]"), given, strict=True)
    return jax.jit(fn, out_shardings=made), tuple(shape.update(sharding=own) for shape, own in shapes)
