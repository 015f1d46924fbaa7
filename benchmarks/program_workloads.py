"""Reads published TPU timings of ops, programs and training steps, and builds a similar function for each."""

import functools
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import tpu_workloads
import training_step
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from outside_workloads import Call, Timed, rows

from smalti.targets import System

_TYPES = {
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
    "i32": jnp.int32,
    "s32": jnp.int32,
    "i8": jnp.int8,
}


def records(folder: Path) -> Iterator[Timed]:
    """Yields a record for each row of the tables of single operations, plain programs and training steps."""
    for row in _rows(folder, "tpu_operations.csv"):
        text = row["operation"]
        target = System(row["chip"], 2 if "two slices" in text else 1).name
        build = functools.partial(_operation, text)
        yield Timed(
            "operations", text.partition(" ")[0], f"{target} {text}", build, float(row["microseconds"]) / 1e6, target
        )
    for row in _rows(folder, "tpu_programs.csv"):
        family = next(family for family in ("gated", "attention", "entropy") if family in row["program"])
        build = functools.partial(_call, _PROGRAMS[row["program"]], row["arguments"])
        yield Timed("tokamax", family, _name(row), build, float(row["ms"]) / 1e3, row["chip"])
    for row in _rows(folder, "tpu_training_steps.csv"):
        target = System(row["chip"], row["slices"]).name
        build = functools.partial(training_step.step_for, row)
        yield Timed("training", row["model"], f"{row['devices']} of {target}", build, float(row["seconds"]), target)
    for each in tpu_workloads.attention_records(folder):
        name = f"{each.chip} {[array.shape for array in each.args]} {each.make_fn.keywords} {each.config}"
        yield Timed("splash", "splash", name, functools.partial(_configured, each), each.seconds, each.chip)
    yield from _corpus_baselines(folder)
    yield from _profiled_ops(folder)


def peak_bytes(folder: Path) -> dict[str, int]:
    """Returns the measured peak HBM of the plain programs, by the name of their records."""
    return {_name(row): row["peak_bytes"] for row in _rows(folder, "tpu_programs.csv")}


def _name(row: dict[str, Any]) -> str:
    return f"{row['chip']} {row['program']} {row['arguments']}"


def _call(fn: Callable[..., object], arguments: str) -> Call:
    return fn, list(_arrays(arguments))


def _configured(record: tpu_workloads.Record) -> Call:
    return record.make_fn(**record.config), list(record.args)


def _corpus_baselines(folder: Path) -> Iterator[Timed]:
    """Yields the XLA baselines of pallas-kernel-corpus that their description determines."""
    grouped = "bf16[32768,4096] bf16[128,4096,1536]"
    for row in _rows(folder, "v6e_kernel_corpus.csv"):
        name, shape = row["implementation"], row["shape"]
        if row["kind"] != "xla":
            continue
        if name == "batched dense":
            group, call = "grouped", (jnp.matmul, "bf16[128,256,4096] bf16[128,4096,1536]")
        elif name == "lax.ragged_dot":
            group, call = "grouped", (lax.ragged_dot, f"{grouped} i32[128]")
        elif shape.startswith("w8"):
            fn = functools.partial(_quantized_matmul, shape.startswith("w8a8"))
            group, call = "quantized", (fn, "bf16[1024,4096] i8[14336,4096] f32[14336]")
        elif found := re.fullmatch(r"(\w+) gather table=(\d+)x(\d+) rows=(\d+)", shape):
            group, call = "gather", (operator.getitem, "{}[{},{}] i32[{}]".format(*found.groups()))
        else:
            continue
        seconds = float(row["module_median_ms"]) / 1e3
        yield Timed("profiled", group, f"{name} {shape}", functools.partial(_call, *call), seconds)


def _quantized_matmul(narrows: bool, x, w, scales):
    if not narrows:
        return (jnp.einsum("bi,oi->bo", x, w, preferred_element_type=jnp.float32) * scales).astype(x.dtype)
    steps = jnp.abs(x).max(-1, keepdims=True) / 127
    total = jnp.einsum("bi,oi->bo", (x / steps).astype(w.dtype), w, preferred_element_type=jnp.int32)
    return (total * scales * steps).astype(x.dtype)


def _profiled_ops(folder: Path) -> Iterator[Timed]:
    """Yields the ops of the v5p profile that stand alone, and have one array in HBM for an operand."""
    array = r"(\w+)(\[[\d,]+\])\{([\d,]+):T[\d(),]+\}"
    for row in _rows(folder, "v5p_xprof_ops.csv"):
        if found := re.match(rf"\S+ = {array} (copy|convert|rsqrt|log|all-reduce)\({array} \S+\)", row["hlo"]):
            build = functools.partial(_unary, *found.groups())
            yield Timed("profiled", f"profiled {found[4]}", row["op"], build, float(row["self_us"]) / 1e6, "v5p")


def _unary(kind: str, _: str, order: str, op: str, old_kind: str, shape: str, old_order: str) -> Call:
    """Returns an op of a profile. Its arrays have their dimensions in the order in which they are stored."""
    before, after = ([int(axis) for axis in reversed(text.split(","))] for text in (old_order, order))
    (x,) = _arrays(old_kind + shape)
    x = x.update(shape=tuple(x.shape[axis] for axis in before))
    if op == "all-reduce":
        total = functools.partial(lax.psum, axis_name="x")
        return jax.shard_map(total, mesh=_mesh(x=4), in_specs=P(), out_specs=P(), check_vma=False), [x]
    fn = {"rsqrt": lax.rsqrt, "log": lax.log}.get(op, lambda x: x)
    return lambda x: fn(x).transpose([before.index(axis) for axis in after]).astype(_TYPES[kind]), [x]


def _rows(folder: Path, name: str) -> Iterator[dict[str, Any]]:
    for row in rows(folder, name):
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
