"""Builds other people's programs and kernels that were timed on a v6e, and reads those timings.

A row names its code as `owner/repository@commit:path`. The environment variables JAXBENCH and AUTOCOMP give the git
clones of aryatschand/JAXBench (MIT) and ucb-bar/autocomp (BSD-3). That code is run, so cut off the network first, as
`unshare -n` does.
"""

import ast
import csv
import dataclasses
import functools
import os
import re
import subprocess
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dtypes
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, ragged_paged_attention, splash_attention

Call = tuple[Callable[..., object], list[object]]
"""A function and its arguments."""

DISPATCH_SECONDS = 1e-4
"""What a wall-clock time holds besides the device's time."""
_SHORTEST_WALL_SECONDS = 2e-3
_LARGEST_TABLE = 1 << 16


@dataclasses.dataclass(frozen=True)
class Timed:
    """One published timing: the call that `build` returns took `seconds` on the device.

    Attributes:
        table: The set of timings that it is in.
        group: The problem. The records of one group compute the same thing.
        name: Which version it is, within its group.
    """

    table: str
    group: str
    name: str
    build: Callable[[], Call]
    seconds: float
    chip: str = "v6e"


def rows(folder: Path, name: str) -> list[dict[str, str]]:
    """Returns the rows of a CSV file."""
    with (folder / name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@functools.cache
def _code(source: str, other_path: str | None = None) -> str:
    """Returns the text of the file that `source` names, or of another at the same commit."""
    repository, _, place = source.partition("@")
    commit, _, path = place.partition(":")
    clone = os.environ[repository.partition("/")[2].upper()]
    return subprocess.check_output(["git", "-C", clone, "show", f"{commit}:{other_path or path}"], text=True)


def _module(name: str, *codes: str) -> types.ModuleType:
    """Runs code that was written for JAX 0.6, after giving JAX the names that it has dropped since."""
    dropped = [
        (pltpu, "TPUCompilerParams", pltpu.CompilerParams),
        (pltpu, "ANY", pl.ANY),
        (pltpu, "repeat", lambda x, repeats, axis: jnp.concatenate([x] * repeats, axis)),
        (pl, "store", lambda ref, idx, val, mask=None: pltpu.store(ref.at[idx], val, mask=mask)),
        (dtypes, "bit_width", jax.dtypes.itemsize_bits),
    ]
    for owner, attribute, value in dropped:
        vars(owner).setdefault(attribute, value)
    module = sys.modules[name] = types.ModuleType(name)
    for code in codes:
        exec(compile(code, f"{name}.py", "exec"), vars(module))
    return module


def _arguments(create: Callable[[], object]) -> list[object]:
    """Returns the shapes of the arrays that `create` makes, and the values of its small tables of integers."""

    def is_table(array: jax.ShapeDtypeStruct) -> bool:
        return jnp.issubdtype(array.dtype, jnp.integer) and array.size <= _LARGEST_TABLE

    def as_list() -> list[object]:
        made = create()
        return list(made) if isinstance(made, tuple | list) else [made]

    shapes = jax.eval_shape(as_list)
    tables = jax.jit(lambda: jax.tree.map(lambda array: array if is_table(array) else None, as_list()))()
    return [shape if table is None else table for shape, table in zip(shapes, tables, strict=True)]


def programs(folder: Path) -> Iterator[Timed]:
    """Yields JAXBench's plain XLA programs, and the kernels that replace a few of them."""

    def build(source: str) -> Call:
        module = _module("program", _code(source))
        return module.workload, _arguments(functools.partial(module.create_inputs, dtype=jnp.bfloat16))

    for row in rows(folder, "v6e_programs.csv"):
        seconds = float(row["median_ms"]) / 1e3
        yield Timed("programs", row["workload"], row["variant"], functools.partial(build, row["source"]), seconds)


def untuned(folder: Path, shortest: float = _SHORTEST_WALL_SECONDS) -> Iterator[Timed]:
    """Yields the kernels that language models wrote, with the XLA ops around them.

    Their times are from the wall clock, so those under `shortest` seconds are left out.
    """

    def build(source: str, suite: str, file: str) -> Call:
        module = _module("kernel", _code(source))
        if suite == "priority_kernels":
            task = _module("task", _code(source, f"{suite}/{Path(file).stem}/baseline.py"))
            return module.workload, _arguments(task.create_inputs)
        task = _module("task", _code(source, f"{suite.replace('_', '/')}/{file}"))
        return lambda *args: module.Model(*task.get_init_inputs()).forward(*args), _arguments(task.get_inputs)

    for row in rows(folder, "v6e_llm_kernels.csv"):
        if row["verdict"].startswith("ran") and (wall := float(row["wall_mean_ms"]) / 1e3) >= shortest:
            writer, suite, file = row["source"].split("/")[-3:]
            call = functools.partial(build, row["source"], suite, file)
            yield Timed("untuned", f"{suite}/{file}", writer, call, wall - DISPATCH_SECONDS)


def baselines(folder: Path, shortest: float) -> Iterator[Timed]:
    """Yields the plain XLA programs that the untuned kernels replace, if they took at least `shortest` seconds."""

    def build(source: str, suite: str, file: str) -> Call:
        if suite == "priority_kernels":
            task = _module("task", _code(source, f"{suite}/{Path(file).stem}/baseline.py"))
            return task.workload, _arguments(task.create_inputs)
        task = _module("task", _code(source, f"{suite.replace('_', '/')}/{file}"))
        return lambda *args: task.Model(*task.get_init_inputs()).forward(*args), _arguments(task.get_inputs)

    timed = (row for row in rows(folder, "v6e_llm_kernels.csv") if row["xla_wall_mean_ms"])
    for (suite, file), row in {tuple(row["source"].split("/")[-2:]): row for row in timed}.items():
        if (wall := float(row["xla_wall_mean_ms"]) / 1e3) >= shortest:
            call = functools.partial(build, row["source"], suite, file)
            yield Timed("baselines", f"{suite}/{file}", "xla", call, wall - DISPATCH_SECONDS)


def edits(folder: Path) -> Iterator[Timed]:
    """Yields the successive versions of a few programs. A file holds each version as the parent of the next."""

    def build(source: str, step: int) -> Call:
        versions = []
        candidate = ast.parse(_code(source)).body[-1].value
        while isinstance(candidate, ast.Call):
            keywords = {keyword.arg: keyword.value for keyword in candidate.keywords}
            versions.append(keywords["code"].value)
            candidate = keywords["parent"]
        module = _module("edit", versions[-1], versions[-1 - step])
        return module.workload, _arguments(module.create_inputs)

    for row in rows(folder, "v6e_edits.csv"):
        call = functools.partial(build, row["source"], int(row["step"]))
        seconds = float(row["wall_ms"]) / 1e3 - DISPATCH_SECONDS
        yield Timed("edits", Path(row["source"]).stem, row["step"], call, seconds)


def block_sweeps(folder: Path) -> Iterator[Timed]:
    """Yields JAX's causal splash attention and its gradient, in many block sizes."""

    def build(row: dict[str, str]) -> Call:
        shape = tuple(int(row[key]) for key in ("batch", "heads", "length", "head_dim"))
        is_fused = row["fused_backward"] == "1"
        sizes = {key: int(text) for key, text in row.items() if key.startswith("block_") and text}
        blocks = splash_attention.BlockSizes(
            **{key: size for key, size in sizes.items() if not (is_fused and key.endswith("_dq"))},
            block_kv_compute=sizes["block_kv"],
            block_kv_dkv_compute=sizes.get("block_kv_dkv"),
            use_fused_bwd_kernel=is_fused,
            q_layout=splash_attention.QKVLayout[row["q_layout"]],
        )
        masks = splash_attention.MultiHeadMask([splash_attention.CausalMask((shape[2], shape[2]))] * shape[1])
        attend = jax.vmap(splash_attention.make_splash_mha_single_device(masks, block_sizes=blocks))
        gradient = jax.grad(lambda q, k, v: attend(q, k, v).astype(jnp.float32).sum(), (0, 1, 2))
        return attend if row["pass"] == "forward" else gradient, [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 3

    for row in rows(folder, "v6e_splash_sweep.csv"):
        settings = (text for key, text in row.items() if key.startswith(("block_", "q_layout", "fused")) and text)
        group = f"{row['pass']} {row['batch']}x{row['length']}"
        yield Timed("sweeps", group, " ".join(settings), functools.partial(build, row), float(row["ms"]) / 1e3)


def production(folder: Path) -> Iterator[Timed]:
    """Yields the rows of a corpus of production kernels that are JAX's own kernels. Tracing was on for them.

    The gradient is left out, since its row does not say which arguments it is for.
    """

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    def splash(sizes: dict[str, int], blocks: list[int]) -> Call:
        length, width = sizes["length"], sizes["head_dim"]
        masks = splash_attention.MultiHeadMask([splash_attention.CausalMask((length, length))] * sizes["heads"])
        attend = splash_attention.make_splash_mha_single_device(masks, block_sizes=splash_attention.BlockSizes(*blocks))
        keys = array(sizes["kv_heads"], length, width)
        return attend, [array(sizes["heads"], length, width), keys, keys]

    def flash(sizes: dict[str, int], blocks: list[int]) -> Call:
        attend = functools.partial(
            flash_attention.flash_attention, causal=True, block_sizes=flash_attention.BlockSizes(*blocks, 1)
        )
        return attend, [array(*sizes.values())] * 3

    def grouped(sizes: dict[str, int], blocks: list[int]) -> Call:
        m, k, n, groups = sizes.values()
        multiply = functools.partial(megablox.gmm, preferred_element_type=jnp.bfloat16, tiling=tuple(blocks))
        return multiply, [array(m, k), array(groups, k, n), np.full(groups, m // groups, np.int32)]

    def paged(sizes: dict[str, int], blocks: list[int]) -> Call:
        sequences, queries, length, heads, kv_heads, width, page = sizes.values()
        pages = np.arange(sequences * length // page, dtype=np.int32).reshape(sequences, -1)
        tables = np.full(sequences, length), pages, np.arange(sequences + 1) * queries, np.array([sequences])
        attend = functools.partial(
            ragged_paged_attention.ragged_paged_attention,
            num_kv_pages_per_block=blocks[0],
            num_queries_per_block=blocks[1],
        )
        arrays = array(sequences * queries, heads, width), array(pages.size, page, 2 * kv_heads, width)
        return attend, [*arrays, *(table.astype(np.int32) for table in tables)]

    builders = {"forward": splash, "flash": flash, "gmm": grouped, "v2": paged}
    for row in rows(folder, "v6e_kernel_corpus.csv"):
        owner, _, kernel = row["implementation"].partition(" ")
        blocks = list(map(int, re.findall(r"\d+", row["blocks"])))
        if owner == "JAXBench" and kernel in builders and blocks:
            sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", row["shape"])}
            call = functools.partial(builders[kernel], sizes, blocks)
            yield Timed("production", kernel, row["blocks"], call, float(row["module_median_ms"]) / 1e3)
