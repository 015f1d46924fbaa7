"""Builds the decoding steps of jax-ml/jax-llm-examples (Apache-2.0), whose times on v5e slices it publishes.

The environment variable LLM_EXAMPLES gives a git clone of it. That code is run, so cut off the network first.
"""

import dataclasses
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from outside_workloads import Call, Timed, rows

_TENSOR_ROWS = 8
"""The devices that share the key and value heads."""
_UNUSED = "pallas.ops.gpu", "pallas.ops.gpu.paged_attention", "array_serialization"


@functools.cache
def _llama(commit: str) -> tuple[ModuleType, ModuleType]:
    """Returns the modules of the model and of its configurations."""
    archive = subprocess.check_output(["git", "-C", os.environ["LLM_EXAMPLES"], "archive", commit, "llama3/*.py"])
    absent = {f"jax.experimental.{name}": mock.MagicMock() for name in _UNUSED}
    sys.modules.update(absent | sys.modules)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        with mock.patch.object(sys, "path", [f"{folder}/llama3", *sys.path]):
            return importlib.import_module("llama3_jax.model"), importlib.import_module("llama3_jax.configs")


def _step(row: dict[str, str], parts: int) -> Call:
    model, configs = _llama(row["source"].partition("@")[2].partition(":")[0])
    sizes = int(row["data"]), _TENSOR_ROWS, int(row["tensor"]) // _TENSOR_ROWS
    mesh, whole, batch = (
        AbstractMesh(sizes, ("x", "y", "z"), (AxisType.Explicit,) * 3),
        configs.LLAMA3_70B,
        int(row["batch"]),
    )
    config = dataclasses.replace(
        whole,
        mesh=mesh,
        max_seq_len=int(row["context"]),
        num_layers=whole.num_layers // parts,
        vocab_size=whole.vocab_size // parts // mesh.size * mesh.size,
    )

    def arrays(kind: type, *args: int) -> object:
        return jax.tree.map(
            lambda sharding, info: jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=sharding),
            kind.shardings(config, *args),
            kind.abstract(config, *args),
        )

    def step(*args: object) -> object:
        with jax.sharding.use_abstract_mesh(mesh):
            return model.decode_step(*args, config)

    tokens = jax.ShapeDtypeStruct((batch, 1), jnp.int32, sharding=NamedSharding(mesh, P("x")))
    return jax.jit(step, donate_argnums=2), [tokens, arrays(model.Weights), arrays(model.KVCache, batch)]


def decoding(folder: Path, parts: int) -> Iterator[Timed]:
    """Yields one of `parts` equal parts of each step: that share of its layers, of its vocabulary and of its time."""
    for row in rows(folder, "v5e_decoding.csv"):
        seconds = 1 / float(row["tokens_per_second_per_sequence"]) / parts
        group, name = f"{row['model']} on {row['tensor']}", f"{row['batch']} by {row['context']}"
        yield Timed("decoding", group, name, functools.partial(_step, row, parts), seconds, row["chip"])
